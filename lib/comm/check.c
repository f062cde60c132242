#include "comm/check.h"

#include "base/common.h"
#include "base/random.h"
#include "device/memory.h"

/* Each buffer is [channel, peer, length]. A kernel fills `outgoing`, as in training. */
typedef struct {
    mu_comm *comm;
    int64_t length, count;
    mu_buffer kept, outgoing, incoming;
    float *host;
} check;

static void take_memory(check *c, mu_memory *memory)
{
    c->kept = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, c->count);
    c->outgoing = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, c->count);
    c->incoming = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, c->count);
    c->host = mu_memory_take(memory, MU_MEMORY_HOST, MU_FP32, c->count).data;
}

static int peer_at(const check *c, int64_t index)
{
    return (int)(index / c->length % c->comm->ranks);
}

/* What goes from one rank to another, given the index of its place on either. */
static float value(const check *c, int from, int to, int64_t index)
{
    int64_t channel = index / c->length / c->comm->ranks;
    uint64_t stream = (uint64_t)((channel * c->comm->ranks + from) * c->comm->ranks + to);
    return (float)(mu_random(stream, (uint64_t)(index % c->length)) >> 40);
}

/* As an empty, a short and a long piece, which must not change places. */
static void post_pieces(const check *c, mu_channel channel, int peer, bool sends)
{
    const int64_t cuts[] = {0, 0, 3, c->length};
    int64_t first = ((int64_t)channel * c->comm->ranks + peer) * c->length;
    for (int i = 0; i + 1 < MU_COUNT(cuts); i++) {
        void *data = mu_buffer_at(sends ? c->outgoing : c->incoming, first + cuts[i]).data;
        int64_t bytes = (cuts[i + 1] - cuts[i]) * (int64_t)sizeof(float);
        c->comm->ops->post(c->comm, channel, (mu_transfer){peer, sends, data, bytes});
    }
}

static bool exchange(const check *c, mu_device *device, mu_error *error)
{
    mu_comm *comm = c->comm;
    int64_t bytes = c->count * (int64_t)sizeof(float);
    for (int64_t i = 0; i < c->count; i++)
        c->host[i] = value(c, comm->rank, peer_at(c, i), i);
    device->ops->upload(device, c->kept.data, c->host, bytes);
    device->ops->convert(device, c->outgoing, c->kept, c->count);
    for (mu_channel channel = 0; channel < MU_CHANNELS; channel++) {
        for (int peer = 0; peer < comm->ranks; peer++) {
            if (peer == comm->rank)
                continue;
            post_pieces(c, channel, peer, false);
            post_pieces(c, channel, peer, true);
        }
        comm->ops->start(comm, channel);
    }
    for (mu_channel channel = 0; channel < MU_CHANNELS; channel++)
        comm->ops->wait(comm, channel);
    device->ops->download(device, c->host, c->incoming.data, bytes);
    if (!device->ops->finish(device, error))
        return false;
    for (int64_t i = 0; i < c->count; i++) {
        int peer = peer_at(c, i);
        if (c->host[i] != (peer == comm->rank ? 0 : value(c, peer, comm->rank, i)))
            return mu_fail(error, MU_FAILED, "what rank %d sent to rank %d arrived damaged", peer,
                           comm->rank);
    }
    return true;
}

bool mu_comm_check(mu_comm *comm, mu_device *device, bool thorough, mu_error *error)
{
    if (comm->ranks == 1)
        return true;
    /* Odd, and if thorough, more than the slots for ranks that share a GPU hold. */
    check c = {comm, 1001 + 2 * (thorough ? 640 * MU_KIB / comm->ranks : 0)};
    c.count = MU_CHANNELS * c.length * comm->ranks;
    mu_memory memory = {device};
    take_memory(&c, &memory);
    bool ok = mu_comm_agree(comm, mu_memory_allocate(&memory, error), error);
    if (ok) {
        take_memory(&c, &memory);
        ok = mu_comm_agree(comm, exchange(&c, device, error), error);
    }
    mu_memory_release(&memory);
    return ok || mu_fail_within(error, "the self-test of exchanges fails");
}
