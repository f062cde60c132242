#include "shard/weights.h"

#include "shard/bucket.h"
#include "shard/process_group.h"

#include <stdatomic.h>

/* A device may outlive its weights, and see later ones at the same address. */
static atomic_uint_fast64_t versions;

static mu_weight_slot *slot_of(const mu_weights *weights, int layer)
{
    const mu_sharding *sharding = weights->sharding;
    return &weights->slots[sharding->stage == 3 ? sharding->layout->layers[layer].slot : layer];
}

bool mu_weights_init(mu_weights *weights, const mu_sharding *sharding, const mu_layout *layout,
                     mu_error *error)
{
    *weights = (mu_weights){
        .sharding = sharding,
        .whole = *sharding,
        .slot_count = sharding->stage == 3 ? MU_WEIGHT_SLOTS : layout->layer_count,
        .in_flight = MU_NO_LAYER,
    };
    weights->whole.layout = layout;
    weights->source = weights->shards =
        mu_allocate(layout->parameter_count, sizeof(mu_buffer), error);
    return weights->shards &&
           (weights->masters =
                mu_allocate(sharding->layout->parameter_count, sizeof(mu_buffer), error)) &&
           (weights->slots = mu_allocate(weights->slot_count, sizeof(mu_weight_slot), error));
}

bool mu_weights_keep_averages(mu_weights *weights, mu_error *error)
{
    weights->averages =
        mu_allocate(weights->whole.layout->parameter_count, sizeof(mu_buffer), error);
    return weights->averages;
}

static mu_buffer take_shard(const mu_weights *weights, const mu_parameter *parameter,
                            mu_memory *memory)
{
    const mu_sharding *sharding = weights->sharding;
    mu_range mine = mu_parameter_shard(parameter, sharding->comm->world_size, sharding->comm->rank);
    bool trained = parameter->status == MU_TRAINED;
    mu_dtype dtype = trained ? MU_FP32 : sharding->dtype;
    /* Working weights that stay, and have the shard's dtype, hold it as it is. */
    if (sharding->stage < 3 && dtype == sharding->dtype && !(trained && weights->averages))
        return mu_buffer_at(slot_of(weights, parameter->layer)->buffer,
                            parameter->offset + mine.first);
    return mu_memory_take(memory, trained ? MU_MEMORY_MASTER : MU_MEMORY_WEIGHTS, dtype,
                          mine.count);
}

static mu_buffer take_average(const mu_weights *weights, int index, mu_memory *memory)
{
    const mu_comm *comm = weights->sharding->comm;
    const mu_parameter *parameter = &weights->whole.layout->parameters[index];
    if (parameter->status != MU_TRAINED)
        return weights->shards[index];
    return mu_memory_take(memory, MU_MEMORY_OPTIMIZER, MU_FP32,
                          mu_parameter_shard(parameter, comm->world_size, comm->rank).count);
}

/* Absent unless the layer is one parameter that lives in the model's own memory. */
static mu_buffer home_of(const mu_weights *weights, int layer)
{
    const mu_layout *layout = weights->whole.layout;
    const mu_layout_layer *members = &layout->layers[layer];
    return members->count == 1 ? layout->parameters[members->first].home : (mu_buffer){0};
}

static mu_buffer take_slot(const mu_weights *weights, int slot, mu_memory *memory)
{
    const mu_sharding *sharding = &weights->whole;
    if (sharding->stage == 3)
        return mu_memory_take(memory, MU_MEMORY_WEIGHTS, sharding->dtype,
                              mu_layout_slot_size(sharding->layout, slot));
    mu_buffer home = home_of(weights, slot);
    if (!home.data || home.dtype != sharding->dtype)
        return mu_memory_take(memory, MU_MEMORY_WEIGHTS, sharding->dtype,
                              sharding->layout->layers[slot].size);
    /* A dry run gets no address, or it would load its checkpoint over the model's weights. */
    return memory->blocks[MU_MEMORY_WEIGHTS] ? home : (mu_buffer){.dtype = home.dtype};
}

