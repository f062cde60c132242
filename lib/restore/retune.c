#include "restore/retune.h"

#include "base/json.h"

static bool change(mu_plan *plan, json_t *values, const char *prefix, const mu_key *key,
                   json_t *value, mu_error *error)
{
    if (key->rule != MU_RULE_TUNING)
        return mu_fail(
            error, MU_CONFIG,
            "%s%s cannot be changed while the run is live; edit the config%s and restart", prefix,
            key->name, key->rule >= MU_RULE_ALGORITHM ? ", list it in resume.override," : "");
    json_t *canonical = mu_key_canonical(key, prefix, value, error);
    if (!canonical)
        return false;
    json_t *before = json_object_get(values, key->name);
    if (!json_equal(before, canonical)) {
        mu_plan_note(plan, "set %s%s from %s to %s", prefix, key->name, mu_json_show(before).text,
                     mu_json_show(canonical).text);
        mu_plan_change(plan, key->name);
    }
    json_object_set_new(values, key->name, canonical);
    return true;
}

static bool change_group(mu_plan *plan, const mu_config *config, const char *group_name,
                         const mu_key *key, json_t *value, mu_error *error)
{
    for (size_t i = 0; i < json_array_size(plan->groups); i++) {
        json_t *group = json_array_get(plan->groups, i);
        mu_text prefix = mu_text_of("%s.", mu_json_get_text(group, "name"));
        if (mu_group_follows(&config->grouping, group, group_name, key->name) &&
            !change(plan, group, prefix.text, key, value, error))
            return false;
    }
    return true;
}

static bool change_named(mu_plan *plan, const mu_config *config, const char *name, json_t *value,
                         mu_error *error)
{
    mu_suggestion suggestion = {.word = name};
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        if (strcmp(key->name, name) == 0)
            return change(plan, plan->values, "", key, value, error);
        mu_suggestion_consider(&suggestion, key->name);
    }
    for (size_t i = 0; i < json_array_size(plan->groups); i++) {
        const json_t *group = json_array_get(plan->groups, i);
        const char *group_name = mu_json_get_text(group, "name");
        for (const mu_key *key = mu_group_algorithm(group)->keys; key->name; key++) {
            mu_text known = mu_text_of("%s.%s", group_name, key->name);
            if (strcmp(known.text, name) == 0 ||
                strcmp(mu_text_of("optimizer.%s", known.text).text, name) == 0)
                return change_group(plan, config, group_name, key, value, error);
            mu_suggestion_consider(&suggestion, known.text);
        }
    }
    return mu_fail(error, MU_CONFIG, "unknown key \"%s\"%s", name, suggestion.hint.text);
}

bool mu_plan_retuned(mu_plan *plan, const mu_plan *from, const mu_config *config, json_t *changes,
                     mu_error *error)
{
    mu_plan_draft(plan, from->values, from->groups);
    plan->progress = from->progress;
    plan->epoch_size = from->epoch_size;
    plan->base_hash = from->base_hash;
    plan->base_by_libm = from->base_by_libm;
    plan->data = json_incref(from->data);
    const char *name;
    json_t *value;
    json_object_foreach (changes, name, value) {
        if (!change_named(plan, config, name, value, error))
            return false;
    }
    plan->settings = mu_settings_bind(plan->values);
    if (plan->settings.train.epochs != from->settings.train.epochs)
        mu_plan_count_steps(plan);
    if (plan->settings.train.steps < plan->progress.step)
        return mu_fail(error, MU_CONFIG,
                       "train.steps cannot be %" PRId64 ": the run is at step %" PRId64,
                       plan->settings.train.steps, plan->progress.step);
    mu_plan_warn_of_schedule(plan);
    mu_plan_warn_of_short_tail(plan, from->values);
    return mu_settings_check(&plan->settings, error);
}
