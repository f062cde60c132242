/*
 * The ranks and the run's storage. A job trains only while all its nodes work together, but rank 0
 * alone ends a save, however late. The storage lets only its latest owner commit.
 */
#include "world.h"

#include <inttypes.h>
#include <stdlib.h>

static const double TICK_SECONDS = (double)STEPS_PER_TICK / STEPS_PER_SECOND;
static const double SAVE_EVERY_SECONDS = 2, SILENT_SECONDS = 4, MOUNT_WAIT_SECONDS = 5;

static bool is_running(const world *w, int n, const job *j)
{
    return w->nodes[n].job == j && !w->nodes[n].dying;
}

static bool is_whole(const world *w, const job *j)
{
    MU_FOR_EACH_NODE (n, &j->members) {
        const node *at = &w->nodes[n];
        if (!is_running(w, n, j) || at->frozen || !linked(w, n, j->leader) ||
            (at->cut_from & j->members.words[0]))
            return false;
    }
    return true;
}

void kill_process(world *w, int n)
{
    node *at = &w->nodes[n];
    if (at->dying)
        return;
    at->dying = true;
    at->exit_at = w->now + draw(w, 0, 0.3);
    if (at->job->leader == n && at->job->phase != ENDED) {
        w->hard_ends += at->job->phase == TRAINING;
        at->job->phase = ENDED;
    }
}

static void end_ranks(world *w, job *j, mu_code code, bool reported, mu_node_set at_fault)
{
    j->end = (mu_launch_end){.error.code = code,
                             .failed = code != MU_INTERRUPTED,
                             .reported = reported,
                             .saved = j->end.saved,
                             .at_fault = at_fault};
    trace(w, j->leader, "its job ends: %s", mu_code_name(code));
    if (!j->end.failed)
        j->phase = ENDED;
    if (reported && w->owner == j && !w->nodes[j->leader].cut_from_storage)
        w->owner = NULL;
}

static void end_job(world *w, job *j, mu_code code, bool reported, mu_node_set at_fault)
{
    end_ranks(w, j, code, reported, at_fault);
    kill_process(w, j->leader);
}

/* Now and then mpirun hangs, and is left for the supervisor to kill. */
void crash_rank(world *w, int n)
{
    job *j = w->nodes[n].job;
    if (!j || j->phase == ENDED || !is_whole(w, j))
        return;
    mu_supervisor_on_rank_death(&w->nodes[j->leader].supervisor, n, n);
    end_ranks(w, j, MU_FAILED, false, mu_node_set_of(n));
    if (pick(w, 4) == 0)
        j->phase = ENDED;
    else
        kill_process(w, j->leader);
}

job *start_job(world *w, int leader, mu_claimant claimant)
{
    node *at = &w->nodes[leader];
    job *j = malloc(sizeof *j);
    if (!j)
        abort();
    *j = (job){.older = w->jobs,
               .claimant = claimant,
               .leader = leader,
               .members = at->supervisor.launch.members,
               .next_at = w->now + draw(w, 0.1, 0.4),
               .end = {.error.code = MU_FAILED, .failed = true}};
    require(w, !at->job, "a node launches while it has a process");
    require(w, claimant.nodes >= w->quorum && claimant.nodes <= w->size,
            "a launch has too few or too many nodes");
    trace(w, leader, "launches on the set 0x%" PRIx64, j->members.words[0]);
    w->launches++;
    w->jobs = at->job = j;
    at->dying = false;
    if (at->defect == NO_LAUNCHER)
        kill_process(w, leader);
    return j;
}

void join_job(world *w, int n, int leader, job *j)
{
    node *at = &w->nodes[n];
    if (at->job || at->defect == NO_LAUNCHER) {
        post(w, n, leader, (message){.kind = REFUSAL, .job = j});
        return;
    }
    at->job = j;
    at->dying = false;
    mu_supervisor_on_joined(&at->supervisor, leader, j->claimant.launch);
}

static mu_node_set members_with(const world *w, const job *j, defect wanted)
{
    mu_node_set found = MU_NO_NODES;
    MU_FOR_EACH_NODE (n, &j->members) {
        if (w->nodes[n].defect == wanted)
            mu_node_set_add(&found, n);
    }
    return found;
}

static void gather(world *w, job *j)
{
    mu_node_set unasked = mu_node_set_minus(j->members, &j->joined);
    j->joined = j->members;
    MU_FOR_EACH_NODE (n, &unasked)
        post(w, j->leader, n, (message){.kind = LAUNCH, .job = j});
    if (!is_whole(w, j))
        return;
    mu_node_set dying = members_with(w, j, RANK_DIES), unmounted = members_with(w, j, NO_MOUNT);
    if (mu_node_set_count(&dying) > 0) {
        crash_rank(w, mu_node_set_first(&dying));
        return;
    }
    j->phase = CLAIMING;
    j->next_at = w->now + (mu_node_set_count(&unmounted) ? MOUNT_WAIT_SECONDS : draw(w, 0.1, 0.5));
}

