#include "daemon/node/driver.h"

#include "base/json.h"
#include "daemon/job/launch_spec.h"
#include "daemon/node/child.h"
#include "daemon/node/launch_command.h"
#include "daemon/process/log.h"

#include <sys/wait.h>

/* A new checkpoint of the same step is progress too, since it has more of a validation. */
static bool has_saved(const mu_driver *driver)
{
    const char *newest = mu_last_status_checkpoint(driver->last);
    return newest[0] && strcmp(newest, driver->checkpoint_at_launch.text) != 0;
}

/* Takes over `partial`, the outcome of the launch that this node leads, and tells all nodes. */
static void conclude(mu_driver *driver, json_t *partial, mu_launch_end end)
{
    mu_supervisor *supervisor = driver->supervisor;
    json_t *outcome = mu_last_status_complete_outcome(driver->last, partial);
    mu_last_status_take_outcome(driver->last, outcome);
    end.error = mu_outcome_error(outcome);
    end.failed = mu_outcome_is_failure(outcome);
    end.saved = has_saved(driver);
    double delay = mu_supervisor_on_end(supervisor, &end);
    mu_peers_send(driver->peers, &supervisor->membership.same_config,
                  json_pack("{ss so si}", "kind", "outcome", "status", outcome, "final_code",
                            supervisor->final_code));
    if (supervisor->shutdown.requested)
        return;
    if (delay > 0)
        mu_log(MU_LOG_WARNING, "%s; the next launch is in %g s", end.error.text, delay);
    else if (mu_is_refusal(supervisor->final_code))
        mu_log(MU_LOG_INFO, "another launch would end the same way, so there is none until muonctl "
                            "resume, a reload or a change of nodes");
}

/* Ranks that leave no outcome were killed, or could not read their flags or the launch spec. */
static json_t *explain_silent_end(const mu_driver *driver, int wait_status, mu_node_set *at_fault)
{
    const mu_launch *launch = &driver->supervisor->launch;
    const mu_rank_death *death = &launch->death;
    bool refused =
        WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == mu_code_exit_status(MU_CONFIG);
    bool lost_node = launch->killed && launch->culprit == MU_NO_NODE;
    bool blames_a_node = !refused && !lost_node;
    mu_text how = launch->killed
                      ? launch->stop_reason
                      : mu_text_of("the ranks %s", mu_child_describe_end(wait_status).text);
    if (blames_a_node && death->happened) {
        *at_fault = mu_node_set_of(death->node);
        how = mu_text_of("rank %d on %s died, and %s", death->rank,
                         mu_peers_name(driver->peers, death->node), how.text);
    } else if (blames_a_node && mu_node_set_count(&launch->members) == 1) {
        *at_fault = launch->members;
    }
    mu_error cause;
    mu_error_set(&cause, refused && !launch->killed ? MU_CONFIG : MU_FAILED, "%s", how.text);
    return mu_launch_spec_failure(&cause);
}

static void end_as_leader(mu_driver *driver, int wait_status)
{
    json_t *outcome = mu_launch_spec_read(driver->peers->config->cluster.socket.text,
                                          MU_LAUNCH_SPEC_OUTCOME, &(mu_error){0});
    mu_launch_end end = {.reported = outcome != NULL};
    if (outcome)
        end.at_fault = mu_launch_nodes_at_fault(driver->supervisor,
                                                mu_json_get_integer(outcome, "failed_rank"),
                                                mu_json_get_integer(outcome, "failed_ranks"));
    else
        outcome = explain_silent_end(driver, wait_status, &end.at_fault);
    json_object_del(outcome, "failed_rank");
    json_object_del(outcome, "failed_ranks");
    conclude(driver, outcome, end);
    mu_relay_close(&driver->launcher->relay);
}

/* Tells the leader why this node has no ranks for its launch. */
static void send_refusal(mu_driver *driver, int leader, int64_t id, const char *reason)
{
    mu_peers_send_to(driver->peers, leader,
                     json_pack("{ss sI so}", "kind", "refusal", "launch", (json_int_t)id, "reason",
                               mu_json_text(reason)));
}

static void end_as_follower(mu_driver *driver, int wait_status)
{
    const mu_launch *launch = &driver->supervisor->launch;
    if (wait_status != 0 && !launch->killed) /* mpirun may still be waiting for this node */
        send_refusal(driver, launch->leader, launch->id,
                     mu_text_of("%s %s", mu_path_name(driver->launcher->program.text),
                                mu_child_describe_end(wait_status).text)
                         .text);
    mu_supervisor_on_exit(driver->supervisor);
}

void mu_driver_on_child(mu_driver *driver)
{
    int wait_status;
    if (!mu_launcher_reap(driver->launcher, &wait_status))
        return;
    mu_supervisor_set_time(driver->supervisor, mu_now());
    (mu_supervisor_leads(driver->supervisor) ? end_as_leader : end_as_follower)(driver,
                                                                                wait_status);
}

