/*
 * Writes the command line with which the leader launches the ranks. A single rank is started
 * directly, and any more are started through mpirun. The ranks are also told the size of the full
 * cluster, including the nodes that are absent. The leader has the first ranks, and the other
 * members follow in the order of their slots.
 */
#pragma once

#include "daemon/node/peers.h"

/* Whether this node's process of the supervisor's launch is mpirun. */
bool mu_launch_uses_mpirun(const mu_supervisor *supervisor);

/* For the supervisor's launch. Returns a new list of strings. */
json_t *mu_launch_command(const mu_peers *peers, bool paused);

/*
 * The members on which `count` ranks have failed, the lowest of which is `first`. Unless they are
 * all the ranks of the followers, only the first one's node is known.
 */
mu_node_set mu_launch_nodes_at_fault(const mu_supervisor *supervisor, int64_t first, int64_t count);
