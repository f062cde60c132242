#include "restore/reconcile_groups.h"

#include "base/json.h"
#include "config/freeze.h"
#include "config/override.h"
#include "restore/saved_groups.h"

static bool same_group(const json_t *a, const json_t *b)
{
    return strcmp(mu_json_get_text(a, "name"), mu_json_get_text(b, "name")) == 0 &&
           mu_group_algorithm(a) == mu_group_algorithm(b);
}

/* The group in `groups` with the same name and algorithm, or NULL. */
static json_t *counterpart(const json_t *groups, const json_t *group)
{
    json_t *found = mu_groups_find(groups, mu_json_get_text(group, "name"));
    return same_group(found, group) ? found : NULL;
}

/* The parameters that are in another group in `to`, and the first of them as an example. */
typedef struct {
    int64_t count;
    char example[2048]; /* as long as a note */
} moves;

static moves find_moves(const json_t *from, const json_t *to)
{
    json_t *before = mu_groups_by_parameter(from), *after = mu_groups_by_parameter(to), *group;
    const char *name;
    moves found = {0};
    json_object_foreach (before, name, group) {
        const json_t *other = json_object_get(after, name);
        if (!same_group(group, other) && found.count++ == 0)
            snprintf(found.example, sizeof found.example,
                     "%s is saved in \"%s\" (%s) and configured in \"%s\" (%s)", name,
                     mu_json_get_text(group, "name"), mu_json_get_text(group, "optimizer"),
                     mu_json_get_text(other, "name"), mu_json_get_text(other, "optimizer"));
    }
    json_decref(before);
    json_decref(after);
    return found;
}

/* A parameter keeps its state if it keeps its algorithm. The update count belongs to the group. */
static bool carry_state(mu_reconciliation *r, json_t *group, const json_t *saved_by_parameter,
                        mu_error *error)
{
    const json_t *params = json_object_get(group, "params");
    const char *name = mu_json_get_text(group, "name");
    const mu_algorithm *algorithm = mu_group_algorithm(group);
    int64_t fresh = 0, min = MU_MAX_STEPS, max = 0;
    for (size_t i = 0; i < json_array_size(params); i++) {
        const json_t *saved =
            json_object_get(saved_by_parameter, json_string_value(json_array_get(params, i)));
        bool carried = mu_group_algorithm(saved) == algorithm;
        int64_t updates = carried ? mu_json_get_integer(saved, "updates") : 0;
        fresh += saved && !carried;
        min = mu_min(min, updates);
        max = mu_max(max, updates);
    }
    if (min < max && algorithm->state_depends_on_updates)
        return mu_fail(error, MU_CONFIG,
                       "the group \"%s\" would mix %s state of %" PRId64 " and of %" PRId64
                       " updates; give the parameters that move a group of their own",
                       name, algorithm->title, min, max);
    if (fresh > 0)
        mu_plan_warn(
            r->plan,
            "the group \"%s\" gets %" PRId64
            " tensor%s from another optimizer, whose saved state is dropped and starts at zero",
            name, fresh, mu_text_plural(fresh));
    json_object_set_new(group, "updates", json_integer(max));
    return true;
}

static int64_t count_members(const json_t *groups)
{
    int64_t count = 0;
    for (size_t i = 0; i < json_array_size(groups); i++)
        count += (int64_t)json_array_size(json_object_get(json_array_get(groups, i), "params"));
    return count;
}

/*
 * Takes what the plan freezes out of its groups and the saved ones. Returns how many parameters it
 * thaws: those are in its groups alone.
 */
static int64_t apply_freeze(mu_reconciliation *r, json_t *saved)
{
    const json_t *globs = json_object_get(r->plan->values, "train.freeze");
    mu_freeze_groups(globs, &r->config->layout, r->plan->groups);
    int64_t frozen = mu_freeze_groups(globs, &r->config->layout, saved);
    int64_t thawed = count_members(r->plan->groups) - count_members(saved);
    if (frozen > 0)
        mu_plan_warn(r->plan,
                     "train.freeze now freezes %" PRId64 " more tensor%s, whose optimizer state is "
                     "dropped, and whose weights are rounded to train.dtype",
                     frozen, mu_text_plural(frozen));
    if (thawed > 0)
        mu_plan_note(r->plan,
                     "train.freeze no longer freezes %" PRId64
                     " tensor%s, whose optimizer state starts at zero",
                     thawed, mu_text_plural(thawed));
    r->plan->bits_differ |= frozen > 0;
    return thawed;
}