void mu_weights_take_memory(mu_weights *weights, mu_memory *memory)
{
    const mu_sharding *sharding = &weights->whole;
    const mu_layout *layout = sharding->layout;
    for (int i = 0; i < weights->slot_count; i++)
        weights->slots[i] =
            (mu_weight_slot){.buffer = take_slot(weights, i, memory), .layer = MU_NO_LAYER};
    weights->bucket = mu_bucket_take_memory(sharding, memory, MU_MEMORY_WEIGHTS);
    for (int i = 0, trained = 0; i < layout->parameter_count; i++) {
        weights->shards[i] = take_shard(weights, &layout->parameters[i], memory);
        if (layout->parameters[i].status == MU_TRAINED)
            weights->masters[trained++] = weights->shards[i];
        if (weights->averages)
            weights->averages[i] = take_average(weights, i, memory);
    }
}

void mu_weights_free(mu_weights *weights)
{
    free(weights->shards);
    free(weights->masters);
    free(weights->averages);
    free(weights->slots);
}

/* This rank sends the shards `ours`, and source i sends the i-th range of the size of `first`. */
typedef struct {
    mu_process_group destinations, sources;
    mu_range ours, first;
} all_gather_phase;

static void start_phase(const mu_weights *weights, int layer, all_gather_phase s)
{
    const mu_sharding *sharding = weights->moving;
    for (int i = 0; i < s.sources.count; i++)
        mu_bucket_post(sharding, layer, MU_CHANNEL_WEIGHTS, mu_process_group_rank(s.sources, i),
                       MU_RECEIVE, weights->bucket,
                       (mu_range){s.first.first + i * s.first.count, s.first.count});
    for (int i = 0; i < s.destinations.count; i++)
        mu_bucket_post(sharding, layer, MU_CHANNEL_WEIGHTS,
                       mu_process_group_rank(s.destinations, i), MU_SEND, weights->bucket, s.ours);
    sharding->comm->ops->start(sharding->comm, MU_CHANNEL_WEIGHTS);
}

static mu_process_groups process_groups_of(const mu_sharding *sharding)
{
    return mu_process_groups_of(sharding->comm->rank, sharding->comm->world_size,
                                sharding->intra_node_size);
}

/* The second phase. If a local peer relays this rank's shard, the shard comes back unchanged. */
static void all_gather_intra_node(const mu_weights *weights, int layer)
{
    mu_process_groups groups = process_groups_of(weights->sharding);
    mu_range part = {groups.inter_node_owners.first, groups.inter_node_owners.count};
    if (groups.intra_node.count > 1)
        start_phase(weights, layer,
                    (all_gather_phase){.destinations = groups.intra_node,
                                       .sources = groups.intra_node,
                                       .ours = part,
                                       .first = {0, part.count}});
}

/* Starts the communicator's all-gather, or else the inter-node phase. */
static void start_all_gather(const mu_weights *weights, int layer)
{
    const mu_sharding *sharding = weights->moving;
    mu_comm *comm = sharding->comm;
    mu_process_groups groups = process_groups_of(sharding);
    if (comm->ops->all_gather)
        comm->ops->all_gather(comm, MU_CHANNEL_WEIGHTS, weights->bucket.data,
                              mu_bucket_shard_size(sharding, layer) *
                                  mu_dtype_size(sharding->dtype));
    else
        start_phase(weights, layer,
                    (all_gather_phase){.destinations = groups.inter_node_relays,
                                       .sources = groups.inter_node_owners,
                                       .ours = {comm->rank, 1},
                                       .first = {groups.inter_node_owners.first, 1}});
}

