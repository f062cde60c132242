/*
 * The parts of attention that its passes share: how it is cut into tasks and tiles, and the
 * products of a tile of queries with a block of keys.
 *
 * A task is one head of one sample, or every other stripe of its queries. It takes TILE queries at
 * a time, one per vector lane, so that softmax needs no sums across lanes, and walks only the keys
 * that they can see. The operands are packed as words (terms.h) in the thread's scratch.
 *
 * The bits do not depend on TILE. Stripes and blocks of keys begin at fixed positions, every sum
 * takes its terms in order, and a key that a query does not see adds an exact zero. That fails only
 * beside an infinity, which makes NaNs as far as its tile reaches, in a step that is then skipped.
 */
#pragma once

#include "device/cpu/terms.h"

#include <math.h>

enum {
    TILE = 2 * LANES,
    STRIPE = 32,
    KEY_BLOCK = 64,
    STRIP = LANES == 16 ? 8 : 4, /* rows of the micro-kernel, whose sums fit the registers */
    ENOUGH_HEADS = 16,
    LONG_HEAD = 512,
};

/* A value for each query of a tile. */
typedef struct {
    vector half[2];
} tile_row;

typedef struct {
    mu_attention attention;
    mu_buffer qkv_gradient, out_gradient;
    mu_dtype dtype;
    int64_t length, depth; /* seq_len and head_dim, padded */
    int64_t parts, tasks;  /* a head is split into `parts` tasks */
    int64_t qkv_stride, out_stride;
    float *threads;  /* each thread's scratch */
    float *partials; /* [tasks, 2, length, depth]: each task's partial sums of dK and dV */
} problem;

/* One head's part of the problem, and the scratch of the thread that works on it. */
typedef struct {
    int64_t sample, part, q_at, k_at, v_at, out_at;
    float *lse;
    float *keys, *values;                  /* room for [length, depth] floats */
    float *queries, *d_out;                /* for [TILE, depth]; `d_out` is out's gradient */
    tile_row *queries_t, *d_out_t, *sum_t; /* [depth] */
    tile_row *scores, *score_gradients;    /* [KEY_BLOCK] */
    tile_row *pairs;                       /* [KEY_BLOCK]: either of those, rounded to bf16 */
} head;

static int64_t thread_floats(const problem *p)
{
    return (2 * p->length + (int64_t)5 * TILE) * p->depth + (int64_t)3 * KEY_BLOCK * TILE;
}

/* A few long heads would leave threads idle. */
static int64_t parts_of(mu_attention_shape shape)
{
    return shape.samples * shape.heads < ENOUGH_HEADS && shape.seq_len >= LONG_HEAD ? 2 : 1;
}

static problem describe(const mu_device *device, const mu_attention *attention)
{
    mu_attention_shape shape = attention->shape;
    problem p = {
        .attention = *attention,
        .dtype = attention->qkv.dtype,
        .length = mu_round_up(shape.seq_len, TILE),
        .depth = mu_round_up(shape.head_dim, TILE),
        .parts = parts_of(shape),
        .tasks = shape.samples * shape.heads * parts_of(shape),
        .qkv_stride = (shape.heads + 2 * shape.kv_heads) * shape.head_dim,
        .out_stride = shape.heads * shape.head_dim,
        .threads = attention->workspace,
    };
    if (p.threads)
        p.partials = p.threads + thread_floats(&p) * ((const mu_cpu *)device)->threads;
    return p;
}

static head begin_head(const problem *p, int64_t task, int thread)
{
    mu_attention_shape shape = p->attention.shape;
    int64_t number = task / p->parts, index = number % shape.heads;
    int64_t first_row = number / shape.heads * shape.seq_len;
    head h = {
        .sample = number / shape.heads,
        .part = task % p->parts,
        .q_at = first_row * p->qkv_stride + index * shape.head_dim,
        .k_at = first_row * p->qkv_stride +
                (shape.heads + index / (shape.heads / shape.kv_heads)) * shape.head_dim,
        .out_at = first_row * p->out_stride + index * shape.head_dim,
        .lse = (float *)p->attention.lse.data + number * shape.seq_len,
        .keys = p->threads + thread * thread_floats(p),
    };
    h.v_at = h.k_at + shape.kv_heads * shape.head_dim;
    h.values = h.keys + p->length * p->depth;
    h.queries = h.values + p->length * p->depth;
    h.d_out = h.queries + TILE * p->depth;
    h.queries_t = (tile_row *)(h.d_out + TILE * p->depth);
    h.d_out_t = h.queries_t + p->depth;
    h.sum_t = h.d_out_t + p->depth;
    h.scores = h.sum_t + p->depth;
    h.score_gradients = h.scores + KEY_BLOCK;
    h.pairs = h.score_gradients + KEY_BLOCK;
    return h;
}

/* The task's first tile from query `first` on; empty after its last. */
static mu_range tile_from(const problem *p, const head *h, int64_t first)
{
    while (first / STRIPE % p->parts != h->part)
        first += TILE;
    return mu_range_piece(p->attention.shape.seq_len, TILE, first / TILE);
}

