/*
 * Muon's orthogonalisation across ranks. The work is a list of blocks, each some rows of one
 * matrix, and each computed by one rank: the one that holds it whole, if there is one. The others
 * are dealt largest first to the least loaded rank, and travel there and back.
 */
#pragma once

#include "optim/newton_schulz.h"
#include "shard/sharding.h"

typedef struct {
    int parameter;
    const mu_group *group;
    mu_range rows;
    double cost;
    int owner;
    bool travels;
    mu_buffer whole; /* on the owner of a block that travels */
} mu_block;

typedef struct {
    const mu_sharding *sharding;
    mu_block *blocks; /* those that this rank computes or has rows of; largest first */
    int64_t count;
    int64_t *own; /* the indices of those that it computes */
    int64_t own_count;
    double total_cost, highest_load; /* over all ranks */
    int lanes;
    mu_ns_workspace *workspaces; /* per lane */
    const mu_buffer *shards;     /* while an exchange is under way */
} mu_blocks;

/* `group_of` has each parameter's group. Free the result even if this fails. */
bool mu_blocks_init(mu_blocks *blocks, const mu_sharding *sharding, const mu_group *const *group_of,
                    mu_error *error);
void mu_blocks_take_memory(mu_blocks *blocks, mu_memory *memory);
void mu_blocks_free(mu_blocks *blocks);

/* Starts to move the blocks to their owners. `shards` has our fp32 rows of each parameter. */
void mu_blocks_send(mu_blocks *blocks, const mu_buffer *shards);

/* Orthogonalises, and leaves the results in the same shards. */
void mu_blocks_finish(mu_blocks *blocks);