static void finish_all_gather(mu_weights *weights)
{
    const mu_sharding *sharding = weights->moving;
    mu_comm *comm = weights->sharding->comm;
    int layer = weights->in_flight;
    if (layer == MU_NO_LAYER)
        return;
    if (!comm->ops->all_gather) {
        comm->ops->wait(comm, MU_CHANNEL_WEIGHTS);
        all_gather_intra_node(weights, layer);
    }
    comm->ops->wait(comm, MU_CHANNEL_WEIGHTS);
    /* This rank's own rows are skipped: they may be the masters, which a snapshot may be reading.
     */
    const mu_range others[] = {{0, comm->rank},
                               {comm->rank + 1, comm->world_size - comm->rank - 1}};
    for (int i = 0; i < MU_COUNT(others); i++)
        mu_bucket_unpack(sharding, layer, slot_of(weights, layer)->buffer, weights->bucket,
                         others[i]);
    mu_buffer home = home_of(weights, layer), whole = slot_of(weights, layer)->buffer;
    if (home.data && home.data != whole.data)
        sharding->device->ops->convert(sharding->device, home, whole,
                                       sharding->layout->layers[layer].size);
    weights->in_flight = MU_NO_LAYER;
}

static void place_own_rows(const mu_weights *weights, int index, mu_buffer slot)
{
    const mu_sharding *sharding = &weights->whole;
    const mu_parameter *parameter = &sharding->layout->parameters[index];
    mu_buffer shard = weights->source[index];
    mu_range mine = mu_parameter_shard(parameter, sharding->comm->world_size, sharding->comm->rank);
    mu_buffer own = mu_buffer_at(slot, parameter->offset + mine.first);
    bool moves = weights->moving == sharding || parameter->status == MU_TRAINED;
    if (moves && own.data != shard.data)
        sharding->device->ops->convert(sharding->device, own, shard, mine.count);
}

static void fetch(mu_weights *weights, int layer)
{
    mu_weight_slot *slot = slot_of(weights, layer);
    const mu_sharding *sharding = slot->layer == layer ? weights->sharding : &weights->whole;
    const mu_layout_layer *members = &weights->whole.layout->layers[layer];
    if (slot->layer == layer && (!slot->stale || sharding->layout->layers[layer].count == 0))
        return;
    finish_all_gather(weights);
    weights->moving = sharding;
    for (int i = members->first; i < members->first + members->count; i++)
        place_own_rows(weights, i, slot->buffer);
    if (sharding->comm->world_size > 1)
        mu_bucket_pack(sharding, layer, weights->bucket, slot->buffer,
                       (mu_range){sharding->comm->rank, 1});
    start_all_gather(weights, layer);
    slot->layer = weights->in_flight = layer;
    slot->stale = false;
    slot->version = atomic_fetch_add(&versions, 1) + 1;
}

mu_buffer mu_weights_all_gather(mu_weights *weights, int layer, int next)
{
    fetch(weights, layer);
    if (weights->in_flight == layer)
        finish_all_gather(weights);
    if (next != MU_NO_LAYER)
        fetch(weights, next);
    return slot_of(weights, layer)->buffer;
}

uint64_t mu_weights_version(const mu_weights *weights, int layer)
{
    return slot_of(weights, layer)->version;
}

void mu_weights_invalidate(mu_weights *weights)
{
    finish_all_gather(weights);
    for (int i = 0; i < weights->slot_count; i++)
        weights->slots[i].stale = true;
}

void mu_weights_select(mu_weights *weights, mu_weight_source source)
{
    const mu_buffer *chosen =
        source == MU_AVERAGED_WEIGHTS && weights->averages ? weights->averages : weights->shards;
    if (chosen != weights->source)
        mu_weights_invalidate(weights);
    weights->source = chosen;
}

void mu_weights_bring_home(mu_weights *weights)
{
    for (int layer = 0; layer < weights->whole.layout->layer_count; layer++) {
        if (home_of(weights, layer).data)
            mu_weights_all_gather(weights, layer, MU_NO_LAYER);
    }
}
