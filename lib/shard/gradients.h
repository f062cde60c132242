/*
 * The gradient's way from the backward pass to the rank that holds its rows.
 *
 * It has one definition at every stage and rank count. Each micro-batch's gradient is rounded to
 * the run's dtype. `sum_group` consecutive ones are added in order in fp32, and rounded again.
 * Those sums are added in order in fp32. Only the place where a group is added varies:
 *
 * - At stage 1, on the rank that made it.
 * - If the ranks divide into teams of `sum_group`, within the team that made it, each member adding
 *   some of the rows (shard/team.h). So only sums cross the network.
 * - Otherwise, on the holder.
 *
 * A unit makes one hop while the backward pass works on the next.
 */
#pragma once

#include "shard/hop.h"
#include "shard/rounds.h"

typedef struct {
    const mu_sharding *sharding;
    mu_rounds rounds;
    int team;           /* ranks; 1 if no team adds */
    int64_t held_group; /* how many of the terms that a holder receives make one group */
    int64_t round;

    mu_buffer scratch[2]; /* fp32: one micro-batch's gradient of a unit, and of a tied one */
    mu_buffer *hand_sums; /* per unit, fp32; with hands of more than one */
    mu_buffer slabs;      /* of the unit that makes its first hop */
    mu_hop in_team, to_holders;
    mu_buffer team_sum;    /* fp32: the slabs that we add for our team */
    mu_buffer team_term;   /* that sum in the run's dtype */
    mu_buffer *group_sums; /* per unit, fp32, our slab; with held groups of more than one */
    mu_buffer *sums;       /* per unit, fp32, our slab: the result */
    mu_buffer *totals;     /* per parameter: our rows within `sums` */
} mu_gradients;

bool mu_gradients_init(mu_gradients *gradients, const mu_sharding *sharding, int64_t micro_batches,
                       int64_t sum_group, mu_error *error);
void mu_gradients_take_memory(mu_gradients *gradients, mu_memory *memory);
void mu_gradients_free(mu_gradients *gradients);

/* Round 0 starts a new sum, so an abandoned step leaves no trace. */
void mu_gradients_begin_round(mu_gradients *gradients, int64_t round);

/* Where the backward pass writes a unit's gradient. Units that are not tied take turns in it. */
mu_buffer mu_gradients_scratch(const mu_gradients *gradients, int unit);

/* Takes the unit from its scratch. A rank without a micro-batch calls this too. */
void mu_gradients_submit(mu_gradients *gradients, int unit);

void mu_gradients_end_round(mu_gradients *gradients);
