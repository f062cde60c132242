#include "restore/plan.h"

#include "base/c_locale.h"
#include "base/elementary.h"
#include "base/json.h"
#include "config/freeze.h"

#include <math.h>
#include <stdarg.h>

void mu_plan_draft(mu_plan *plan, json_t *values, json_t *groups)
{
    *plan = (mu_plan){
        .values = json_copy(values), .groups = json_deep_copy(groups), .notes = json_array()};
}

void mu_plan_free(mu_plan *plan)
{
    json_decref(plan->values);
    json_decref(plan->groups);
    json_decref(plan->data);
    json_decref(plan->afresh);
    json_decref(plan->notes);
    *plan = (mu_plan){0};
}

static int64_t default_sum_group(const mu_settings *settings, mu_size full)
{
    if (settings->train.zero_stage == 1)
        return mu_divide_up(mu_settings_micro_batches(settings), full.world_size);
    return full.nodes > 1 ? mu_divide_up(full.world_size, full.nodes) : 1;
}

void mu_plan_settle(mu_plan *plan, const mu_config *config, const mu_situation *situation)
{
    const char *name;
    json_t *recorded;
    json_object_foreach (situation->defaults, name, recorded) {
        if (mu_setting_is_open(json_object_get(plan->values, name)))
            json_object_set(plan->values, name, recorded);
    }
    mu_settings open = mu_settings_bind(plan->values);
    if (open.train.dtype == MU_AUTO_DTYPE)
        open.train.dtype = situation->on_gpu ? MU_BF16 : MU_FP32;
    if (open.momentum_dtype == MU_AUTO_DTYPE)
        open.momentum_dtype = open.train.dtype == MU_BF16 ? MU_BF16 : MU_FP32;
    if (!open.train.sum_group)
        open.train.sum_group = default_sum_group(&open, situation->full);
    if (config->model->settle)
        json_object_update_new(
            plan->values, config->model->settle(config->model_values, &open, situation->on_gpu));
    json_object_update_new(plan->values,
                           json_pack("{ss ss sI}", "train.dtype", mu_dtype_name(open.train.dtype),
                                     "optimizer.momentum_dtype", mu_dtype_name(open.momentum_dtype),
                                     "train.sum_group", (json_int_t)open.train.sum_group));
    plan->settings = mu_settings_bind(plan->values);
    for (size_t i = 0; i < json_array_size(plan->groups); i++)
        mu_group_settle(json_array_get(plan->groups, i), situation->full.world_size);
    if (open.train.dtype == MU_FP16 && plan->progress.scaler.scale == 0)
        plan->progress.scaler = mu_scaler_start(&open.loss_scale);
}

void mu_plan_fresh(mu_plan *plan, const mu_config *config, const mu_situation *situation)
{
    mu_plan_draft(plan, config->values, config->groups);
    mu_freeze_groups(config->settings.train.freeze, &config->layout, plan->groups);
    mu_plan_settle(plan, config, situation);
}

void mu_plan_count_steps(mu_plan *plan)
{
    const mu_settings *settings = &plan->settings;
    if (settings->train.epochs == 0)
        return;
    double samples = fmax(round(settings->train.epochs * (double)plan->epoch_size), 1);
    double left = fmax(samples - (double)plan->progress.samples, 0);
    double steps = (double)plan->progress.step + ceil(left / (double)settings->train.batch_size);
    plan->settings.train.steps = (int64_t)fmin(fmax(steps, 1), MU_MAX_TRAIN_STEPS);
    json_object_set_new(plan->values, "train.steps", json_integer(settings->train.steps));
    mu_plan_note(plan, "train.epochs is %g, so the run ends at step %" PRId64,
                 settings->train.epochs, settings->train.steps);
}

void mu_plan_change(mu_plan *plan, const char *name)
{
    plan->needs_commit = true;
    plan->changes_training |= !name || mu_setting_affects_training(name);
}

__attribute__((format(printf, 3, 0))) static void add_note(mu_plan *plan, const char *level,
                                                           const char *format, va_list arguments)
{
    MU_USE_C_LOCALE();
    char text[2048];
    vsnprintf(text, sizeof text, format, arguments);
    json_array_append_new(plan->notes,
                          json_pack("{ss so}", "level", level, "text", mu_json_text(text)));
}

void mu_plan_note(mu_plan *plan, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_note(plan, "info", format, arguments);
    va_end(arguments);
}

void mu_plan_warn(mu_plan *plan, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    add_note(plan, "warning", format, arguments);
    va_end(arguments);
}

