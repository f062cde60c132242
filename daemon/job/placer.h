/*
 * Binds a rank and its compute threads to the CPUs that placement/placement.h chooses. This comes
 * before the run's memory is allocated, so Linux takes its pages from the rank's own NUMA nodes.
 * Where the system tells no topology or refuses a binding, the rank goes on unbound.
 */
#pragma once

#include "base/path.h"
#include "comm/comm.h"
#include "config/settings.h"
#include "device/device.h"

#include <sched.h>

typedef struct {
    cpu_set_t allowed; /* at the start, before any binding of ours; empty if unknown */
    bool bound;
    mu_path summary; /* for the log, on rank 0 */
} mu_placer;

/* On the training thread. Closing gives that thread its CPUs back, since it may be a program's. */
void mu_placer_open(mu_placer *placer);
void mu_placer_close(mu_placer *placer);

/* `train.threads`, or else an equal part of the cores. Collective. */
bool mu_placer_count_threads(const mu_placer *placer, const mu_settings *settings, mu_comm *comm,
                             int *threads, mu_error *error);

/* Binds the calling thread and those of `device`, or undoes that if placement is off. Collective.
 */
bool mu_placer_bind(mu_placer *placer, const mu_settings *settings, mu_device *device,
                    mu_comm *comm, mu_error *error);
