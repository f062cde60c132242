/* A training step and a validation pass. Both are collective, and end alike on all ranks. */
#pragma once

#include "train/trainer.h"

typedef enum {
    MU_DONE,
    MU_ABANDONED, /* nothing that is saved has changed */
    MU_BROKEN,    /* with an error */
} mu_outcome;

/* Asked between rounds whether to go on. It must give all ranks the same answer. */
typedef struct {
    bool (*go_on)(void *context);
    void *context;
} mu_watch;

typedef struct {
    double loss, grad_norm, lr, loss_scale;
    bool skipped;
    double compute_s, communication_s, optimizer_s; /* on this rank */
    int slowest_rank;                               /* in the forward and backward passes */
} mu_step_report;

mu_outcome mu_step(mu_trainer *trainer, mu_data *data, mu_watch watch, mu_step_report *report,
                   mu_error *error);

/* The mean loss over the first `train.eval_samples` samples. */
mu_outcome mu_validate(mu_trainer *trainer, mu_data *data, mu_watch watch, double *loss,
                       mu_error *error);
