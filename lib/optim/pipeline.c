#include "optim/pipeline.h"

/* Batch i goes to its root in exchange i, and comes back in exchange i + RETURN_LAG. */
enum { RETURN_LAG = 2 };

/* The rows that one rank owns of a gathered block, in the gather or in the scatter. */
struct mu_piece {
    const mu_block *block;
    mu_range rows;
    int exchange;
    bool sends;
    int peer;       /* this rank itself, for the rows that a root owns */
    bool as_root;   /* whether our end is the assembled block, rather than our shard */
    int64_t offset; /* in `outgoing` or `incoming` */
};

static int rank_of(const mu_pipeline *pipeline)
{
    return pipeline->blocks->sharding->comm->rank;
}

static int exchange_count(const mu_pipeline *pipeline)
{
    return pipeline->blocks->batches + RETURN_LAG;
}

static int64_t elements_of(const mu_piece *piece)
{
    return piece->rows.count * piece->block->columns;
}

/* Counts the pieces, and with a `list`, fills it. */
static int64_t cut_pieces(const mu_blocks *blocks, mu_piece *list)
{
    const mu_comm *comm = blocks->sharding->comm;
    int64_t count = 0;
    for (const mu_block *block = blocks->blocks; block < blocks->blocks + blocks->count; block++) {
        bool as_root = block->root == comm->rank;
        mu_range owners = as_root ? (mu_range){0, comm->world_size} : (mu_range){comm->rank, 1};
        for (int i = 0; block->gathered && i < owners.count; i++) {
            int owner = (int)owners.first + i;
            mu_piece there = {
                .block = block,
                .rows = mu_range_overlap(block->rows, mu_blocks_shard_rows(blocks, block, owner)),
                .exchange = block->batch,
                .sends = !as_root,
                .peer = as_root ? owner : block->root,
                .as_root = as_root,
            };
            if (there.rows.count == 0)
                continue;
            mu_piece back = there;
            back.exchange += RETURN_LAG;
            back.sends = as_root;
            if (list) {
                list[count] = there;
                list[count + 1] = back;
            }
            count += 2;
        }
    }
    return count;
}

/* Both ends of a message list their blocks in one order, so they agree on its layout. */
static int in_message_order(const void *left, const void *right)
{
    const mu_piece *a = left, *b = right;
    if (a->exchange != b->exchange)
        return a->exchange - b->exchange;
    if (a->sends != b->sends)
        return a->sends - b->sends;
    if (a->peer != b->peer)
        return a->peer - b->peer;
    return (a->block > b->block) - (a->block < b->block);
}

static void lay_out_messages(mu_pipeline *pipeline, int64_t count)
{
    qsort(pipeline->pieces, (size_t)count, sizeof(mu_piece), in_message_order);
    int64_t offset = 0;
    for (int64_t i = 0; i < count; i++) {
        mu_piece *piece = &pipeline->pieces[i];
        mu_range *list = &(piece->sends ? pipeline->sent : pipeline->received)[piece->exchange];
        if (list->count++ == 0) {
            list->first = i;
            offset = 0;
        }
        piece->offset = offset;
        offset += piece->peer == rank_of(pipeline) ? 0 : elements_of(piece);
    }
}

/* Too few blocks would leave workers idle; then each block gets the whole device. */
static int workers_for(const mu_pipeline *pipeline, mu_range batch)
{
    int workers = pipeline->blocks->sharding->device->workers;
    return batch.count >= 2 * (int64_t)workers ? workers : 1;
}

/* Returns how many of them may be computed at once. */
static int list_own_blocks(mu_pipeline *pipeline)
{
    int workers = 1;
    const mu_blocks *blocks = pipeline->blocks;
    for (const mu_block *block = blocks->blocks; block < blocks->blocks + blocks->count; block++) {
        if (block->root != rank_of(pipeline))
            continue;
        mu_range *batch = &pipeline->batches[block->batch];
        int64_t index = pipeline->own_count++;
        if (batch->count++ == 0)
            batch->first = index;
        pipeline->own[index] = block;
        pipeline->residual_at[index + 1] =
            pipeline->residual_at[index] + (mu_block_ops_of(block)->orthogonalizes
                                                ? mu_min(block->rows.count, block->columns)
                                                : 0);
        workers = (int)mu_max(workers, workers_for(pipeline, *batch));
    }
    return workers;
}

