/*
 * Causal attention in tiles that stay in the first-level cache, after FlashAttention.
 *
 * A task is one head of one sample. It takes TILE queries at a time, one per vector lane, so that
 * softmax needs no sums across lanes, and walks only the keys that they can see. Scores are kept
 * in base 2. Everything is padded with zeros to whole tiles, in fp32, in the thread's scratch.
 */
#include "device/cpu/vector.h"

#include <math.h>

enum {
    TILE = 2 * LANES,
    KEY_BLOCK = 64,
    STRIP = LANES == 16 ? 8 : 4, /* rows of a product whose sums fit the registers */
};

/* A value for each query of a tile. */
typedef struct {
    vector half[2];
} tile_row;

typedef struct {
    mu_attention attention;
    mu_buffer qkv_gradient, out_gradient;
    int64_t length, depth; /* seq_len and head_dim, padded */
    int64_t qkv_stride, out_stride;
    float *threads;  /* each thread's scratch */
    float *partials; /* [samples, heads, 2, length, depth]: each head's share of dK and dV */
} problem;

/* One head's part of the problem, and the scratch of the thread that works on it. */
typedef struct {
    int64_t q_at, out_at;
    float *log_sums;
    float *keys, *values;                     /* [length, depth] */
    float *queries, *incoming;                /* [TILE, depth]; `incoming` is out's gradient */
    tile_row *queries_t, *incoming_t, *sum_t; /* [depth] */
    tile_row *scores, *score_gradients;       /* [KEY_BLOCK] */
} head;

static int64_t thread_floats(const problem *p)
{
    return (2 * p->length + (int64_t)5 * TILE) * p->depth + (int64_t)2 * KEY_BLOCK * TILE;
}

static problem describe(const mu_device *device, const mu_attention *attention)
{
    mu_attention_shape shape = attention->shape;
    problem p = {
        .attention = *attention,
        .length = mu_round_up(shape.seq_len, TILE),
        .depth = mu_round_up(shape.head_dim, TILE),
        .qkv_stride = (shape.heads + 2 * shape.kv_heads) * shape.head_dim,
        .out_stride = shape.heads * shape.head_dim,
        .threads = attention->workspace,
    };
    if (p.threads)
        p.partials = p.threads + thread_floats(&p) * ((const mu_cpu *)device)->threads;
    return p;
}

static int64_t attention_workspace(const mu_device *device, mu_attention_shape shape)
{
    problem p = describe(device, &(mu_attention){.shape = shape});
    int64_t partials = shape.samples * shape.heads * 2 * p.length * p.depth;
    return (thread_floats(&p) * ((const mu_cpu *)device)->threads + partials) *
           (int64_t)sizeof(float);
}

/* out[i, 0:TILE] (+)= sum over j of a[i a_row + j a_step] b[j, 0:TILE], for whole strips of rows.
 */
INLINE void product(float *out, int64_t out_stride, bool adds, const float *a, int64_t a_row,
                    int64_t a_step, const float *b, int64_t b_stride, int64_t rows, int64_t terms)
{
    for (int64_t row = 0; row < rows; row += STRIP, a += STRIP * a_row, out += STRIP * out_stride) {
        vector sums[STRIP][2];
        UNROLLED
        for (int64_t i = 0; i < STRIP; i++) {
            sums[i][0] = adds ? ((vector *)(out + i * out_stride))[0] : splat(0);
            sums[i][1] = adds ? ((vector *)(out + i * out_stride))[1] : splat(0);
        }
        for (int64_t j = 0; j < terms; j++) {
            const vector *right = (const vector *)(b + j * b_stride);
            UNROLLED
            for (int64_t i = 0; i < STRIP; i++) {
                vector left = splat(a[i * a_row + j * a_step]);
                sums[i][0] = fused(left, right[0], sums[i][0]);
                sums[i][1] = fused(left, right[1], sums[i][1]);
            }
        }
        UNROLLED
        for (int64_t i = 0; i < STRIP; i++) {
            ((vector *)(out + i * out_stride))[0] = sums[i][0];
            ((vector *)(out + i * out_stride))[1] = sums[i][1];
        }
    }
}

/* out[key] = the dot products of rows[key] with each column. */
static void dot_rows(const problem *p, tile_row *out, const float *rows, const tile_row *columns,
                     int64_t keys)
{
    product((float *)out, TILE, false, rows, p->depth, 1, (const float *)columns, TILE, keys,
            p->attention.shape.head_dim);
}

