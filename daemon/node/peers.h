/* What node daemons say to each other. One table in peers.c lists the messages. */
#pragma once

#include "daemon/node/node.h"

mu_mesh_handler mu_peers_hear;

/* Tells everyone our standing; the speaker adds the run's status. This is also the heartbeat. */
void mu_peers_announce(mu_node *node);
void mu_peers_announce_change(mu_node *node);

/* After a reload. */
void mu_peers_announce_config(mu_node *node);

/* Tells the leader of `job` why this node has no ranks for it. */
void mu_peers_refuse(mu_node *node, int leader, int64_t job, const char *reason);
