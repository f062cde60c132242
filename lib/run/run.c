#include "run/run.h"

#include "base/json.h"
#include "device/cards.h"
#include "engine/step.h"
#include "run/diagnostics.h"

#include <math.h>

/*
 * Ranks that would round differently, or read different samples, must not train together. Nor may
 * those of different builds, whose messages need not match.
 */
static bool check_alike(mu_run *run, mu_error *error)
{
    const mu_run_setup *setup = &run->setup;
    mu_plan plan; /* for its dtype, which no checkpoint changes */
    mu_plan_fresh(&plan, setup->config, &run->situation);
    json_t *mine = json_pack("{ss ss ss so so*}", "build", setup->build, "kind of device",
                             mu_device_class(run->situation.device), "arithmetic",
                             mu_plan_arithmetic(&plan, &run->situation).text, "training data",
                             mu_data_record(run->train, 0), "validation data",
                             run->val ? mu_data_record(run->val, 0) : NULL);
    mu_plan_free(&plan);
    json_t *first = mu_comm_broadcast(setup->comm, json_incref(mine), error), *value;
    bool ok = first;
    const char *name;
    json_object_foreach (first, name, value) {
        if (ok && !json_equal(value, json_object_get(mine, name)))
            ok = mu_fail(error, MU_CONFIG,
                         "its %s is %s, and rank 0's is %s; all ranks must be alike%s", name,
                         mu_json_show(json_object_get(mine, name)).text, mu_json_show(value).text,
                         strcmp(name, "arithmetic") == 0 && !setup->runtime
                             ? ", so set MUOND_CPU to an instruction set that all have"
                             : "");
    }
    json_decref(first);
    json_decref(mine);
    return mu_comm_agree(setup->comm, ok, error);
}

/* Each node may have its own copy of the data. */
static bool check_files_alike(mu_run *run, const mu_data *data, mu_error *error)
{
    mu_comm *comm = run->setup.comm;
    mu_path changed;
    json_t *first =
        mu_comm_broadcast(comm, comm->rank == 0 ? mu_data_record_files(data) : NULL, error);
    bool ok =
        first && mu_data_find_changes(data, first, &changed, error) &&
        (!changed.text[0] ||
         mu_fail(error, MU_CONFIG, "its data differs from rank 0's in %s; all ranks must be alike",
                 changed.text));
    json_decref(first);
    return mu_comm_agree(comm, ok, error);
}

bool mu_run_open(mu_run *run, const mu_run_setup *setup, mu_error *error)
{
    *run = (mu_run){
        .setup = *setup,
        .situation = {.world_size = setup->comm->world_size,
                      .full = setup->full,
                      .on_gpu = !setup->device->is_host,
                      .device = setup->device->kind.text,
                      .build = setup->build,
                      .arithmetic = {.kernels = setup->device->kernels.text,
                                     .bf16_products = setup->device->bf16_products.text,
                                     .runtime = setup->runtime}},
        .store = mu_store_at(setup->fs, setup->run_dir),
        .metrics = mu_metrics_at(&run->store),
        .diagnostics = mu_metrics_diagnostics_at(&run->store),
        .saved_step = -1,
    };
    bool ok = (run->train = mu_config_open_train(setup->config, error)) &&
              (!setup->config->settings.data.val ||
               (run->val = mu_config_open_val(setup->config, error)));
    if (!mu_run_agree(run, ok, error) || !ok) /* an analyser cannot see that it implies `ok` */
        return false;
    return check_alike(run, error) && check_files_alike(run, run->train, error) &&
           (!run->val || check_files_alike(run, run->val, error));
}

void mu_run_close(mu_run *run)
{
    if (!run->setup.config)
        return;
    mu_trainer_destroy(run->trainer);
    mu_metrics_close(&run->metrics);
    mu_metrics_close(&run->diagnostics);
    mu_store_release(&run->store);
    mu_data_close(run->val);
    mu_data_close(run->train);
    json_decref(run->line);
    json_decref(run->changes.before);
    json_decref(run->situation.defaults);
    *run = (mu_run){0};
}

bool mu_run_validation_is_due(const mu_run *run)
{
    const mu_settings *settings = &mu_run_plan(run)->settings;
    int64_t step = mu_run_plan(run)->progress.step, every = settings->train.eval_every;
    return run->val && run->latest.known && !run->latest.validated &&
           (step == settings->train.steps || (every && step % every == 0));
}

bool mu_run_reached(const mu_run *run, int64_t step)
{
    return mu_run_plan(run)->progress.step >= step && !mu_run_validation_is_due(run);
}

