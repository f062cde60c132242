#include "daemon/node/supervisor.h"

#include <math.h>

static const double MAX_TIME_STEP_SECONDS = 1;
static const double SETTLE_SECONDS = 1; /* for the rest of the cluster to show up */
static const double MAX_SETTLE_SECONDS = 10;
static const double STUCK_SECONDS = 5; /* after a kill */
static const double ABORT_SECONDS = 5; /* for mpirun to end once a rank has died */

void mu_supervisor_init(mu_supervisor *supervisor, const mu_supervisor_setup *setup, double clock)
{
    mu_node_set alone = mu_node_set_of(setup->self);
    *supervisor = (mu_supervisor){.membership = {.nodes = setup->nodes,
                                                 .self = setup->self,
                                                 .size = setup->size,
                                                 .same_config = alone},
                                  .reading = clock,
                                  .searching = setup->searching,
                                  .next_id = setup->first_launch_id,
                                  .final_code = MU_NOT_FINAL};
    *mu_membership_self(&supervisor->membership) =
        (mu_heartbeat){.reachable = alone,
                       .condition = setup->searching ? MU_NODE_SEARCHING : MU_NODE_READY,
                       .precedence = setup->precedence,
                       .ranks = setup->ranks,
                       .follows = MU_NO_NODE};
}

void mu_supervisor_configure(mu_supervisor *supervisor, int quorum, double hang_seconds)
{
    supervisor->membership.quorum = quorum;
    supervisor->hang_seconds = hang_seconds;
}

void mu_supervisor_set_time(mu_supervisor *supervisor, double clock)
{
    supervisor->now += fmin(fmax(clock - supervisor->reading, 0), MAX_TIME_STEP_SECONDS);
    supervisor->reading = clock;
}

static const char *name_of(const mu_supervisor *supervisor, int node)
{
    return supervisor->membership.nodes[node].name;
}

/* A node that is stuck disowns its launch, since the others would wait for the end of that. */
static void update_own_heartbeat(mu_supervisor *supervisor)
{
    const mu_launch *launch = &supervisor->launch;
    mu_heartbeat *own = mu_membership_self(&supervisor->membership);
    bool stuck = launch->killed && supervisor->now - launch->killed_at > STUCK_SECONDS;
    own->launch_id = stuck ? 0 : launch->id;
    own->leads = !stuck && mu_supervisor_leads(supervisor);
    own->condition = supervisor->shutdown.requested ? MU_NODE_STOPPING
                     : supervisor->leaving          ? MU_NODE_LEAVING
                     : stuck                        ? MU_NODE_STUCK
                     : supervisor->searching        ? MU_NODE_SEARCHING
                                                    : MU_NODE_READY;
}

/* A cluster that never stops changing counts as settled now and then. */
static bool has_settled(const mu_supervisor *supervisor)
{
    return supervisor->now - supervisor->view.changed_at >= SETTLE_SECONDS ||
           supervisor->now - supervisor->view.unsettled_since >= MAX_SETTLE_SECONDS;
}

static bool needs_excluded_node(const mu_supervisor *supervisor)
{
    MU_FOR_EACH_NODE (node, &supervisor->view.usable) {
        if (mu_strikes_exclude(&supervisor->membership.nodes[node].strikes, supervisor->now))
            return true;
    }
    return false;
}

/* Other nodes are worth a try at once, unless the suspects are only taking turns. */
static void note_new_candidates(mu_supervisor *supervisor)
{
    if (mu_is_refusal(supervisor->final_code))
        supervisor->final_code = MU_NOT_FINAL;
    if (supervisor->final_code == MU_NOT_FINAL && !needs_excluded_node(supervisor))
        mu_supervisor_retry_now(supervisor);
}

static void update_view(mu_supervisor *supervisor)
{
    const mu_membership *membership = &supervisor->membership;
    mu_heartbeat *own = mu_membership_self(membership);
    mu_view *view = &supervisor->view, was = *view;
    view->usable = mu_membership_usable(membership, supervisor->now);
    own->follows = view->leader = supervisor->shutdown.requested
                                      ? MU_NO_NODE
                                      : mu_membership_choose_leader(membership, &view->usable);
    view->candidates = mu_membership_candidates(membership, &view->usable);
    own->candidates = mu_node_set_count(&view->candidates);
    view->leader_candidates =
        view->leader == MU_NO_NODE ? 0 : membership->nodes[view->leader].heartbeat.candidates;

    bool other_candidates = !mu_node_set_equal(&view->candidates, &was.candidates);
    if (other_candidates && own->candidates > 0)
        note_new_candidates(supervisor);
    if (!mu_node_set_within(&view->usable, &was.usable))
        view->grown_at = supervisor->now;
    if (other_candidates || !mu_node_set_equal(&view->usable, &was.usable) ||
        view->leader != was.leader || view->leader_candidates != was.leader_candidates) {
        if (has_settled(supervisor))
            view->unsettled_since = supervisor->now;
        view->changed_at = supervisor->now;
    }
}

