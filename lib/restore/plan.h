/*
 * A plan is everything that decides how a run goes on from some step: the settings and optimizer
 * groups in force, and how far it has come. It is made from the config alone, from the config and a
 * checkpoint (restore/reconcile.h), or from another plan and some changes. Making one touches no
 * state, so a plan that is refused costs nothing.
 */
#pragma once

#include "config/config.h"
#include "restore/arithmetic.h"

typedef struct {
    int64_t world_size, nodes;
} mu_size;

/* Where a plan is to run. */
typedef struct {
    int64_t world_size;
    mu_size full; /* of the run when it was created; two defaults come from this */
    bool on_gpu;
    const char *device, *build; /* the kind of device, and the build; NULL if unknown */
    bool only_evaluates;        /* it takes no step, so it needs none to be left */
    json_t *defaults; /* that the run took when it was created (restore/origin.h), or NULL */
    mu_arithmetic arithmetic; /* known if the device is */
} mu_situation;

typedef struct {
    int64_t step, updates, samples, tokens;
    int64_t skipped_in_a_row;
    mu_scaler scaler; /* its scale is 0 until the run has been in fp16 */
} mu_progress;

typedef struct {
    json_t *values; /* of mu_setting_keys */
    mu_settings settings;
    json_t *groups;
    mu_progress progress;
    int64_t epoch_size;    /* the samples in one pass over the training data */
    json_t *data;          /* the record that the training data continues from, or NULL */
    mu_text base_hash;     /* of LoRA's base; empty until a new run has read that */
    bool base_by_libm;     /* see mu_base_is_by_libm */
    json_t *afresh;        /* its keys name the saved tensors that are not to be loaded, or NULL */
    json_t *notes;         /* for people: objects with "level" (info or warning) and "text" */
    bool bits_differ;      /* the bits differ from those that the saved run would have reached */
    const char *unknown;   /* what could not be compared to tell that, or NULL */
    bool needs_commit;     /* it changes the run, so it is saved before training goes on */
    bool changes_training; /* it changes more than when the run saves or checks itself */
} mu_plan;

/* Free a plan even if making it fails. */
void mu_plan_fresh(mu_plan *plan, const mu_config *config, const mu_situation *situation);
void mu_plan_free(mu_plan *plan);

/* Begins a plan with copies of some values and groups. The caller adjusts and then settles it. */
void mu_plan_draft(mu_plan *plan, json_t *values, json_t *groups);

/* Replaces "auto" and the defaults that depend on the situation, and binds the settings. */
void mu_plan_settle(mu_plan *plan, const mu_config *config, const mu_situation *situation);

/*
 * If the plan has `train.epochs`, sets `train.steps` to the step that completes them. A checkpoint
 * holds the result, so this is only for a new run, and for a change to what it is counted from.
 */
void mu_plan_count_steps(mu_plan *plan);

/* Records that the plan changes how the run goes on. `name` is the key that changes, or NULL. */
void mu_plan_change(mu_plan *plan, const char *name);

void mu_plan_note(mu_plan *plan, const char *format, ...) MU_PRINTF(2);
void mu_plan_warn(mu_plan *plan, const char *format, ...) MU_PRINTF(2);

/*
 * Warns if the decay begins during the warm-up, or the run is shorter than the tail of its average.
 * Both are allowed, but rarely meant.
 */
void mu_plan_warn_of_schedule(mu_plan *plan);

/*
 * Warns if the run's end or its average has changed from `before`, the earlier values of the keys,
 * and the steps that are left are too few for the average to follow them.
 */
void mu_plan_warn_of_short_tail(mu_plan *plan, const json_t *before);

/* The learning rate of the next update, in the first group that has parameters. */
double mu_plan_learning_rate(const mu_plan *plan);

/* The name of the arithmetic that the plan computes with. */
mu_text mu_plan_arithmetic(const mu_plan *plan, const mu_situation *situation);

/* What a checkpoint's manifest must say for a restore to arrive at this plan. A new object. */
json_t *mu_plan_record(const mu_plan *plan, const mu_config *config, const mu_situation *situation,
                       const mu_data *data);
