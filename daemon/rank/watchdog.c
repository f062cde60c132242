#include "daemon/rank/watchdog.h"

#include "base/json.h"
#include "base/thread.h"
#include "daemon/job/launch_spec.h"
#include "daemon/process/log.h"

#include <math.h>
#include <unistd.h>

enum {
    TICKS = 10,       /* per train.hang_seconds */
    REPORT_AFTER = 3, /* ticks without a vote, after which a rank writes its report */
    STALE_AFTER = 4,  /* ticks by which a frozen rank's report lags behind ours */
    MAX_NAMED = 4,    /* ranks that the message names */
    GRACE_SECONDS = 2 /* for one rank to log the hang, before another's exit gets it killed */
};

static int64_t count_write(const mu_fs *fs, int64_t result)
{
    mu_watchdog *watch = (mu_watchdog *)fs;
    watch->writes++;
    watch->background_writes += gettid() != getpid();
    return result;
}

static int64_t counted_pwrite(const mu_fs *fs, int file, const void *data, int64_t size,
                              int64_t offset)
{
    return count_write(fs, mu_posix_fs.pwrite(&mu_posix_fs, file, data, size, offset));
}

static int counted_fsync(const mu_fs *fs, int file)
{
    return (int)count_write(fs, mu_posix_fs.fsync(&mu_posix_fs, file));
}

static int counted_remove(const mu_fs *fs, const char *path)
{
    return (int)count_write(fs, mu_posix_fs.remove(&mu_posix_fs, path));
}

/* The bytes that the training thread has read, as in a restore. The line is "rchar: N". */
static int64_t bytes_read(void)
{
    char line[64] = "";
    FILE *file = fopen(mu_text_of("/proc/self/task/%d/io", (int)getpid()).text, "re");
    const char *colon = file && fgets(line, sizeof line, file) ? strchr(line, ':') : NULL;
    if (file)
        fclose(file);
    return colon ? strtoll(colon + 1, NULL, 10) : 0;
}

typedef struct {
    int64_t working; /* over all ranks */
    bool complete;   /* no report failed to be written or read */
    int suspects, first_suspect;
    mu_path blame;
} stall_summary;

static stall_summary read_reports(const mu_watchdog *watch, mu_stall_report own)
{
    const mu_comm *comm = watch->job->comm;
    stall_summary all = {.complete = true};
    for (int rank = 0; rank < comm->world_size; rank++) {
        mu_stall_report found = own;
        all.complete &= rank == comm->rank || mu_stall_report_read(&watch->reports, rank, &found);
        bool frozen = found.ticks + STALE_AFTER < own.ticks;
        all.working += found.working;
        if (!frozen && found.waiting)
            continue;
        if (all.suspects == 0)
            all.first_suspect = rank;
        if (all.suspects++ < MAX_NAMED)
            all.blame = mu_path_of("%s; %s is %s", all.blame.text,
                                   json_string_value(json_array_get(watch->names, (size_t)rank)),
                                   frozen ? "frozen or cut off" : "stuck");
    }
    return all;
}

/* If the run's file system is what hangs, it hangs this thread too; then SIGALRM ends the rank. */
static void limit_wait(const mu_watchdog *watch)
{
    if (watch->reports.in_folder)
        alarm((unsigned)ceil(watch->job->config.settings.train.hang_seconds) + GRACE_SECONDS);
}

/* Only the first rank to give up logs why, since a later one would blame those that have left. */
static bool is_first_to_give_up(const mu_watchdog *watch)
{
    limit_wait(watch);
    bool first = mu_stall_reports_claim_verdict(&watch->reports, watch->job->comm->rank);
    alarm(0);
    return first;
}

/* Leaves our report in place, or a rank that reads it a moment later would think us frozen. */
static _Noreturn void end_job(const mu_watchdog *watch, const stall_summary *all)
{
    const mu_job *job = watch->job;
    int exit_status = mu_code_exit_status(MU_INTERRUPTED);
    mu_path reason = mu_path_of(
        "the job has hung for %g s (train.hang_seconds)%s%s",
        job->config.settings.train.hang_seconds,
        all->suspects ? all->blame.text : "; all ranks wait for each other, so check the network",
        all->suspects > MAX_NAMED ? mu_text_of("; and %d more", all->suspects - MAX_NAMED).text
                                  : "");
    if (job->launch_spec)
        mu_launch_spec_leave_outcome(
            job->options->socket,
            json_pack("{ss so so* so*}", "state", "failed", "reason", mu_json_text(reason.text),
                      "failed_rank", all->suspects ? json_integer(all->first_suspect) : NULL,
                      "failed_ranks", all->suspects ? json_integer(1) : NULL),
            exit_status);
    if (is_first_to_give_up(watch))
        mu_log(MU_LOG_ERROR, "%s", reason.text);
    else
        sleep(GRACE_SECONDS);
    _exit(exit_status);
}

