#include "run/restore.h"

#include "engine/average.h"
#include "engine/first_weights.h"
#include "engine/footprint.h"
#include "restore/reconcile.h"
#include "run/save.h"

bool mu_run_create_trainer(mu_run *run, mu_plan *plan, mu_start_mode mode, mu_trainer **trainer,
                           mu_error *error)
{
    *trainer = mu_trainer_create(run->setup.config, plan, run->setup.device, run->setup.comm,
                                 &run->store, error);
    return *trainer && (!mu_run_is_rank_zero(run) || mu_run_check_savable(run, *trainer, error)) &&
           (mode == MU_DRY_RUN || mu_footprint_check(*trainer, error));
}

bool mu_run_plan_restore(mu_run *run, const char *path, mu_start_mode mode,
                         mu_checkpoint *checkpoint, mu_trainer **trainer, mu_error *error)
{
    mu_plan plan = {0};
    mu_path named;
    *checkpoint = (mu_checkpoint){0};
    bool ok =
        mu_catalog_resolve(path, &named, error) &&
        mu_checkpoint_open(checkpoint, named.text, error) &&
        mu_reconcile(&plan, checkpoint, run->setup.config, run->train, &run->situation, error) &&
        mu_run_create_trainer(run, &plan, mode, trainer, error);
    mu_plan_free(&plan);
    return mu_run_agree(run, ok, error) && ok; /* an analyser cannot see that it implies `ok` */
}

bool mu_run_load_tensors(mu_run *run, mu_checkpoint *checkpoint, mu_trainer *trainer,
                         mu_conversion *conversion, mu_error *error)
{
    mu_device *device = run->setup.device;
    *conversion = (mu_conversion){0};
    if (!mu_run_agree(run,
                      mu_checkpoint_load(checkpoint, &trainer->state.tensors, conversion, error) &&
                          device->ops->finish(device, error),
                      error))
        return false;
    mu_average_start(trainer, checkpoint);
    mu_comm_all_reduce(run->setup.comm, conversion, sizeof *conversion);
    return mu_trainer_load_base(trainer, error) ||
           mu_fail_within(error, "cannot resume from %s", checkpoint->path.text);
}

json_t *mu_run_read_metrics_line(mu_run *run, int64_t step)
{
    json_t *line = mu_run_is_rank_zero(run) ? mu_metrics_read(&run->metrics, step) : NULL;
    json_t *shared = mu_comm_broadcast(run->setup.comm, json_pack("[o*]", line), &(mu_error){0});
    line = json_incref(json_array_get(shared, 0));
    json_decref(shared);
    return line;
}

void mu_run_adopt(mu_run *run, mu_trainer *trainer, const mu_checkpoint *checkpoint)
{
    run->trainer = trainer;
    run->source = checkpoint->path;
    mu_buffers_restore(&trainer->buffers);
    /*
     * Checkpoints of the first release do not record whether their step was skipped or validated.
     * This is the only case in which metrics.jsonl decides anything.
     */
    if (!mu_run_read_step(run, checkpoint))
        mu_run_set_line(run, mu_run_read_metrics_line(run, checkpoint->step));
    mu_data_continue(run->train, trainer->plan.data);
}

bool mu_run_restore(mu_run *run, const char *path, mu_start_mode mode, mu_error *error)
{
    mu_checkpoint checkpoint;
    mu_trainer *trainer = NULL;
    mu_conversion conversion;
    bool ok =
        mu_run_plan_restore(run, path, mode, &checkpoint, &trainer, error) &&
        (mode == MU_DRY_RUN || mu_run_agree(run, mu_trainer_allocate(trainer, error), error)) &&
        mu_run_load_tensors(run, &checkpoint, trainer, &conversion, error) &&
        mu_reconcile_conversion(&trainer->plan, &checkpoint, &conversion, error);
    if (ok) {
        mu_run_adopt(run, trainer, &checkpoint);
        mu_run_read_changes(run, &checkpoint);
    } else {
        mu_trainer_destroy(trainer);
    }
    mu_checkpoint_close(&checkpoint);
    return ok;
}
