#include "shard/weights.h"

static mu_weight_slot *slot_of(const mu_weights *weights, int unit)
{
    const mu_sharding *sharding = weights->sharding;
    return &weights->slots[sharding->stage == 3 ? sharding->layout->units[unit].lane : unit];
}

bool mu_weights_init(mu_weights *weights, const mu_sharding *sharding, mu_error *error)
{
    *weights = (mu_weights){
        .sharding = sharding,
        .slot_count = sharding->stage == 3 ? MU_LANES : sharding->layout->unit_count,
        .arriving = MU_NO_UNIT,
    };
    return (weights->masters =
                mu_allocate(sharding->layout->parameter_count, sizeof(mu_buffer), error)) &&
           (weights->slots = mu_allocate(weights->slot_count, sizeof(mu_weight_slot), error));
}

void mu_weights_take_memory(mu_weights *weights, mu_memory *memory)
{
    const mu_sharding *sharding = weights->sharding;
    const mu_layout *layout = sharding->layout;
    for (int i = 0; i < weights->slot_count; i++) {
        int64_t size =
            sharding->stage == 3 ? mu_layout_lane_size(layout, i) : layout->units[i].size;
        weights->slots[i] = (mu_weight_slot){
            mu_memory_take(memory, MU_MEMORY_WEIGHTS, sharding->dtype, size), MU_NO_UNIT};
    }
    /* Working weights that stay, and are fp32, hold the masters as they are. */
    bool in_place = sharding->stage < 3 && sharding->dtype == MU_FP32;
    for (int i = 0; i < layout->parameter_count; i++) {
        const mu_parameter *parameter = &layout->parameters[i];
        mu_range mine = mu_parameter_share(parameter, sharding->comm->ranks, sharding->comm->rank);
        weights->masters[i] = in_place
                                  ? mu_buffer_at(slot_of(weights, parameter->unit)->buffer,
                                                 parameter->offset + mine.first)
                                  : mu_memory_take(memory, MU_MEMORY_MASTER, MU_FP32, mine.count);
    }
}

void mu_weights_free(mu_weights *weights)
{
    free(weights->masters);
    free(weights->slots);
}

static void gather_parameter(mu_weights *weights, int index, mu_buffer whole)
{
    mu_device *device = weights->sharding->device;
    mu_comm *comm = weights->sharding->comm;
    const mu_parameter *parameter = &weights->sharding->layout->parameters[index];
    int64_t size = mu_dtype_size(whole.dtype);
    mu_range mine = mu_parameter_share(parameter, comm->ranks, comm->rank);
    mu_buffer own = mu_buffer_at(whole, mine.first);
    if (own.data != weights->masters[index].data)
        device->ops->convert(device, own, weights->masters[index], mine.count);
    for (int distance = 1; distance < comm->ranks; distance++) {
        int peer = (comm->rank + distance) % comm->ranks;
        mu_range theirs = mu_parameter_share(parameter, comm->ranks, peer);
        comm->ops->post(comm, MU_CHANNEL_WEIGHTS,
                        (mu_transfer){peer, false, mu_buffer_at(whole, theirs.first).data,
                                      theirs.count * size});
        comm->ops->post(comm, MU_CHANNEL_WEIGHTS,
                        (mu_transfer){peer, true, own.data, mine.count * size});
    }
}

static void await_arrival(mu_weights *weights)
{
    mu_comm *comm = weights->sharding->comm;
    if (weights->arriving != MU_NO_UNIT)
        comm->ops->wait(comm, MU_CHANNEL_WEIGHTS);
    weights->arriving = MU_NO_UNIT;
}

static void fetch(mu_weights *weights, int unit)
{
    const mu_layout *layout = weights->sharding->layout;
    mu_comm *comm = weights->sharding->comm;
    mu_weight_slot *slot = slot_of(weights, unit);
    if (slot->unit == unit)
        return;
    await_arrival(weights);
    for (int i = layout->units[unit].first;
         i < layout->units[unit].first + layout->units[unit].count; i++)
        gather_parameter(weights, i, mu_buffer_at(slot->buffer, layout->parameters[i].offset));
    comm->ops->start(comm, MU_CHANNEL_WEIGHTS);
    slot->unit = weights->arriving = unit;
}

mu_buffer mu_weights_use(mu_weights *weights, int unit, int next)
{
    fetch(weights, unit);
    if (weights->arriving == unit)
        await_arrival(weights);
    if (next != MU_NO_UNIT)
        fetch(weights, next);
    return slot_of(weights, unit)->buffer;
}

void mu_weights_invalidate(mu_weights *weights)
{
    await_arrival(weights);
    for (int i = 0; i < weights->slot_count; i++)
        weights->slots[i].unit = MU_NO_UNIT;
}
