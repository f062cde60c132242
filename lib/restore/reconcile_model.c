#include "restore/reconcile_model.h"

#include "base/json.h"
#include "config/freeze.h"
#include "config/override.h"

#define START_ANEW "export the checkpoint with muonctl export, and start a new run from that folder"

/* A key that does not apply to a model is absent from its values. */
static mu_text show(const json_t *value)
{
    return value ? mu_json_show(value) : mu_text_of("unset");
}

static void adjust(mu_reconciliation *r, const char *key, const json_t *was, const json_t *now)
{
    mu_plan_note(r->plan, "model.%s changes from %s to %s, as resume.override asks", key,
                 show(was).text, show(now).text);
    mu_plan_change(r->plan, NULL);
    r->edit = mu_text_of("model.%s", key);
}

static bool check_keys(mu_reconciliation *r, json_t *saved, mu_error *error)
{
    const mu_config *config = r->config;
    const mu_model *model = config->model;
    json_t *canonical = model->canonical(saved, error);
    if (!canonical) {
        error->code = MU_DATA;
        return mu_fail_within(error, "the saved model");
    }
    json_t *keys = json_copy(canonical), *value;
    json_object_update(keys, config->model_values);
    if (model->initializer_key)
        json_object_del(keys, model->initializer_key);
    const char *key;
    mu_error differences = {0};
    bool adjustable = true;
    json_object_foreach (keys, key, value) {
        const json_t *was = json_object_get(canonical, key),
                     *now = json_object_get(config->model_values, key);
        if (json_equal(was, now))
            continue;
        if (mu_overrides_adjust(config->settings.resume.override, model, key)) {
            adjust(r, key, was, now);
            continue;
        }
        adjustable &= mu_model_key_is_adjustable(model, key);
        mu_error_set(&differences, MU_CONFIG, "%s; model.%s is %s there and %s in the config",
                     differences.text, key, show(was).text, show(now).text);
    }
    json_decref(keys);
    json_decref(canonical);
    if (differences.code == MU_OK)
        return true;
    mu_text remedy =
        adjustable ? mu_text_of("; to go on with the config's, add \"%s\" to resume.override, and "
                                "to keep the checkpoint's, write those into model",
                                model->adjustable.names[0])
                   : (mu_text){""};
    return mu_fail(error, MU_CONFIG, "it holds another model%s%s", differences.text, remedy.text);
}

/* Other globs are fine, if they choose the same matrices. */
static bool check_targets(const mu_lora *saved, const mu_layout *layout, mu_error *error)
{
    for (int i = 0; i < layout->parameter_count; i++) {
        const mu_parameter *parameter = &layout->parameters[i];
        bool had = parameter->role == MU_ROLE_MATRIX && mu_globs_match(saved->targets, parameter);
        if (had != (parameter->lora_a > 0))
            return mu_fail(error, MU_CONFIG,
                           "lora.targets cannot change, and %s has an adapter only in the %s; to "
                           "train others, " START_ANEW,
                           parameter->name, had ? "checkpoint" : "config");
    }
    return true;
}

static bool check_lora(const mu_lora *saved, const mu_config *config, mu_error *error)
{
    const mu_lora *asked = &config->settings.lora;
    if (!saved->rank && asked->rank)
        return mu_fail(error, MU_CONFIG,
                       "it holds a whole model, and the config sets lora; to train adapters for "
                       "it, " START_ANEW);
    if (saved->rank && !asked->rank)
        return mu_fail(error, MU_CONFIG,
                       "it holds only adapters, and the config sets no lora; to train the whole "
                       "model, " START_ANEW);
    if (saved->rank != asked->rank || saved->alpha != asked->alpha)
        return mu_fail(error, MU_CONFIG,
                       "lora.rank and lora.alpha are %" PRId64 " and %g there, and %" PRId64
                       " and %g in the config; to change them, " START_ANEW,
                       saved->rank, saved->alpha, asked->rank, asked->alpha);
    return !saved->rank || check_targets(saved, &config->layout, error);
}

static bool check_tensor(const mu_checkpoint *checkpoint, const mu_parameter *parameter,
                         mu_code fault, mu_error *error)
{
    mu_shape shape;
    if (!mu_checkpoint_has(checkpoint, parameter->name, &shape))
        return mu_fail(error, fault, "it lacks the model's %s", parameter->name);
    if (shape.rows != parameter->rows || shape.columns != parameter->columns)
        return mu_fail(
            error, fault,
            "its %s is %" PRId64 " x %" PRId64 ", and the model's is %" PRId64 " x %" PRId64,
            parameter->name, shape.rows, shape.columns, parameter->rows, parameter->columns);
    return shape.dtype == MU_FP32 ||
           mu_fail(error, MU_DATA, "its %s is in %s; master weights are fp32", parameter->name,
                   mu_dtype_name(shape.dtype));
}

bool mu_reconcile_model(mu_reconciliation *r, mu_error *error)
{
    const mu_layout *layout = &r->config->layout;
    json_t *model = json_object_get(r->checkpoint->manifest, "model");
    mu_lora lora;
    if ((json_is_object(model) && !check_keys(r, model, error)) ||
        !mu_lora_read(&lora, &r->plan->base_hash, r->checkpoint->manifest, error) ||
        !check_lora(&lora, r->config, error))
        return false;
    r->plan->base_by_libm = mu_base_is_by_libm(r->checkpoint->manifest);
    /* If the models' keys agree, the fault is the checkpoint's. */
    mu_code fault = json_is_object(model) ? MU_DATA : MU_CONFIG;
    for (int i = 0; i < layout->parameter_count; i++) {
        if (layout->parameters[i].status != MU_BASE &&
            !check_tensor(r->checkpoint, &layout->parameters[i], fault, error))
            return false;
    }
    for (int i = 0; i < layout->buffer_count; i++) {
        mu_parameter form = mu_model_buffer_form(&layout->buffers[i]);
        if (!check_tensor(r->checkpoint, &form, fault, error))
            return false;
    }
    return true;
}
