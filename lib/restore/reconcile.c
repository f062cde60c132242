#include "restore/reconcile.h"

#include "base/json.h"
#include "restore/reconcile_groups.h"
#include "restore/reconcile_model.h"
#include "restore/reconcile_states.h"

#include <math.h>

#define MAX_COUNT ((int64_t)1 << 60)

/* Reads a count that other writers than muond may leave out. */
static bool optional_count(const json_t *object, const char *key, int64_t *count, mu_error *error)
{
    return !json_object_get(object, key) || mu_json_get_count(object, key, MAX_COUNT, count) ||
           mu_fail(error, MU_DATA, "its \"%s\" is not a count", key);
}

static bool read_progress(const mu_reconciliation *r, mu_progress *progress, mu_error *error)
{
    const json_t *manifest = r->checkpoint->manifest,
                 *scaler = json_object_get(manifest, "loss_scale");
    *progress = (mu_progress){.step = r->checkpoint->step, .updates = r->checkpoint->updates};
    if (!mu_json_get_count(json_object_get(manifest, "data"), "samples", MAX_COUNT,
                           &progress->samples))
        return mu_fail(error, MU_DATA, "it has no valid count of \"samples\" under \"data\"");
    int64_t seq_len = r->config->settings.data.seq_len;
    progress->tokens = mu_min(progress->samples, MAX_COUNT / seq_len) * seq_len;
    progress->scaler.scale = json_number_value(json_object_get(scaler, "scale"));
    if (json_is_object(scaler) &&
        !(progress->scaler.scale > 0 && isnormal((float)progress->scaler.scale)))
        return mu_fail(error, MU_DATA, "its \"loss_scale\" has no valid \"scale\"");
    return optional_count(manifest, "tokens", &progress->tokens, error) &&
           optional_count(manifest, "skipped_in_a_row", &progress->skipped_in_a_row, error) &&
           optional_count(scaler, "clean_steps", &progress->scaler.clean_steps, error) &&
           optional_count(scaler, "hysteresis", &progress->scaler.hysteresis, error);
}

/* How runs behaved whose saved settings are older than these keys. */
static const char legacy_settings[] =
    "{\"train.z_loss\": 0.0, \"optimizer.qk_clip\": 0.0, \"" MU_MATRICES "\": \"muon\", "
    "\"schedule.warmup_kind\": \"linear\", \"optimizer.tail_average_steps\": 0}";

/* The saved settings that this release knows, canonical, as a new object. */
static json_t *read_settings(mu_reconciliation *r, mu_error *error)
{
    json_t *given = json_object_get(r->checkpoint->manifest, "settings"), *saved = json_object();
    if (!given)
        mu_plan_warn(r->plan, "the checkpoint has no \"settings\", so the schedule, the batch and "
                              "the sample order are the config's");
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        json_t *value = json_object_get(given, key->name);
        if (value &&
            json_object_set_new(saved, key->name,
                                mu_key_canonical(key, "its settings' ", value, error)) != 0) {
            error->code = MU_DATA;
            json_decref(saved);
            return NULL;
        }
    }
    if (given)
        json_object_update_missing_new(saved, mu_json_from(legacy_settings));
    json_object_update_missing_new(saved, json_pack("{s[]}", "train.freeze"));
    return saved;
}

static void read_earlier_config(mu_reconciliation *r)
{
    json_t *given = json_object_get(r->checkpoint->manifest, "config");
    mu_error error;
    if (!json_is_object(given) ||
        mu_config_parse_earlier(&r->earlier, given, &r->config->layout, &error))
        return;
    mu_plan_warn(
        r->plan,
        "the config that the checkpoint recalls is unreadable, so no key counts as edited: %s",
        error.text);
    mu_config_free(&r->earlier);
}

/* "data" overrides every key that decides the samples, `seed` among them. */
static bool accept_other_data(mu_reconciliation *r, const mu_key *key, const char *difference,
                              mu_error *error)
{
    json_t *earlier = json_object_get(r->earlier.values, key->name);
    bool edited = earlier && !json_equal(earlier, json_object_get(r->config->values, key->name));
    if (!mu_override_acts(r, key->name, edited) && !mu_override_acts(r, "data", edited)) {
        const json_t *spent = r->earlier.settings.resume.override;
        const char *entry = mu_json_lists(spent, "data") ? key->name : "data";
        if (mu_json_lists(spent, entry))
            return mu_fail(error, MU_CONFIG,
                           "%s, and resume.override has acted already; to go on with other data, "
                           "give it another path",
                           difference);
        return mu_fail(
            error, MU_CONFIG,
            "%s; to go on with other data, from its beginning, add \"%s\" to resume.override",
            difference, entry);
    }
    mu_plan_change(r->plan, NULL);
    r->edit = mu_text_of("%s", key->name);
    return true;
}