/* Why the ranks that this node leads can no longer save. Notes who has caused that. */
static bool find_doom_as_leader(mu_supervisor *supervisor, mu_text *reason)
{
    mu_launch *launch = &supervisor->launch;
    int self = supervisor->membership.self;
    int cut_off = mu_membership_find_cut_off(&supervisor->membership, &launch->members);
    if (cut_off != MU_NO_NODE) {
        mu_node_set_add(&supervisor->deserters, cut_off);
        *reason = mu_text_of("node %s is lost to another node", name_of(supervisor, cut_off));
        return true;
    }
    /* Open MPI can deadlock while it ends a job, if a rank is killed as it connects to PMIx. */
    if (launch->death.happened && supervisor->now - launch->death.at > ABORT_SECONDS) {
        launch->culprit = launch->death.node;
        *reason = mu_text_of("mpirun has not ended the job within %s",
                             mu_text_duration(ABORT_SECONDS).text);
        return true;
    }
    /* The ranks' own watchdogs act sooner and say more. This is for when all of them hang. */
    double timeout = 1.5 * supervisor->hang_seconds + 5;
    if (supervisor->now - launch->answered_at <= timeout)
        return false;
    launch->culprit = self;
    *reason = mu_text_of("rank 0 on %s has not answered for %s", name_of(supervisor, self),
                         mu_text_duration(timeout).text);
    return true;
}

static bool kill_if_doomed(mu_supervisor *supervisor, mu_action *action)
{
    mu_launch *launch = &supervisor->launch;
    if (!launch->doom.text[0] &&
        !(mu_supervisor_leads(supervisor) && find_doom_as_leader(supervisor, &launch->doom)))
        return false;
    launch->stop_reason = launch->doom;
    launch->killed = true;
    launch->killed_at = supervisor->now;
    *action = (mu_action){.kind = MU_ACTION_KILL};
    return true;
}

/* Why the ranks must end even if their save fails. */
static bool must_stop(const mu_supervisor *supervisor, mu_text *reason)
{
    MU_FOR_EACH_NODE (node, &supervisor->launch.members) {
        mu_node_condition condition = supervisor->membership.nodes[node].heartbeat.condition;
        if (condition != MU_NODE_READY) {
            *reason = mu_text_of("node %s %s", name_of(supervisor, node),
                                 mu_node_condition_text(condition));
            return true;
        }
    }
    return false;
}

/*
 * Why the ranks should be launched again. None of these is worth unsaved work. The cluster settles
 * first, so that a new node has met all the others, and a reload has reached them.
 */
static bool should_relaunch(mu_supervisor *supervisor, mu_text *reason)
{
    const mu_launch *launch = &supervisor->launch;
    const mu_view *view = &supervisor->view;
    if (launch->outdated) {
        *reason = mu_text_of("the config is reloaded");
        return true;
    }
    if (!has_settled(supervisor))
        return false;
    mu_node_set differing = mu_node_set_minus(launch->members, &supervisor->membership.same_config),
                joining = mu_node_set_minus(view->usable, &launch->members);
    int node = mu_node_set_first(&differing);
    if (node != MU_NO_NODE) {
        *reason = mu_text_of("node %s has another config", name_of(supervisor, node));
        return true;
    }
    node = mu_node_set_first(&joining);
    if (node == MU_NO_NODE || view->leader_candidates <= mu_node_set_count(&launch->members))
        return false;
    supervisor->expected = joining;
    *reason = mu_text_of("node %s joins", name_of(supervisor, node));
    return true;
}

static bool stop_if_due(mu_supervisor *supervisor, mu_action *action)
{
    mu_launch *launch = &supervisor->launch;
    if (launch->stop < MU_STOP_ANYWAY && must_stop(supervisor, &launch->stop_reason))
        launch->stop = MU_STOP_ANYWAY;
    else if (launch->stop == MU_STOP_UNASKED && supervisor->now >= launch->next_stop &&
             should_relaunch(supervisor, &launch->stop_reason))
        launch->stop = MU_STOP_IF_SAVED;
    else
        return false;
    const mu_shutdown *shutdown = &supervisor->shutdown;
    *action = (mu_action){.kind = MU_ACTION_STOP,
                          .code = shutdown->requested ? shutdown->code : MU_INTERRUPTED};
    return true;
}

