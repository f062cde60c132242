#include "history.h"

#include "base/common.h"
#include "base/json.h"

#include <errno.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>

/* Long enough to hold a few saves at their default cadence. */
enum { MEMORY_SECONDS = 900 };

const char *const mu_phase_names[MU_PHASES] = {"compute", "communication", "optimizer", "saving"};
static const char *const phase_keys[MU_PHASES] = {"compute_s", "communication_s", "optimizer_s",
                                                  "save_s"};
static const char *const loss_keys[MU_LOSSES] = {"loss", "val_loss"};

static mu_mean join(mu_mean a, mu_mean b)
{
    return (mu_mean){a.sum + b.sum, a.count + b.count};
}

static void widen_bins(mu_history *history)
{
    for (size_t bin = 0; bin < MU_HISTORY_BINS; bin++) {
        for (mu_loss loss = 0; loss < MU_LOSSES; loss++)
            history->bins[bin][loss] =
                2 * bin < MU_HISTORY_BINS
                    ? join(history->bins[2 * bin][loss], history->bins[2 * bin + 1][loss])
                    : (mu_mean){0};
    }
    history->bin_steps *= 2;
}

static void add_losses(mu_history *history, const json_t *line)
{
    while ((history->last - history->first) / history->bin_steps >= MU_HISTORY_BINS)
        widen_bins(history);
    mu_mean *bin = history->bins[(history->last - history->first) / history->bin_steps];
    for (mu_loss loss = 0; loss < MU_LOSSES; loss++) {
        const json_t *value = json_object_get(line, loss_keys[loss]);
        bin[loss] = join(bin[loss], (mu_mean){json_number_value(value), json_is_number(value)});
    }
}

static void add_times(mu_history *history, const json_t *line)
{
    double seconds[MU_PHASES], total = 0;
    for (int i = 0; i < MU_PHASES; i++)
        total += seconds[i] = fmax(json_number_value(json_object_get(line, phase_keys[i])), 0);
    for (int i = 0; i < MU_PHASES; i++)
        history->seconds[i] = history->seconds[i] * exp(-total / MEMORY_SECONDS) + seconds[i];
    history->slowest[history->lines % MU_RECENT_STEPS] = mu_json_get_integer(line, "slowest_rank");
}

/* A line that a power cut has torn is passed over. */
static void add_line(mu_history *history, const char *text, int64_t length)
{
    json_t *line = mu_json_parse(text, length, MU_DATA, &(mu_error){0});
    int64_t step = mu_json_get_integer(line, "step");
    if (step > history->last) {
        if (history->lines == 0) {
            history->first = step;
            history->bin_steps = 1;
        }
        history->last = step;
        add_losses(history, line);
        add_times(history, line);
        history->lines++;
    }
    json_decref(line);
}

static bool is_open_on(const mu_history *history, const char *path)
{
    struct stat named, held;
    return history->file && stat(path, &named) == 0 && fstat(fileno(history->file), &held) == 0 &&
           named.st_ino == held.st_ino && named.st_dev == held.st_dev;
}

bool mu_history_update(mu_history *history, const char *run_dir, mu_error *error)
{
    mu_path path = mu_path_from(run_dir, "metrics.jsonl");
    if (!is_open_on(history, path.text)) {
        mu_history_close(history);
        if (!(history->file = fopen(path.text, "re")))
            return errno == ENOENT || mu_fail_errno(error, MU_IO, "cannot read %s", path.text);
    }
    clearerr(history->file);
    char *text = NULL;
    size_t capacity;
    ssize_t length;
    while ((length = getline(&text, &capacity, history->file)) > 0 && text[length - 1] == '\n')
        add_line(history, text, length);
    free(text);
    if (length > 0) /* the rest of this line is yet to come */
        fseeko(history->file, -length, SEEK_CUR);
    return !ferror(history->file) || mu_fail_errno(error, MU_IO, "cannot read %s", path.text);
}

void mu_history_close(mu_history *history)
{
    if (history->file)
        fclose(history->file);
    memset(history, 0, sizeof *history);
}

double mu_history_loss(const mu_history *history, mu_loss loss, int index, int count)
{
    int64_t bins = history->lines ? (history->last - history->first) / history->bin_steps + 1 : 0;
    int64_t span = mu_max(bins - 1, 1),
            end = mu_min(mu_divide_up((index + 1) * span, count - 1), bins);
    mu_mean mean = {0};
    for (int64_t bin = mu_divide_up(index * span, count - 1); bin < end; bin++)
        mean = join(mean, history->bins[bin][loss]);
    return mean.count > 0 ? mean.sum / mean.count : NAN;
}

int64_t mu_history_slowest(const mu_history *history, double *share)
{
    int64_t steps = mu_min(history->lines, MU_RECENT_STEPS), rank = 0, most = 0;
    for (int i = 0; i < steps; i++) {
        int64_t count = 0;
        for (int k = 0; k < steps; k++)
            count += history->slowest[k] == history->slowest[i];
        if (count > most) {
            most = count;
            rank = history->slowest[i];
        }
    }
    *share = (double)most / (double)mu_max(steps, 1);
    return rank;
}