/* Takes over the record that the data goes on from. Without one, it starts at its beginning. */
static void move_in_data(mu_reconciliation *r, json_t *record, const char *difference)
{
    mu_plan *plan = r->plan;
    json_decref(plan->data);
    plan->data = record;
    plan->progress.samples = mu_json_get_integer(record, "samples");
    if (!record)
        mu_plan_warn(plan, "%s; as resume.override asks, the data starts at its beginning",
                     difference);
    else
        mu_plan_note(plan,
                     "%s; as resume.data_position asks, the data goes on at sample %" PRId64 "%s",
                     difference, plan->progress.samples,
                     r->config->settings.data.shuffle
                         ? " of a new shuffle, so some tokens of this epoch come again"
                         : "");
}

static bool reconcile_data(mu_reconciliation *r, const json_t *saved, const mu_data *data,
                           mu_error *error)
{
    mu_data_match match;
    r->plan->data = json_incref(json_object_get(r->checkpoint->manifest, "data"));
    mu_path changed = {""};
    if (!mu_data_compare(data, r->plan->data, &match, error) ||
        (match != MU_DATA_UNNAMED &&
         !mu_data_find_changes(data, json_object_get(r->checkpoint->manifest, "data_files"),
                               &changed, error)))
        return false;
    if (changed.text[0]) {
        match = MU_DATA_OTHER;
        changed = mu_path_of(" (changed: %s)", changed.text);
    }
    if (match == MU_DATA_UNNAMED)
        mu_plan_note(r->plan, "the checkpoint names no data, and adopts the config's");
    if (match == MU_DATA_REWEIGHTED) {
        mu_plan_note(r->plan, "the weights of data.train change; each source keeps its place");
        mu_plan_change(r->plan, NULL);
    }
    /* The files are compared by their content, and the other keys by their values. */
    const mu_key *files = mu_keys_find(mu_setting_keys, "data.train");
    if (match == MU_DATA_OTHER) {
        mu_path difference =
            mu_path_of("data.train holds other tokens than the run was trained on%s", changed.text);
        if (!accept_other_data(r, files, difference.text, error))
            return false;
        move_in_data(r, NULL, difference.text);
    }
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        json_t *was = json_object_get(saved, key->name),
               *now = json_object_get(r->config->values, key->name);
        if (key->rule != MU_RULE_DATA || key == files || !was || json_equal(was, now))
            continue;
        mu_text difference = mu_text_of("%s is %s in the checkpoint and %s in the config",
                                        key->name, mu_json_show(was).text, mu_json_show(now).text);
        if (!accept_other_data(r, key, difference.text, error))
            return false;
        bool goes_on = r->plan->data && strcmp(key->name, "data.seq_len") == 0 &&
                       r->config->settings.resume.data_position == MU_CONTINUE_DATA;
        move_in_data(r,
                     goes_on ? mu_data_rescale(data, r->plan->data, json_integer_value(was)) : NULL,
                     difference.text);
    }
    return true;
}

typedef enum { KEEPS_BITS, CHANGES_BITS } effect;

static void note_change(mu_plan *plan, const char *name, const json_t *was, const json_t *now,
                        effect on_bits)
{
    if (!was || !now || json_equal(was, now))
        return;
    mu_plan_note(plan, "%s changes from %s to %s", name, mu_json_show(was).text,
                 mu_json_show(now).text);
    plan->bits_differ |= on_bits == CHANGES_BITS;
}

/* A checkpoint that names its build, but no arithmetic, is older than the first version of that. */
static void note_arithmetic(mu_plan *plan, const json_t *manifest, const mu_situation *situation)
{
    const json_t *was = json_object_get(manifest, "arithmetic");
    json_t *now = json_string(mu_plan_arithmetic(plan, situation).text);
    note_change(plan, "the arithmetic", was, now, CHANGES_BITS);
    if (!was && json_object_get(manifest, "build")) {
        mu_plan_note(plan, "the arithmetic changes from one without a version to %s",
                     mu_json_show(now).text);
        plan->bits_differ = true;
    }
    json_decref(now);
}