/* The ranks that do not see the folder that rank 0 has made, if there are any, fail the job. */
static bool share_a_folder(world *w, job *j)
{
    mu_node_set unmounted = members_with(w, j, NO_MOUNT), blind = j->members;
    if (mu_node_set_count(&unmounted) == 0)
        return true;
    mu_node_set_remove(&blind, j->leader);
    if (!mu_node_set_has(&unmounted, j->leader))
        blind = unmounted;
    end_job(w, j, MU_IO, true, blind);
    return false;
}

static void claim(world *w, job *j)
{
    const job *owner = w->owner;
    if (!share_a_folder(w, j))
        return;
    if (w->nodes[j->leader].cut_from_storage) {
        end_job(w, j, MU_IO, true, mu_node_set_of(j->leader));
        return;
    }
    if (owner && !mu_may_take_over(j->claimant, owner->claimant)) {
        j->watched_at = j->watched_at > 0 ? j->watched_at : w->now;
        if (w->beat_at > j->watched_at)
            end_job(w, j, MU_BUSY, true, mu_node_set_of(j->leader));
        if (w->beat_at > j->watched_at || w->now - j->watched_at < SILENT_SECONDS)
            return;
    }
    bool healthy = owner && is_whole(w, owner) && w->now - w->beat_at < SILENT_SECONDS;
    require(w, !healthy || owner->claimant.nodes < j->claimant.nodes,
            "a healthy job is fenced by one that is no larger");
    w->takeovers += owner && is_running(w, owner->leader, owner);
    trace(w, j->leader, "owns the run");
    w->owner = j;
    w->beat_at = w->now;
    j->parent = w->newest;
    j->phase = TRAINING;
    j->next_at = w->now + SAVE_EVERY_SECONDS;
}

static void commit(world *w, job *j)
{
    j->commit_at = 0;
    j->next_at = w->now + SAVE_EVERY_SECONDS;
    if (w->nodes[j->leader].cut_from_storage) {
        if (j->last_save && j->stop == MU_STOP_ANYWAY) {
            end_job(w, j, MU_IO, true, mu_node_set_of(j->leader));
        } else if (j->last_save) {
            j->stop = MU_STOP_UNASKED;
            mu_supervisor_on_stop_refused(&w->nodes[j->leader].supervisor);
        }
        return;
    }
    if (w->owner != j) {
        w->refused_commits++;
        end_job(w, j, MU_BUSY, true, MU_NO_NODES);
        return;
    }
    require(w, j->parent == w->newest, "two jobs write at once");
    j->parent = ++w->newest;
    j->end.saved = true;
    w->committed_at = w->now;
    w->committed_nodes = j->claimant.nodes;
    mu_supervisor_on_saved(&w->nodes[j->leader].supervisor);
    if (j->last_save)
        end_job(w, j, MU_INTERRUPTED, true, MU_NO_NODES);
}

static void train(world *w, job *j, bool whole)
{
    if (w->owner == j && !w->nodes[j->leader].cut_from_storage)
        w->beat_at = w->now;
    if (w->owner == j && whole)
        w->training_seconds += TICK_SECONDS;
    if (j->commit_at > 0 && w->now >= j->commit_at) {
        commit(w, j);
    } else if (whole && j->commit_at == 0 && (j->stop || w->now >= j->next_at)) {
        j->commit_at = w->now + draw(w, 0.1, 1);
        j->last_save = j->stop;
    }
}

static void lead(world *w, job *j)
{
    if (j->phase == ENDED)
        return;
    bool whole = is_whole(w, j);
    /* Rank 0's watchdog ends a job that hangs, but the supervisor must do without that too. */
    if (j->phase != GATHERING && whole)
        mu_supervisor_on_answer(&w->nodes[j->leader].supervisor, j->phase == TRAINING);
    if (j->phase == TRAINING)
        train(w, j, whole);
    else if (w->now >= j->next_at && j->phase == GATHERING)
        gather(w, j);
    else if (w->now >= j->next_at && whole)
        claim(w, j);
}

void advance_process(world *w, int n)
{
    node *at = &w->nodes[n];
    job *j = at->job;
    if (!j)
        return;
    if (!at->dying && j->leader == n) {
        lead(w, j);
    } else if (!at->dying && j->phase == TRAINING) {
        mu_supervisor_on_run_found(&at->supervisor);
    } else if (at->dying && w->now >= at->exit_at && at->defect != UNKILLABLE) {
        at->job = NULL;
        if (j->leader == n)
            mu_supervisor_on_end(&at->supervisor, &j->end);
        else
            mu_supervisor_on_exit(&at->supervisor);
    }
}
