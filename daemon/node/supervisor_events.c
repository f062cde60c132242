/* What each event means to the supervisor. Nothing here acts: that is left to mu_supervisor_next.
 */
#include "daemon/node/supervisor.h"

#include <math.h>

static const double FIRST_DELAY_SECONDS = 0.25, MAX_DELAY_SECONDS = 60;
static const double FIRST_DATA_DELAY_SECONDS = 5; /* data that is refused is seldom just late */
static const double MAX_BUSY_DELAY_SECONDS = 8;   /* the run's owner may die at any moment */
static const double FIRST_STOP_DELAY_SECONDS = 1;
static const double STABLE_SECONDS = 300; /* a launch that lasts so long is not in a crash loop */

static mu_member *member_of(const mu_supervisor *supervisor, int node)
{
    return &supervisor->membership.nodes[node];
}

static bool is_follower_of(const mu_supervisor *supervisor, int node)
{
    return supervisor->launch.id && supervisor->launch.leader == node;
}

static bool is_leader_of(const mu_supervisor *supervisor, int node)
{
    return mu_supervisor_leads(supervisor) && mu_node_set_has(&supervisor->launch.members, node);
}

static bool is_counted_on(const mu_supervisor *supervisor, int node)
{
    return is_leader_of(supervisor, node) || mu_node_set_has(&supervisor->expected, node) ||
           (supervisor->latest_id &&
            member_of(supervisor, node)->heartbeat.launch_id == supervisor->latest_id);
}

/* The first reason counts. */
static void doom(mu_supervisor *supervisor, mu_text reason, int culprit)
{
    if (supervisor->launch.doom.text[0])
        return;
    supervisor->launch.doom = reason;
    supervisor->launch.culprit = culprit;
}

void mu_supervisor_on_heartbeat(mu_supervisor *supervisor, int node, const mu_heartbeat *heartbeat)
{
    mu_member *member = member_of(supervisor, node);
    bool was_ready = member->heartbeat.condition == MU_NODE_READY;
    member->heartbeat = *heartbeat;
    mu_node_set_add(&mu_membership_self(&supervisor->membership)->reachable, node);
    if (heartbeat->leads && heartbeat->launch_id != supervisor->latest_id)
        supervisor->deserters = MU_NO_NODES; /* that leader has its own */
    if (was_ready && heartbeat->condition != MU_NODE_READY && is_counted_on(supervisor, node))
        mu_node_set_add(&supervisor->deserters, node);
    if (is_follower_of(supervisor, node) && heartbeat->launch_id != supervisor->launch.id)
        doom(supervisor, (mu_text){"the job is over"}, MU_NO_NODE);
}

void mu_supervisor_on_config(mu_supervisor *supervisor, int node, bool same)
{
    (same ? mu_node_set_add : mu_node_set_remove)(&supervisor->membership.same_config, node);
}

void mu_supervisor_on_lost(mu_supervisor *supervisor, int node)
{
    mu_member *member = member_of(supervisor, node);
    if (is_counted_on(supervisor, node))
        mu_node_set_add(&supervisor->deserters, node);
    if (is_leader_of(supervisor, node))
        doom(supervisor, mu_text_of("node %s is lost", member->name), MU_NO_NODE);
    else if (is_follower_of(supervisor, node))
        doom(supervisor, mu_text_of("the leader %s is lost", member->name), MU_NO_NODE);
    member->heartbeat.launch_id = 0;
    mu_node_set_remove(&mu_membership_self(&supervisor->membership)->reachable, node);
    mu_node_set_remove(&supervisor->membership.same_config, node);
}

void mu_supervisor_on_strikes(mu_supervisor *supervisor, int node, const mu_strikes *strikes)
{
    if (mu_strikes_merge(&member_of(supervisor, node)->strikes, strikes, supervisor->now))
        mu_node_set_add(&supervisor->unannounced, node); /* the sender may not reach everybody */
}

void mu_supervisor_forget(mu_supervisor *supervisor, int node)
{
    mu_member *member = member_of(supervisor, node);
    *member = (mu_member){.name = member->name};
    mu_node_set_remove(&supervisor->deserters, node);
    mu_node_set_remove(&supervisor->launch.accused, node);
    mu_node_set_remove(&supervisor->unannounced, node);
}

void mu_supervisor_set_final(mu_supervisor *supervisor, int final_code)
{
    supervisor->final_code = final_code;
}

