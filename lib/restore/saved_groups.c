#include "restore/saved_groups.h"

#include "base/json.h"
#include "checkpoint/average.h"
#include "config/freeze.h"

static bool is_default(const mu_key *key, const json_t *value)
{
    json_t *text = mu_json_from(key->fallback),
           *fallback = mu_key_canonical(key, "", text, &(mu_error){0});
    bool equal = json_equal(value, fallback);
    json_decref(fallback);
    json_decref(text);
    return equal;
}

static bool fill_key(mu_reconciliation *r, json_t *saved, const mu_key *key, json_t *group,
                     mu_error *error)
{
    const char *name = mu_json_get_text(group, "name");
    json_t *value = json_object_get(saved, key->name);
    if (value && !json_is_null(value))
        return json_object_set_new(group, key->name, mu_key_canonical(key, "", value, error)) == 0;
    if (!(value = mu_algorithm_legacy_default(mu_group_algorithm(group), key->name,
                                              r->checkpoint->world_size)))
        return mu_fail(error, MU_DATA,
                       "it lacks the key \"%s\", and no legacy default says what the run used",
                       key->name);
    /* A key that is still off by default brings no surprise. */
    if (!is_default(key, value))
        mu_plan_warn(r->plan,
                     "the saved group \"%s\" has no \"%s\"; it gets the legacy default %s, which "
                     "such runs behaved as",
                     name, key->name, mu_json_show(value).text);
    json_object_set_new(group, key->name, value);
    return true;
}

static bool fill_group(mu_reconciliation *r, json_t *saved, json_t *group, mu_error *error)
{
    static const char *const identity[] = {"name", "optimizer", "params", "updates", NULL};
    static const mu_key params_key = {"params", MU_KEY_TEXTS};
    const mu_algorithm *algorithm = mu_group_algorithm(saved);
    int64_t updates;
    if (!algorithm)
        return mu_fail(error, MU_DATA, "its \"optimizer\" is %s, not %s",
                       mu_json_show(json_object_get(saved, "optimizer")).text,
                       mu_algorithm_names().text);
    if (!mu_json_get_count(saved, "updates", MU_MAX_STEPS, &updates))
        return mu_fail(error, MU_DATA, "it has no valid \"updates\"");
    json_object_set_new(group, "optimizer", json_string(algorithm->name));
    if (json_object_set_new(
            group, "params",
            mu_key_canonical(&params_key, "", json_object_get(saved, "params"), error)) != 0 ||
        !mu_keys_refuse_unknown(algorithm->keys, identity, "", saved, error))
        return false;
    json_object_set_new(group, "updates", json_integer(updates));
    for (const mu_key *key = algorithm->keys; key->name; key++) {
        if (!fill_key(r, saved, key, group, error))
            return false;
    }
    return true;
}

static bool read_groups(mu_reconciliation *r, json_t *groups, mu_error *error)
{
    json_t *list = json_object_get(r->checkpoint->manifest, "groups");
    if (json_array_size(list) == 0 || json_array_size(list) > MU_MAX_GROUPS)
        return mu_fail(error, MU_DATA, "the manifest must list from 1 to %d \"groups\"",
                       MU_MAX_GROUPS);
    for (size_t i = 0; i < json_array_size(list); i++) {
        json_t *saved = json_array_get(list, i);
        const char *name = mu_json_get_text(saved, "name");
        if (!name[0] || mu_groups_find(groups, name))
            return mu_fail(error, MU_DATA, "the saved group %zu has no \"name\" of its own", i);
        json_array_append_new(groups, json_pack("{ss}", "name", name));
        if (!fill_group(r, saved, json_array_get(groups, i), error))
            return mu_fail_within(error, "the saved group \"%s\"", name);
    }
    return true;
}

/* Whether the checkpoint has neither a group nor any state of the algorithm. */
static bool is_unsaved(const mu_algorithm *algorithm, const mu_checkpoint *checkpoint,
                       const json_t *groups)
{
    for (size_t i = 0; i < json_array_size(groups); i++) {
        if (mu_group_algorithm(json_array_get(groups, i)) == algorithm)
            return false;
    }
    const char *name;
    json_t *entry;
    json_object_foreach (json_object_get(checkpoint->manifest, "tensors"), name, entry) {
        if (mu_algorithm_state_in(algorithm, name))
            return false;
    }
    return true;
}

/* The parameters that the saved groups leave out join the config's groups of the algorithm. */
static void start_afresh(mu_reconciliation *r, const mu_algorithm *algorithm, const json_t *freeze,
                         json_t *groups)
{
    json_t *taken = mu_groups_by_parameter(groups), *trained = json_deep_copy(r->config->groups);
    mu_freeze_groups(freeze, &r->config->layout, trained);
    int64_t count = 0;
    for (size_t i = 0; i < json_array_size(trained); i++) {
        json_t *configured = json_array_get(trained, i),
               *params = json_object_get(configured, "params");
        if (mu_group_algorithm(configured) != algorithm ||
            mu_groups_find(groups, mu_json_get_text(configured, "name")))
            continue;
        json_t *group = json_copy(configured), *left = json_array();
        for (size_t n = 0; n < json_array_size(params); n++) {
            if (!json_object_get(taken, json_string_value(json_array_get(params, n))))
                json_array_append(left, json_array_get(params, n));
        }
        count += (int64_t)json_array_size(left);
        json_object_set_new(group, "params", left);
        json_array_append_new(groups, group);
    }
    json_decref(trained);
    json_decref(taken);
    mu_plan_warn(r->plan,
                 "the checkpoint has no %s state: %s starts afresh from the config for %" PRId64
                 " tensor%s, so this resume is not bit-exact",
                 algorithm->title, algorithm->title, count, mu_text_plural(count));
    r->plan->bits_differ = true;
    mu_plan_change(r->plan, NULL);
}

