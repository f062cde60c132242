/*
 * Decides when the ranks are launched and ended, what their end means, which node is to blame, and
 * when the daemon may exit. It is a pure state machine: it does no I/O, reads no clock and
 * allocates nothing. Its caller reports the time and the events, and then takes the actions from
 * mu_supervisor_next. daemon/node/driver.h does that for the daemon, and a simulation in the tests.
 *
 * Ranks are killed only when they can no longer save: a member or the leader is lost, rank 0 has
 * stopped answering, or a rank has died and mpirun does not end. For more nodes or a new config
 * they are asked to end only if they can save.
 *
 * A launch that fails is retried with exponential backoff, unless its end is final, which means
 * that another launch would only repeat it. A node that fails or leaves gets a strike (strikes.h).
 *
 * supervisor.c has the decisions, and supervisor_events.c what each event records.
 */
#pragma once

#include "checkpoint/takeover.h"
#include "daemon/node/membership.h"

enum { MU_NOT_FINAL = -1 };

/* How the leader has asked its ranks to end. A later constant overrules an earlier one. */
typedef enum { MU_STOP_UNASKED, MU_STOP_IF_SAVED, MU_STOP_ANYWAY } mu_stop_kind;

/* The first rank of a launch whose process has ended unasked, by mpirun's account. */
typedef struct {
    bool happened;
    int rank, node;
    double at;
} mu_rank_death;

/* One start of the ranks on a set of nodes. A node has processes of at most one at a time. */
typedef struct {
    int64_t id; /* 0 while this node has no processes */
    int leader;
    mu_text doom;        /* why an event has made it impossible to go on; empty if none has */
    mu_text stop_reason; /* why it was asked to end or was killed; empty if neither */
    bool killed;
    double killed_at;

    /* Only on the leader. */
    mu_node_set members;
    mu_node_set accused; /* the deserters at its start, who get a strike once it prevails */
    int64_t replaces;
    double started_at, answered_at; /* the latter is when rank 0 was last heard from */
    bool answered, owns_run;
    mu_rank_death death;
    bool outdated; /* its ranks have a config that is no longer in force */
    int culprit;   /* the node for whose fault it was killed, or MU_NO_NODE */
    mu_stop_kind stop;
    int refused_stops; /* how often the ranks went on because their save failed */
    double next_stop;  /* when they may be asked again */
} mu_launch;

typedef enum { MU_SHUTDOWN_THIS_NODE, MU_SHUTDOWN_ALL_NODES } mu_shutdown_scope;

typedef struct {
    bool requested;
    bool all_nodes;
    mu_code code; /* gives the exit status: MU_OK after a stop, MU_INTERRUPTED after a preemption */
    mu_error fault; /* of a launch that failed during the shutdown */
} mu_shutdown;

/* What follows from the heartbeats. */
typedef struct {
    mu_node_set usable, candidates;
    int leader, leader_candidates;
    double changed_at, unsettled_since;
    double grown_at; /* when a node last became usable */
} mu_view;

/* Others may read all of it. Only these functions change it. */
typedef struct {
    mu_membership membership;
    double hang_seconds;
    double now;     /* the time that this daemon has been awake; all its times are by this */
    double reading; /* the caller's clock at that time */
    bool searching, leaving;
    mu_view view;

    mu_launch launch;
    int64_t latest_id; /* of the current launch, or else of the last that this node was part of */
    int64_t next_id;
    mu_node_set expected;    /* the nodes for whose sake this node has stopped its last launch */
    mu_node_set deserters;   /* those, and members of its last launch, that have left since */
    mu_node_set unannounced; /* the nodes whose strikes the others have yet to hear of */

    int failures;          /* launches in a row that ended unasked and saved nothing */
    mu_error last_failure; /* how the latest of those ended */
    double next_launch;    /* the earliest time for another */

    /* The mu_code of a final end, or MU_NOT_FINAL. Other nodes copy it from the coordinator. */
    int final_code;
    mu_shutdown shutdown;
} mu_supervisor;

typedef struct {
    mu_member *nodes; /* zeroed but for the names, and kept for as long as the supervisor is */
    int self, size, ranks;
    uint64_t precedence;
    int64_t first_launch_id; /* positive, and far from that of any other daemon */
    bool searching;          /* this node is not ready before mu_supervisor_on_searched */
} mu_supervisor_setup;

/* Configure it before the first event, and again whenever the config changes. */
void mu_supervisor_init(mu_supervisor *supervisor, const mu_supervisor_setup *setup, double clock);
void mu_supervisor_configure(mu_supervisor *supervisor, int quorum, double hang_seconds);

/* Call it several times a second. A clock that jumps, forwards or back, fires no timer. */
void mu_supervisor_set_time(mu_supervisor *supervisor, double clock);

/* Actions. The caller also sends this node's heartbeat whenever that has changed. */

