#include "engine/average.h"

static bool is_in_tail(const mu_plan *plan)
{
    int64_t left = plan->settings.train.steps - plan->progress.step;
    return left <= MU_TAIL_LENGTH * plan->settings.tail_average.steps;
}

void mu_average_start(const mu_trainer *trainer, const mu_checkpoint *loaded)
{
    mu_device *device = trainer->sharding.device;
    const mu_state *state = &trainer->state;
    for (int i = 0; i < state->tensors.count; i++) {
        const mu_tensor *tensor = &state->tensors.items[i];
        bool is_new = state->places[i].state == MU_AVERAGE &&
                      !(loaded && mu_checkpoint_has(loaded, tensor->name, &(mu_shape){0}));
        if (is_new && tensor->buffer.data) /* which a dry run lacks */
            device->ops->convert(device, tensor->buffer,
                                 trainer->weights.shards[state->places[i].parameter],
                                 tensor->held.count * tensor->columns);
    }
}

/* A = of_weights W + of_average A, where a factor of zero spares reading A. */
static void combine(const mu_trainer *trainer, double of_weights, double of_average)
{
    mu_device *device = trainer->sharding.device;
    const mu_comm *comm = trainer->sharding.comm;
    const mu_weights *weights = &trainer->weights;
    for (int i = 0; weights->averages && i < trainer->layout.parameter_count; i++) {
        const mu_parameter *parameter = &trainer->layout.parameters[i];
        mu_buffer average = weights->averages[i];
        if (parameter->status == MU_TRAINED)
            device->ops->axpby(device, average, (float)of_weights, weights->shards[i],
                               (float)of_average, of_average == 0 ? (mu_buffer){0} : average,
                               mu_parameter_shard(parameter, comm->world_size, comm->rank).count);
    }
}

/* Leaves share E in the place of A. */
void mu_average_before_update(const mu_trainer *trainer)
{
    if (is_in_tail(&trainer->plan))
        combine(trainer, trainer->plan.settings.tail_average.share - 1, 1);
}

/* E becomes kept E + (1 - kept) W, so A becomes kept (share E) + (1 - kept share) W. */
void mu_average_after_update(const mu_trainer *trainer)
{
    const mu_tail_average *settings = &trainer->plan.settings.tail_average;
    double kept = is_in_tail(&trainer->plan) ? 1 - 1 / (double)settings->steps : 0;
    combine(trainer, 1 - kept * settings->share, kept);
}