bool mu_run_check_health(const mu_run *run, mu_error *error)
{
    const mu_plan *plan = mu_run_plan(run);
    int64_t skipped = plan->progress.skipped_in_a_row, limit = plan->settings.train.max_skipped;
    bool ends_diverged = plan->progress.step == plan->settings.train.steps &&
                         run->latest.validated && !isfinite(run->latest.val_loss);
    if (limit == 0 || skipped < limit)
        return !ends_diverged ||
               mu_fail(error, MU_DIVERGED,
                       "the run diverged: its last validation loss is not finite. To rewind, start "
                       "it paused and run: muonctl resume --from CHECKPOINT");
    int64_t first = plan->progress.samples -
                    mu_min(skipped, plan->progress.samples / plan->settings.train.batch_size) *
                        plan->settings.train.batch_size;
    return mu_fail(error, MU_DIVERGED,
                   "the run diverged: %" PRId64 " steps in a row, up to step %" PRId64
                   ", were not finite (samples %" PRId64 " to %" PRId64
                   "). To rewind past them, start it paused and run: muonctl resume --from "
                   "CHECKPOINT --skip-steps N, where N is %" PRId64 " minus the checkpoint's step",
                   skipped, plan->progress.step, first, plan->progress.samples - 1,
                   plan->progress.step);
}

static json_t *seconds(double value)
{
    return json_real(round(value * 1e6) / 1e6);
}

static void add_flops(const mu_run *run, double duration)
{
    const mu_settings *settings = &mu_run_plan(run)->settings;
    double rate = run->trainer->flops * (double)settings->train.batch_size / duration;
    double peak = run->setup.comm->world_size *
                  mu_card_peak_flops(run->setup.device->kind.text, settings->train.dtype);
    json_object_set_new(run->line, "flops_per_s", mu_json_number(round(rate)));
    if (peak > 0)
        json_object_set_new(run->line, "mfu", mu_json_number(round(1e4 * rate / peak) / 1e4));
}

static json_t *describe_step(const mu_run *run, const mu_step_report *report, double duration)
{
    const mu_plan *plan = mu_run_plan(run);
    double tokens = (double)(plan->settings.train.batch_size * plan->settings.data.seq_len);
    int64_t trained =
        plan->settings.train.batch_size * run->trainer->layers->losses_per_sample - report->ignored;
    return json_pack(
        "{sI so sI so so so sb so so so so so si so* so*}", "step", (json_int_t)plan->progress.step,
        "time", json_real(round(mu_wall_time() * 1e3) / 1e3), "tokens",
        (json_int_t)plan->progress.tokens, "loss", mu_json_number(report->loss), "lr",
        mu_json_number(report->lr), "grad_norm", mu_json_number(report->grad_norm), "skipped",
        report->skipped, "tokens_per_s", mu_json_number(round(10 * tokens / duration) / 10),
        "optimizer_s", seconds(report->optimizer_s), "compute_s", seconds(report->compute_s),
        "communication_s", seconds(report->communication_s), "save_s", seconds(run->stalled),
        "slowest_rank", report->slowest_rank, "loss_scale",
        plan->settings.train.dtype == MU_FP16 ? json_real(report->loss_scale) : NULL,
        "trained_tokens", report->ignored ? json_integer(trained) : NULL);
}

static mu_outcome validate(mu_run *run, mu_continue_hook hook, mu_error *error)
{
    mu_mean_loss loss;
    mu_validation_rebase(&run->validation, run->trainer, &run->situation, run->val);
    mu_outcome outcome =
        mu_validate(run->trainer, run->val, hook, &run->validation.progress, &loss, error);
    if (outcome != MU_DONE)
        return outcome;
    run->latest.validated = true;
    run->latest.val_loss = loss.mean;
    json_object_set_new(run->line, "val_loss", mu_json_number(loss.mean));
    return MU_DONE;
}

static mu_outcome resume_validation(mu_run *run, mu_continue_hook hook, mu_error *error)
{
    mu_outcome outcome = validate(run, hook, error);
    if (!mu_run_is_rank_zero(run))
        return outcome;
    mu_saver_await_writer(&run->trainer->saver); /* which may be syncing the metrics */
    if (mu_metrics_amend(&run->metrics, run->line, &run->metrics_fault))
        run->metrics_fault.code = MU_OK;
    return outcome;
}

mu_outcome mu_run_advance(mu_run *run, mu_continue_hook hook, mu_error *error)
{
    if (mu_run_validation_is_due(run))
        return resume_validation(run, hook, error);
    mu_step_report report;
    double began = mu_now() - run->stalled; /* stalls within the step are part of it anyway */
    mu_outcome outcome = mu_step(run->trainer, run->train, hook, &report, error);
    if (outcome != MU_DONE)
        return outcome;
    mu_optimizer_record_updates(&run->trainer->optimizer, run->trainer->plan.groups);
    run->latest = (mu_latest_step){.known = true, .skipped = report.skipped};
    json_decref(run->line);
    double duration = mu_now() - began;
    run->line = describe_step(run, &report, duration);
    add_flops(run, duration);
    if (report.diagnosed && mu_run_is_rank_zero(run) &&
        mu_diagnostics_append(&run->diagnostics, run->trainer, run->line, &run->diagnostics_fault))
        run->diagnostics_fault.code = MU_OK;
    run->validation = (mu_partial_validation){0};
    run->stalled = 0;
    if (mu_run_validation_is_due(run))
        outcome = validate(run, hook, error);
    if (mu_run_is_rank_zero(run) &&
        mu_metrics_append(&run->metrics, run->line, &run->metrics_fault))
        run->metrics_fault.code = MU_OK;
    return outcome;
}