bool mu_pipeline_init(mu_pipeline *pipeline, const mu_blocks *blocks, const mu_states *states,
                      mu_error *error)
{
    *pipeline = (mu_pipeline){.blocks = blocks, .states = states};
    int64_t pieces = cut_pieces(blocks, NULL);
    if (!(pipeline->own = mu_allocate(blocks->count, sizeof(const mu_block *), error)) ||
        !(pipeline->residual_at = mu_allocate(blocks->count + 1, sizeof(int64_t), error)) ||
        !(pipeline->batches = mu_allocate(blocks->batches, sizeof(mu_range), error)) ||
        !(pipeline->pieces = mu_allocate(pieces, sizeof(mu_piece), error)) ||
        !(pipeline->sent = mu_allocate(exchange_count(pipeline), sizeof(mu_range), error)) ||
        !(pipeline->received = mu_allocate(exchange_count(pipeline), sizeof(mu_range), error)))
        return false;
    cut_pieces(blocks, pipeline->pieces);
    lay_out_messages(pipeline, pieces);
    return mu_workspaces_init(&pipeline->workspaces, blocks, list_own_blocks(pipeline), error);
}

/* Room for the messages of any one exchange. `lists` is `sent` or `received`. */
static mu_buffer take_messages(const mu_pipeline *pipeline, const mu_range *lists,
                               mu_memory *memory)
{
    int64_t size = 0;
    for (const mu_range *list = lists; list < lists + exchange_count(pipeline); list++) {
        for (int64_t i = 0; i < list->count; i++) {
            const mu_piece *piece = &pipeline->pieces[list->first + i];
            if (piece->peer != rank_of(pipeline))
                size = mu_max(size, piece->offset + elements_of(piece));
        }
    }
    return mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, size);
}

void mu_pipeline_take_memory(mu_pipeline *pipeline, mu_memory *memory)
{
    const mu_blocks *blocks = pipeline->blocks;
    int64_t assembled = 0;
    for (const mu_block *block = blocks->blocks; block < blocks->blocks + blocks->count; block++) {
        if (block->root == rank_of(pipeline) && block->gathered)
            assembled = mu_max(assembled, block->offset + mu_block_elements(block));
    }
    mu_memory_begin_phase(memory);
    pipeline->assembled = mu_memory_take(memory, MU_MEMORY_WORKSPACE, MU_FP32, assembled);
    pipeline->outgoing = take_messages(pipeline, pipeline->sent, memory);
    pipeline->incoming = take_messages(pipeline, pipeline->received, memory);
    mu_workspaces_take_memory(&pipeline->workspaces, memory, blocks->sharding->dtype);
    mu_memory_end_phase(memory);
}

void mu_pipeline_free(mu_pipeline *pipeline)
{
    free(pipeline->own);
    free(pipeline->residual_at);
    free(pipeline->batches);
    free(pipeline->pieces);
    free(pipeline->sent);
    free(pipeline->received);
    mu_workspaces_free(&pipeline->workspaces);
}

/* Where a row of a block's matrix lies in this rank's shard, and in the assembled block. */

static mu_buffer in_shard(const mu_pipeline *pipeline, const mu_block *block, int64_t row)
{
    int64_t first = mu_blocks_shard_rows(pipeline->blocks, block, rank_of(pipeline)).first;
    return mu_buffer_at(pipeline->shards[block->parameter], (row - first) * block->columns);
}

static mu_buffer in_assembled(const mu_pipeline *pipeline, const mu_block *block, int64_t row)
{
    return mu_buffer_at(pipeline->assembled,
                        block->offset + (row - block->rows.first) * block->columns);
}

static mu_buffer in_message(const mu_pipeline *pipeline, const mu_piece *piece)
{
    return mu_buffer_at(piece->sends ? pipeline->outgoing : pipeline->incoming, piece->offset);
}

