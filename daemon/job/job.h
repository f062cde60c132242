/*
 * A job is one launch of the ranks, and a run may take many jobs. This module holds what a rank is
 * started with: its options, config, peers, device and the run's folder. Only rank 0 reads the
 * config, and broadcasts it, so the ranks cannot see different versions of the file.
 */
#pragma once

#include "daemon/job/options.h"
#include "daemon/job/placer.h"
#include "run/run.h"

typedef struct {
    const mu_options *options;
    mu_comm *comm;
    mu_config config;
    json_t *launch_spec; /* on rank 0 under a node daemon: see daemon/job/launch_spec.h */
    mu_path run_dir;     /* absolute */
    mu_placer placer;
    int threads;
    mu_device *device;
    mu_text build;
    mu_text full_build; /* with the model's runtime, as checkpoints record it */
    mu_text runtime;    /* what decides the bits of a program's model; else empty */
} mu_job;

/* Rank 0 reads the config for all. Collective. Free the job even if this fails. */
bool mu_job_read(mu_job *job, const mu_options *options, mu_comm *comm, mu_error *error);
void mu_job_free(mu_job *job);

/* Reads the config again, for a reload. Collective. Free `config` even if this fails. */
bool mu_job_reread(const mu_job *job, mu_config *config, mu_error *error);

/* Fails if the configs differ in one of `keys` (NULL-ended). */
bool mu_job_check_unchanged(const mu_config *before, const mu_config *after,
                            const char *const *keys, mu_error *error);

/*
 * Opens the device, or reopens it if the config's number of threads has changed. Then binds the
 * rank to its CPUs, and fills in the set-up from which a run is opened. Collective.
 */
bool mu_job_open_device(mu_job *job, mu_run_setup *setup, mu_error *error);