void mu_supervisor_on_joined(mu_supervisor *supervisor, int leader, int64_t id)
{
    supervisor->launch = (mu_launch){.id = id, .leader = leader, .culprit = MU_NO_NODE};
    supervisor->latest_id = id;
    supervisor->expected = supervisor->deserters = MU_NO_NODES;
}

/* Once rank 0 answers, all nodes have started, and mpirun sees for itself when one of them ends. */
void mu_supervisor_on_refusal(mu_supervisor *supervisor, int node, int64_t id, const char *cause)
{
    if (is_leader_of(supervisor, node) && id == supervisor->launch.id &&
        !supervisor->launch.answered)
        doom(supervisor,
             mu_text_of("node %s cannot start its ranks: %s", member_of(supervisor, node)->name,
                        cause),
             node);
}

void mu_supervisor_on_answer(mu_supervisor *supervisor, bool owns_run)
{
    mu_launch *launch = &supervisor->launch;
    launch->answered = true;
    launch->answered_at = supervisor->now;
    launch->owns_run |= owns_run;
    if (owns_run)
        mu_supervisor_on_run_found(supervisor);
}

void mu_supervisor_on_saved(mu_supervisor *supervisor)
{
    supervisor->launch.next_stop = 0;
}

/* Only the first counts, since the others follow from it. */
void mu_supervisor_on_rank_death(mu_supervisor *supervisor, int rank, int node)
{
    mu_rank_death *death = &supervisor->launch.death;
    if (!death->happened)
        *death =
            (mu_rank_death){.happened = true, .rank = rank, .node = node, .at = supervisor->now};
}

void mu_supervisor_on_stopped_by_client(mu_supervisor *supervisor, const char *reason)
{
    mu_launch *launch = &supervisor->launch;
    if (launch->stop != MU_STOP_UNASKED || launch->killed)
        return;
    launch->stop = MU_STOP_ANYWAY;
    launch->stop_reason = mu_text_of("%s", reason);
}

double mu_supervisor_on_stop_refused(mu_supervisor *supervisor)
{
    mu_launch *launch = &supervisor->launch;
    if (!mu_supervisor_leads(supervisor) || launch->killed || launch->stop != MU_STOP_IF_SAVED)
        return 0;
    double delay =
        fmin(ldexp(FIRST_STOP_DELAY_SECONDS, launch->refused_stops++), MAX_DELAY_SECONDS);
    launch->stop = MU_STOP_UNASKED;
    launch->stop_reason = (mu_text){""};
    launch->next_stop = supervisor->now + delay;
    return delay;
}

/*
 * If no follower can start, it may be the leader that lacks the shared file system, and has made a
 * folder of its own. Then the side that knows the run is believed, or else the larger one.
 */
static bool is_leader_the_odd_one(const mu_supervisor *supervisor, const mu_node_set *at_fault)
{
    const mu_launch *launch = &supervisor->launch;
    int count = mu_node_set_count(at_fault);
    if (launch->owns_run || count + 1 != mu_node_set_count(&launch->members))
        return false;
    bool leader_knows = member_of(supervisor, launch->leader)->heartbeat.knows_run,
         they_know = false;
    MU_FOR_EACH_NODE (node, at_fault)
        they_know |= member_of(supervisor, node)->heartbeat.knows_run;
    return leader_knows == they_know ? count > 1 : they_know;
}

/* The nodes that are to blame for a failure. What is wrong with the run itself is nobody's fault.
 */
static mu_node_set find_culprits(const mu_supervisor *supervisor, const mu_launch_end *end)
{
    const mu_launch *launch = &supervisor->launch;
    mu_node_set leader = mu_node_set_of(launch->leader);
    mu_code code = end->error.code;
    if (!end->failed || code == MU_BUSY || code == MU_DIVERGED || supervisor->membership.size == 1)
        return MU_NO_NODES;
    if (mu_node_set_first(&end->at_fault) == MU_NO_NODE) {
        if (launch->killed && !end->reported) /* the ranks' own account comes first */
            return launch->culprit == MU_NO_NODE ? MU_NO_NODES : mu_node_set_of(launch->culprit);
        bool never_started = !end->reported && !launch->answered && code != MU_CONFIG;
        return never_started ? leader : MU_NO_NODES;
    }
    if (mu_node_set_has(&end->at_fault, launch->leader)) /* rank 0 checks much for all of them */
        return code == MU_CONFIG || code == MU_DAMAGED ? MU_NO_NODES : end->at_fault;
    return end->reported && is_leader_the_odd_one(supervisor, &end->at_fault) ? leader
                                                                              : end->at_fault;
}