/* Each column of `sums` += the rows, weighted by that query's weights. */
static void mix_rows(const problem *p, tile_row *sums, const float *rows, const tile_row *weights,
                     int64_t keys)
{
    product((float *)sums, TILE, true, rows, 1, p->depth, (const float *)weights, TILE,
            p->attention.shape.head_dim, keys);
}

/* sums[key] += the tile's rows, weighted by that key's weights. */
static void mix_queries(const problem *p, float *sums, const float *rows, const tile_row *weights,
                        int64_t keys)
{
    for (int64_t at = 0; at < p->depth; at += TILE)
        product(sums + at, p->depth, true, (const float *)weights, TILE, 1, rows + at, p->depth,
                keys, TILE);
}

/* Copies `rows` rows of one head to the top of padded[height, depth]. */
static void pack(const problem *p, float *padded, int64_t height, mu_buffer from, int64_t stride,
                 int64_t rows)
{
    int64_t width = p->attention.shape.head_dim;
    if (rows < height || width < p->depth)
        memset(padded, 0, (size_t)(height * p->depth) * sizeof(float));
    for (int64_t row = 0; row < rows; row++)
        copy_row(floats(padded + row * p->depth), mu_buffer_at(from, row * stride), width);
}

/* columns[depth] = `scale` times the transpose of rows[TILE, depth]. */
static void to_columns(const problem *p, tile_row *columns, const float *rows, float scale)
{
    for (int64_t half = 0; half < 2; half++) {
        for (int64_t at = 0; at < p->depth; at += LANES) {
            vector square[LANES];
            UNROLLED
            for (int64_t i = 0; i < LANES; i++)
                square[i] = *(const vector *)(rows + (half * LANES + i) * p->depth + at) * scale;
            transpose(square);
            UNROLLED
            for (int64_t i = 0; i < LANES; i++)
                columns[at + i].half[half] = square[i];
        }
    }
}

/* Writes the first `rows` columns, each times its scale, as rows of one head. */
static void from_columns(const problem *p, mu_buffer to, int64_t stride, int64_t rows,
                         const tile_row *columns, tile_row scales)
{
    for (int64_t half = 0; half < 2; half++) {
        EACH_VECTOR (at, n, p->attention.shape.head_dim) {
            vector square[LANES];
            UNROLLED
            for (int64_t i = 0; i < LANES; i++)
                square[i] = columns[at + i].half[half] * scales.half[half];
            transpose(square);
            for (int64_t i = 0; i < mu_min(LANES, rows - half * LANES); i++)
                store(to, (half * LANES + i) * stride + at, n, square[i]);
        }
    }
}

static head begin_head(const problem *p, int64_t task, int thread)
{
    mu_attention_shape shape = p->attention.shape;
    int64_t first_row = task / shape.heads * shape.seq_len, index = task % shape.heads;
    int64_t k_at = first_row * p->qkv_stride +
                   (shape.heads + index / (shape.heads / shape.kv_heads)) * shape.head_dim;
    head h = {
        .q_at = first_row * p->qkv_stride + index * shape.head_dim,
        .out_at = first_row * p->out_stride + index * shape.head_dim,
        .log_sums = (float *)p->attention.log_sums.data + task * shape.seq_len,
        .keys = p->threads + thread * thread_floats(p),
    };
    h.values = h.keys + p->length * p->depth;
    h.queries = h.values + p->length * p->depth;
    h.incoming = h.queries + TILE * p->depth;
    h.queries_t = (tile_row *)(h.incoming + TILE * p->depth);
    h.incoming_t = h.queries_t + p->depth;
    h.sum_t = h.incoming_t + p->depth;
    h.scores = h.sum_t + p->depth;
    h.score_gradients = h.scores + KEY_BLOCK;
    mu_buffer keys = mu_buffer_at(p->attention.qkv, k_at);
    pack(p, h.keys, p->length, keys, p->qkv_stride, shape.seq_len);
    pack(p, h.values, p->length, mu_buffer_at(keys, shape.kv_heads * shape.head_dim), p->qkv_stride,
         shape.seq_len);
    return h;
}

static float score_scale(const problem *p)
{
    return 1 / sqrtf((float)p->attention.shape.head_dim);
}

