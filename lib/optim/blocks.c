#include "optim/blocks.h"

#include <math.h>

static const mu_parameter *parameter_of(const mu_blocks *blocks, const mu_block *block)
{
    return &blocks->sharding->layout->parameters[block->parameter];
}

static mu_range rows_held(const mu_blocks *blocks, const mu_block *block, int rank)
{
    return mu_range_share(parameter_of(blocks, block)->rows, blocks->sharding->comm->ranks, rank);
}

/* Counts the blocks, and with a `list`, fills it. */
static int64_t cut(const mu_sharding *sharding, const mu_group *const *group_of, mu_block *list)
{
    int64_t count = 0;
    for (int i = 0; i < sharding->layout->parameter_count; i++) {
        const mu_parameter *parameter = &sharding->layout->parameters[i];
        if (group_of[i]->algorithm != MU_MUON)
            continue;
        int64_t held = mu_divide_up(parameter->rows, sharding->comm->ranks);
        int64_t height = mu_divide_up(parameter->rows, group_of[i]->blocks);
        int64_t pieces = mu_divide_up(parameter->rows, height);
        for (int64_t piece = 0; list && piece < pieces; piece++) {
            mu_range rows = mu_range_piece(parameter->rows, height, piece);
            int64_t holder = rows.first / held;
            list[count + piece] =
                (mu_block){i,           group_of[i],
                           rows,        mu_ns_cost(group_of[i], rows.count, parameter->columns),
                           (int)holder, (rows.first + rows.count - 1) / held != holder};
        }
        count += pieces;
    }
    return count;
}

/* A total order, so that all ranks sort alike. */
static int largest_first(const void *left, const void *right)
{
    const mu_block *a = left, *b = right;
    if (a->cost != b->cost)
        return a->cost > b->cost ? -1 : 1;
    if (a->parameter != b->parameter)
        return a->parameter - b->parameter;
    return (a->rows.first > b->rows.first) - (a->rows.first < b->rows.first);
}

static void deal(mu_blocks *blocks, double *loads, int ranks)
{
    mu_block *end = blocks->blocks + blocks->count;
    for (const mu_block *block = blocks->blocks; block < end; block++)
        loads[block->owner] += block->travels ? 0 : block->cost;
    for (mu_block *block = blocks->blocks; block < end; block++) {
        blocks->total_cost += block->cost;
        if (!block->travels)
            continue;
        for (int rank = 0; rank < ranks; rank++)
            block->owner = loads[rank] < loads[block->owner] ? rank : block->owner;
        loads[block->owner] += block->cost;
    }
    for (int rank = 0; rank < ranks; rank++)
        blocks->highest_load = fmax(blocks->highest_load, loads[rank]);
}

static void keep_ours(mu_blocks *blocks)
{
    int rank = blocks->sharding->comm->rank;
    int64_t kept = 0;
    for (const mu_block *block = blocks->blocks; block < blocks->blocks + blocks->count; block++) {
        if (block->owner == rank)
            blocks->own[blocks->own_count++] = kept;
        if (block->owner == rank ||
            mu_range_overlap(block->rows, rows_held(blocks, block, rank)).count)
            blocks->blocks[kept++] = *block;
    }
    blocks->count = kept;
}

bool mu_blocks_init(mu_blocks *blocks, const mu_sharding *sharding, const mu_group *const *group_of,
                    mu_error *error)
{
    int lanes = sharding->device->lanes, ranks = sharding->comm->ranks;
    *blocks = (mu_blocks){.sharding = sharding, .count = cut(sharding, group_of, NULL)};
    double *loads = NULL;
    if (!(blocks->blocks = mu_allocate(blocks->count, sizeof(mu_block), error)) ||
        !(blocks->own = mu_allocate(blocks->count, sizeof(int64_t), error)) ||
        !(blocks->workspaces = mu_allocate(lanes, sizeof(mu_ns_workspace), error)) ||
        !(loads = mu_allocate(ranks, sizeof *loads, error)))
        return false;
    cut(sharding, group_of, blocks->blocks);
    qsort(blocks->blocks, (size_t)blocks->count, sizeof(mu_block), largest_first);
    deal(blocks, loads, ranks);
    keep_ours(blocks);
    free(loads);
    /* Too few blocks would leave lanes idle; then each block gets the whole device. */
    blocks->lanes = blocks->own_count >= 2 * (int64_t)lanes ? lanes : 1;
    return true;
}

