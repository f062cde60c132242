/*
 * The tail average (engine/average.h) in a checkpoint. Each parameter that has one is saved twice:
 * training goes on from NAME, and whoever uses the model gets NAME.tail_average.
 */
#pragma once

#include "checkpoint/checkpoint.h"

/* The name of a parameter's average, for free(). */
char *mu_average_name(const char *parameter, mu_error *error);

bool mu_name_is_average(const char *tensor);

/* Fails with MU_DATA unless the checkpoint has an average under this name, and in this shape. */
bool mu_checkpoint_check_average(const mu_checkpoint *checkpoint, const char *name, int64_t rows,
                                 int64_t columns, mu_error *error);

/* Fills a parameter's held rows in host memory, from its average if the checkpoint has that. */
bool mu_checkpoint_load_averaged(mu_checkpoint *checkpoint, mu_tensor parameter, mu_error *error);
