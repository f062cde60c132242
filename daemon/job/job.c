#include "daemon/job/job.h"

#include "checkpoint/catalog.h"
#include "daemon/job/device_setup.h"
#include "daemon/job/launch_spec.h"
#include "daemon/process/build.h"
#include "device/cpu/cpu.h"
#include "device/cpu/library.h"
#include "external/external.h"
#include "lm/lm.h"
#include "storage/credentials.h"

#include <sys/stat.h>

static bool find_run_dir(mu_job *job, mu_error *error)
{
    const char *flag = job->options->run_dir, *folder = flag ? "." : job->config.folder.text,
               *given = flag ? flag : job->config.settings.run_dir;
    if (given && !mu_run_dir_check(folder, given, error))
        return false;
    if (given)
        job->run_dir = mu_path_canonical(mu_path_from(folder, given).text);
    else if (job->options->check || job->options->eval)
        job->run_dir = mu_path_of("/nonexistent");
    else
        return mu_fail(error, MU_CONFIG,
                       "run_dir is missing: give it in the config, or as --run-dir");
    struct stat status;
    return stat(job->run_dir.text, &status) != 0 || S_ISDIR(status.st_mode) ||
           mu_fail(error, MU_CONFIG, "run_dir %s is not a folder", job->run_dir.text);
}

static json_t *read_config(mu_job *job, mu_error *error)
{
    const mu_options *options = job->options;
    if (!options->supervised)
        return mu_config_read(options->config, options->set, error);
    job->launch_spec = mu_launch_spec_read(options->socket, MU_LAUNCH_SPEC, error);
    return json_incref(json_object_get(job->launch_spec, "config"));
}

/* A node daemon also reads the config of a `program`, whose model only that program knows. */
static const mu_model *choose_model(const mu_options *options, const json_t *given, mu_error *error)
{
    if (options->model)
        return options->model;
    if (json_is_object(json_object_get(given, "model")) || !json_object_get(given, "program"))
        return &mu_language_model;
    if (options->node)
        return mu_undeclared_model();
    mu_error_set(error, MU_CONFIG,
                 "it has a program and no model; run that program itself, or muond --node");
    return NULL;
}

/* Takes over rank 0's `given`. If that is NULL, all ranks fail with rank 0's error. */
static bool broadcast_config(const mu_job *job, json_t *given, mu_config *config, mu_error *error)
{
    const char *path = job->options->config;
    *config = (mu_config){0};
    if (!(given = mu_comm_broadcast(job->comm, given, error)))
        return false;
    const mu_model *model = choose_model(job->options, given, error);
    bool ok = (model && mu_config_parse(config, model, given, mu_path_parent(path).text, error)) ||
              mu_fail_within(error, "%s", path);
    json_decref(given);
    if (ok)
        mu_credentials_set_command(config->credential_command);
    return mu_comm_agree(job->comm, ok, error);
}

bool mu_job_read(mu_job *job, const mu_options *options, mu_comm *comm, mu_error *error)
{
    *job = (mu_job){.options = options, .comm = comm, .build = mu_build_name()};
    mu_placer_open(&job->placer);
    bool ok = broadcast_config(job, comm->rank == 0 ? read_config(job, error) : NULL, &job->config,
                               error) &&
              mu_comm_agree(comm, find_run_dir(job, error), error);
    if (!ok && job->launch_spec)
        mu_launch_spec_leave_outcome(options->socket, mu_launch_spec_failure(error),
                                     mu_code_exit_status(error->code));
    return ok;
}

static json_t *read_edited_config(const mu_options *options, mu_error *error)
{
    if (!options->supervised)
        return mu_config_read(options->config, options->set, error);
    json_t *spec = mu_launch_spec_read(options->socket, MU_LAUNCH_SPEC_RELOAD, error),
           *given = json_incref(json_object_get(spec, "config"));
    json_decref(spec);
    return given;
}

bool mu_job_reread(const mu_job *job, mu_config *config, mu_error *error)
{
    static const char *const fixed[] = {"run_dir",           "device",         "program",
                                        "preemption.notice", "preemption.url", NULL};
    json_t *given = job->comm->rank == 0 ? read_edited_config(job->options, error) : NULL;
    return broadcast_config(job, given, config, error) &&
           mu_job_check_unchanged(&job->config, config, fixed, error);
}

bool mu_job_check_unchanged(const mu_config *before, const mu_config *after,
                            const char *const *keys, mu_error *error)
{
    for (; *keys; keys++) {
        json_t *was = json_object_get(before->values, *keys),
               *now = json_object_get(after->values, *keys);
        if (was != now && !json_equal(was, now))
            return mu_fail(error, MU_CONFIG, "a change of %s needs a restart", *keys);
    }
    return true;
}

/* A program's own code may use all that the processor has, whatever MUOND_CPU allows. */
static void describe_runtime(mu_job *job)
{
    const mu_model *model = job->config.model;
    job->full_build = job->build;
    if (!model->describe_runtime)
        return;
    job->runtime = model->describe_runtime(model, &job->config.settings);
    job->full_build = mu_text_of("%s with %s", job->build.text, job->runtime.text);
    if (job->device && job->device->is_host)
        job->runtime = mu_text_of("%s on %s%s", job->runtime.text, mu_cpu_instruction_set(0),
                                  mu_library_processor_has_amx() ? " with AMX" : "");
}

bool mu_job_open_device(mu_job *job, mu_run_setup *setup, mu_error *error)
{
    const mu_settings *settings = &job->config.settings;
    const mu_options *options = job->options;
    mu_comm *comm = job->comm;
    int threads;
    if (!mu_placer_count_threads(&job->placer, settings, comm, &threads, error))
        return false;
    int64_t reopen = !job->device || threads != job->threads;
    mu_comm_all_reduce(comm, &reopen, sizeof reopen); /* the nodes may have unequal cores */
    job->threads = threads;
    if (reopen) {
        mu_device_setup_close(job->device, comm);
        job->device = mu_device_setup_open(settings->device, threads, comm, error);
    }
    if (!job->device || !mu_placer_bind(&job->placer, settings, job->device, comm, error))
        return false;
    job->device->timeout = settings->train.hang_seconds;
    describe_runtime(job);
    mu_size full = options->ranks ? (mu_size){options->ranks, mu_max(options->nodes, 1)}
                                  : (mu_size){comm->world_size, comm->nodes};
    *setup = (mu_run_setup){.config = &job->config,
                            .run_dir = job->run_dir.text,
                            .fs = &mu_posix_fs,
                            .comm = comm,
                            .device = job->device,
                            .build = job->full_build.text,
                            .runtime = job->runtime.text[0] ? job->runtime.text : NULL,
                            .full = full};
    return true;
}

void mu_job_free(mu_job *job)
{
    mu_device_setup_close(job->device, job->comm);
    mu_placer_close(&job->placer);
    mu_config_free(&job->config);
    json_decref(job->launch_spec);
}