static void begin_tile(const problem *p, const head *h, mu_range tile)
{
    pack(p, h->queries, TILE, mu_buffer_at(p->attention.qkv, h->q_at + tile.first * p->qkv_stride),
         p->qkv_stride, tile.count);
    to_columns(p, h->queries_t, h->queries, score_scale(p) * (float)M_LOG2E);
    memset(h->sum_t, 0, (size_t)p->depth * sizeof(tile_row));
}

/* The scores of a block of keys, with minus infinity where a key comes after the query. */
static void score(const problem *p, const head *h, mu_range tile, mu_range keys)
{
    dot_rows(p, h->scores, h->keys + keys.first * p->depth, h->queries_t, keys.count);
    for (int64_t key = tile.first - keys.first, ahead = 0; key < keys.count; key++, ahead++) {
        for (int64_t half = 0; half < 2; half++) {
            vector *scores = &h->scores[key].half[half];
            *scores =
                choose(lane_numbers() < (float)(ahead - half * LANES), splat(-INFINITY), *scores);
        }
    }
}

/* Turns a block's scores into weights, and rescales what was summed under the previous peak. */
static void soften(const problem *p, const head *h, int64_t keys, tile_row *peaks, tile_row *totals)
{
    for (int half = 0; half < 2; half++) {
        vector peak = peaks->half[half], total = {0};
        for (int64_t key = 0; key < keys; key += 2)
            peak = larger(peak, larger(h->scores[key].half[half], h->scores[key + 1].half[half]));
        for (int64_t key = 0; key < keys; key++) {
            vector weight = power_of_two(h->scores[key].half[half] - peak);
            h->scores[key].half[half] = weight;
            total += weight;
        }
        vector shrink = power_of_two(peaks->half[half] - peak);
        for (int64_t at = 0; at < p->attention.shape.head_dim; at++)
            h->sum_t[at].half[half] *= shrink;
        totals->half[half] = fused(totals->half[half], shrink, total);
        peaks->half[half] = peak;
    }
}

static void forward_tile(const problem *p, const head *h, mu_range tile)
{
    tile_row peaks = {{splat(-INFINITY), splat(-INFINITY)}}, totals = {0};
    begin_tile(p, h, tile);
    for (int64_t first = 0; first < tile.first + TILE; first += KEY_BLOCK) {
        mu_range keys = {first, mu_min(KEY_BLOCK, tile.first + TILE - first)};
        score(p, h, tile, keys);
        soften(p, h, keys.count, &peaks, &totals);
        mix_rows(p, h->sum_t, h->values + first * p->depth, h->scores, keys.count);
    }
    from_columns(p, mu_buffer_at(p->attention.out, h->out_at + tile.first * p->out_stride),
                 p->out_stride, tile.count, h->sum_t,
                 (tile_row){{1 / totals.half[0], 1 / totals.half[1]}});
    for (int64_t i = 0; i < tile.count; i++)
        h->log_sums[tile.first + i] =
            peaks.half[i / LANES][i % LANES] + log2f(totals.half[i / LANES][i % LANES]);
}

static void forward_head(const void *arguments, mu_range task, int thread)
{
    const problem *p = arguments;
    head h = begin_head(p, task.first, thread);
    for (int64_t index = 0; index < p->length / TILE; index++)
        forward_tile(p, &h, mu_range_piece(p->attention.shape.seq_len, TILE, index));
}

static void attention(mu_device *device, const mu_attention *arguments)
{
    problem p = describe(device, arguments);
    mu_cpu_run(device, arguments->shape.samples * arguments->shape.heads, 1, forward_head, &p);
}

/* Loads the tile's share of out's gradient. Returns each query's dot product of that with out. */
static tile_row take_incoming(const problem *p, const head *h, mu_range tile)
{
    int64_t first = h->out_at + tile.first * p->out_stride;
    pack(p, h->incoming, TILE, mu_buffer_at(p->out_gradient, first), p->out_stride, tile.count);
    to_columns(p, h->incoming_t, h->incoming, 1);
    tile_row dots = {0};
    for (int64_t i = 0; i < tile.count; i++) {
        vector sum = {0};
        EACH_VECTOR (at, n, p->attention.shape.head_dim)
            sum = fused(load(p->attention.out, first + i * p->out_stride + at, n),
                        *(vector *)(h->incoming + i * p->depth + at), sum);
        dots.half[i / LANES][i % LANES] = lane_sum(sum);
    }
    return dots;
}

