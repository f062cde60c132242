#include "comm/staging.h"

#include "base/common.h"

typedef struct {
    mu_staging *staging;
    mu_channel channel;
    const mu_transfer *transfers, *end;
    mu_range window; /* of each stream */
} turn;

static int64_t pinned_bytes(const mu_staging *staging)
{
    return 2 * staging->slot_bytes * staging->comm->ranks;
}

bool mu_staging_allocate(mu_staging *staging, mu_error *error)
{
    mu_device *device = staging->device;
    int ranks = staging->comm->ranks;
    staging->slot_bytes = mu_round_up(mu_divide_up(4 * MU_MIB, ranks), 64 * MU_KIB);
    return (staging->lengths = mu_allocate(ranks, sizeof *staging->lengths, error)) &&
           (staging->slots = device->ops->allocate(device, pinned_bytes(staging), true, error));
}

void mu_staging_release(mu_staging *staging)
{
    if (staging->slots)
        staging->device->ops->release(staging->device, staging->slots, pinned_bytes(staging), true);
    free(staging->lengths);
}

static char *slot_of(const mu_staging *staging, bool sends, int peer)
{
    return staging->slots + ((int64_t)sends * staging->comm->ranks + peer) * staging->slot_bytes;
}

/* Leaves the length of each stream of one direction in `lengths`, and `copies` its window. */
static void walk(const turn *t, bool sends, bool copies)
{
    mu_device *device = t->staging->device;
    int64_t *lengths = t->staging->lengths;
    memset(lengths, 0, (size_t)t->staging->comm->ranks * sizeof *lengths);
    for (const mu_transfer *transfer = t->transfers; transfer < t->end; transfer++) {
        if (transfer->sends != sends)
            continue;
        mu_range whole = {lengths[transfer->peer], transfer->bytes};
        mu_range part = mu_range_overlap(whole, t->window);
        lengths[transfer->peer] += transfer->bytes;
        if (!copies || part.count == 0)
            continue;
        char *there = (char *)transfer->data + (part.first - whole.first);
        char *here = slot_of(t->staging, sends, transfer->peer) + (part.first - t->window.first);
        if (sends)
            device->ops->download(device, here, there, part.count);
        else
            device->ops->upload(device, there, here, part.count);
    }
}

/* Returns whether any of the streams goes on after the window. */
static bool post_slots(const turn *t, bool sends)
{
    mu_staging *staging = t->staging;
    bool more = false;
    for (int peer = 0; peer < staging->comm->ranks; peer++) {
        mu_range part = mu_range_overlap((mu_range){0, staging->lengths[peer]}, t->window);
        staging->host->post(staging->comm, t->channel,
                            (mu_transfer){peer, sends, slot_of(staging, sends, peer), part.count});
        more |= staging->lengths[peer] > t->window.first + t->window.count;
    }
    return more;
}

void mu_staging_exchange(mu_staging *staging, mu_channel channel, const mu_transfer *transfers,
                         int count)
{
    if (count == 0)
        return;
    turn t = {staging, channel, transfers, transfers + count, {0, staging->slot_bytes}};
    for (bool more = true; more; t.window.first += t.window.count) {
        walk(&t, true, true);
        /* A failed device says so again at the caller's `finish`. Until then the peers need us. */
        mu_error later;
        staging->device->ops->finish(staging->device, &later);
        more = post_slots(&t, true);
        walk(&t, false, false);
        more |= post_slots(&t, false);
        staging->host->start(staging->comm, channel);
        staging->host->wait(staging->comm, channel);
        walk(&t, false, true);
    }
}