void mu_plan_warn_of_schedule(mu_plan *plan)
{
    const mu_schedule *schedule = &plan->settings.schedule;
    int64_t steps = plan->settings.train.steps;
    if (schedule->kind == MU_WSD && schedule->warmup_steps > steps - schedule->decay_steps)
        mu_plan_warn(plan,
                     "schedule.warmup_steps (%" PRId64 ") and schedule.decay_steps (%" PRId64
                     ") are together more than train.steps (%" PRId64
                     "), so the rate drops at the end of the warm-up, into a decay that has begun",
                     schedule->warmup_steps, schedule->decay_steps, steps);
    if (MU_TAIL_LENGTH * plan->settings.tail_average.steps > steps)
        mu_plan_warn(plan,
                     "optimizer.tail_average_steps (%" PRId64 ") is more than 1/%d of train.steps "
                     "(%" PRId64 "), so the run's first weights stay in the model that it "
                     "validates and exports; 1/20 is usual",
                     plan->settings.tail_average.steps, MU_TAIL_LENGTH, steps);
}

void mu_plan_warn_of_short_tail(mu_plan *plan, const json_t *before)
{
    const double tolerated = 0.05;
    const mu_tail_average *average = &plan->settings.tail_average;
    int64_t steps = plan->settings.train.steps, left = steps - plan->progress.step;
    if (!average->steps || left <= 0 ||
        (steps == mu_json_get_integer(before, "train.steps") &&
         average->steps == mu_json_get_integer(before, "optimizer.tail_average_steps")))
        return;
    double stale = average->share * mu_pow(1 - 1 / (double)average->steps, (double)left);
    if (stale > tolerated)
        mu_plan_warn(plan,
                     "the run has %" PRId64 " step%s left, and optimizer.tail_average_steps is "
                     "%" PRId64 ", so its weights up to step %" PRId64 " make up %.0f%% of the "
                     "model that it ends with; to avoid that, lower the key to %" PRId64
                     " and list it in resume.override",
                     left, mu_text_plural(left), average->steps, plan->progress.step, 100 * stale,
                     left / MU_TAIL_LENGTH);
}

double mu_plan_learning_rate(const mu_plan *plan)
{
    size_t first = 0;
    while (first + 1 < json_array_size(plan->groups) &&
           json_array_size(json_object_get(json_array_get(plan->groups, first), "params")) == 0)
        first++;
    return json_number_value(json_object_get(json_array_get(plan->groups, first), "lr")) *
           mu_schedule_factor(&plan->settings.schedule, plan->progress.updates,
                              plan->settings.train.steps);
}

mu_text mu_plan_arithmetic(const mu_plan *plan, const mu_situation *situation)
{
    return mu_arithmetic_name(&situation->arithmetic, plan->settings.train.dtype);
}

json_t *mu_plan_record(const mu_plan *plan, const mu_config *config, const mu_situation *situation,
                       const mu_data *data)
{
    const mu_progress *progress = &plan->progress;
    const mu_scaler *scaler = &progress->scaler;
    json_t *loss_scale = scaler->scale == 0
                             ? json_null()
                             : json_pack("{sf sI sI}", "scale", scaler->scale, "clean_steps",
                                         (json_int_t)scaler->clean_steps, "hysteresis",
                                         (json_int_t)scaler->hysteresis);
    /* The groups are copied: the writer thread reads this while training counts its updates. */
    return json_pack(
        "{sI sI sI sf ss? ss? ss so so so so so so* ss* so* so so so}", "updates",
        (json_int_t)progress->updates, "tokens", (json_int_t)progress->tokens, "skipped_in_a_row",
        (json_int_t)progress->skipped_in_a_row, "time", mu_wall_time(), "build", situation->build,
        "device", situation->device, "arithmetic", mu_plan_arithmetic(plan, situation).text, "data",
        mu_data_record(data, progress->samples), "data_files", mu_data_record_files(data),
        "loss_scale", loss_scale, "model", json_deep_copy(config->model_values), "model_config",
        json_deep_copy(config->model_config), "model_folder",
        config->model_folder.text[0] ? mu_json_text(config->model_folder.text) : NULL, "base_hash",
        plan->base_hash.text[0] ? plan->base_hash.text : NULL, "base_by_libm",
        plan->base_by_libm ? json_true() : NULL, "settings", json_deep_copy(plan->values), "config",
        json_deep_copy(config->recorded), "groups", json_deep_copy(plan->groups));
}
