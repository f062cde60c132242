/*
 * The validation loss, and a validation that is under way as a checkpoint holds it: how many
 * samples are done, and the exact sum of their losses. No order of addition changes that sum, so
 * any number of ranks can go on from it to the same result. It is of use only while the data, the
 * model, the batch and the arithmetic stay the same, so it carries a hash of those, its basis.
 */
#pragma once

#include "engine/batch.h"

/* How far a validation has come. All zeros is its start. It is the same on all ranks. */
typedef struct {
    int64_t samples; /* how many, from the first on, are done */
    mu_sum loss;     /* the sum of their losses */
    int64_t ignored; /* how many of those the mean leaves out */
} mu_validation;

typedef struct {
    double mean;
    int64_t count; /* of the losses that it is the mean of */
} mu_mean_loss;

/*
 * The mean loss over the first `train.eval_samples` samples, of the tail average if there is one.
 * It goes on from `progress`, which any number of ranks may have left. That is up to date when the
 * validation is abandoned, and zero when it is done. When `hook` is asked, it lags by fewer rounds
 * than a training step has.
 */
mu_outcome mu_validate(mu_trainer *trainer, mu_data *data, mu_continue_hook hook,
                       mu_validation *progress, mu_mean_loss *loss, mu_error *error);

typedef struct {
    mu_validation progress;
    mu_hash basis;
} mu_partial_validation;

/* Before it goes on: starts it again if it was begun on another basis. */
void mu_validation_rebase(mu_partial_validation *validation, const mu_trainer *trainer,
                          const mu_situation *situation, const mu_data *data);

/* A new object for a checkpoint's "validation". */
json_t *mu_validation_record(const mu_partial_validation *validation);

/* `record` is untrusted. One that is absent or makes no sense gives the start of a validation. */
mu_partial_validation mu_validation_read(const json_t *record);
