#include "engine/step.h"

#include "engine/average.h"

#include <math.h>

/* The step's loss is the mean of so many. */
static double loss_count(const mu_trainer *trainer, int64_t ignored)
{
    int64_t all = trainer->plan.settings.train.batch_size * trainer->layers->losses_per_sample;
    return (double)mu_max(all - ignored, 1);
}

/*
 * What the summed gradient must be divided by. The passes take the mean as if no loss were ignored,
 * since no rank knows the whole batch until they are over.
 */
static double gradient_divisor(const mu_trainer *trainer, const mu_step_report *report)
{
    return report->loss_scale * (loss_count(trainer, report->ignored) / loss_count(trainer, 0));
}

static double lr_factor(const mu_plan *plan)
{
    return mu_schedule_factor(&plan->settings.schedule, plan->progress.updates,
                              plan->settings.train.steps);
}

static double current_loss_scale(const mu_plan *plan)
{
    return plan->settings.train.dtype == MU_FP16 ? plan->progress.scaler.scale : 1;
}

static bool is_diagnosed(const mu_plan *plan)
{
    int64_t every = plan->settings.train.diagnostics_every;
    return every && (plan->progress.step + 1) % every == 0;
}

static bool needs_maxima(const mu_plan *plan)
{
    return plan->settings.qk_clip > 0 || is_diagnosed(plan);
}

static mu_outcome accumulate_gradients(mu_trainer *trainer, mu_data *data, mu_continue_hook hook,
                                       double loss_scale, mu_error *error)
{
    const mu_settings *settings = &trainer->plan.settings;
    const mu_progress *progress = &trainer->plan.progress;
    mu_batch batch = {.data = data,
                      .prefetcher = &trainer->train_data,
                      .positions = {progress->samples, settings->train.batch_size},
                      .end = INT64_MAX,
                      .gradients = &trainer->gradients,
                      .scale = (float)(loss_scale / loss_count(trainer, 0)),
                      .step = progress->step + 1,
                      .verify_every = settings->train.verify_every};
    if (needs_maxima(&trainer->plan))
        batch.maxima = mu_maxima_begin(&trainer->maxima);
    mu_weights_select(&trainer->weights, MU_LATEST_WEIGHTS);
    mu_outcome outcome = mu_batch_queue(trainer, &batch, hook, &(int64_t){0}, error);
    return outcome == MU_ABANDONED && !mu_trainer_finish(trainer, error) ? MU_BROKEN : outcome;
}

static int slowest_rank(mu_trainer *trainer, double seconds)
{
    mu_comm *comm = trainer->sharding.comm;
    size_t size = (size_t)comm->world_size * sizeof *trainer->busy;
    memset(trainer->busy, 0, size);
    trainer->busy[comm->rank] = (int64_t)(1e6 * seconds);
    mu_comm_all_reduce(comm, trainer->busy, size);
    int slowest = 0;
    for (int rank = 1; rank < comm->world_size; rank++)
        slowest = trainer->busy[rank] > trainer->busy[slowest] ? rank : slowest;
    return slowest;
}

/* Waits for the device, and takes the loss and the gradient's norm over all ranks. */
static bool reduce_loss_and_norm(mu_trainer *trainer, mu_step_report *report, mu_error *error)
{
    struct {
        mu_sum loss, squares;
        int64_t ignored;
    } sums = {.ignored = trainer->ignored};
    bool ok =
        mu_optimizer_measure(&trainer->optimizer, trainer->gradients.totals, &sums.squares, error);
    sums.loss = *trainer->host_loss;
    mu_comm_all_reduce(trainer->sharding.comm, &sums, sizeof sums);
    report->ignored = sums.ignored;
    report->loss = mu_sum_value(&sums.loss) / loss_count(trainer, sums.ignored);
    report->grad_norm = sqrt(mu_sum_value(&sums.squares)) / gradient_divisor(trainer, report);
    return mu_comm_agree(trainer->sharding.comm, ok, error);
}

