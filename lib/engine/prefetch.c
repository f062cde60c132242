#include "engine/prefetch.h"

#include "base/thread.h"

#include <assert.h>
#include <errno.h>

void mu_prefetcher_take_memory(mu_prefetcher *prefetcher, mu_memory *memory, int64_t input_bytes,
                               int64_t target_bytes)
{
    for (int i = 0; i < MU_PREFETCH_SLOTS; i++) {
        prefetcher->slots[i].inputs = mu_memory_take_bytes(memory, MU_MEMORY_HOST, input_bytes);
        prefetcher->slots[i].targets = mu_memory_take_bytes(memory, MU_MEMORY_HOST, target_bytes);
    }
}

static mu_prefetch_slot *slot_at(mu_prefetcher *prefetcher, int64_t index)
{
    return &prefetcher->slots[index % MU_PREFETCH_SLOTS];
}

static bool fill(const mu_data *data, mu_prefetch_slot *slot, mu_error *error)
{
    return slot->ok = mu_data_read(data, slot->samples, slot->inputs, slot->targets, error);
}

static void *read_ahead(void *context)
{
    mu_prefetcher *prefetcher = context;
    pthread_mutex_lock(&prefetcher->lock);
    while (!prefetcher->closing) {
        if (prefetcher->read == prefetcher->wanted) {
            pthread_cond_wait(&prefetcher->changed, &prefetcher->lock);
            continue;
        }
        mu_prefetch_slot *slot = slot_at(prefetcher, prefetcher->read);
        pthread_mutex_unlock(&prefetcher->lock);
        fill(prefetcher->data, slot, &(mu_error){0});
        pthread_mutex_lock(&prefetcher->lock);
        prefetcher->read++;
        pthread_cond_broadcast(&prefetcher->changed);
    }
    pthread_mutex_unlock(&prefetcher->lock);
    return NULL;
}

static bool start(mu_prefetcher *prefetcher, const mu_data *data, mu_error *error)
{
    prefetcher->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    prefetcher->changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    prefetcher->data = data;
    int failure = mu_thread_start(&prefetcher->thread, read_ahead, prefetcher);
    if (!failure)
        return true;
    prefetcher->data = NULL;
    errno = failure;
    return mu_fail_errno(error, MU_FAILED, "cannot start the thread that reads the data");
}

void mu_prefetcher_close(mu_prefetcher *prefetcher)
{
    if (!prefetcher->data)
        return;
    pthread_mutex_lock(&prefetcher->lock);
    prefetcher->closing = true;
    pthread_cond_broadcast(&prefetcher->changed);
    pthread_mutex_unlock(&prefetcher->lock);
    pthread_join(prefetcher->thread, NULL);
}

static void await_reads(mu_prefetcher *prefetcher, int64_t count)
{
    while (prefetcher->read < count)
        pthread_cond_wait(&prefetcher->changed, &prefetcher->lock);
}

/* Makes `samples` the micro-batch of that index. If it was another, the rest is dropped too. */
static void want(mu_prefetcher *prefetcher, int64_t index, mu_range samples)
{
    mu_prefetch_slot *slot = slot_at(prefetcher, index);
    if (index < prefetcher->wanted) {
        if (slot->samples.first == samples.first && slot->samples.count == samples.count)
            return;
        await_reads(prefetcher, prefetcher->wanted);
        prefetcher->read = index;
    }
    mu_data_expect(prefetcher->data, samples);
    slot->samples = samples;
    prefetcher->wanted = index + 1;
    pthread_cond_broadcast(&prefetcher->changed);
}

const mu_prefetch_slot *mu_prefetcher_take(mu_prefetcher *prefetcher, const mu_data *data,
                                           const mu_range *upcoming, int count, mu_error *error)
{
    if (!prefetcher->data && !start(prefetcher, data, error))
        return NULL;
    assert(data == prefetcher->data && count > 0 && count <= MU_PREFETCH_DEPTH);
    pthread_mutex_lock(&prefetcher->lock);
    for (int i = 0; i < count; i++)
        want(prefetcher, prefetcher->taken + i, upcoming[i]);
    await_reads(prefetcher, prefetcher->taken + 1);
    pthread_mutex_unlock(&prefetcher->lock);

    mu_prefetch_slot *slot = slot_at(prefetcher, prefetcher->taken);
    if (!slot->ok && !fill(data, slot, error))
        return NULL;
    prefetcher->taken++;
    return slot;
}
