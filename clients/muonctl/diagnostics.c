/*
 * muonctl diagnostics shows one line of a run's diagnostics.jsonl: the range of each figure, and
 * the outliers. A gain and a matrix differ by nature, so a tensor is compared only with its peers,
 * whose names are the same but for their numbers. A figure that is not finite is always an outlier,
 * and so is a gradient of zero, which shows a tensor that the loss does not reach.
 */
#include "base/json.h"
#include "cli/print.h"
#include "commands.h"
#include "locate.h"
#include "run/metrics.h"

#include <math.h>

enum { MIN_PEERS = 3, MAX_SHOWN = 20 };

const mu_key mu_diagnostics_flags[] = {
    {"step", MU_KEY_INTEGER, .min = 1, .max = 1e15,
     .help = "the last line up to this step; by default the last of all"},
    {"factor", MU_KEY_NUMBER, .min = 1, .max = 1e30,
     .help = "how many times above or below its peers an outlier is; by default 3"},
    {0},
};

static void add_to_list(json_t *lists, const char *key, json_t *item)
{
    if (!json_object_get(lists, key))
        json_object_set_new(lists, key, json_array());
    json_array_append(json_object_get(lists, key), item);
}

/* Sorts the entries of "tensors" or "layers" into a list for each figure. */
static void collect(json_t *by_figure, json_t *section)
{
    const char *name, *figure;
    json_t *figures, *value;
    json_object_foreach (section, name, figures) {
        json_object_foreach (figures, figure, value) {
            json_t *item = json_pack("{ss ss sO}", "name", name, "figure", figure, "value", value);
            if (json_is_number(value) || json_is_null(value))
                add_to_list(by_figure, figure, item);
            json_decref(item);
        }
    }
}

/* What is not finite counts as the largest. */
static double number(const json_t *item, const char *key)
{
    const json_t *value = json_object_get(item, key);
    return json_is_number(value) ? json_number_value(value) : (double)INFINITY;
}

/* How many times above or below its peers' median an outlier is. */
static double distance(const json_t *outlier)
{
    double ratio = fabs(number(outlier, "value") / number(outlier, "peers"));
    return isnan(ratio) ? (double)INFINITY : fmax(ratio, 1 / ratio);
}

static int smallest_first(const void *left, const void *right)
{
    double a = number(*(json_t *const *)left, "value"),
           b = number(*(json_t *const *)right, "value");
    return (a > b) - (a < b);
}

static int furthest_first(const void *left, const void *right)
{
    double a = distance(*(json_t *const *)left), b = distance(*(json_t *const *)right);
    return (a < b) - (a > b);
}

static void sort(json_t *list, int (*order)(const void *, const void *))
{
    size_t count = json_array_size(list);
    json_t **items = mu_allocate((int64_t)count, sizeof(json_t *), &(mu_error){0});
    if (!items)
        return;
    for (size_t i = 0; i < count; i++)
        items[i] = json_incref(json_array_get(list, i));
    qsort(items, count, sizeof(json_t *), order);
    for (size_t i = 0; i < count; i++)
        json_array_set_new(list, i, items[i]);
    free(items);
}

static double median(const json_t *sorted)
{
    return number(json_array_get(sorted, (json_array_size(sorted) - 1) / 2), "value");
}

static json_t *group_by_peers(const json_t *items)
{
    json_t *groups = json_object(), *item;
    size_t index;
    json_array_foreach (items, index, item) {
        char *pattern = strdup(mu_json_get_text(item, "name")), *end = pattern;
        for (const char *c = pattern; c && (*end = *c); c++)
            end += *c < '0' || *c > '9';
        add_to_list(groups, pattern ? pattern : "", item);
        free(pattern);
    }
    return groups;
}

static bool is_always_outlier(const json_t *item)
{
    double value = number(item, "value");
    return isinf(value) ||
           (value == 0 && strcmp(mu_json_get_text(item, "figure"), "grad_rms") == 0);
}

static void find_outliers(json_t *outliers, const json_t *sorted, double factor)
{
    json_t *groups = group_by_peers(sorted), *peers, *item;
    const char *pattern;
    size_t index;
    json_object_foreach (groups, pattern, peers) {
        bool comparable = json_array_size(peers) >= MIN_PEERS && isnormal(median(peers));
        json_array_foreach (peers, index, item) {
            if (comparable)
                json_object_set_new(item, "peers", json_real(median(peers)));
            if (is_always_outlier(item) || (comparable && distance(item) > factor))
                json_array_append(outliers, item);
        }
    }
    json_decref(groups);
}

