/*
 * The CPU back end. Its kernels are compiled once for each instruction set, and the best that the
 * processor has is picked when the device opens. An operation is complete when its call returns.
 * The self-test takes this back end as the reference for all others.
 */
#pragma once

#include "device/cpu/instruction_sets.h"

#include <sched.h>

/* The library that uses the processor's AMX, or that there is none. Empty without AMX. */
mu_text mu_cpu_library(void);

/* `instruction_set` is the name of one, or NULL for the chosen one and AMX if it is usable. */
mu_device *mu_cpu_open(const char *instruction_set, int threads, mu_error *error);

/* Moves one of an open device's threads, from 1 to `workers` - 1. The caller itself is thread 0. */
void mu_cpu_bind_thread(mu_device *device, int thread, const cpu_set_t *cpus);
