/*
 * Decides which CPUs the ranks of one node and their threads run on. A CPU is what Linux calls one:
 * a hyperthread. These are pure functions of a topology and of what each rank says about itself, so
 * all ranks reach the same answer, and each answer lies within the CPUs that its rank was allowed.
 *
 * Ranks that may use the same CPUs divide all of them, however few threads they have, and a thread
 * is pinned only if its rank has one for every core. No CPU is thus preferred to another, and runs
 * that know nothing of each other cannot pile up on the same few.
 */
#pragma once

#include "base/path.h"

#include <hwloc.h>
#include <sched.h>
#include <stdbool.h>

typedef struct {
    int rank, threads;
    double quota;      /* its cgroup's CPU time, in CPUs; or infinity */
    cpu_set_t allowed; /* by its launcher, taskset or a cpuset */
    cpu_set_t near;    /* to its GPU; empty without one */
} mu_placement_request;

typedef struct {
    hwloc_topology_t topology;
    const mu_placement_request *ranks;
    int count;
} mu_placement_node;

typedef struct {
    cpu_set_t rank;    /* of the training thread, and of whatever it starts */
    cpu_set_t helpers; /* all allowed CPUs of the NUMA nodes that those are in */
    int threads;
    bool pinned; /* whether compute threads stay on one core */
} mu_placement;

/* An equal part of a rank's allowed CPUs, among the ranks that have the same. Needs no topology. */
int mu_placement_cpus_per_rank(const mu_placement_node *node, int index);

mu_placement mu_placement_of_rank(const mu_placement_node *node, int index);

/*
 * Thread 0 is the training thread. It is not pinned, and finds the core that is left for it, since
 * it also computes alone at times and passes its CPUs on to the threads of libraries.
 */
cpu_set_t mu_placement_of_thread(const mu_placement_node *node, const mu_placement *placement,
                                 int thread);

/* "rank 0 on CPUs 0-3 (NUMA node 0), rank 1 on CPUs 4-7 (NUMA node 1); threads are pinned..." */
mu_path mu_placement_describe(const mu_placement_node *node);
