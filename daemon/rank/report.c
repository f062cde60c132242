#include "daemon/rank/report.h"

#include "base/json.h"
#include "daemon/process/log.h"
#include "daemon/rank/describe.h"

#include <math.h>
#include <stdarg.h>

enum { LOG_EVERY_SECONDS = 5 };

static bool logs(const mu_reporter *reporter)
{
    return reporter->status->job->comm->rank == 0;
}

/* Takes over `fields`. */
static void publish(mu_reporter *reporter, const char *kind, json_t *fields)
{
    json_t *event = json_pack("{ss sf}", "kind", kind, "time", round(mu_wall_time() * 1e3) / 1e3);
    json_object_update_new(event, fields);
    mu_control_publish(reporter->control, event);
}

void mu_report_status(mu_reporter *reporter)
{
    if (reporter->status->job->comm->local_rank == 0)
        mu_status_cache_post(reporter->cache, mu_status_to_json(reporter->status));
}

void mu_report_warning(mu_reporter *reporter, const char *format, ...)
{
    char text[PATH_MAX];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (logs(reporter))
        mu_log(MU_LOG_WARNING, "%s", text);
    publish(reporter, "warning", json_pack("{so}", "message", mu_json_text(text)));
}

void mu_report_state(void *context, mu_run_state before)
{
    mu_reporter *reporter = context;
    const mu_lifecycle *life = reporter->status->life;
    mu_run_state state = life->state;
    json_t *status = mu_status_to_json(reporter->status);
    int64_t step = mu_json_get_integer(status, "step");
    const char *name = mu_run_state_names[state];
    publish(reporter, "state",
            json_pack("{ss sI so*}", "state", name, "step", (json_int_t)step, "reason",
                      json_deep_copy(json_object_get(status, "reason"))));
    mu_status_cache_post(reporter->cache, status);
    mu_recorder_wake(reporter->recorder);
    if (!logs(reporter))
        return;
    if (state == MU_FAILED_STATE)
        mu_log(MU_LOG_ERROR, "%s", life->reason.text);
    else if (state == MU_STOPPING && life->ending < MU_EVENT_FINISH)
        mu_log(MU_LOG_INFO, "stopping at step %" PRId64 ": %s", step, life->reason.text);
    else if (state == MU_PAUSED || state > MU_STOPPING ||
             (state == MU_RUNNING && before == MU_PAUSED))
        mu_log(MU_LOG_INFO, "%s at step %" PRId64, state == MU_RUNNING ? "resumed" : name, step);
}

/* What the engine has made of a model that it does not know. */
static void log_external_model(const mu_job *job, const mu_plan *plan)
{
    for (size_t i = 0; i < json_array_size(plan->groups); i++) {
        mu_path members = mu_describe_members(json_array_get(plan->groups, i));
        if (members.text[0])
            mu_log(MU_LOG_INFO, "group %s", members.text);
    }
    if (!plan->settings.train.threads && job->threads > 1 && job->device->is_host)
        mu_log(MU_LOG_INFO,
               "the model computes on one thread, so that its bits do not depend on the rank "
               "count; to use all cores, start a rank for each, or set train.threads");
}

void mu_report_start(mu_reporter *reporter)
{
    const mu_job *job = reporter->status->job;
    const mu_run *run = reporter->status->run;
    if (!logs(reporter))
        return;
    mu_log(MU_LOG_INFO, "muond %s, run %s, socket %s", job->full_build.text, job->run_dir.text,
           reporter->status->socket.text);
    mu_log(MU_LOG_INFO, "model: %s", mu_describe_model(run).text);
    mu_log(MU_LOG_INFO, "data: %s", mu_describe_data(run).text);
    mu_log(MU_LOG_INFO, "ranks: %s, %d thread%s each", mu_describe_ranks(run).text, job->threads,
           mu_text_plural(job->threads));
    mu_log(MU_LOG_INFO, "arithmetic: %s",
           mu_plan_arithmetic(mu_run_plan(run), &run->situation).text);
    mu_log(MU_LOG_INFO, "placement: %s", job->placer.summary.text);
    if (job->config.model->is_external)
        log_external_model(job, mu_run_plan(run));
}

static void report_notes(mu_reporter *reporter)
{
    const json_t *notes = mu_run_plan(reporter->status->run)->notes;
    for (size_t i = 0; i < json_array_size(notes); i++) {
        const json_t *note = json_array_get(notes, i);
        if (strcmp(mu_json_get_text(note, "level"), "warning") == 0)
            mu_report_warning(reporter, "%s", mu_json_get_text(note, "text"));
        else if (logs(reporter))
            mu_log(MU_LOG_INFO, "%s", mu_json_get_text(note, "text"));
    }
    mu_report_status(reporter);
}

