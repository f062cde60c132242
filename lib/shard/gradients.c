#include "shard/gradients.h"

bool mu_gradients_init(mu_gradients *gradients, const mu_sharding *sharding, int64_t micro_batches,
                       int64_t sum_group, mu_error *error)
{
    const mu_layout *layout = sharding->layout;
    *gradients = (mu_gradients){
        .sharding = sharding,
        .rounds = mu_rounds_deal(micro_batches, sum_group, sharding->stage, sharding->comm->ranks),
        .held_group = sharding->stage == 1 ? 1 : mu_min(sum_group, micro_batches),
        .travelling = MU_NO_UNIT,
    };
    return (gradients->hand_sums = mu_allocate(layout->unit_count, sizeof(mu_buffer), error)) &&
           (gradients->group_sums =
                mu_allocate(layout->parameter_count, sizeof(mu_buffer), error)) &&
           (gradients->totals = mu_allocate(layout->parameter_count, sizeof(mu_buffer), error));
}

void mu_gradients_take_memory(mu_gradients *gradients, mu_memory *memory)
{
    const mu_layout *layout = gradients->sharding->layout;
    const mu_comm *comm = gradients->sharding->comm;
    mu_dtype dtype = gradients->sharding->dtype;
    int64_t largest_unit = 0, largest_share = 0;
    for (int lane = 0; lane < MU_LANES; lane++)
        gradients->lanes[lane] =
            mu_memory_take(memory, MU_MEMORY_GRADIENTS, MU_FP32, mu_layout_lane_size(layout, lane));
    for (int index = 0; index < layout->unit_count; index++) {
        const mu_unit *unit = &layout->units[index];
        int64_t share = 0;
        if (gradients->rounds.hand > 1)
            gradients->hand_sums[index] =
                mu_memory_take(memory, MU_MEMORY_GRADIENTS, MU_FP32, unit->size);
        for (int i = unit->first; i < unit->first + unit->count; i++) {
            int64_t count =
                mu_parameter_share(&layout->parameters[i], comm->ranks, comm->rank).count;
            gradients->totals[i] = mu_memory_take(memory, MU_MEMORY_GRADIENTS, MU_FP32, count);
            if (gradients->held_group > 1)
                gradients->group_sums[i] =
                    mu_memory_take(memory, MU_MEMORY_GRADIENTS, MU_FP32, count);
            share += count;
        }
        largest_unit = mu_max(largest_unit, unit->size);
        largest_share = mu_max(largest_share, share);
    }
    if (dtype != MU_FP32 && comm->ranks > 1)
        gradients->outgoing = mu_memory_take(memory, MU_MEMORY_GRADIENTS, dtype, largest_unit);
    gradients->incoming =
        mu_memory_take(memory, MU_MEMORY_GRADIENTS, dtype, largest_share * (comm->ranks - 1));
}

void mu_gradients_free(mu_gradients *gradients)
{
    free(gradients->hand_sums);
    free(gradients->group_sums);
    free(gradients->totals);
}

void mu_gradients_begin_round(mu_gradients *gradients, int64_t round)
{
    gradients->round = round;
}

mu_buffer mu_gradients_scratch(const mu_gradients *gradients, int unit)
{
    return gradients->lanes[gradients->sharding->layout->units[unit].lane];
}

/* The sum of this rank's hand for a unit, not yet rounded. */
static mu_buffer own_term(const mu_gradients *gradients, int unit)
{
    return gradients->rounds.hand > 1 ? gradients->hand_sums[unit]
                                      : mu_gradients_scratch(gradients, unit);
}

static bool has_term(const mu_gradients *gradients, int rank)
{
    return mu_rounds_hand(gradients->rounds, gradients->round, rank).count > 0;
}

