/*
 * The tensors that a checkpoint holds of a run: the weights, any buffers and averages, and then
 * whatever state the algorithms of its groups declare (optim/algorithm.h). Weights are saved in
 * fp32, even frozen ones that the run holds in another dtype. LoRA's base is not saved.
 *
 * Every tensor is saved in shards of its rows, one per rank. A rank loads its own shard, or the
 * whole of a replicated tensor, from whichever files have those rows. So any world size can restore
 * what any other saved.
 */
#pragma once

#include "checkpoint/tensor.h"
#include "engine/buffers.h"
#include "optim/states.h"
#include "restore/plan.h"
#include "shard/weights.h"

/* Where a tensor lives in a trainer. */
typedef struct {
    int parameter; /* counted among all, or for an algorithm's state among the trained */
    int state;     /* an index into its algorithm's `states`, or one of those below */
} mu_state_place;

enum { MU_WEIGHTS = -1, MU_AVERAGE = -2, MU_BUFFER = -3 /* whose `parameter` counts buffers */ };

typedef struct {
    mu_tensors tensors; /* their buffers have a dtype, and no memory until mu_state_bind */
    mu_state_place *places;
    char **names; /* of averages and the optimizer's tensors; NULL for weights */
    int weight_count;
} mu_state;

/*
 * Lists a rank's tensors in the order of its file. The layout must outlive the state. Free the
 * state even if this fails.
 */
bool mu_state_list(mu_state *state, const mu_layout *layout, const mu_plan *plan, int world_size,
                   int rank, mu_error *error);
void mu_state_free(mu_state *state);

/* Points the tensors at their memory. */
void mu_state_bind(mu_state *state, const mu_weights *weights, const mu_buffers *buffers,
                   const mu_states *optimizer_states);
