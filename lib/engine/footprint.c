#include "engine/footprint.h"

#include "base/host.h"

/* From operation counts: rounds in which some ranks have no samples, and uneven Newton-Schulz. */
static double idle_fraction(const mu_trainer *trainer)
{
    const mu_config *config = trainer->config;
    const mu_settings *settings = &trainer->plan.settings;
    const mu_blocks *blocks = &trainer->optimizer.blocks;
    double per_sample = config->model->flops(config->model_values, settings);
    double work = per_sample * (double)settings->train.batch_size + blocks->total_cost;
    double longest = per_sample * (double)(settings->train.micro_batch_size *
                                           mu_rounds_count(trainer->gradients.rounds)) +
                     blocks->highest_load;
    return trainer->sharding.comm->world_size == 1
               ? 0
               : 1 - work / (longest * trainer->sharding.comm->world_size);
}

static int64_t overhead_of(const mu_trainer *trainer)
{
    const mu_device *device = trainer->sharding.device;
    bool fits = 2 * trainer->memory.taken[MU_MEMORY_WEIGHTS] <= device->weight_cache;
    return device->overhead - (fits ? 0 : device->weight_cache);
}

mu_footprint mu_footprint_of(const mu_trainer *trainer)
{
    const mu_device *device = trainer->sharding.device;
    int64_t overhead = overhead_of(trainer);
    mu_footprint footprint = {
        .overhead = overhead, .device = overhead, .idle = idle_fraction(trainer)};
    for (mu_memory_kind kind = 0; kind < MU_MEMORY_KINDS; kind++) {
        footprint.kinds[kind] = trainer->memory.taken[kind];
        *(kind >= MU_MEMORY_HOST && !device->is_host ? &footprint.host : &footprint.device) +=
            footprint.kinds[kind];
    }
    return footprint;
}

typedef enum { DEVICE_MEMORY, HOST_MEMORY } shortage;

static mu_text remedies(const mu_trainer *trainer, shortage lacking)
{
    bool of_host = lacking == HOST_MEMORY;
    const mu_settings *settings = &trainer->plan.settings;
    bool of_device = !of_host || trainer->sharding.device->is_host;
    const struct {
        bool applies;
        const char *text;
    } options[] = {
        {of_device && settings->train.micro_batch_size > 1, "a smaller train.micro_batch_size, "},
        {of_device && !settings->train.recompute && !settings->train.recompute_mlp,
         "train.recompute_mlp, "},
        {of_device && !settings->train.recompute, "train.recompute, "},
        {of_device && settings->train.zero_stage < 3, "a higher train.zero_stage, "},
        {of_device && settings->train.dtype == MU_FP32, "train.dtype bf16, "},
        {settings->momentum_dtype == MU_FP32, "optimizer.momentum_dtype bf16, "},
        {of_host && settings->checkpoint.background, "checkpoint.background false, "},
    };
    mu_text list = {""};
    for (int i = 0; i < MU_COUNT(options); i++)
        list = mu_text_of("%s%s", list.text, options[i].applies ? options[i].text : "");
    return mu_text_of("%s%smore nodes", list.text, list.text[0] ? "or " : "");
}

bool mu_footprint_check(const mu_trainer *trainer, mu_error *error)
{
    const mu_device *device = trainer->sharding.device;
    mu_footprint needs = mu_footprint_of(trainer);
    int local_ranks = trainer->sharding.comm->local_world_size;
    int64_t host = device->is_host ? needs.device : needs.host,
            room = mu_host_memory() / local_ranks;
    if (!device->is_host && needs.device > device->capacity)
        return mu_fail(error, MU_CONFIG, "a rank needs %s of memory, and its GPU has %s; try %s",
                       mu_text_size(needs.device).text, mu_text_size(device->capacity).text,
                       remedies(trainer, DEVICE_MEMORY).text);
    if (host > room)
        return mu_fail(error, MU_CONFIG,
                       "a rank needs %s of memory, and this node has %s for each of its %d; try %s",
                       mu_text_size(host).text, mu_text_size(room).text, local_ranks,
                       remedies(trainer, HOST_MEMORY).text);
    return true;
}