/* The differences in which the config and the situation simply win. */
static void note_changes(mu_reconciliation *r, const json_t *saved, const mu_situation *situation)
{
    json_t *now = json_pack("{sI ss* ss*}", "world_size", (json_int_t)situation->world_size,
                            "device", situation->device, "build", situation->build);
    const json_t *manifest = r->checkpoint->manifest, *device = json_object_get(manifest, "device");
    note_change(r->plan, "the rank count", json_object_get(manifest, "world_size"),
                json_object_get(now, "world_size"), KEEPS_BITS);
    note_change(r->plan, "the kind of device", device, json_object_get(now, "device"),
                mu_same_device_class(json_string_value(device), situation->device) ? KEEPS_BITS
                                                                                   : CHANGES_BITS);
    note_change(r->plan, "the build", json_object_get(manifest, "build"),
                json_object_get(now, "build"), KEEPS_BITS);
    json_decref(now);
    if (situation->device)
        note_arithmetic(r->plan, manifest, situation);
    if (!json_object_get(saved, "train.dtype") || !json_object_get(manifest, "build") ||
        !json_object_get(manifest, "device"))
        r->plan->unknown = "the settings, build and device that the checkpoint does not record";
    else if (!situation->device)
        r->plan->unknown = "the arithmetic and the kind of device";
    for (const mu_key *key = mu_setting_keys; key->name; key++) {
        bool names_a_place = key->type == MU_KEY_TEXT || key->type == MU_KEY_TEXTS;
        if (key->rule == MU_RULE_BITS || (key->rule == MU_RULE_CONFIG && !names_a_place))
            note_change(r->plan, key->name, json_object_get(saved, key->name),
                        json_object_get(r->plan->values, key->name),
                        key->rule == MU_RULE_BITS ? CHANGES_BITS : KEEPS_BITS);
    }
}

static void note_learning_rate(mu_reconciliation *r, json_t *saved)
{
    mu_plan before = {.values = json_copy(r->plan->values),
                      .groups = json_object_get(r->checkpoint->manifest, "groups"),
                      .progress = r->plan->progress};
    json_object_update(before.values, saved);
    before.settings = mu_settings_bind(before.values);
    mu_plan_note(r->plan, "the learning rate was %g and is %g", mu_plan_learning_rate(&before),
                 mu_plan_learning_rate(r->plan));
    json_decref(before.values);
}

/* The steps that `train.epochs` came to stay as saved, until what they were counted from changes.
 */
static void recount_steps(mu_reconciliation *r, const json_t *saved)
{
    mu_plan *plan = r->plan;
    if (plan->settings.train.epochs == 0)
        return;
    if (plan->settings.train.steps &&
        plan->settings.train.epochs == json_number_value(json_object_get(saved, "train.epochs")) &&
        plan->settings.train.batch_size == mu_json_get_integer(saved, "train.batch_size") &&
        plan->data == json_object_get(r->checkpoint->manifest, "data"))
        return;
    mu_plan_count_steps(plan);
    mu_plan_change(plan, "train.steps");
}

static bool check_steps_left(const mu_reconciliation *r, const json_t *saved, mu_error *error)
{
    int64_t step = r->plan->progress.step, steps = r->plan->settings.train.steps;
    if (step > steps)
        return mu_fail(error, MU_CONFIG,
                       "it is at step %" PRId64 ", beyond train.steps (%" PRId64 ")", step, steps);
    /* The keys for validation and saves still have an effect during the last validation. */
    bool validating = json_is_object(json_object_get(r->checkpoint->manifest, "validation"));
    /* Without its average, even a finished run has another model. */
    bool drops_average = mu_json_get_integer(saved, "optimizer.tail_average_steps") &&
                         !r->plan->settings.tail_average.steps;
    if (step == steps && step == mu_json_get_integer(saved, "train.steps") && r->edit.text[0] &&
        (r->plan->changes_training || !validating) && !drops_average)
        return mu_fail(error, MU_CONFIG,
                       "the run finished at step %" PRId64
                       ", so the change of %s would do nothing; raise %s, or use another run_dir",
                       step, r->edit.text,
                       r->plan->settings.train.epochs > 0 ? "train.epochs" : "train.steps");
    return true;
}

