#include "storage/cache.h"

#include "base/thread.h"

#include <errno.h>
#include <math.h>
#include <pthread.h>
#include <search.h>

typedef enum { UNUSED, QUEUED, LOADING, READY, FAILED } block_state;

typedef struct block {
    mu_s3_object *object;
    int64_t index;
    block_state state;
    char *bytes;
    mu_error *failure;       /* while it is FAILED, unless memory is short */
    TAILQ_ENTRY(block) link; /* in `queue` while it is QUEUED, and in `idle` unless it is LOADING */
} block;

struct mu_cache {
    mu_storage storage;
    atomic_bool closing;
    block *blocks;
    int64_t block_count;

    pthread_mutex_t mutex; /* of what follows, and of the blocks */
    pthread_cond_t wanted, arrived;
    void *known;               /* a tree of the blocks that are not UNUSED */
    TAILQ_HEAD(, block) queue; /* the most urgent first */
    TAILQ_HEAD(, block) idle;  /* the first is the next to make way */
    int64_t pending;           /* blocks that are QUEUED or LOADING */
    double last_arrival;       /* or when the wait for one began */
    mu_error last_failure;     /* since that */
    pthread_t threads[MU_CACHE_THREADS];
    int thread_count;
};

static int compare_blocks(const void *first, const void *second)
{
    const block *a = first, *b = second;
    if (a->object != b->object)
        return (uintptr_t)a->object < (uintptr_t)b->object ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

static mu_range bytes_of(const block *b)
{
    return mu_range_piece(b->object->size, MU_CACHE_BLOCK, b->index);
}

/* Holds the mutex, except during the request. */
static void load(mu_cache *cache, block *b)
{
    mu_error failure;
    TAILQ_REMOVE(&cache->queue, b, link);
    b->state = LOADING;
    pthread_mutex_unlock(&cache->mutex);
    bool ok = (b->bytes || (b->bytes = mu_allocate(MU_CACHE_BLOCK, 1, &failure))) &&
              mu_s3_read(&cache->storage, b->object, b->bytes, bytes_of(b), MU_DATA, &failure);
    pthread_mutex_lock(&cache->mutex);
    b->state = ok ? READY : FAILED;
    if (!ok && (b->failure = malloc(sizeof failure)))
        *b->failure = failure;
    cache->last_failure = ok ? (mu_error){0} : failure;
    cache->last_arrival = ok ? mu_now() : cache->last_arrival;
    cache->pending--;
    TAILQ_INSERT_TAIL(&cache->idle, b, link);
    pthread_cond_broadcast(&cache->arrived);
}

static void *fetch_blocks(void *context)
{
    mu_cache *cache = context;
    pthread_mutex_lock(&cache->mutex);
    while (!cache->closing) {
        if (TAILQ_EMPTY(&cache->queue))
            pthread_cond_wait(&cache->wanted, &cache->mutex);
        else
            load(cache, TAILQ_FIRST(&cache->queue));
    }
    pthread_mutex_unlock(&cache->mutex);
    return NULL;
}

/* For one that is idle. */
static void forget(mu_cache *cache, block *b)
{
    if (b->state != UNUSED)
        tdelete(b, &cache->known, compare_blocks);
    free(b->failure);
    b->failure = NULL;
    b->state = UNUSED;
}

/* Finds a block, which counts as a use, or else queues it if fewer than `max_pending` are. */
static block *want(mu_cache *cache, mu_s3_object *object, int64_t index, int64_t max_pending)
{
    block **found = tfind(&(block){object, index}, &cache->known, compare_blocks);
    if (found && (*found)->state == READY) {
        TAILQ_REMOVE(&cache->idle, *found, link);
        TAILQ_INSERT_TAIL(&cache->idle, *found, link);
    }
    if (found || cache->pending >= max_pending)
        return found ? *found : NULL;
    block *b = TAILQ_FIRST(&cache->idle);
    forget(cache, b);
    b->object = object;
    b->index = index;
    if (!tsearch(b, &cache->known, compare_blocks))
        return NULL;
    b->state = QUEUED;
    TAILQ_REMOVE(&cache->idle, b, link);
    TAILQ_INSERT_TAIL(&cache->queue, b, link);
    if (cache->pending++ == 0 && !cache->last_failure.code)
        cache->last_arrival = mu_now();
    pthread_cond_signal(&cache->wanted);
    return b;
}

static mu_range blocks_of(const mu_s3_object *object, mu_range range)
{
    range = mu_range_overlap(range, (mu_range){0, object->size});
    int64_t first = range.first / MU_CACHE_BLOCK;
    return (mu_range){
        first, range.count ? mu_divide_up(range.first + range.count, MU_CACHE_BLOCK) - first : 0};
}

void mu_cache_expect(mu_cache *cache, mu_s3_object *object, mu_range range)
{
    mu_range blocks = blocks_of(object, range);
    pthread_mutex_lock(&cache->mutex);
    for (int64_t i = 0; i < blocks.count; i++)
        want(cache, object, blocks.first + i, cache->block_count / 2);
    pthread_mutex_unlock(&cache->mutex);
}

/* False, without a wait, if the store has been silent for `timeout`. */
static bool await_arrival(mu_cache *cache, double timeout)
{
    double end = fmin(cache->last_arrival + timeout, mu_now() + 1);
    if (end <= mu_now())
        return false;
    struct timespec until = {(time_t)end, (long)(1e9 * fmod(end, 1))};
    pthread_cond_timedwait(&cache->arrived, &cache->mutex, &until);
    return true;
}

/* Holds the mutex, except while it waits. */
static const block *await_block(mu_cache *cache, mu_s3_object *object, int64_t index,
                                double timeout, mu_error *error)
{
    do {
        block *b = want(cache, object, index, cache->block_count);
        block_state state = b ? b->state : UNUSED;
        if (state == READY)
            return b;
        if (state == FAILED) {
            mu_error failure = b->failure ? *b->failure : (mu_error){MU_FAILED, "out of memory"};
            forget(cache, b);
            if (cache->last_failure.code) {
                *error = failure;
                return NULL;
            }
            want(cache, object, index, cache->block_count); /* the store has recovered since */
        }
        if (state == QUEUED) {
            TAILQ_REMOVE(&cache->queue, b, link);
            TAILQ_INSERT_HEAD(&cache->queue, b, link);
        }
    } while (await_arrival(cache, timeout));
    if (cache->last_failure.code)
        mu_error_set(error, MU_IO, "%s", cache->last_failure.text);
    else
        mu_error_set(error, MU_IO, "cannot read %s: the store has sent no data for %g s",
                     object->location, timeout);
    return NULL;
}

bool mu_cache_read(mu_cache *cache, mu_s3_object *object, void *data, mu_range range,
                   double timeout, mu_error *error)
{
    if (range.count > object->size - range.first)
        return mu_fail(error, MU_DATA, "%s ends early, at byte %" PRId64, object->location,
                       object->size);
    mu_cache_expect(cache, object, range);
    mu_range blocks = blocks_of(object, range);
    bool ok = true;
    pthread_mutex_lock(&cache->mutex);
    for (int64_t i = 0; ok && i < blocks.count; i++) {
        const block *b = await_block(cache, object, blocks.first + i, timeout, error);
        mu_range part = (ok = b) ? mu_range_overlap(range, bytes_of(b)) : (mu_range){0};
        if (ok)
            memcpy((char *)data + (part.first - range.first),
                   b->bytes + part.first % MU_CACHE_BLOCK, (size_t)part.count);
    }
    pthread_mutex_unlock(&cache->mutex);
    return ok;
}

mu_cache *mu_cache_create(int64_t size, mu_error *error)
{
    mu_cache *cache = mu_allocate(1, sizeof *cache, error);
    if (!cache)
        return NULL;
    *cache = (mu_cache){.storage = mu_storage_default,
                        .mutex = PTHREAD_MUTEX_INITIALIZER,
                        .wanted = PTHREAD_COND_INITIALIZER};
    cache->storage.cancel = &cache->closing;
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&cache->arrived, &monotonic);
    TAILQ_INIT(&cache->queue);
    TAILQ_INIT(&cache->idle);
    bool ok = (cache->blocks = mu_allocate(size / MU_CACHE_BLOCK, sizeof(block), error));
    for (; ok && cache->block_count < size / MU_CACHE_BLOCK; cache->block_count++)
        TAILQ_INSERT_TAIL(&cache->idle, &cache->blocks[cache->block_count], link);
    for (; ok && cache->thread_count < MU_CACHE_THREADS; cache->thread_count += ok)
        ok =
            !(errno = mu_thread_start(&cache->threads[cache->thread_count], fetch_blocks, cache)) ||
            mu_fail_errno(error, MU_FAILED, "cannot start a thread that fetches data");
    if (ok)
        return cache;
    mu_cache_destroy(cache);
    return NULL;
}

void mu_cache_destroy(mu_cache *cache)
{
    if (!cache)
        return;
    pthread_mutex_lock(&cache->mutex);
    cache->closing = true;
    pthread_cond_broadcast(&cache->wanted);
    pthread_mutex_unlock(&cache->mutex);
    for (int i = 0; i < cache->thread_count; i++)
        pthread_join(cache->threads[i], NULL);
    for (block *b = cache->blocks; b && b < cache->blocks + cache->block_count; b++) {
        forget(cache, b);
        free(b->bytes);
    }
    free(cache->blocks);
    free(cache);
}