void mu_blocks_take_memory(mu_blocks *blocks, mu_memory *memory)
{
    const mu_sharding *sharding = blocks->sharding;
    mu_ns_extent extent = {0};
    for (int64_t i = 0; i < blocks->own_count; i++) {
        mu_block *block = &blocks->blocks[blocks->own[i]];
        int64_t columns = parameter_of(blocks, block)->columns;
        mu_ns_extent_include(&extent, block->rows.count, columns);
        if (block->travels)
            block->whole =
                mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, block->rows.count * columns);
    }
    /* Normalised values need fp16's precision more than bf16's range. */
    mu_dtype dtype = sharding->dtype == MU_FP32 || sharding->device->is_host ? MU_FP32 : MU_FP16;
    for (int lane = 0; lane < blocks->lanes; lane++)
        blocks->workspaces[lane] = mu_ns_take_memory(memory, dtype, extent);
}

void mu_blocks_free(mu_blocks *blocks)
{
    free(blocks->blocks);
    free(blocks->own);
    free(blocks->workspaces);
}

/* Where a row of the block's matrix lies in this rank's shard. */
static mu_buffer in_shard(const mu_blocks *blocks, const mu_block *block, int64_t row)
{
    int64_t first = rows_held(blocks, block, blocks->sharding->comm->rank).first;
    return mu_buffer_at(blocks->shards[block->parameter],
                        (row - first) * parameter_of(blocks, block)->columns);
}

/* Moves the rows that `holder` has of a block to its owner, or `back`. One of the two is we. */
static void move_rows(const mu_blocks *blocks, const mu_block *block, int holder, bool back)
{
    mu_comm *comm = blocks->sharding->comm;
    mu_device *device = blocks->sharding->device;
    mu_range rows = mu_range_overlap(block->rows, rows_held(blocks, block, holder));
    int64_t columns = parameter_of(blocks, block)->columns,
            bytes = rows.count * columns * (int64_t)sizeof(float);
    if (rows.count == 0)
        return;
    mu_buffer whole = mu_buffer_at(block->whole, (rows.first - block->rows.first) * columns);
    if (holder != comm->rank) {
        comm->ops->post(comm, MU_CHANNEL_GRADIENTS, (mu_transfer){holder, back, whole.data, bytes});
        return;
    }
    mu_buffer shard = in_shard(blocks, block, rows.first);
    if (block->owner == holder)
        device->ops->convert(device, back ? shard : whole, back ? whole : shard,
                             rows.count * columns);
    else
        comm->ops->post(comm, MU_CHANNEL_GRADIENTS,
                        (mu_transfer){block->owner, !back, shard.data, bytes});
}

static void exchange(const mu_blocks *blocks, bool back)
{
    mu_comm *comm = blocks->sharding->comm;
    for (const mu_block *block = blocks->blocks; block < blocks->blocks + blocks->count; block++) {
        mu_range holders =
            block->owner == comm->rank ? (mu_range){0, comm->ranks} : (mu_range){comm->rank, 1};
        for (int64_t i = 0; block->travels && i < holders.count; i++)
            move_rows(blocks, block, (int)(holders.first + i), back);
    }
    comm->ops->start(comm, MU_CHANNEL_GRADIENTS);
}

void mu_blocks_send(mu_blocks *blocks, const mu_buffer *shards)
{
    blocks->shards = shards;
    exchange(blocks, false);
}

static void orthogonalize(mu_device *device, void *context, int64_t index, int lane)
{
    const mu_blocks *blocks = context;
    const mu_block *block = &blocks->blocks[blocks->own[index]];
    mu_buffer matrix = block->travels ? block->whole : in_shard(blocks, block, block->rows.first);
    mu_newton_schulz(device, block->group, matrix, block->rows.count,
                     parameter_of(blocks, block)->columns, blocks->workspaces[lane]);
}

void mu_blocks_finish(mu_blocks *blocks)
{
    mu_comm *comm = blocks->sharding->comm;
    mu_device *device = blocks->sharding->device;
    comm->ops->wait(comm, MU_CHANNEL_GRADIENTS);
    device->ops->for_each(device, blocks->own_count, blocks->lanes, orthogonalize, blocks);
    exchange(blocks, true);
    comm->ops->wait(comm, MU_CHANNEL_GRADIENTS);
}
