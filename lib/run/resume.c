#include "run/resume.h"

#include "base/json.h"
#include "base/mount.h"
#include "engine/average.h"
#include "engine/first_weights.h"
#include "restore/origin.h"
#include "run/save.h"

static bool check_model_folder(const mu_run *run, mu_plan *plan, mu_error *error)
{
    const mu_config *config = run->setup.config;
    const char *folder = config->model_folder.text;
    if (!folder[0])
        return true;
    mu_plan_note(plan, "the weights come from %s", folder);
    return mu_first_weights_check(config, error) || mu_fail_within(error, "model.from");
}

/* The parent's metrics, its validation and its checkpoints are no part of a branch. */
static bool branch(mu_run *run, mu_start_mode mode, mu_error *error)
{
    const mu_config *config = run->setup.config;
    mu_path from = mu_path_from(config->folder.text, config->settings.resume.from);
    if (!mu_run_agree(run,
                      mu_storage_check_location(config->settings.resume.from, error) &&
                          mu_mount_check(from.text, error),
                      error) ||
        !mu_run_restore(run, from.text, mode, error))
        return mu_fail_within(error, "resume.from");
    mu_run_read_step(run, &(mu_checkpoint){0});
    mu_run_read_changes(run, &(mu_checkpoint){0});
    mu_plan_change(&run->trainer->plan, NULL);
    return true;
}

static bool start_afresh(mu_run *run, mu_start_mode mode, mu_error *error)
{
    const mu_config *config = run->setup.config;
    if (config->settings.resume.from)
        return branch(run, mode, error);
    mu_plan plan;
    mu_plan_fresh(&plan, config, &run->situation);
    plan.epoch_size = mu_data_size(run->train);
    mu_plan_count_steps(&plan);
    bool ok = mu_run_create_trainer(run, &plan, mode, &run->trainer, error) &&
              mu_settings_check(&run->trainer->plan.settings, error) &&
              check_model_folder(run, &run->trainer->plan, error);
    if (!mu_run_agree(run, ok, error))
        return false;
    if (mode == MU_DRY_RUN)
        return true;
    ok = mu_trainer_allocate(run->trainer, error) && mu_trainer_initialize(run->trainer, error);
    if (!mu_run_agree(run, ok, error))
        return false;
    mu_average_start(run->trainer, NULL);
    mu_buffers_start(&run->trainer->buffers);
    return mu_trainer_load_base(run->trainer, error);
}

/* Sets aside the newer checkpoints, each with its `damage`, now that a good one is restored. */
static bool keep_first_good(mu_run *run, const json_t *names, const json_t *damage,
                            mu_start_mode mode, mu_error *error)
{
    mu_plan *plan = &run->trainer->plan;
    bool writes = mu_run_is_rank_zero(run) && mode == MU_REAL_START, ok = true;
    for (size_t i = 0; ok && i < json_array_size(damage); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        mu_plan_warn(
            plan, "the checkpoint %s is damaged, and is set aside as %s" MU_DAMAGED_SUFFIX ": %s",
            name, name, json_string_value(json_array_get(damage, i)));
        ok = !writes || mu_store_set_aside(&run->store, name, error);
    }
    const char *good = json_string_value(json_array_get(names, json_array_size(damage)));
    mu_error cause;
    if (ok && writes && !mu_store_link_latest(&run->store, good, &cause))
        mu_plan_warn(plan, "%s", cause.text);
    mu_run_mark_saved(run, mu_store_committed(&run->store, good).text);
    return mu_run_agree(run, ok, error);
}

static bool restore_newest(mu_run *run, const json_t *names, mu_start_mode mode, mu_error *error)
{
    json_t *damage = json_array();
    bool ok = false;
    for (size_t i = 0; !ok && i == json_array_size(damage) && i < json_array_size(names); i++) {
        ok = mu_run_restore(
            run, mu_store_committed(&run->store, json_string_value(json_array_get(names, i))).text,
            mode, error);
        if (!ok && error->code == MU_DAMAGED)
            json_array_append_new(damage, mu_json_text(error->text));
    }
    if (ok)
        ok = keep_first_good(run, names, damage, mode, error);
    else if (json_array_size(damage) == json_array_size(names))
        mu_error_set(error, MU_DAMAGED,
                     "%s has only damaged checkpoints; repair one, or move them away to start "
                     "afresh. The newest: %s",
                     run->setup.run_dir,
                     json_array_size(damage) ? json_string_value(json_array_get(damage, 0))
                                             : "it was set aside earlier");
    json_decref(damage);
    return ok;
}

static void warn_of_data(const mu_run *run)
{
    const mu_config *config = run->setup.config;
    mu_error warning;
    if (config->model->suits_data &&
        !config->model->suits_data(config->model_values, config->model_folder.text, run->train,
                                   run->val, &warning))
        mu_plan_warn(&run->trainer->plan, "%s", warning.text);
}

bool mu_run_find_state(mu_run *run, const mu_scan *scan, mu_start_mode mode, mu_error *error)
{
    if (!(mu_scan_has_checkpoints(scan) ? restore_newest(run, scan->names, mode, error)
                                        : start_afresh(run, mode, error)))
        return false;
    mu_plan *plan = &run->trainer->plan;
    if (scan->gone[0])
        mu_plan_warn(plan, "%s shows that the run had %s, which is gone, so it %s step %" PRId64,
                     run->setup.run_dir, scan->gone,
                     mu_scan_has_checkpoints(scan) ? "goes back to" : "starts afresh from",
                     plan->progress.step);
    if (!run->source.text[0])
        mu_origin_note(plan, run->setup.config, &run->situation, run->setup.full);
    mu_plan_warn_of_schedule(plan);
    warn_of_data(run);
    return true;
}
