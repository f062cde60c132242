/*
 * Tells what this process may use of its machine. The answers respect its affinity mask and the
 * limits of its cgroup, so they hold inside a container or a Slurm job too.
 */
#pragma once

#include "base/text.h"

#include <stdint.h>

/* The CPU time that its cgroup allows, in CPUs; or infinity. */
double mu_host_cpu_quota(void);

/* How many CPUs the machine and that quota have for all the ranks together; at least 1. */
int mu_host_cpu_limit(void);

/* How many of them the calling thread's affinity mask leaves it. */
int mu_host_cpus(void);

/* Bytes of memory. */
int64_t mu_host_memory(void);

/* The most memory that this process has had resident, in bytes. */
int64_t mu_host_peak_memory(void);

/* Names this boot of the machine and this PID namespace, within which a process id is valid. */
mu_text mu_host_identity(void);

/* True if the process has certainly ended, even if its parent has not yet reaped it. */
bool mu_host_process_ended(int pid);