static bool reconcile(mu_reconciliation *r, const mu_data *data, const mu_situation *situation,
                      mu_error *error)
{
    json_t *saved = NULL;
    bool ok = mu_reconcile_model(r, error) && read_progress(r, &r->plan->progress, error) &&
              (saved = read_settings(r, error));
    if (ok) {
        read_earlier_config(r);
        json_t *configured = json_copy(r->config->values);
        if (!r->config->settings.train.steps)
            json_object_del(configured, "train.steps"); /* a config with epochs asks for none */
        json_object_del(configured, MU_MATRICES);
        mu_reconcile_keys(r, &(mu_key_values){.keys = mu_setting_keys,
                                              .prefix = "",
                                              .saved = saved,
                                              .earlier = r->earlier.values,
                                              .configured = configured,
                                              .result = r->plan->values});
        json_decref(configured);
        ok = mu_reconcile_groups(r, saved, error) && reconcile_data(r, saved, data, error);
    }
    if (ok) {
        mu_plan_settle(r->plan, r->config, situation);
        r->plan->epoch_size = mu_data_size(data);
        recount_steps(r, saved);
        note_changes(r, saved, situation);
        note_learning_rate(r, saved);
        mu_plan_warn_of_short_tail(r->plan, saved);
        ok = mu_reconcile_states(r, error) && mu_settings_check(&r->plan->settings, error) &&
             (situation->only_evaluates || check_steps_left(r, saved, error));
    }
    json_decref(saved);
    return ok;
}

bool mu_reconcile(mu_plan *plan, const mu_checkpoint *checkpoint, const mu_config *config,
                  const mu_data *data, const mu_situation *situation, mu_error *error)
{
    mu_reconciliation r = {.plan = plan, .checkpoint = checkpoint, .config = config};
    mu_plan_draft(plan, config->values, config->groups);
    if (checkpoint->edited)
        mu_plan_warn(plan, "%s has no " MU_MANIFEST_HASH ", so its manifest is taken unchecked",
                     checkpoint->path.text);
    bool ok = reconcile(&r, data, situation, error);
    mu_config_free(&r.earlier);
    json_decref(r.groups);
    return ok || mu_fail_within(error, "cannot resume from %s", checkpoint->path.text);
}

bool mu_reconcile_converts(const mu_plan *plan, const mu_checkpoint *checkpoint, mu_dtype *saved)
{
    const char *name;
    json_t *entry;
    json_object_foreach (json_object_get(checkpoint->manifest, "tensors"), name, entry) {
        if (mu_tensor_is_momentum(name) &&
            mu_dtype_from_tag(mu_json_get_text(entry, "dtype"), saved) &&
            *saved != plan->settings.momentum_dtype)
            return true;
    }
    return false;
}

bool mu_reconcile_conversion(mu_plan *plan, const mu_checkpoint *checkpoint,
                             const mu_conversion *conversion, mu_error *error)
{
    mu_dtype saved;
    if (mu_reconcile_converts(plan, checkpoint, &saved)) {
        const char *from = mu_dtype_name(saved), *to = mu_dtype_name(plan->settings.momentum_dtype);
        if (conversion->overflowed)
            return mu_fail(error, MU_CONFIG,
                           "cannot resume from %s: %" PRId64
                           " of its %s momentum values would become infinite in %s; choose another "
                           "optimizer.momentum_dtype",
                           checkpoint->path.text, conversion->overflowed, from, to);
        if (conversion->changed)
            mu_plan_warn(
                plan,
                "the momentum is converted from %s to %s with rounding: the relative error is "
                "%.2g, and %" PRId64 " of %" PRId64 " values became zero",
                from, to,
                sqrt(mu_sum_value(&conversion->error_squares) / mu_sum_value(&conversion->squares)),
                conversion->zeroed, conversion->values);
        else
            mu_plan_note(plan, "the momentum is converted from %s to %s exactly", from, to);
        plan->bits_differ |= conversion->changed > 0;
    }
    if (plan->bits_differ)
        mu_plan_warn(plan, "from here on, the bits will differ from those of an uninterrupted run; "
                           "the checkpoint is pinned, unless it is another run's");
    else if (!plan->needs_commit && plan->unknown)
        mu_plan_note(plan, "whether the bits stay the same depends on %s", plan->unknown);
    else if (!plan->needs_commit)
        mu_plan_note(plan, "the run continues on the same bits");
    return true;
}
