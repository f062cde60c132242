/*
 * The tail average. Late in a run, E follows the weights W by E += (W - E) / steps, and the model
 * that the run validates and hands out is the blend A = (1 - share) W + share E.
 *
 * Only A is kept (shard/weights.h), since E follows from it and W. So whatever reads a checkpoint
 * finds the model ready, and has no arithmetic to repeat. Before the tail, A equals W. Each element
 * is computed by itself, so the ranks may divide the weights in any way.
 *
 * In a run without an average, these functions do nothing.
 */
#pragma once

#include "checkpoint/checkpoint.h"
#include "engine/trainer.h"

/* Sets each average that `loaded` did not have to its weights. That is NULL for a new run. */
void mu_average_start(const mu_trainer *trainer, const mu_checkpoint *loaded);

/* The first comes before an update changes the masters, and the second after it. */
void mu_average_before_update(const mu_trainer *trainer);
void mu_average_after_update(const mu_trainer *trainer);
