#include "base/pool.h"

#include "base/common.h"

#include <assert.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

/*
 * Operations follow each other within microseconds, so an idle worker spins. It then yields, in
 * case the cores are oversubscribed, and at last sleeps, so that a paused run costs nothing.
 */
enum { SPINS = 200, YIELDS = 4000 };

/* The first is the caller's own thread, and has no handle. */
typedef struct {
    /* How many of its tasks nobody has begun. While a thread holds one, the job cannot change. */
    _Alignas(64) atomic_int_fast64_t unclaimed;
    mu_pool *pool;
    pthread_t handle;
    int thread;
} worker;

struct mu_pool {
    mu_task *task;
    void *context;
    int64_t count;
    int threads, started;
    atomic_bool closing;
    _Alignas(64) atomic_int_fast64_t unfinished;
    atomic_int sleepers;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    worker workers[];
};

static void relax(int64_t attempt)
{
    if (attempt >= SPINS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool take_task_of(mu_pool *pool, int owner, int thread)
{
    atomic_int_fast64_t *unclaimed = &pool->workers[owner].unclaimed;
    int_fast64_t left = atomic_load(unclaimed);
    while (left > 0) {
        if (atomic_compare_exchange_weak(unclaimed, &left, left - 1)) {
            mu_range own = mu_range_shard(pool->count, pool->threads, owner);
            pool->task(pool->context, own.first + own.count - left, thread);
            atomic_fetch_sub(&pool->unfinished, 1);
            return true;
        }
    }
    return false;
}

static bool take_task(mu_pool *pool, int thread)
{
    for (int i = 0; i < pool->threads; i++) {
        if (take_task_of(pool, (thread + i) % pool->threads, thread))
            return true;
    }
    return false;
}

static bool has_unclaimed(mu_pool *pool)
{
    for (int i = 0; i < pool->threads; i++) {
        if (atomic_load(&pool->workers[i].unclaimed) > 0)
            return true;
    }
    return false;
}

static void sleep_until_work(mu_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    atomic_fetch_add(&pool->sleepers, 1);
    while (!has_unclaimed(pool) && !atomic_load(&pool->closing))
        pthread_cond_wait(&pool->wake, &pool->mutex);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->mutex);
}

static void wake_sleepers(mu_pool *pool)
{
    if (atomic_load(&pool->sleepers) == 0)
        return;
    pthread_mutex_lock(&pool->mutex);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->mutex);
}

static void *work(void *argument)
{
    worker *self = argument;
    pthread_setname_np(pthread_self(), "muond-compute");
    for (int64_t idle = 0; !atomic_load(&self->pool->closing); idle++) {
        if (take_task(self->pool, self->thread)) {
            idle = 0;
        } else if (idle < SPINS + YIELDS) {
            relax(idle);
        } else {
            sleep_until_work(self->pool);
            idle = 0;
        }
    }
    return NULL;
}

mu_pool *mu_pool_create(int threads, mu_error *error)
{
    size_t size = sizeof(mu_pool) + (size_t)threads * sizeof(worker);
    mu_pool *pool =
        aligned_alloc(_Alignof(mu_pool), (size_t)mu_round_up((int64_t)size, _Alignof(mu_pool)));
    if (!pool) {
        mu_error_set(error, MU_FAILED, "out of memory for %d threads", threads);
        return NULL;
    }
    *pool = (mu_pool){.threads = threads,
                      .started = 1,
                      .mutex = PTHREAD_MUTEX_INITIALIZER,
                      .wake = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < threads; i++)
        pool->workers[i] = (worker){.pool = pool, .thread = i};
    for (; pool->started < threads; pool->started++) {
        worker *next = &pool->workers[pool->started];
        errno = pthread_create(&next->handle, NULL, work, next);
        if (errno != 0) {
            mu_error_set_errno(error, MU_FAILED, "cannot start %d threads", threads);
            mu_pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void mu_pool_destroy(mu_pool *pool)
{
    if (!pool)
        return;
    atomic_store(&pool->closing, true);
    wake_sleepers(pool);
    for (int i = 1; i < pool->started; i++)
        pthread_join(pool->workers[i].handle, NULL);
    free(pool);
}

void mu_pool_bind(mu_pool *pool, int thread, const cpu_set_t *cpus)
{
    assert(thread > 0 && thread < pool->threads);
    pthread_setaffinity_np(pool->workers[thread].handle, sizeof *cpus, cpus);
}

void mu_pool_execute(mu_pool *pool, int64_t count, mu_task *task, void *context)
{
    assert(atomic_load(&pool->unfinished) == 0);
    if (count <= 1 || pool->threads == 1) {
        for (int64_t index = 0; index < count; index++)
            task(context, index, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    /* Our own tasks come last, or a quick worker would take them before it has its own. */
    for (int i = pool->threads - 1; i >= 0; i--)
        atomic_store(&pool->workers[i].unclaimed, mu_range_shard(count, pool->threads, i).count);
    wake_sleepers(pool);
    while (take_task(pool, 0))
        continue;
    for (int64_t attempt = 0; atomic_load(&pool->unfinished) > 0; attempt++)
        relax(attempt);
}