static bool verify(mu_trainer *trainer, mu_error *error)
{
    int64_t step = trainer->plan.progress.step + 1;
    int64_t check = mu_verify_check_at(step, trainer->plan.settings.train.verify_every);
    if (!check || mu_verifier_compare(&trainer->verifier, check, trainer->gradients.rounds, error))
        return true;
    mu_error_prefix(error, "step %" PRId64 " failed its check (train.verify_every)", step);
    mu_saver_cancel(&trainer->saver, error);
    return false;
}

static bool clip_and_update(mu_trainer *trainer, const mu_step_report *report, mu_error *error)
{
    double limit = trainer->plan.settings.train.grad_clip;
    double clip = limit > 0 ? fmin(1, limit / (report->grad_norm + 1e-6)) : 1;
    mu_weights_invalidate(&trainer->weights);
    mu_average_before_update(trainer);
    mu_optimizer_update(&trainer->optimizer,
                        &(mu_update){.masters = trainer->weights.masters,
                                     .gradients = &trainer->gradients,
                                     .gradient_scale = clip / gradient_divisor(trainer, report),
                                     .lr_factor = lr_factor(&trainer->plan),
                                     .measures = report->diagnosed});
    mu_maxima_clip(&trainer->maxima, trainer->plan.settings.qk_clip, trainer->weights.masters);
    mu_average_after_update(trainer);
    if (!mu_trainer_finish(trainer, error))
        return false;
    if (report->diagnosed)
        mu_diagnostics_add_update(&trainer->diagnostics);
    return true;
}

/* An overflow that a lower loss scale may yet cure does not count towards divergence. */
static void advance_progress(mu_plan *plan, bool skipped)
{
    const mu_settings *settings = &plan->settings;
    mu_progress *progress = &plan->progress;
    bool scaled = settings->train.dtype == MU_FP16;
    bool expected = scaled && mu_scaler_can_fall(&progress->scaler, &settings->loss_scale);
    progress->skipped_in_a_row = skipped ? progress->skipped_in_a_row + !expected : 0;
    if (scaled)
        mu_scaler_update(&progress->scaler, &settings->loss_scale, skipped);
    progress->step++;
    progress->updates += !skipped;
    progress->samples += settings->train.batch_size;
    progress->tokens += settings->train.batch_size * settings->data.seq_len;
}

mu_outcome mu_step(mu_trainer *trainer, mu_data *data, mu_continue_hook hook,
                   mu_step_report *report, mu_error *error)
{
    mu_plan *plan = &trainer->plan;
    const mu_comm *comm = trainer->sharding.comm;
    double began = mu_now(), waited = comm->waited;
    *report = (mu_step_report){
        .lr = mu_optimizer_learning_rate(&trainer->optimizer) * lr_factor(plan),
        .loss_scale = current_loss_scale(plan),
        .diagnosed = is_diagnosed(plan),
    };

    /* The forward and backward passes leave each rank with its shard of the gradient. */
    mu_outcome outcome = accumulate_gradients(trainer, data, hook, report->loss_scale, error);
    if (outcome != MU_DONE)
        return outcome;
    if (!reduce_loss_and_norm(trainer, report, error) || !verify(trainer, error))
        return MU_BROKEN;
    if (needs_maxima(plan))
        mu_maxima_reduce(&trainer->maxima);
    report->communication_s = comm->waited - waited;
    report->compute_s = mu_now() - began - report->communication_s;

    /* A step that is not finite uses up its samples, and changes no weight. */
    began = mu_now();
    report->skipped = !isfinite(report->loss) || !isfinite(report->grad_norm);
    if (report->diagnosed)
        mu_diagnostics_begin(&trainer->diagnostics, trainer->weights.masters);
    if (!report->skipped && !clip_and_update(trainer, report, error))
        return MU_BROKEN;
    if (report->diagnosed)
        mu_diagnostics_reduce(&trainer->diagnostics, gradient_divisor(trainer, report));
    if (report->skipped)
        mu_buffers_revert(&trainer->buffers);
    else
        mu_buffers_keep(&trainer->buffers);
    advance_progress(plan, report->skipped);
    report->optimizer_s = mu_now() - began;

    report->slowest_rank = slowest_rank(trainer, report->compute_s);
    return MU_DONE;
}
