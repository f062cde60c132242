#include "shard/hop.h"

static mu_range elements_of(const mu_sharding *sharding, int index, mu_range holders)
{
    return mu_held_by(&sharding->layout->parameters[index], sharding->comm->ranks, holders);
}

static int64_t unit_elements(const mu_sharding *sharding, const mu_unit *unit, mu_range holders)
{
    int64_t count = 0;
    for (int i = unit->first; i < unit->first + unit->count; i++)
        count += elements_of(sharding, i, holders).count;
    return count;
}

int64_t mu_hop_largest(const mu_sharding *sharding, mu_range holders)
{
    int64_t largest = 0;
    for (int i = 0; i < sharding->layout->unit_count; i++)
        largest = mu_max(largest, unit_elements(sharding, &sharding->layout->units[i], holders));
    return largest;
}

static int others_among(mu_peers peers, int rank)
{
    int others = 0;
    for (int i = 0; i < peers.count; i++)
        others += mu_peer_at(peers, i) != rank;
    return others;
}

void mu_hop_take_memory(mu_hop *hop, mu_memory *memory)
{
    const mu_sharding *sharding = hop->sharding;
    int rank = sharding->comm->rank;
    if (sharding->dtype != MU_FP32 && others_among(hop->sinks, rank) > 0)
        hop->outgoing = mu_memory_take(memory, MU_MEMORY_GRADIENTS, sharding->dtype,
                                       mu_hop_largest(sharding, hop->has));
    hop->incoming =
        mu_memory_take(memory, MU_MEMORY_GRADIENTS, sharding->dtype,
                       mu_hop_largest(sharding, hop->gets) * others_among(hop->sources, rank));
}

static void post(const mu_hop *hop, int peer, bool sends, mu_buffer buffer, int64_t count)
{
    mu_comm *comm = hop->sharding->comm;
    comm->ops->post(
        comm, MU_CHANNEL_GRADIENTS,
        (mu_transfer){peer, sends, buffer.data, count * mu_dtype_size(hop->sharding->dtype)});
}

static void send_term(const mu_hop *hop, const mu_unit *unit)
{
    const mu_sharding *sharding = hop->sharding;
    mu_buffer term = hop->term;
    if (hop->outgoing.data) {
        sharding->device->ops->convert(sharding->device, hop->outgoing, term,
                                       unit_elements(sharding, unit, hop->has));
        term = hop->outgoing;
    }
    int64_t span = hop->has.count / hop->sinks.count;
    for (int i = unit->first; i < unit->first + unit->count; i++) {
        for (int sink = 0; sink < hop->sinks.count; sink++) {
            int64_t count =
                elements_of(sharding, i, (mu_range){hop->has.first + sink * span, span}).count;
            if (mu_peer_at(hop->sinks, sink) != sharding->comm->rank)
                post(hop, mu_peer_at(hop->sinks, sink), true, term, count);
            term = mu_buffer_at(term, count);
        }
    }
}

void mu_hop_post(mu_hop *hop, int unit, mu_buffer term, bool sends, int present)
{
    const mu_unit *members = &hop->sharding->layout->units[unit];
    mu_buffer incoming = hop->incoming;
    hop->unit = unit;
    hop->term = term;
    hop->present = present;
    for (int i = members->first; i < members->first + members->count; i++) {
        int64_t count = elements_of(hop->sharding, i, hop->gets).count;
        for (int source = 0; source < present; source++) {
            if (mu_peer_at(hop->sources, source) == hop->sharding->comm->rank)
                continue;
            post(hop, mu_peer_at(hop->sources, source), false, incoming, count);
            incoming = mu_buffer_at(incoming, count);
        }
    }
    if (sends)
        send_term(hop, members);
}

void mu_hop_collect(mu_hop *hop, void (*add)(void *context, const mu_term *term), void *context)
{
    const mu_unit *unit = &hop->sharding->layout->units[hop->unit];
    mu_buffer own = hop->term, incoming = hop->incoming;
    int64_t place = 0;
    for (int i = unit->first; i < unit->first + unit->count; i++) {
        mu_range has = elements_of(hop->sharding, i, hop->has),
                 gets = elements_of(hop->sharding, i, hop->gets);
        for (int source = 0; source < hop->present && gets.count > 0; source++) {
            bool ours = mu_peer_at(hop->sources, source) == hop->sharding->comm->rank;
            add(context, &(mu_term){i,
                                    source,
                                    {place, gets.count},
                                    ours ? mu_buffer_at(own, gets.first - has.first) : incoming});
            incoming = mu_buffer_at(incoming, ours ? 0 : gets.count);
        }
        own = mu_buffer_at(own, has.count);
        place += gets.count;
    }
    hop->unit = MU_NO_UNIT;
}