void mu_report_restore(mu_reporter *reporter)
{
    const mu_run *run = reporter->status->run;
    mu_status_note_restore(reporter->status);
    if (logs(reporter) && run->source.text[0])
        mu_log(MU_LOG_INFO, "restored step %" PRId64 " from %s", mu_run_plan(run)->progress.step,
               run->source.text);
    report_notes(reporter);
}

void mu_report_retune(mu_reporter *reporter)
{
    mu_status_note_retune(reporter->status);
    report_notes(reporter);
}

static double number(const json_t *line, const char *key)
{
    return json_is_number(json_object_get(line, key))
               ? json_number_value(json_object_get(line, key))
               : NAN;
}

static void log_step(mu_reporter *reporter)
{
    const mu_plan *plan = mu_run_plan(reporter->status->run);
    const json_t *line = reporter->status->run->line;
    bool validated = json_object_get(line, "val_loss"),
         skipped = json_is_true(json_object_get(line, "skipped"));
    if (!validated && !skipped && plan->progress.step < plan->settings.train.steps &&
        reporter->logged_at > 0 && mu_now() - reporter->logged_at < LOG_EVERY_SECONDS)
        return;
    reporter->logged_at = mu_now();
    mu_log(MU_LOG_INFO,
           "step %" PRId64 "/%" PRId64 "  loss %.4f%s  lr %.3g  %.0f tokens/s  %s left%s",
           plan->progress.step, plan->settings.train.steps, number(line, "loss"),
           validated ? mu_text_of("  val_loss %.4f", number(line, "val_loss")).text : "",
           number(line, "lr"), number(line, "tokens_per_s"),
           mu_text_duration(mu_status_seconds_left(reporter->status)).text,
           skipped ? "  skipped: not finite" : "");
}

static void warn_of_buffers(mu_reporter *reporter)
{
    const char *changed = reporter->status->run->trainer->buffers.changed;
    if (!changed || reporter->warned_of_buffers)
        return;
    reporter->warned_of_buffers = true;
    mu_report_warning(reporter,
                      "the buffer %s changes in training, as BatchNorm's do. After each step all "
                      "ranks take rank 0's buffers, which have seen only its micro-batches. So the "
                      "bits of such buffers depend on the number of ranks, and so do those of "
                      "whatever is computed from them, such as the validation loss",
                      changed);
}

void mu_report_step(mu_reporter *reporter)
{
    const mu_run *run = reporter->status->run;
    mu_status_note_step(reporter->status);
    const mu_error *fault =
        run->metrics_fault.code != MU_OK ? &run->metrics_fault : &run->diagnostics_fault;
    if (fault->code != MU_OK && !reporter->metrics_failing)
        mu_report_warning(reporter, "%s; the lines are held until they can be written",
                          fault->text);
    reporter->metrics_failing = fault->code != MU_OK;
    warn_of_buffers(reporter);
    if (logs(reporter))
        log_step(reporter);
    mu_report_status(reporter);
    publish(reporter, "step", json_incref(run->line));
}

void mu_report_save(mu_reporter *reporter, const mu_save_result *result)
{
    mu_report_status(reporter);
    if (result->failure.code != MU_OK) {
        mu_report_warning(reporter, "step %" PRId64 " is not saved: %s", result->step,
                          result->failure.text);
        return;
    }
    if (logs(reporter))
        mu_log(MU_LOG_INFO, "saved step %" PRId64 " in %.2f s: %s", result->step, result->seconds,
               result->path.text);
    if (result->warning.code != MU_OK)
        mu_report_warning(reporter, "after the save: %s", result->warning.text);
    publish(reporter, "save",
            json_pack("{sI so sf sf}", "step", (json_int_t)result->step, "path",
                      mu_json_text(result->path.text), "seconds", result->seconds, "stall_s",
                      result->stall));
}

/* An adaptive interval drifts all the time, so it is logged when it has doubled or halved. */
void mu_report_interval(mu_reporter *reporter)
{
    const mu_save_schedule *schedule = reporter->status->schedule;
    double now = schedule->mtbf > 0 ? schedule->interval : 0, was = reporter->logged_interval;
    if (now == was || (now < 2 * was && was < 2 * now))
        return;
    reporter->logged_interval = now;
    mu_report_status(reporter);
    if (logs(reporter) && now > 0)
        mu_log(MU_LOG_INFO,
               "saving every %.3g s, since the ranks crash about every %s (checkpoint.adaptive)",
               now, mu_text_duration(schedule->mtbf).text);
    else if (logs(reporter))
        mu_log(MU_LOG_INFO, "saves follow checkpoint.every_seconds (%g) again", schedule->interval);
}