/* Packs the pieces that leave, or unpacks those that came. A root's rows need no message. */
static void copy_pieces(const mu_pipeline *pipeline, mu_range list)
{
    mu_device *device = pipeline->blocks->sharding->device;
    for (int64_t i = 0; i < list.count; i++) {
        const mu_piece *piece = &pipeline->pieces[list.first + i];
        mu_buffer here = piece->as_root ? in_assembled(pipeline, piece->block, piece->rows.first)
                                        : in_shard(pipeline, piece->block, piece->rows.first);
        mu_buffer there = piece->peer == rank_of(pipeline)
                              ? in_shard(pipeline, piece->block, piece->rows.first)
                              : in_message(pipeline, piece);
        device->ops->convert(device, piece->sends ? there : here, piece->sends ? here : there,
                             elements_of(piece));
    }
}

static void post_messages(const mu_pipeline *pipeline, mu_range list)
{
    mu_comm *comm = pipeline->blocks->sharding->comm;
    const mu_piece *piece = pipeline->pieces + list.first, *end = piece + list.count;
    while (piece < end) {
        mu_transfer message = {
            .peer = piece->peer, .sends = piece->sends, .data = in_message(pipeline, piece).data};
        for (; piece < end && piece->peer == message.peer; piece++)
            message.bytes += elements_of(piece) * (int64_t)sizeof(float);
        if (message.peer != comm->rank)
            comm->ops->post(comm, MU_CHANNEL_GRADIENTS, message);
    }
}

static void start_exchange(const mu_pipeline *pipeline, int exchange)
{
    mu_comm *comm = pipeline->blocks->sharding->comm;
    post_messages(pipeline, pipeline->received[exchange]);
    post_messages(pipeline, pipeline->sent[exchange]);
    comm->ops->start(comm, MU_CHANNEL_GRADIENTS);
}

typedef struct {
    const mu_pipeline *pipeline;
    int64_t first; /* of `own` */
} batch_job;

static void transform_block(mu_device *device, void *context, int64_t index, int worker)
{
    const batch_job *job = context;
    const mu_block *block = job->pipeline->own[job->first + index];
    bool measures = job->pipeline->residuals && mu_block_ops_of(block)->orthogonalizes;
    int64_t at = job->pipeline->residual_at[job->first + index];
    mu_buffer matrix = block->gathered ? in_assembled(job->pipeline, block, block->rows.first)
                                       : in_shard(job->pipeline, block, block->rows.first);
    mu_buffer states[MU_MAX_STATES];
    mu_states_of_block(job->pipeline->states, block, states);
    mu_block_ops_of(block)->transform(&(mu_block_update){
        .device = device,
        .settings = block->group->settings,
        .updates = block->group->updates,
        .rows = block->rows.count,
        .columns = block->columns,
        .values = matrix,
        .states = states,
        .workspace = mu_workspaces_get(&job->pipeline->workspaces, block, worker),
        .residuals = measures ? job->pipeline->residuals + at : NULL,
    });
}

static void compute_batch(const mu_pipeline *pipeline, mu_range batch)
{
    mu_device *device = pipeline->blocks->sharding->device;
    device->ops->for_each(device, batch.count, workers_for(pipeline, batch), transform_block,
                          &(batch_job){pipeline, batch.first});
}

void mu_pipeline_start(mu_pipeline *pipeline, const mu_buffer *shards)
{
    pipeline->shards = shards;
    copy_pieces(pipeline, pipeline->sent[0]);
    start_exchange(pipeline, 0);
}

void mu_pipeline_finish(mu_pipeline *pipeline)
{
    mu_comm *comm = pipeline->blocks->sharding->comm;
    int last = exchange_count(pipeline) - 1;
    for (int i = 0; i < last; i++) {
        comm->ops->wait(comm, MU_CHANNEL_GRADIENTS);
        /* The results of batch i - 1 must leave `assembled` before batch i enters it. */
        copy_pieces(pipeline, pipeline->sent[i + 1]);
        copy_pieces(pipeline, pipeline->received[i]);
        start_exchange(pipeline, i + 1);
        if (i < pipeline->blocks->batches)
            compute_batch(pipeline, pipeline->batches[i]);
    }
    comm->ops->wait(comm, MU_CHANNEL_GRADIENTS);
    copy_pieces(pipeline, pipeline->received[last]);
}