static json_t *summarise(json_t *line, double factor)
{
    json_t *by_figure = json_object(), *ranges = json_object(), *outliers = json_array(), *items;
    const char *figure;
    collect(by_figure, json_object_get(line, "tensors"));
    collect(by_figure, json_object_get(line, "layers"));
    json_object_foreach (by_figure, figure, items) {
        sort(items, smallest_first);
        const json_t *last = json_array_get(items, json_array_size(items) - 1);
        json_object_set_new(
            ranges, figure,
            json_pack("{sO so sO sO}", "min", json_object_get(json_array_get(items, 0), "value"),
                      "median", mu_json_number(median(items)), "max",
                      json_object_get(last, "value"), "max_name", json_object_get(last, "name")));
        find_outliers(outliers, items, factor);
    }
    json_decref(by_figure);
    sort(outliers, furthest_first);
    return json_pack("{sO sb sf so so}", "step", json_object_get(line, "step"), "skipped",
                     json_is_true(json_object_get(line, "skipped")), "factor", factor, "figures",
                     ranges, "outliers", outliers);
}

static mu_text shown(const json_t *item, const char *key)
{
    return !json_object_get(item, key) ? mu_text_of("-")
           : isinf(number(item, key))  ? mu_text_of("not finite")
                                       : mu_text_of("%.3g", number(item, key));
}

static void show_summary(const json_t *result)
{
    const char *figure;
    json_t *range, *outliers = json_object_get(result, "outliers");
    size_t count = json_array_size(outliers);
    printf("step %" PRId64 "%s\n\n%-20s %10s %10s %10s  %s\n", mu_json_get_integer(result, "step"),
           json_is_true(json_object_get(result, "skipped")) ? ", which was skipped" : "", "FIGURE",
           "MIN", "MEDIAN", "MAX", "LARGEST IN");
    json_object_foreach (json_object_get(result, "figures"), figure, range)
        mu_print_line(stdout, "%-20s %10s %10s %10s  %s", figure, shown(range, "min").text,
                      shown(range, "median").text, shown(range, "max").text,
                      mu_json_get_text(range, "max_name"));
    if (count == 0)
        printf("\nNo figure is more than %g times above or below those of its peers.\n",
               number(result, "factor"));
    else
        printf("\n%-20s %10s %10s  %s\n", "OUTLIER", "VALUE", "PEERS", "NAME");
    for (size_t i = 0; i < count && i < MAX_SHOWN; i++) {
        const json_t *item = json_array_get(outliers, i);
        mu_print_line(stdout, "%-20s %10s %10s  %s", mu_json_get_text(item, "figure"),
                      shown(item, "value").text, shown(item, "peers").text,
                      mu_json_get_text(item, "name"));
    }
    if (count > MAX_SHOWN)
        printf("and %zu more, which --json lists\n", count - MAX_SHOWN);
}

static json_t *read_line(const char *run_dir, int64_t step, mu_error *error)
{
    mu_catalog catalog;
    bool is_run = mu_locate_catalog(&catalog, run_dir, error);
    mu_catalog_free(&catalog);
    if (!is_run)
        return NULL;
    mu_store store = {.run_dir = mu_path_of("%s", run_dir)};
    mu_metrics diagnostics = mu_metrics_diagnostics_at(&store);
    json_t *line = mu_metrics_read_last(&diagnostics, step ? step : INT64_MAX);
    if (!line)
        mu_error_set(
            error, MU_DATA,
            "%s has no diagnostics%s; a run writes them every train.diagnostics_every steps",
            run_dir, step ? mu_text_of(" up to step %" PRId64, step).text : "");
    return line;
}

mu_exit mu_command_diagnostics(const mu_invocation *invocation)
{
    mu_error error;
    const json_t *factor = json_object_get(invocation->flags, "factor");
    json_t *line = read_line(mu_locate_run_dir(invocation),
                             mu_json_get_integer(invocation->flags, "step"), &error);
    if (!line)
        return mu_complain(MU_EXIT_FAILED, &error);
    mu_present(invocation, summarise(line, factor ? json_number_value(factor) : 3), show_summary);
    json_decref(line);
    return MU_EXIT_DONE;
}