/*
 * To a node that is cut off, it is all the others that have left. So strikes are given only by a
 * launch that more nodes have joined than have left, or as many if it has won the run.
 */
static void judge_deserters(mu_supervisor *supervisor)
{
    mu_launch *launch = &supervisor->launch;
    int accused = mu_node_set_count(&launch->accused), joined = 0;
    if (accused == 0)
        return;
    MU_FOR_EACH_NODE (node, &launch->members)
        joined += supervisor->membership.nodes[node].heartbeat.launch_id == launch->id;
    if (joined <= accused && !launch->owns_run)
        return;
    MU_FOR_EACH_NODE (node, &launch->accused) {
        if (joined >= accused &&
            mu_strikes_add(&supervisor->membership.nodes[node].strikes, launch->replaces,
                           "it left the cluster", supervisor->now))
            mu_node_set_add(&supervisor->unannounced, node);
    }
    supervisor->deserters = mu_node_set_minus(supervisor->deserters, &launch->accused);
    launch->accused = MU_NO_NODES;
}

/* After a loss there is nobody to wait for, once the nodes that are left agree on the leader. */
static bool has_all_it_can_get(const mu_supervisor *supervisor)
{
    const mu_view *view = &supervisor->view;
    return mu_node_set_count(&view->candidates) == supervisor->membership.size ||
           (mu_node_set_equal(&view->candidates, &view->usable) &&
            supervisor->now - view->grown_at >= SETTLE_SECONDS) ||
           has_settled(supervisor);
}

static bool launch_if_due(mu_supervisor *supervisor, mu_action *action)
{
    const mu_membership *membership = &supervisor->membership;
    int count = mu_node_set_count(&supervisor->view.candidates);
    /* Missing data is tried again although it is shown as final, since a mount may be late. */
    bool may_succeed = supervisor->final_code == MU_NOT_FINAL || supervisor->final_code == MU_DATA;
    if (!may_succeed || count < membership->quorum || supervisor->now < supervisor->next_launch ||
        !has_all_it_can_get(supervisor) || !mu_membership_idle(membership))
        return false;
    mu_claimant claimant = {
        .launch = supervisor->next_id++, .replaces = supervisor->latest_id, .nodes = count};
    supervisor->launch = (mu_launch){.id = claimant.launch,
                                     .leader = membership->self,
                                     .members = supervisor->view.candidates,
                                     .accused = supervisor->deserters,
                                     .replaces = claimant.replaces,
                                     .started_at = supervisor->now,
                                     .answered_at = supervisor->now,
                                     .culprit = MU_NO_NODE};
    supervisor->latest_id = claimant.launch;
    supervisor->expected = MU_NO_NODES;
    supervisor->final_code = MU_NOT_FINAL;
    *action = (mu_action){.kind = MU_ACTION_LAUNCH, .claimant = claimant};
    return true;
}

static bool announce_if_due(mu_supervisor *supervisor, mu_action *action)
{
    int node = mu_node_set_first(&supervisor->unannounced);
    if (node == MU_NO_NODE)
        return false;
    mu_node_set_remove(&supervisor->unannounced, node);
    *action = (mu_action){.kind = MU_ACTION_ANNOUNCE, .node = node};
    return true;
}

bool mu_supervisor_next(mu_supervisor *supervisor, mu_action *action)
{
    const mu_launch *launch = &supervisor->launch;
    bool leads = mu_supervisor_leads(supervisor);
    update_own_heartbeat(supervisor);
    if (leads)
        judge_deserters(supervisor);
    update_view(supervisor);
    if (announce_if_due(supervisor, action))
        return true;
    if (!launch->id)
        return launch_if_due(supervisor, action);
    return !launch->killed &&
           (kill_if_doomed(supervisor, action) || (leads && stop_if_due(supervisor, action)));
}

/* The daemon waits for the leader of a launch that it was part of, or that a client has stopped. */
bool mu_supervisor_may_exit(const mu_supervisor *supervisor)
{
    const mu_membership *membership = &supervisor->membership;
    if (!supervisor->shutdown.requested || supervisor->launch.id)
        return false;
    const mu_heartbeat *leader =
        &membership->nodes[mu_membership_coordinator(membership)].heartbeat;
    return !leader->leads ||
           (!supervisor->shutdown.all_nodes && leader->launch_id != supervisor->latest_id);
}