/* False when the watchdog is closed. */
static bool sleep_a_tick(mu_watchdog *watch)
{
    double end = mu_now() + watch->job->config.settings.train.hang_seconds / TICKS;
    struct timespec until = {(time_t)end, (long)(1e9 * fmod(end, 1))};
    pthread_mutex_lock(&watch->mutex);
    while (!watch->closing &&
           pthread_cond_clockwait(&watch->wake, &watch->mutex, CLOCK_MONOTONIC, &until) == 0)
        continue;
    bool open = !watch->closing;
    pthread_mutex_unlock(&watch->mutex);
    return open;
}

static stall_summary exchange_reports(const mu_watchdog *watch, mu_stall_report own)
{
    limit_wait(watch);
    bool written = mu_stall_report_write(&watch->reports, watch->job->comm->rank, own);
    stall_summary all = read_reports(watch, own);
    all.complete &= written;
    alarm(0);
    return all;
}

/* Returns when the ranks vote again, or with false when the watchdog is closed. */
static bool follow_stall(mu_watchdog *watch)
{
    int64_t votes = watch->votes, io = watch->writes + bytes_read(), working = 0, idle = 0;
    mu_stall_report own = {0};
    bool open;
    while ((open = sleep_a_tick(watch)) && watch->votes == votes) {
        int64_t before = io;
        io = watch->writes + bytes_read();
        bool busy = io != before || mu_storage_health_now().pending > 0;
        own = (mu_stall_report){own.ticks + 1, own.working + busy, watch->job->comm->waiting};
        stall_summary all = own.ticks < REPORT_AFTER
                                ? (stall_summary){.working = own.working, .complete = true}
                                : exchange_reports(watch, own);
        /* While a bucket is down, another rank may be waiting for it, and cannot say so. */
        bool in_doubt = !all.complete && !watch->reports.in_folder;
        idle = all.working > working || in_doubt ? 0 : idle + 1;
        working = mu_max(working, all.working);
        if (idle >= TICKS)
            end_job(watch, &all);
    }
    if (own.ticks >= REPORT_AFTER)
        mu_stall_report_remove(&watch->reports, watch->job->comm->rank);
    return open;
}

static void *run_watchdog(void *watch)
{
    while (follow_stall(watch))
        continue;
    return NULL;
}

bool mu_watchdog_open(mu_watchdog *watch, const mu_job *job, mu_error *error)
{
    *watch = (mu_watchdog){.fs = mu_posix_fs,
                           .job = job,
                           .mutex = PTHREAD_MUTEX_INITIALIZER,
                           .wake = PTHREAD_COND_INITIALIZER};
    watch->fs.pwrite = counted_pwrite;
    watch->fs.fsync = counted_fsync;
    watch->fs.remove = counted_remove;

    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    json_t *name = mu_json_text(
        mu_text_of("rank %d (process %d on %s)", job->comm->rank, (int)getpid(), host).text);
    json_t *names = mu_comm_all_gather_json(job->comm, name, error);
    json_decref(name);
    if (!names)
        return false;
    int64_t launch = job->comm->rank == 0 ? (int64_t)(1e6 * mu_wall_time()) : 0;
    mu_comm_all_reduce(job->comm, &launch, sizeof launch);
    watch->reports = mu_stall_reports_at(job->run_dir.text, launch);
    watch->names = names;
    int status = mu_thread_start(&watch->thread, run_watchdog, watch);
    if (status != 0) {
        mu_error_set(error, MU_FAILED, "cannot start the watchdog: %s", strerror(status));
        json_decref(names);
        watch->names = NULL;
    }
    return mu_comm_agree(job->comm, status == 0, error);
}

void mu_watchdog_close(mu_watchdog *watch)
{
    if (!watch->names)
        return;
    pthread_mutex_lock(&watch->mutex);
    watch->closing = true;
    pthread_cond_signal(&watch->wake);
    pthread_mutex_unlock(&watch->mutex);
    pthread_join(watch->thread, NULL);
    json_decref(watch->names);
    watch->names = NULL;
}

bool mu_watchdog_writer_is_stuck(mu_watchdog *watch, bool working)
{
    int64_t writes = watch->background_writes;
    if (!working || writes != watch->seen_writes || mu_storage_health_now().pending > 0 ||
        watch->writer_moved_at == 0)
        watch->writer_moved_at = mu_now();
    watch->seen_writes = writes;
    return mu_now() - watch->writer_moved_at >= watch->job->config.settings.train.hang_seconds;
}