static void send_unit(mu_gradients *gradients, int index)
{
    const mu_sharding *sharding = gradients->sharding;
    const mu_unit *unit = &sharding->layout->units[index];
    mu_comm *comm = sharding->comm;
    int64_t size = mu_dtype_size(sharding->dtype);
    bool sends = has_term(gradients, comm->rank);
    mu_buffer term = own_term(gradients, index), incoming = gradients->incoming;
    if (sends && gradients->outgoing.data) {
        sharding->device->ops->convert(sharding->device, gradients->outgoing, term, unit->size);
        term = gradients->outgoing;
    }
    for (int i = unit->first; i < unit->first + unit->count; i++) {
        const mu_parameter *parameter = &sharding->layout->parameters[i];
        mu_range mine = mu_parameter_share(parameter, comm->ranks, comm->rank);
        for (int peer = 0; peer < comm->ranks; peer++) {
            mu_range theirs = mu_parameter_share(parameter, comm->ranks, peer);
            if (peer != comm->rank && has_term(gradients, peer)) {
                comm->ops->post(comm, MU_CHANNEL_GRADIENTS,
                                (mu_transfer){peer, false, incoming.data, mine.count * size});
                incoming = mu_buffer_at(incoming, mine.count);
            }
            if (peer != comm->rank && sends)
                comm->ops->post(
                    comm, MU_CHANNEL_GRADIENTS,
                    (mu_transfer){peer, true,
                                  mu_buffer_at(term, parameter->offset + theirs.first).data,
                                  theirs.count * size});
        }
    }
    comm->ops->start(comm, MU_CHANNEL_GRADIENTS);
    gradients->travelling = index;
}

/* Adds the step's `position`-th term to our rows of a parameter. */
static void add_term(mu_gradients *gradients, int parameter, mu_buffer term, int64_t position,
                     int64_t count)
{
    mu_device *device = gradients->sharding->device;
    mu_dtype dtype = gradients->sharding->dtype;
    int64_t group = gradients->held_group;
    if (group > 1) {
        device->ops->accumulate(device, gradients->group_sums[parameter], term, dtype,
                                position % group == 0, count);
        if ((position + 1) % group != 0 && position + 1 < gradients->rounds.micro_batches)
            return;
        term = gradients->group_sums[parameter];
    }
    device->ops->accumulate(device, gradients->totals[parameter], term, dtype, position < group,
                            count);
}

static void receive_unit(mu_gradients *gradients)
{
    if (gradients->travelling == MU_NO_UNIT)
        return;
    const mu_layout *layout = gradients->sharding->layout;
    const mu_unit *unit = &layout->units[gradients->travelling];
    mu_comm *comm = gradients->sharding->comm;
    mu_buffer own = own_term(gradients, gradients->travelling), incoming = gradients->incoming;
    int64_t first_position = gradients->round / gradients->rounds.hand * comm->ranks;
    comm->ops->wait(comm, MU_CHANNEL_GRADIENTS);
    for (int i = unit->first; i < unit->first + unit->count; i++) {
        mu_range mine = mu_parameter_share(&layout->parameters[i], comm->ranks, comm->rank);
        for (int rank = 0; rank < comm->ranks && has_term(gradients, rank); rank++) {
            mu_buffer term = rank == comm->rank
                                 ? mu_buffer_at(own, layout->parameters[i].offset + mine.first)
                                 : incoming;
            add_term(gradients, i, term, first_position + rank, mine.count);
            if (rank != comm->rank)
                incoming = mu_buffer_at(incoming, mine.count);
        }
    }
    gradients->travelling = MU_NO_UNIT;
}

void mu_gradients_submit(mu_gradients *gradients, int unit)
{
    const mu_sharding *sharding = gradients->sharding;
    mu_rounds rounds = gradients->rounds;
    if (rounds.hand > 1 &&
        mu_rounds_micro_batch(rounds, gradients->round, sharding->comm->rank) >= 0)
        sharding->device->ops->accumulate(sharding->device, gradients->hand_sums[unit],
                                          mu_gradients_scratch(gradients, unit), sharding->dtype,
                                          gradients->round % rounds.hand == 0,
                                          sharding->layout->units[unit].size);
    if (!mu_rounds_hand_ends(rounds, gradients->round))
        return;
    receive_unit(gradients);
    send_unit(gradients, unit);
    /* With nothing to wait for, add the unit while it is still in the cache. */
    if (sharding->comm->ranks == 1)
        receive_unit(gradients);
}

void mu_gradients_end_round(mu_gradients *gradients)
{
    receive_unit(gradients);
}
