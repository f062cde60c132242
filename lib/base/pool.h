/*
 * Compute threads. The caller cuts work into numbered tasks. Each thread begins on its own range
 * of them, so that in a series of jobs it finds its data in its own cache, and then helps the
 * others. Results may depend on how the work is cut, but never on the number of threads.
 */
#pragma once

#include "base/error.h"

#include <sched.h>
#include <stdint.h>

typedef struct mu_pool mu_pool;

/* `thread` is in [0, threads), and selects scratch memory. The caller's own is 0. */
typedef void mu_task(void *context, int64_t index, int thread);

mu_pool *mu_pool_create(int threads, mu_error *error);
void mu_pool_destroy(mu_pool *pool);

/* Moves one of the threads from 1 on. If the system refuses those CPUs, it stays where it is. */
void mu_pool_bind(mu_pool *pool, int thread, const cpu_set_t *cpus);

/* Executes tasks [0, count), and waits for them. One thread calls this, and not from a task.
 */
void mu_pool_execute(mu_pool *pool, int64_t count, mu_task *task, void *context);
