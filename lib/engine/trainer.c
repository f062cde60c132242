#include "engine/trainer.h"

#include "config/freeze.h"

static void take_memory(mu_trainer *trainer)
{
    mu_memory *memory = &trainer->memory;
    mu_weights_take_memory(&trainer->weights, memory);
    mu_gradients_take_memory(&trainer->gradients, memory);
    mu_optimizer_take_memory(&trainer->optimizer, memory);
    trainer->layers->ops->take_memory(trainer->layers, memory);
    mu_buffers_take_memory(&trainer->buffers, memory);
    mu_saver_take_memory(&trainer->saver, memory);
    mu_verifier_take_memory(&trainer->verifier, memory);
    mu_maxima_take_memory(&trainer->maxima, memory);
    mu_diagnostics_take_memory(&trainer->diagnostics, memory);
    int64_t samples = trainer->plan.settings.train.micro_batch_size;
    int64_t inputs = samples * trainer->layers->input_bytes;
    int64_t targets = samples * trainer->layers->target_bytes;
    mu_prefetcher_take_memory(&trainer->train_data, memory, inputs, targets);
    mu_prefetcher_take_memory(&trainer->val_data, memory, inputs, targets);
    trainer->loss = mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, sizeof(mu_sum));
    trainer->host_loss = mu_memory_take_bytes(memory, MU_MEMORY_HOST, sizeof(mu_sum));
    trainer->busy = mu_memory_take_bytes(
        memory, MU_MEMORY_HOST, trainer->sharding.comm->world_size * (int64_t)sizeof(int64_t));
    mu_state_bind(&trainer->state, &trainer->weights, &trainer->buffers,
                  &trainer->optimizer.states);
}

static bool init_parts(mu_trainer *trainer, mu_error *error)
{
    const mu_settings *settings = &trainer->plan.settings;
    const mu_sharding *sharding = &trainer->sharding;
    const mu_config *config = trainer->config;
    return mu_freeze_layout(&trainer->layout, &config->layout, trainer->plan.groups, error) &&
           mu_layout_select(&trainer->trained, &trainer->layout, MU_TRAINED, error) &&
           mu_weights_init(&trainer->weights, sharding, &trainer->layout, error) &&
           (!settings->tail_average.steps || mu_weights_keep_averages(&trainer->weights, error)) &&
           mu_gradients_init(&trainer->gradients, sharding, mu_settings_micro_batches(settings),
                             settings->train.sum_group, error) &&
           mu_optimizer_init(&trainer->optimizer, sharding, trainer->plan.groups,
                             settings->momentum_dtype, error) &&
           (trainer->layers =
                config->model->create_layers(config->model, config->model_values, &trainer->layout,
                                             settings, sharding->device, error)) &&
           mu_state_list(&trainer->state, &trainer->layout, &trainer->plan,
                         sharding->comm->world_size, sharding->comm->rank, error);
}

mu_trainer *mu_trainer_create(const mu_config *config, mu_plan *plan, mu_device *device,
                              mu_comm *comm, const mu_store *store, mu_error *error)
{
    mu_trainer *trainer = mu_allocate(1, sizeof *trainer, error);
    if (!trainer) {
        mu_plan_free(plan);
        return NULL;
    }
    trainer->config = config;
    trainer->plan = *plan;
    *plan = (mu_plan){0};
    const mu_settings *settings = &trainer->plan.settings;
    int stage = (int)settings->train.zero_stage;
    int intra_node_size =
        mu_intra_node_size(comm->world_size, comm->nodes, stage,
                           mu_settings_micro_batches(settings), settings->train.sum_group);
    trainer->sharding = (mu_sharding){.device = device,
                                      .comm = comm,
                                      .layout = &trainer->trained,
                                      .dtype = settings->train.dtype,
                                      .stage = stage,
                                      .intra_node_size = intra_node_size};
    trainer->memory = (mu_memory){device};
    trainer->buffers = (mu_buffers){&trainer->sharding};
    trainer->verifier = (mu_verifier){&trainer->sharding, config->model->is_external};
    trainer->saver = (mu_saver){.store = store,
                                .comm = comm,
                                .tensors = &trainer->state.tensors,
                                .background = settings->checkpoint.background};
    trainer->diagnostics = (mu_diagnostics){&trainer->optimizer};
    bool ok = init_parts(trainer, error);
    trainer->maxima = (mu_maxima){
        .sharding = &trainer->sharding, .layout = &trainer->layout, .layers = trainer->layers};
    if (!ok || !mu_maxima_check_clip(&trainer->maxima, settings->qk_clip, error)) {
        mu_trainer_destroy(trainer);
        return NULL;
    }
    trainer->flops =
        config->model->flops(config->model_values, settings) - trainer->layers->spared_flops;
    trainer->state.tensors.device = device;
    take_memory(trainer);
    return trainer;
}

void mu_trainer_destroy(mu_trainer *trainer)
{
    if (!trainer)
        return;
    mu_prefetcher_close(&trainer->val_data);
    mu_prefetcher_close(&trainer->train_data);
    mu_saver_free(&trainer->saver);
    mu_memory_release(&trainer->memory);
    mu_state_free(&trainer->state);
    mu_layers_destroy(trainer->layers);
    mu_optimizer_free(&trainer->optimizer);
    mu_gradients_free(&trainer->gradients);
    mu_weights_free(&trainer->weights);
    mu_layout_free(&trainer->trained);
    mu_layout_free(&trainer->layout);
    mu_plan_free(&trainer->plan);
    free(trainer);
}

bool mu_trainer_allocate(mu_trainer *trainer, mu_error *error)
{
    if (!mu_memory_allocate(&trainer->memory, error))
        return false;
    take_memory(trainer);
    return mu_layers_prepare(trainer->layers, error);
}

bool mu_trainer_finish(mu_trainer *trainer, mu_error *error)
{
    mu_device *device = trainer->sharding.device;
    return mu_comm_agree(trainer->sharding.comm, device->ops->finish(device, error), error);
}

void mu_trainer_hand_back(mu_trainer *trainer)
{
    mu_device *device = trainer->sharding.device;
    mu_weights_select(&trainer->weights, MU_AVERAGED_WEIGHTS);
    mu_weights_bring_home(&trainer->weights);
    mu_buffers_revert(&trainer->buffers);
    device->ops->finish(device, &(mu_error){0});
}

void mu_trainer_swap_plan(mu_trainer *trainer, mu_plan *plan)
{
    mu_plan held = trainer->plan;
    trainer->plan = *plan;
    *plan = held;
    mu_optimizer_retune(&trainer->optimizer, trainer->plan.groups);
}
