#include "restore/reconcile_states.h"

#include "base/json.h"
#include "checkpoint/average.h"

typedef enum { CARRIED, STARTED, DROPPED, RECUT, FATES } fate;

static fate fate_of(const mu_state_spec *state, const mu_parameter *parameter, const mu_group *was,
                    const mu_group *now)
{
    if (mu_group_keeps(was, state) != mu_group_keeps(now, state))
        return mu_group_keeps(now, state) ? STARTED : DROPPED;
    bool recut =
        mu_group_keeps(now, state) && state->shape == MU_PER_BLOCK_LINE &&
        mu_group_block_at(was, parameter, 0).count != mu_group_block_at(now, parameter, 0).count;
    return recut ? RECUT : CARRIED;
}

static bool leave_unloaded(mu_plan *plan, const mu_state_spec *state, const mu_parameter *parameter,
                           mu_error *error)
{
    char *name = mu_state_tensor_name(state, parameter, error);
    if (!name)
        return false;
    if (!plan->afresh)
        plan->afresh = json_object();
    json_object_set_new(plan->afresh, name, json_true());
    free(name);
    return true;
}

/* Adds each of a parameter's states to the count of its fate. Both groups have one algorithm. */
static bool decide(mu_plan *plan, const mu_parameter *parameter, json_t *saved, const mu_group *now,
                   int64_t counts[][FATES], mu_error *error)
{
    mu_group was;
    bool ok = mu_group_init(&was, saved, error);
    for (int i = 0; ok && i < mu_algorithm_state_count(now->algorithm); i++) {
        const mu_state_spec *state = &now->algorithm->states[i];
        fate outcome = fate_of(state, parameter, &was, now);
        counts[i][outcome]++;
        ok = outcome != RECUT || leave_unloaded(plan, state, parameter, error);
    }
    mu_group_free(&was);
    return ok;
}

static void report(mu_plan *plan, const char *group, const char *state, const int64_t counts[FATES])
{
    if (counts[STARTED])
        mu_plan_note(
            plan, "the group \"%s\" now keeps a %s, which starts at zero for %" PRId64 " tensor%s",
            group, state, counts[STARTED], mu_text_plural(counts[STARTED]));
    if (counts[DROPPED])
        mu_plan_warn(plan,
                     "the group \"%s\" no longer keeps a %s, which is dropped for %" PRId64
                     " tensor%s",
                     group, state, counts[DROPPED], mu_text_plural(counts[DROPPED]));
    if (counts[RECUT])
        mu_plan_warn(plan,
                     "the group \"%s\" cuts %" PRId64
                     " tensor%s into other blocks, whose saved %s is dropped and starts at zero",
                     group, counts[RECUT], mu_text_plural(counts[RECUT]), state);
}

/* `before` and `after` map each parameter's name to its group. */
static bool reconcile_group(mu_reconciliation *r, json_t *group, const json_t *before,
                            const json_t *after, mu_error *error)
{
    const mu_layout *layout = &r->config->layout;
    int64_t counts[MU_MAX_STATES][FATES] = {0};
    mu_group now;
    bool ok = mu_group_init(&now, group, error);
    for (int i = 0; ok && i < layout->parameter_count; i++) {
        const mu_parameter *parameter = &layout->parameters[i];
        json_t *saved = json_object_get(before, parameter->name);
        if (json_object_get(after, parameter->name) == group &&
            mu_group_algorithm(saved) == now.algorithm)
            ok = decide(r->plan, parameter, saved, &now, counts, error);
    }
    for (int i = 0; ok && i < mu_algorithm_state_count(now.algorithm); i++)
        report(r->plan, mu_json_get_text(group, "name"), now.algorithm->states[i].name, counts[i]);
    mu_group_free(&now);
    return ok;
}

/* A parameter has an average while it is trained in a run that keeps them. */
static bool reconcile_averages(mu_reconciliation *r, const json_t *trained, mu_error *error)
{
    const mu_layout *layout = &r->config->layout;
    int64_t started = 0, dropped = 0;
    for (int i = 0; i < layout->parameter_count; i++) {
        const char *parameter = layout->parameters[i].name;
        char *name = mu_average_name(parameter, error);
        if (!name)
            return false;
        bool had = mu_checkpoint_has(r->checkpoint, name, &(mu_shape){0});
        bool has = r->plan->settings.tail_average.steps && json_object_get(trained, parameter);
        started += has && !had;
        dropped += had && !has;
        free(name);
    }
    if (started)
        mu_plan_note(r->plan,
                     "the tail average starts from the present weights for %" PRId64 " tensor%s",
                     started, mu_text_plural(started));
    if (dropped)
        mu_plan_warn(r->plan,
                     "the tail average is dropped for %" PRId64
                     " tensor%s, so validation and export use the latest weights",
                     dropped, mu_text_plural(dropped));
    return true;
}

bool mu_reconcile_states(mu_reconciliation *r, mu_error *error)
{
    json_t *before = mu_groups_by_parameter(r->groups),
           *after = mu_groups_by_parameter(r->plan->groups);
    bool ok = reconcile_averages(r, after, error);
    for (size_t i = 0; ok && i < json_array_size(r->plan->groups); i++)
        ok = reconcile_group(r, json_array_get(r->plan->groups, i), before, after, error);
    json_decref(before);
    json_decref(after);
    return ok;
}