/* The plan starts with the config's groups. */
static bool choose_members(mu_reconciliation *r, json_t *saved, mu_error *error)
{
    int64_t thawed = apply_freeze(r, saved);
    moves moved = find_moves(saved, r->config->groups);
    bool edited = r->earlier.groups && find_moves(r->earlier.groups, r->config->groups).count > 0;
    bool regroups = moved.count > 0 && (mu_override_acts(r, MU_MEMBERSHIP, edited) ||
                                        mu_override_acts(r, MU_MATRICES, edited));
    if (regroups) {
        json_object_set(r->plan->values, MU_MATRICES,
                        json_object_get(r->config->values, MU_MATRICES));
        mu_plan_note(r->plan,
                     "the groups change for %" PRId64 " tensor%s, as resume.override asks: %s",
                     moved.count, mu_text_plural(moved.count), moved.example);
        mu_plan_change(r->plan, NULL);
        r->edit = mu_text_of("optimizer.groups");
    } else if (moved.count > 0 && thawed > 0) {
        return mu_fail(error, MU_CONFIG,
                       "what train.freeze thaws joins the config's groups, but those differ from "
                       "the saved ones: %s; make them agree, or add \"" MU_MEMBERSHIP
                       "\" to resume.override",
                       moved.example);
    } else if (moved.count > 0) {
        mu_plan_warn(r->plan,
                     "the groups stay as saved, though the config moves %" PRId64
                     " tensor%s: %s; to change them, add \"" MU_MEMBERSHIP "\" to resume.override",
                     moved.count, mu_text_plural(moved.count), moved.example);
    }
    if (!regroups && thawed == 0) {
        json_decref(r->plan->groups);
        r->plan->groups = json_deep_copy(saved);
        return true;
    }
    json_t *by_parameter = mu_groups_by_parameter(saved);
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(r->plan->groups); i++)
        ok = carry_state(r, json_array_get(r->plan->groups, i), by_parameter, error);
    json_decref(by_parameter);
    return ok;
}

/*
 * The saved group that `group` continues: the one of the same name, or else that of its first
 * parameter that keeps its algorithm.
 */
static json_t *predecessor(const json_t *saved, const json_t *group)
{
    json_t *found = counterpart(saved, group), *by_parameter = mu_groups_by_parameter(saved);
    const json_t *params = json_object_get(group, "params");
    for (size_t i = 0; !found && i < json_array_size(params); i++) {
        json_t *source =
            json_object_get(by_parameter, json_string_value(json_array_get(params, i)));
        found = mu_group_algorithm(source) == mu_group_algorithm(group) ? source : NULL;
    }
    json_decref(by_parameter);
    return found;
}

static void reconcile_group(mu_reconciliation *r, json_t *group, json_t *saved)
{
    const mu_algorithm *algorithm = mu_group_algorithm(group);
    json_t *configured = counterpart(r->config->groups, group);
    json_t *earlier = counterpart(r->earlier.groups, group);
    if (!earlier && saved)
        earlier = counterpart(r->earlier.groups, saved);
    saved = json_copy(saved);
    /* A derived value was nobody's choice, so it does not hold against the config. */
    const char *derived = saved && algorithm->derived_key ? algorithm->derived_key(saved) : NULL;
    if (derived && configured) {
        json_object_del(saved, derived);
        json_object_set(group, derived, json_object_get(configured, derived));
    }
    mu_text prefix = mu_text_of("%s.", mu_json_get_text(group, "name"));
    mu_reconcile_keys(r, &(mu_key_values){.keys = algorithm->keys,
                                          .prefix = prefix.text,
                                          .algorithm = algorithm->name,
                                          .saved = saved,
                                          .earlier = earlier,
                                          .configured = configured,
                                          .result = group});
    json_decref(saved);
}

bool mu_reconcile_groups(mu_reconciliation *r, const json_t *settings, mu_error *error)
{
    json_t *saved = r->groups = mu_saved_groups(r, settings, error);
    bool ok = saved && choose_members(r, saved, error);
    for (size_t i = 0; ok && i < json_array_size(r->plan->groups); i++) {
        json_t *group = json_array_get(r->plan->groups, i);
        reconcile_group(r, group, predecessor(saved, group));
    }
    return ok;
}
