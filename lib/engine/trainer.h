/*
 * A trainer is one rank's part of a run under one plan: the model's layers, the sharded weights,
 * gradients and optimizer state, and the memory for them. It is made in two stages. Creating it
 * only counts the memory, which is all that a dry run needs. Allocating it then takes all of that
 * memory at once, so a step allocates none on the device.
 */
#pragma once

#include "checkpoint/saver.h"
#include "engine/diagnostics.h"
#include "engine/maxima.h"
#include "engine/prefetch.h"
#include "engine/state.h"
#include "engine/verify.h"
#include "optim/optimizer.h"
#include "shard/pass.h"

typedef struct {
    const mu_config *config;
    mu_plan plan;      /* its progress and its groups' update counts advance with the training */
    mu_layout layout;  /* the config's, with what the plan freezes */
    mu_layout trained; /* the selection of it that `sharding` has */
    mu_sharding sharding;
    mu_memory memory;
    mu_layers *layers;
    mu_weights weights;
    mu_gradients gradients;
    mu_optimizer optimizer;
    mu_buffers buffers;
    mu_state state;
    mu_saver saver;
    mu_verifier verifier;
    mu_maxima maxima;
    mu_diagnostics diagnostics;
    double flops; /* of the passes over one sample */
    mu_prefetcher train_data,
        val_data;             /* they read the run's data until the trainer is destroyed */
    mu_sum *loss, *host_loss; /* of this rank's part of a batch */
    int64_t ignored;          /* how many of that part's losses do not count */
    int64_t *busy;            /* each rank's compute time in the latest step, in microseconds */
} mu_trainer;

/* Takes over the plan, even if it fails. Counts the memory, and allocates none of it. */
mu_trainer *mu_trainer_create(const mu_config *config, mu_plan *plan, mu_device *device,
                              mu_comm *comm, const mu_store *store, mu_error *error);
void mu_trainer_destroy(mu_trainer *trainer);

/* After this, all state is zero. */
bool mu_trainer_allocate(mu_trainer *trainer, mu_error *error);

/* Waits for the device. Collective: it fails on all ranks if any rank's device has failed. */
bool mu_trainer_finish(mu_trainer *trainer, mu_error *error);

/*
 * Leaves the last whole step's state, with the weights that a validation would use, in what memory
 * the model has of its own. Collective.
 */
void mu_trainer_hand_back(mu_trainer *trainer);

/* Exchanges its plan for one that differs in tuning keys only. */
void mu_trainer_swap_plan(mu_trainer *trainer, mu_plan *plan);
