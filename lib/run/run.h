/*
 * A run as one rank sees it: its data, its folder and its trainer. This is the top of the library.
 * A program opens a run, starts it, and calls mu_run_advance until it is done, and decides for
 * itself when to save, rewind or retune in between. Functions that can fail are collective, and
 * fail alike on all ranks.
 */
#pragma once

#include "engine/validation.h"
#include "run/metrics.h"

/* All of it outlives the run. */
typedef struct {
    const mu_config *config;
    const char *run_dir;
    const mu_fs *fs;
    mu_comm *comm;
    mu_device *device;
    const char *build;
    const char *runtime; /* what decides the bits of a program's model, or NULL */
    mu_size full;        /* the size that a new run takes its defaults from */
} mu_run_setup;

/* The changes to a run's training (new settings, rewinds), as far as retention needs them. */
typedef struct {
    json_t *before; /* on rank 0, as in checkpoint/retention.h */
    bool is_newest; /* the newest checkpoint is the commit of a change */
} mu_changes;

/* What the run's decisions need to know of the latest step. */
typedef struct {
    bool known; /* false before the first step, and at the start of a branch */
    bool skipped, validated;
    double val_loss;
} mu_latest_step;

typedef struct {
    mu_run_setup setup;
    mu_situation situation;
    mu_data *train, *val;
    mu_store store;
    mu_trainer *trainer; /* NULL until a restore, and after one that broke off halfway */
    int64_t sequence;    /* the highest that is in use */

    mu_path source;                  /* what the latest restore read; empty for a new run */
    mu_path saved;                   /* the newest checkpoint, or empty */
    int64_t saved_step;              /* its step, or -1 */
    int64_t saved_mark, saving_mark; /* how far a validation has come in it, and in the next */
    mu_changes changes;

    mu_metrics metrics;     /* on rank 0 */
    mu_error metrics_fault; /* on rank 0: why the latest line is not yet written */
    mu_metrics diagnostics; /* the same for these */
    mu_error diagnostics_fault;
    mu_latest_step latest;
    json_t *line;                     /* that step's metrics as output, or NULL */
    double stalled;                   /* seconds spent on saves since that step */
    mu_partial_validation validation; /* of that step */
} mu_run;

/* Opens the data, and writes nothing. Close the run even if this fails. */
bool mu_run_open(mu_run *run, const mu_run_setup *setup, mu_error *error);
void mu_run_close(mu_run *run);

/* Becomes the run's owner, and restores its newest good checkpoint, branches, or starts afresh. */
bool mu_run_start(mu_run *run, mu_error *error);

/* Makes the plan and the trainer that mu_run_start would, but allocates and writes nothing. */
bool mu_run_dry_start(mu_run *run, mu_error *error);

/* Loads the state that mu_run_start would, to evaluate it. Another job may own the run meanwhile.
 */
bool mu_run_start_read_only(mu_run *run, mu_error *error);

/*
 * Goes on from a checkpoint, past the data of `skip_steps` steps, and commits that. A refusal
 * leaves the run as it was; after any other failure it has no trainer. No save may be under way.
 */
bool mu_run_rewind(mu_run *run, const char *path, int64_t skip_steps, mu_error *error);

/* Changes tuning keys and commits that, or leaves the run as it was. No save may be under way. */
bool mu_run_retune(mu_run *run, json_t *changes, mu_error *error);

static inline const mu_plan *mu_run_plan(const mu_run *run)
{
    return &run->trainer->plan;
}

static inline bool mu_run_is_rank_zero(const mu_run *run)
{
    return run->setup.comm->rank == 0;
}

/* True if `ok` on every rank; see mu_comm_agree. */
static inline bool mu_run_agree(const mu_run *run, bool ok, mu_error *error)
{
    return mu_comm_agree(run->setup.comm, ok, error);
}

/* Whether the run has come to `step`, with any validation that is due there. */
bool mu_run_reached(const mu_run *run, int64_t step);

/*
 * Fails with MU_DIVERGED after `train.max_skipped` skipped steps in a row, or if the last step's
 * validation loss is not finite.
 */
bool mu_run_check_health(const mu_run *run, mu_error *error);

/* Whether the present step is due a validation that it has not had to the end. */
bool mu_run_validation_is_due(const mu_run *run);

/*
 * Takes a step, or goes on with a validation that was interrupted. Leaves the metrics in `line`.
 * While a validation is due, `hook` may begin a save, which then holds its progress.
 */
mu_outcome mu_run_advance(mu_run *run, mu_continue_hook hook, mu_error *error);

/* A save as in checkpoint/saver.h, whose result is in the trainer's saver. */
void mu_run_begin_save(mu_run *run, bool pin);
bool mu_run_advance_save(mu_run *run);

/* A whole save. */
bool mu_run_save(mu_run *run, mu_error *error);

/* Whether the newest checkpoint has all the work so far: the step, and any of its validation. */
bool mu_run_is_saved(const mu_run *run);

/* The same for a save that is under way. */
bool mu_run_is_being_saved(const mu_run *run);

/* For when the newest checkpoint turns out to be damaged. */
void mu_run_mark_unsaved(mu_run *run);