#define EACH_TILE(tile, p, h)                                  \
    for (mu_range tile = tile_from(p, h, 0); (tile).count > 0; \
         (tile) = tile_from(p, h, (tile).first + TILE))

/* The keys from `first` to the end of their block; empty after the last that the tile sees. */
static mu_range keys_from(mu_range tile, int64_t first)
{
    return (mu_range){first, mu_min(mu_round_up(first + 1, KEY_BLOCK), tile.first + TILE) - first};
}

/* From the vector of keys that holds the first one that the tile sees. */
#define EACH_KEY_BLOCK(keys, tile, first_keys)                                              \
    for (mu_range keys = keys_from(tile, (int64_t)(first_keys).half[0][0] / LANES * LANES); \
         (keys).count > 0; (keys) = keys_from(tile, (keys).first + (keys).count))

/* Some rows of one head, which begins at `at`. */
static block head_rows(const problem *p, mu_buffer buffer, int64_t at, int64_t stride,
                       mu_range rows)
{
    return (block){.corner = mu_buffer_at(buffer, at + rows.first * stride),
                   .stride = stride,
                   .rows = rows.count,
                   .columns = p->attention.shape.head_dim};
}

/* The rows of a head lie too far apart for the processor to fetch them ahead by itself. */
static void prefetch_rows(block rows)
{
    for (int64_t row = 0; row < rows.rows; row++) {
        for (int64_t at = 0; at < rows.columns; at += CACHE_LINE / mu_dtype_size(rows.corner.dtype))
            prefetch(rows.corner, row * rows.stride + at);
    }
}

/* Packs a block that is padded to `height` rows of `depth`. */
static void pack_rows(const problem *p, float *to, int64_t height, block from, direction terms)
{
    block extent = in_words((block){from.corner, .rows = height, .columns = p->depth}, terms);
    pack((packed_block){to, extent.columns, extent.rows, extent.columns}, from, terms);
}

/* Packs all the keys or values of a head, which begin at `at`. */
static void pack_head(const problem *p, float *to, int64_t at, direction terms)
{
    int64_t seq_len = p->attention.shape.seq_len;
    for (int64_t index = 0; index < p->length / TILE; index++) {
        prefetch_rows(head_rows(p, p->attention.qkv, at, p->qkv_stride,
                                mu_range_piece(seq_len, TILE, index + 1)));
        pack_rows(
            p, to + index * words_for(p->dtype, TILE * p->depth), TILE,
            head_rows(p, p->attention.qkv, at, p->qkv_stride, mu_range_piece(seq_len, TILE, index)),
            terms);
    }
}

/* Packs a tile's rows as columns, with a query in each lane. */
static void pack_columns(const problem *p, tile_row *to, block from)
{
    pack((packed_block){.words = (float *)to,
                        .stride = TILE,
                        .rows = TILE,
                        .columns = words_for(p->dtype, p->depth),
                        .transposed = true},
         from, ALONG_ROWS);
}

/* out[i] = keep out[i] + scale times the sum over j of a[i a_row + j a_step] b[j]. */
typedef struct {
    vector *out;
    const float *a;
    const vector *b;
    int64_t out_stride, a_row, a_step, b_stride;
    int64_t rows, words;  /* whole strips of rows are computed */
    const tile_row *keep; /* NULL for zero; otherwise `scale` is 1 */
    float scale;
} product;

INLINE void micro_kernel(bool paired, product p)
{
    for (int64_t row = 0; row < p.rows; row += STRIP) {
        const word *a = (const word *)p.a + row * p.a_row;
        vector sums[STRIP][2], *out = p.out + row * p.out_stride;
        UNROLLED
        for (int i = 0; i < 2 * STRIP; i++) {
            sums[i / 2][i % 2] = splat(0);
            if (p.keep)
                sums[i / 2][i % 2] = p.keep->half[i % 2] * out[i / 2 * p.out_stride + i % 2];
        }
        for (int64_t j = 0; j < p.words; j++) {
            UNROLLED
            for (int i = 0; i < 2 * STRIP; i++)
                sums[i / 2][i % 2] =
                    multiply_add(paired, splat_word(a + i / 2 * p.a_row + j * p.a_step),
                                 p.b[j * p.b_stride + i % 2], sums[i / 2][i % 2]);
        }
        UNROLLED
        for (int i = 0; i < 2 * STRIP; i++)
            out[i / 2 * p.out_stride + i % 2] = sums[i / 2][i % 2] * (p.keep ? 1 : p.scale);
    }
}

INLINE void compute(mu_dtype dtype, product p)
{
    if (is_paired(dtype))
        micro_kernel(true, p);
    else
        micro_kernel(false, p);
}