typedef enum {
    MU_ACTION_LAUNCH,   /* start the ranks on launch.members, as `claimant` */
    MU_ACTION_STOP,     /* ask them to save and end, by launch.stop and with `code` */
    MU_ACTION_KILL,     /* end this node's processes at once */
    MU_ACTION_ANNOUNCE, /* tell all nodes the strikes of `node` */
} mu_action_kind;

typedef struct {
    mu_action_kind kind;
    mu_claimant claimant;
    mu_code code; /* MU_OK to stop the run, or MU_INTERRUPTED to preempt it */
    int node;
} mu_action;

/* Gives the next action that is due, and takes it as done. False if there is none for now. */
bool mu_supervisor_next(mu_supervisor *supervisor, mu_action *action);

/* Whether a shutdown has nothing more to wait for. */
bool mu_supervisor_may_exit(const mu_supervisor *supervisor);

/* Events from other nodes. A node is reachable from its first heartbeat until it is lost. */

void mu_supervisor_on_heartbeat(mu_supervisor *supervisor, int node, const mu_heartbeat *heartbeat);
void mu_supervisor_on_config(mu_supervisor *supervisor, int node, bool same);
void mu_supervisor_on_lost(mu_supervisor *supervisor, int node);
void mu_supervisor_on_strikes(mu_supervisor *supervisor, int node, const mu_strikes *strikes);

/* The slot of a node that is not reachable is given to another. */
void mu_supervisor_forget(mu_supervisor *supervisor, int node);

/* The coordinator's final code. */
void mu_supervisor_set_final(mu_supervisor *supervisor, int final_code);

/* This node has started its process of a leader's launch, which it may do only if it has none. */
void mu_supervisor_on_joined(mu_supervisor *supervisor, int leader, int64_t id);

/* A follower has no process for the launch `id`. */
void mu_supervisor_on_refusal(mu_supervisor *supervisor, int node, int64_t id, const char *cause);

/* Events from the ranks that this node leads. */

/* Rank 0 has answered. Its job owns the run once it has restored. */
void mu_supervisor_on_answer(mu_supervisor *supervisor, bool owns_run);
void mu_supervisor_on_saved(mu_supervisor *supervisor);
void mu_supervisor_on_rank_death(mu_supervisor *supervisor, int rank, int node);
void mu_supervisor_on_stopped_by_client(mu_supervisor *supervisor, const char *reason);

/* They train on, since their save has failed. Returns the delay until they are asked again. */
double mu_supervisor_on_stop_refused(mu_supervisor *supervisor);

typedef struct {
    mu_error error;       /* MU_OK, MU_INTERRUPTED after a good save, or else the fault */
    bool failed;          /* the ranks did not end in order */
    bool reported;        /* `error` is the ranks' own account */
    bool saved;           /* the launch has made a checkpoint */
    mu_node_set at_fault; /* the nodes on which it failed, if that is known and they are not all */
} mu_launch_end;

/*
 * The leader's process has ended, or could not be started. This sets the final code, or else the
 * time of the next launch, and returns the delay until that, or 0 if there is none.
 */
double mu_supervisor_on_end(mu_supervisor *supervisor, const mu_launch_end *end);

/* A follower's process has ended. */
void mu_supervisor_on_exit(mu_supervisor *supervisor);

/* A launch has failed with this error, whichever node led it. */
void mu_supervisor_on_failure(mu_supervisor *supervisor, const mu_error *error);

/* Events from the rest of this daemon. */

void mu_supervisor_on_searched(mu_supervisor *supervisor);
void mu_supervisor_on_run_found(mu_supervisor *supervisor);

/* Forgets a final end and the failures, so that the next launch comes at once. */
void mu_supervisor_retry_now(mu_supervisor *supervisor);

/* Clears the strikes of all nodes, on all nodes. */
void mu_supervisor_pardon(mu_supervisor *supervisor);

/* Says whether the running ranks must be launched again to get the config that is in force. */
void mu_supervisor_set_outdated(mu_supervisor *supervisor, bool outdated);

/* Has the ranks save and end, and the other nodes go on without this one. Its daemon stays up. */
void mu_supervisor_leave(mu_supervisor *supervisor);

/* Has the ranks save and end, and then the daemon exit. MU_OK overrules an earlier `code`. */
void mu_supervisor_shut_down(mu_supervisor *supervisor, mu_code code, mu_shutdown_scope scope);

/* Queries. */

static inline bool mu_supervisor_leads(const mu_supervisor *supervisor)
{
    return supervisor->launch.id && supervisor->launch.leader == supervisor->membership.self;
}

static inline bool mu_supervisor_coordinates(const mu_supervisor *supervisor)
{
    return mu_membership_coordinator(&supervisor->membership) == supervisor->membership.self;
}

/* The ranks refused the config, the data or the machine. Other nodes or a reload may help. */
static inline bool mu_is_refusal(int code)
{
    return code == MU_CONFIG || code == MU_DATA || code == MU_DAMAGED || code == MU_UNUSABLE;
}
