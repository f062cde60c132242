/*
 * Starts helper threads: those that save, upload, read ahead or listen. A plain thread would
 * inherit the CPUs of the training thread, which are all busy. A helper gets a wider set, once a
 * rank has been placed, so that it can use whichever CPU is idle.
 */
#pragma once

#include <pthread.h>
#include <sched.h>

/* Like pthread_create, it returns 0 or an errno. */
int mu_thread_start(pthread_t *thread, void *(*function)(void *context), void *context);

/* The CPUs of the helpers that start from now on, in this process. With NULL they inherit again. */
void mu_thread_place_helpers(const cpu_set_t *cpus);
