/* What a node daemon shows of the run: to clients, to subscribers and to systemd. */
#pragma once

#include "daemon/node/node.h"

/* The result of `status`, as a new object. */
json_t *mu_view_status(mu_node *node);

/* Publishes a change of state, and keeps systemd's line current. */
void mu_view_refresh(mu_node *node);