/* Returns whether some node is to blame, and the others are enough to go on without it. */
static bool strike_culprits(mu_supervisor *supervisor, const mu_launch_end *end)
{
    mu_node_set culprits = find_culprits(supervisor, end);
    MU_FOR_EACH_NODE (node, &culprits) {
        if (mu_strikes_add(&member_of(supervisor, node)->strikes, supervisor->launch.id,
                           end->error.text, supervisor->now))
            mu_node_set_add(&supervisor->unannounced, node);
    }
    int others = 0;
    MU_FOR_EACH_NODE (node, &supervisor->view.usable)
        others += !mu_node_set_has(&culprits, node) &&
                  !mu_strikes_exclude(&member_of(supervisor, node)->strikes, supervisor->now);
    return mu_node_set_first(&culprits) != MU_NO_NODE && others >= supervisor->membership.quorum;
}

static double back_off(mu_supervisor *supervisor, const mu_error *cause)
{
    double first =
        supervisor->final_code == MU_DATA ? FIRST_DATA_DELAY_SECONDS : FIRST_DELAY_SECONDS;
    double most = cause->code == MU_BUSY ? MAX_BUSY_DELAY_SECONDS : MAX_DELAY_SECONDS;
    double delay = fmin(ldexp(first, supervisor->failures++), most);
    supervisor->last_failure = *cause;
    supervisor->next_launch = supervisor->now + delay;
    return delay;
}

double mu_supervisor_on_end(mu_supervisor *supervisor, const mu_launch_end *end)
{
    const mu_launch *launch = &supervisor->launch;
    mu_code code = end->error.code;
    bool others_may_do = strike_culprits(supervisor, end);
    bool final = code == MU_OK || code == MU_DIVERGED || (mu_is_refusal(code) && !others_may_do);
    bool as_asked = launch->stop_reason.text[0] && !end->failed;
    supervisor->final_code = final && !launch->outdated ? (int)code : MU_NOT_FINAL;
    if (end->saved || supervisor->now - launch->started_at > STABLE_SECONDS)
        supervisor->failures = 0;
    if (end->failed)
        mu_supervisor_on_failure(supervisor, &end->error);
    mu_supervisor_on_exit(supervisor);
    return (!final && !as_asked) || supervisor->final_code == MU_DATA
               ? back_off(supervisor, &end->error)
               : 0;
}

void mu_supervisor_on_exit(mu_supervisor *supervisor)
{
    mu_heartbeat *own = mu_membership_self(&supervisor->membership);
    supervisor->launch = (mu_launch){.culprit = MU_NO_NODE};
    own->launch_id = 0;
    own->leads = false;
}

void mu_supervisor_on_failure(mu_supervisor *supervisor, const mu_error *error)
{
    if (supervisor->shutdown.requested)
        supervisor->shutdown.fault = *error;
}

void mu_supervisor_on_searched(mu_supervisor *supervisor)
{
    supervisor->searching = false;
}

void mu_supervisor_on_run_found(mu_supervisor *supervisor)
{
    mu_membership_self(&supervisor->membership)->knows_run = true;
}

void mu_supervisor_pardon(mu_supervisor *supervisor)
{
    MU_FOR_EACH_NODE (node, &mu_membership_self(&supervisor->membership)->reachable) {
        if (mu_strikes_pardon(&member_of(supervisor, node)->strikes, supervisor->now))
            mu_node_set_add(&supervisor->unannounced, node);
    }
}

void mu_supervisor_set_outdated(mu_supervisor *supervisor, bool outdated)
{
    supervisor->launch.outdated = outdated;
}

void mu_supervisor_leave(mu_supervisor *supervisor)
{
    supervisor->leaving = true;
}

void mu_supervisor_shut_down(mu_supervisor *supervisor, mu_code code, mu_shutdown_scope scope)
{
    mu_shutdown *shutdown = &supervisor->shutdown;
    if (!shutdown->requested || code == MU_OK)
        shutdown->code = code;
    shutdown->requested = true;
    shutdown->all_nodes |= scope == MU_SHUTDOWN_ALL_NODES;
}

void mu_supervisor_retry_now(mu_supervisor *supervisor)
{
    supervisor->final_code = MU_NOT_FINAL;
    supervisor->failures = 0;
    supervisor->next_launch = 0;
}