/* With P the weights: dV += P' dO, dS = P (dO V' - dO.O) scale, dQ += dS K and dK += dS' Q. */
static void backward_tile(const problem *p, const head *h, mu_range tile, float *key_gradients,
                          float *value_gradients)
{
    tile_row log_sums = {0}, dots = take_incoming(p, h, tile);
    float scale = score_scale(p);
    memcpy(&log_sums, h->log_sums + tile.first, (size_t)tile.count * sizeof(float));
    begin_tile(p, h, tile);
    for (int64_t first = 0; first < tile.first + TILE; first += KEY_BLOCK) {
        mu_range keys = {first, mu_min(KEY_BLOCK, tile.first + TILE - first)};
        score(p, h, tile, keys);
        dot_rows(p, h->score_gradients, h->values + first * p->depth, h->incoming_t, keys.count);
        for (int64_t key = 0; key < keys.count; key++) {
            UNROLLED
            for (int half = 0; half < 2; half++) {
                vector *gradient = &h->score_gradients[key].half[half];
                vector weight = power_of_two(h->scores[key].half[half] - log_sums.half[half]);
                h->scores[key].half[half] = weight;
                *gradient = weight * (*gradient - dots.half[half]) * scale;
            }
        }
        mix_queries(p, value_gradients + first * p->depth, h->incoming, h->scores, keys.count);
        mix_queries(p, key_gradients + first * p->depth, h->queries, h->score_gradients,
                    keys.count);
        mix_rows(p, h->sum_t, h->keys + first * p->depth, h->score_gradients, keys.count);
    }
    from_columns(p, mu_buffer_at(p->qkv_gradient, h->q_at + tile.first * p->qkv_stride),
                 p->qkv_stride, tile.count, h->sum_t, (tile_row){{splat(1), splat(1)}});
}

static void backward_head(const void *arguments, mu_range task, int thread)
{
    const problem *p = arguments;
    head h = begin_head(p, task.first, thread);
    int64_t size = p->length * p->depth;
    float *partial = p->partials + task.first * 2 * size;
    memset(partial, 0, (size_t)(2 * size) * sizeof(float));
    for (int64_t index = 0; index < p->length / TILE; index++)
        backward_tile(p, &h, mu_range_piece(p->attention.shape.seq_len, TILE, index), partial,
                      partial + size);
}

/* Adds up, in order, the shares of the heads that use each key and value. */
static void add_partials(const void *arguments, mu_range rows, int thread)
{
    const problem *p = arguments;
    mu_attention_shape shape = p->attention.shape;
    int64_t size = p->length * p->depth, sharers = shape.heads / shape.kv_heads;
    for (int64_t part = 0; part < 2 * shape.kv_heads; part++) { /* the keys, then the values */
        int64_t first_head = part % shape.kv_heads * sharers, is_value = part / shape.kv_heads;
        for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
            int64_t task = row / shape.seq_len * shape.heads + first_head;
            const float *shares =
                p->partials + (2 * task + is_value) * size + row % shape.seq_len * p->depth;
            EACH_VECTOR (at, n, shape.head_dim) {
                vector sum = {0};
                for (int64_t i = 0; i < sharers; i++)
                    sum += *(const vector *)(shares + 2 * i * size + at);
                store(p->qkv_gradient,
                      row * p->qkv_stride + (shape.heads + part) * shape.head_dim + at, n, sum);
            }
        }
    }
}

static void attention_backward(mu_device *device, const mu_attention *arguments,
                               mu_buffer qkv_gradient, mu_buffer out_gradient)
{
    mu_attention_shape shape = arguments->shape;
    problem p = describe(device, arguments);
    p.qkv_gradient = qkv_gradient;
    p.out_gradient = out_gradient;
    mu_cpu_run(device, shape.samples * shape.heads, 1, backward_head, &p);
    mu_cpu_run(device, shape.samples * shape.seq_len, mu_cpu_row_grain(p.out_stride), add_partials,
               &p);
}

void MU_CPU_INSTALL(attention)(mu_device_ops *ops)
{
    ops->attention_workspace = attention_workspace;
    ops->attention = attention;
    ops->attention_backward = attention_backward;
}
