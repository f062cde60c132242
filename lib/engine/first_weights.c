#include "engine/first_weights.h"

enum { PIECE_ELEMENTS = 1 << 20 };

bool mu_first_weights_check(const mu_config *config, mu_error *error)
{
    mu_layout own = {0}; /* without any adapters */
    bool ok = config->model->layout(config->model, config->model_values, &own, error) &&
              mu_layout_finish(&own, error) &&
              config->model->pretrained->check(config->model_folder.text, &own, error);
    mu_layout_free(&own);
    return ok;
}

static bool read_rows(const mu_config *config, const mu_plan *plan, const mu_parameter *parameter,
                      mu_range rows, float *values, mu_error *error)
{
    uint64_t seed = (uint64_t)config->settings.seed;
    mu_range elements = {rows.first * parameter->columns, rows.count * parameter->columns};
    if (mu_parameter_is_factor(parameter)) {
        mu_lora_initial_values(parameter, seed, elements, values);
        return true;
    }
    if (!config->model_folder.text[0]) {
        mu_normal_sampler *normal =
            plan->base_by_libm ? mu_random_normal_by_libm : mu_random_normal;
        config->model->initial_values(config->model_values, parameter, seed, normal, elements,
                                      values);
        return true;
    }
    mu_tensor tensor = {.name = parameter->name,
                        .rows = parameter->rows,
                        .columns = parameter->columns,
                        .vector = mu_parameter_is_vector(parameter),
                        .held = rows,
                        .buffer = {values, MU_FP32}};
    return config->model->pretrained->load(config->model_folder.text,
                                           &(mu_tensors){NULL, &tensor, 1}, error) ||
           mu_fail_within(error, "model.from");
}

/* Where some rows of a parameter go. Without a buffer they are only hashed. */
typedef struct {
    mu_range rows;
    mu_device *device;
    mu_buffer buffer;
} destination;

/* Reads a piece at a time, and adds the rows to `hash`. */
static bool fill(const mu_config *config, const mu_plan *plan, const mu_parameter *parameter,
                 destination to, uint64_t *hash, mu_error *error)
{
    int64_t columns = parameter->columns;
    int64_t step = mu_max(1, mu_min(to.rows.count, PIECE_ELEMENTS / columns));
    float *values = mu_allocate(2 * step * columns, sizeof *values, error);
    bool ok = values;
    for (int64_t done = 0; ok && done < to.rows.count; done += step) {
        mu_range rows = {to.rows.first + done, mu_min(step, to.rows.count - done)};
        float *converted = values + step * columns;
        ok = read_rows(config, plan, parameter, rows, values, error);
        *hash += mu_base_hash_rows(parameter, rows, values);
        if (!to.buffer.data)
            continue;
        mu_dtype_convert(converted, to.buffer.dtype, values, MU_FP32, rows.count * columns);
        to.device->ops->upload(to.device, mu_buffer_at(to.buffer, done * columns).data, converted,
                               rows.count * columns * mu_dtype_size(to.buffer.dtype));
    }
    free(values);
    return ok;
}

/* Fills this rank's rows of the base, or of all other parameters. */
static bool fill_shards(mu_trainer *trainer, bool of_base, uint64_t *hash, mu_error *error)
{
    const mu_comm *comm = trainer->sharding.comm;
    mu_device *device = trainer->sharding.device;
    for (int i = 0; i < trainer->layout.parameter_count; i++) {
        const mu_parameter *parameter = &trainer->layout.parameters[i];
        destination to = {.rows = mu_range_shard(parameter->rows, comm->world_size, comm->rank),
                          .device = device,
                          .buffer = trainer->weights.shards[i]};
        if ((parameter->status == MU_BASE) == of_base &&
            !fill(trainer->config, &trainer->plan, parameter, to, hash, error))
            return false;
    }
    return device->ops->finish(device, error);
}

static void fill_from_homes(mu_trainer *trainer)
{
    const mu_comm *comm = trainer->sharding.comm;
    mu_device *device = trainer->sharding.device;
    for (int i = 0; i < trainer->layout.parameter_count; i++) {
        const mu_parameter *parameter = &trainer->layout.parameters[i];
        mu_range mine = mu_parameter_shard(parameter, comm->world_size, comm->rank);
        mu_buffer given = mu_buffer_at(parameter->home, mine.first);
        if (given.data != trainer->weights.shards[i].data)
            device->ops->convert(device, trainer->weights.shards[i], given, mine.count);
    }
}

bool mu_trainer_initialize(mu_trainer *trainer, mu_error *error)
{
    const mu_config *config = trainer->config;
    mu_device *device = trainer->sharding.device;
    if (config->model->is_external) {
        fill_from_homes(trainer);
        return device->ops->finish(device, error);
    }
    if (!config->model_folder.text[0] || config->settings.lora.rank)
        return fill_shards(trainer, false, &(uint64_t){0}, error);
    /* These need no hash, so they go straight to their place. The state lists them first. */
    mu_tensors weights = {device, trainer->state.tensors.items, trainer->state.weight_count};
    return config->model->pretrained->load(config->model_folder.text, &weights, error) &&
           device->ops->finish(device, error);
}

bool mu_base_check(const mu_config *config, const mu_plan *plan, mu_error *error)
{
    uint64_t hash = 0;
    for (int i = 0; i < config->layout.parameter_count; i++) {
        const mu_parameter *parameter = &config->layout.parameters[i];
        if (parameter->status == MU_BASE &&
            !fill(config, plan, parameter, (destination){.rows = {0, parameter->rows}}, &hash,
                  error))
            return false;
    }
    return !config->settings.lora.rank ||
           mu_base_hash_check(hash, plan->base_hash.text, config->model_folder.text, error);
}

bool mu_trainer_load_base(mu_trainer *trainer, mu_error *error)
{
    const mu_config *config = trainer->config;
    mu_comm *comm = trainer->sharding.comm;
    mu_plan *plan = &trainer->plan;
    if (!config->settings.lora.rank)
        return true;
    struct {
        uint64_t hash;
        int64_t ranks;
    } sums = {.ranks = 1};
    bool ok = fill_shards(trainer, true, &sums.hash, error);
    mu_comm_all_reduce(comm, &sums, sizeof sums);
    if (!mu_comm_agree(comm, ok, error))
        return false;
    /* In a dry run, rank 0 may stand for ranks that do not exist. */
    if (sums.ranks < comm->world_size)
        return mu_base_check(config, plan, error);
    if (!plan->base_hash.text[0])
        plan->base_hash = mu_base_hash_text(sums.hash);
    return mu_base_hash_check(sums.hash, plan->base_hash.text, config->model_folder.text, error);
}
