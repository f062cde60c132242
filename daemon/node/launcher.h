/*
 * Starts and ends this node's process of a launch. On the leader that process is mpirun or a single
 * rank, and on a follower it is Open MPI's daemon. Each node's processes get the environment of its
 * own daemon, so credentials are never sent to another node.
 *
 * The launcher only acts. When to launch and when to stop is decided in daemon/node/supervisor.h.
 */
#pragma once

#include "daemon/node/peers.h"
#include "daemon/node/relay.h"

/* Whether the ranks start paused. */
typedef enum { MU_START_AS_RECORDED, MU_START_PAUSED, MU_START_RUNNING } mu_start_mode;

/* Start with zeros, but for the first four. */
typedef struct {
    uv_loop_t *loop;
    mu_peers *peers;
    const mu_relay_handlers *handlers; /* get rank 0's status, events and answers */
    void *context;

    pid_t pid; /* 0 when there is no process */
    mu_text program;
    mu_line_stream *output, *errors;

    /* Only on the leader. */
    mu_relay relay;
} mu_launcher;

/* Starts the supervisor's launch, with this node as the leader. */
bool mu_launcher_lead(mu_launcher *launcher, mu_claimant claimant, mu_start_mode mode,
                      mu_error *error);

/* Starts this node's process for the "values" of a leader's "launch" message. */
bool mu_launcher_follow(mu_launcher *launcher, const json_t *values, mu_error *error);

/* Ends this node's processes at once, for when a save cannot succeed. */
void mu_launcher_kill(mu_launcher *launcher);

/* Whether the process has ended. If so, this gives its status from waitpid, and logs its last
 * words. */
bool mu_launcher_reap(mu_launcher *launcher, int *wait_status);