static mu_start_mode start_mode(const mu_driver *driver)
{
    if (driver->for_rewind)
        return MU_START_PAUSED;
    if (!mu_pause_is_pending(driver->pause))
        return MU_START_AS_RECORDED;
    return driver->pause->wish.paused ? MU_START_PAUSED : MU_START_RUNNING;
}

static void launch_ranks(mu_driver *driver, mu_claimant claimant)
{
    mu_error error;
    driver->checkpoint_at_launch = mu_path_of("%s", mu_last_status_checkpoint(driver->last));
    if (!mu_launcher_lead(driver->launcher, claimant, start_mode(driver), &error))
        conclude(driver, mu_launch_spec_failure(&error), (mu_launch_end){0});
}

static void carry_out(mu_driver *driver, const mu_action *action)
{
    const mu_launch *launch = &driver->supervisor->launch;
    switch (action->kind) {
    case MU_ACTION_LAUNCH:
        launch_ranks(driver, action->claimant);
        break;
    case MU_ACTION_STOP:
        mu_log(MU_LOG_INFO, "%s; the ranks save and end", launch->stop_reason.text);
        mu_relay_call(&driver->launcher->relay, (mu_caller){.method = MU_METHOD_STOP},
                      json_pack("{sb sb}", "preempt", action->code != MU_OK, "if_saved",
                                launch->stop == MU_STOP_IF_SAVED));
        break;
    case MU_ACTION_KILL:
        mu_log(MU_LOG_INFO, "%s; ending its processes on this node", launch->stop_reason.text);
        mu_launcher_kill(driver->launcher);
        break;
    case MU_ACTION_ANNOUNCE:
        mu_peers_announce_strikes(driver->peers, action->node);
        break;
    }
}

void mu_driver_run(mu_driver *driver)
{
    mu_supervisor_set_time(driver->supervisor, mu_now());
    for (mu_action action; mu_supervisor_next(driver->supervisor, &action);)
        carry_out(driver, &action);
}

static bool has_restored(const json_t *status)
{
    return mu_state_of(status) == MU_RUNNING || mu_state_of(status) == MU_PAUSED;
}

void mu_driver_on_status(mu_driver *driver, json_t *status)
{
    mu_supervisor_on_answer(driver->supervisor, has_restored(status));
    mu_last_status_take_from_ranks(driver->last, status);
}

void mu_driver_on_event(mu_driver *driver, const json_t *event)
{
    if (strcmp(mu_json_get_text(event, "kind"), "save") == 0)
        mu_supervisor_on_saved(driver->supervisor);
}

void mu_driver_on_stop_answer(mu_driver *driver, mu_caller caller, const json_t *result,
                              const mu_error *error)
{
    mu_supervisor *supervisor = driver->supervisor;
    mu_text reason = supervisor->launch.stop_reason;
    double delay;
    if (result && caller.ticket)
        mu_supervisor_on_stopped_by_client(supervisor, mu_json_get_text(result, "reason"));
    else if (!result && !caller.ticket && (delay = mu_supervisor_on_stop_refused(supervisor)) > 0)
        mu_log(MU_LOG_WARNING, "%s, but %s; the next attempt is in %g s", reason.text, error->text,
               delay);
}

void mu_driver_on_launch(mu_driver *driver, int leader, const json_t *message)
{
    mu_error error;
    int64_t id = mu_json_get_integer(message, "launch");
    if (!mu_launcher_follow(driver->launcher, json_object_get(message, "values"), &error)) {
        send_refusal(driver, leader, id, error.text);
        return;
    }
    mu_supervisor_on_joined(driver->supervisor, leader, id);
    mu_log(MU_LOG_INFO, "joining the job of %s", mu_peers_name(driver->peers, leader));
}

void mu_driver_on_refusal(mu_driver *driver, int follower, const json_t *message)
{
    mu_supervisor_on_refusal(driver->supervisor, follower, mu_json_get_integer(message, "launch"),
                             mu_json_get_text(message, "reason"));
}

void mu_driver_on_outcome(mu_driver *driver, const json_t *message)
{
    json_t *outcome = json_object_get(message, "status");
    mu_last_status_take_outcome(driver->last, outcome);
    mu_supervisor_set_final(driver->supervisor, (int)mu_json_get_integer(message, "final_code"));
    if (mu_outcome_is_failure(outcome)) {
        mu_error error = mu_outcome_error(outcome);
        mu_supervisor_on_failure(driver->supervisor, &error);
    }
}

void mu_driver_on_heartbeat(mu_driver *driver, int node, const json_t *message)
{
    mu_supervisor *supervisor = driver->supervisor;
    json_t *status = json_object_get(message, "status");
    if (!json_is_object(status) || node != mu_membership_coordinator(&supervisor->membership))
        return;
    mu_last_status_take_from_coordinator(driver->last, status);
    mu_supervisor_set_final(supervisor, (int)mu_json_get_integer(message, "final_code"));
    if (supervisor->launch.id && has_restored(status))
        mu_supervisor_on_run_found(supervisor);
}