/* Checks one tensor of a parameter's state, and removes it from `unclaimed`. */
static bool claim_state(const mu_checkpoint *checkpoint, const mu_parameter *parameter,
                        const json_t *group, const mu_state_spec *state,
                        mu_state_dimensions expected, json_t *unclaimed, mu_error *error)
{
    char *name = mu_state_tensor_name(state, parameter, error);
    if (!name)
        return false;
    mu_shape shape;
    bool ok = mu_checkpoint_has(checkpoint, name, &shape) ||
              mu_fail(error, MU_DATA, "the checkpoint lacks %s, which the group \"%s\" needs", name,
                      mu_json_get_text(group, "name"));
    if (ok && (shape.rows != expected.rows || shape.columns != expected.columns ||
               shape.dtype != mu_state_spec_dtype(state, shape.dtype)))
        ok = mu_fail(error, MU_DATA, "the saved %s does not match its parameter's shape and dtype",
                     name);
    json_object_del(unclaimed, name);
    free(name);
    return ok;
}

/* Removes the parameter's state from `unclaimed`. `fresh` lists the algorithms that have none. */
static bool claim_tensors(const mu_reconciliation *r, const mu_parameter *parameter, json_t *group,
                          const json_t *fresh, json_t *unclaimed, mu_error *error)
{
    if (!group)
        return mu_fail(error, MU_DATA, "no saved group has the parameter %s", parameter->name);
    const mu_algorithm *algorithm = mu_group_algorithm(group);
    if (!mu_algorithm_accepts(algorithm, parameter))
        return mu_fail(error, MU_DATA, "the saved group \"%s\" gives %s the %s %s",
                       mu_json_get_text(group, "name"), algorithm->title,
                       mu_parameter_is_vector(parameter) ? "vector" : "matrix", parameter->name);
    int count = mu_json_lists(fresh, algorithm->name) ? 0 : mu_algorithm_state_count(algorithm);
    mu_group bound;
    bool ok = mu_group_init(&bound, group, error);
    for (int i = 0; ok && i < count; i++) {
        const mu_state_spec *state = &algorithm->states[i];
        ok = !mu_group_keeps(&bound, state) ||
             claim_state(r->checkpoint, parameter, group, state,
                         mu_group_state_dimensions(&bound, state, parameter), unclaimed, error);
    }
    mu_group_free(&bound);
    return ok;
}

static bool claim_average(const mu_checkpoint *checkpoint, const mu_parameter *parameter,
                          json_t *unclaimed, mu_error *error)
{
    char *name = mu_average_name(parameter->name, error);
    bool ok = name && mu_checkpoint_check_average(checkpoint, name, parameter->rows,
                                                  parameter->columns, error);
    if (ok)
        json_object_del(unclaimed, name);
    free(name);
    return ok;
}

static bool check_members(const mu_reconciliation *r, const json_t *groups, const json_t *settings,
                          const json_t *fresh, mu_error *error)
{
    const json_t *freeze = json_object_get(settings, "train.freeze");
    bool averaged = mu_json_get_integer(settings, "optimizer.tail_average_steps") > 0;
    const mu_layout *layout = &r->config->layout;
    json_t *map = mu_groups_by_parameter(groups),
           *unclaimed = json_copy(json_object_get(r->checkpoint->manifest, "tensors"));
    bool ok = true;
    int trained = 0;
    for (int i = 0; i < layout->buffer_count; i++)
        json_object_del(unclaimed, layout->buffers[i].saved_name);
    for (int i = 0; ok && i < layout->parameter_count; i++) {
        const mu_parameter *parameter = &layout->parameters[i];
        if (parameter->status == MU_BASE)
            continue;
        json_object_del(unclaimed, parameter->name);
        if (mu_globs_match(freeze, parameter))
            continue;
        trained++;
        ok = claim_tensors(r, parameter, json_object_get(map, parameter->name), fresh, unclaimed,
                           error) &&
             (!averaged || claim_average(r->checkpoint, parameter, unclaimed, error));
    }
    ok = ok && (trained > 0 || mu_fail(error, MU_DATA, "its train.freeze leaves nothing to train"));
    if (ok && json_object_size(unclaimed) > 0)
        ok = mu_fail(error, MU_DATA,
                     "the checkpoint has the tensor %s, which no parameter or group accounts for",
                     json_object_iter_key(json_object_iter(unclaimed)));
    size_t listed = 0;
    for (size_t i = 0; i < json_array_size(groups); i++)
        listed += json_array_size(json_object_get(json_array_get(groups, i), "params"));
    if (ok && listed != (size_t)trained)
        ok = mu_fail(error, MU_DATA, "the saved groups list %zu tensors, and the model has %d",
                     listed, trained);
    json_decref(unclaimed);
    json_decref(map);
    return ok;
}

json_t *mu_saved_groups(mu_reconciliation *r, const json_t *settings, mu_error *error)
{
    json_t *groups = json_array(), *fresh = json_array();
    bool ok = read_groups(r, groups, error);
    for (const mu_algorithm *const *row = mu_algorithms; ok && *row; row++) {
        if ((*row)->may_be_unsaved && is_unsaved(*row, r->checkpoint, groups)) {
            start_afresh(r, *row, json_object_get(settings, "train.freeze"), groups);
            json_array_append_new(fresh, json_string((*row)->name));
        }
    }
    ok = ok && check_members(r, groups, settings, fresh, error);
    json_decref(fresh);
    if (ok)
        return groups;
    error->code = MU_DATA;
    json_decref(groups);
    return NULL;
}