/* out[key] = scale times the dot products of that key's row, packed along, with each column. */
static void dot_rows(const problem *p, tile_row *out, const float *rows, const tile_row *columns,
                     mu_range keys, float scale)
{
    int64_t stride = words_for(p->dtype, p->depth);
    compute(p->dtype, (product){.out = out->half,
                                .out_stride = 2,
                                .a = rows + keys.first * stride,
                                .a_row = stride,
                                .a_step = 1,
                                .b = columns->half,
                                .b_stride = 2,
                                .rows = keys.count,
                                .words = words_for(p->dtype, p->attention.shape.head_dim),
                                .scale = scale});
}

/* sum_t = keep sum_t + the rows, packed down, each times that query's weight for its key. */
static void mix_rows(const problem *p, const head *h, tile_row keep, const float *rows,
                     const tile_row *weights, mu_range keys)
{
    for (int64_t i = 0; is_paired(p->dtype) && i < keys.count; i++)
        h->pairs[i / 2].half[i % 2] =
            pair_down(weights[i / 2 * 2].half[i % 2], weights[i / 2 * 2 + 1].half[i % 2]);
    compute(p->dtype, (product){.out = h->sum_t->half,
                                .out_stride = 2,
                                .a = rows + words_for(p->dtype, keys.first) * p->depth,
                                .a_row = 1,
                                .a_step = p->depth,
                                .b = is_paired(p->dtype) ? h->pairs->half : weights->half,
                                .b_stride = 2,
                                .rows = p->attention.shape.head_dim,
                                .words = words_for(p->dtype, keys.count),
                                .keep = &keep});
}

/* sums[key] += the tile's rows, packed down, each times its query's weight for that key. */
static void mix_queries(const problem *p, const head *h, float *sums, const float *rows,
                        const tile_row *weights, mu_range keys)
{
    for (int64_t key = 0; is_paired(p->dtype) && key < keys.count; key++)
        h->pairs[key].half[0] = pair_along(weights[key].half[0], weights[key].half[1]);
    for (int64_t at = 0; at < p->depth; at += TILE)
        compute(p->dtype, (product){.out = (vector *)(sums + keys.first * p->depth + at),
                                    .out_stride = p->depth / LANES,
                                    .a = (const float *)(is_paired(p->dtype) ? h->pairs : weights),
                                    .a_row = TILE,
                                    .a_step = 1,
                                    .b = (const vector *)(rows + at),
                                    .b_stride = p->depth / LANES,
                                    .rows = keys.count,
                                    .words = words_for(p->dtype, TILE),
                                    .keep = &(tile_row){{splat(1), splat(1)}}});
}

/* Writes the sums, each column times its scale, as the rows of `to`. Overwrites `queries`. */
static void store_sums(const problem *p, const head *h, block to, tile_row scales)
{
    pack((packed_block){h->queries, p->depth, p->depth, TILE, .transposed = true},
         (block){floats((float *)h->sum_t), TILE, p->depth, TILE}, ALONG_ROWS);
    for (int64_t row = 0; row < to.rows; row++) {
        float scale = scales.half[row / LANES][row % LANES];
        EACH_VECTOR (at, n, to.columns)
            store(to.corner, row * to.stride + at, n,
                  scale * load_whole(floats(h->queries), row * p->depth + at));
    }
}

static float score_scale(const problem *p)
{
    return 1 / sqrtf((float)p->attention.shape.head_dim);
}

/* Returns the first key that each query sees. The padding counts as the last query. */
static tile_row begin_tile(const problem *p, const head *h, mu_range tile)
{
    pack_columns(p, h->queries_t, head_rows(p, p->attention.qkv, h->q_at, p->qkv_stride, tile));
    prefetch_rows(
        head_rows(p, p->attention.qkv, h->q_at, p->qkv_stride, tile_from(p, h, tile.first + TILE)));
    memset(h->sum_t, 0, (size_t)p->depth * sizeof(tile_row));
    tile_row first_keys;
    for (int64_t i = 0; i < TILE; i++)
        first_keys.half[i / LANES][i % LANES] = (float)mu_attention_first_key(
            &p->attention, h->sample, tile.first + mu_min(i, tile.count - 1));
    return first_keys;
}

/* A block's scores in base 2, with minus infinity where the query does not see the key. */
static void score(const problem *p, const head *h, mu_range tile, const tile_row *first_keys,
                  mu_range keys)
{
    dot_rows(p, h->scores, h->keys, h->queries_t, keys, score_scale(p) * (float)M_LOG2E);
    for (int64_t half = 0; half < 2; half++) {
        int64_t diagonal = tile.first + half * LANES - keys.first;
        for (int64_t key = mu_max(diagonal, 0); key < keys.count; key++) {
            vector *scores = &h->scores[key].half[half];
            *scores = choose(lane_numbers() < (float)(key - diagonal), splat(-INFINITY), *scores);
        }
        vector first = first_keys->half[half];
        for (int64_t key = 0; key < mu_min((int64_t)first[LANES - 1] - keys.first, keys.count);
             key++) {
            vector *scores = &h->scores[key].half[half];
            *scores = choose(first > (float)(keys.first + key), splat(-INFINITY), *scores);
        }
    }
}
