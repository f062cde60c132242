/*
 * Causal attention in tiles that stay in the first-level cache, after FlashAttention. Where bf16 is
 * multiplied as it is, the weights and their gradients are rounded to it before each product.
 */
#include "device/cpu/attention_tiles.h"

#include "base/elementary.h"

#include <float.h>

/* Enough for any fewer samples too, which may make more tasks. */
static int64_t attention_workspace(const mu_device *device, mu_attention_shape shape,
                                   mu_attention_method method)
{
    problem p = describe(device, &(mu_attention){.shape = shape});
    int64_t tasks = mu_max(
        p.tasks, shape.seq_len >= LONG_HEAD ? 2 * mu_min(p.tasks / p.parts, ENOUGH_HEADS) : 0);
    return (thread_floats(&p) * ((const mu_cpu *)device)->threads +
            tasks * 2 * p.length * p.depth) *
           (int64_t)sizeof(float);
}

/* Turns a block's scores into weights. Returns the factor for sums made under the previous peak. */
static tile_row online_softmax(tile_row *scores, int64_t count, tile_row *peaks, tile_row *totals)
{
    tile_row shrink;
    for (int half = 0; half < 2; half++) {
        vector peak = peaks->half[half], total = {0};
        for (int64_t key = 0; key < count; key += 2)
            peak = larger(peak, larger(scores[key].half[half], scores[key + 1].half[half]));
        for (int64_t key = 0; key < count; key++)
            total += scores[key].half[half] = power_of_two(scores[key].half[half] - peak);
        shrink.half[half] = power_of_two(peaks->half[half] - peak);
        totals->half[half] = fused(totals->half[half], shrink.half[half], total);
        peaks->half[half] = peak;
    }
    return shrink;
}

static void forward_tile(const problem *p, const head *h, mu_range tile)
{
    /* A peak starts finite, since a query may see none of the first keys. */
    tile_row peaks = {{splat(-FLT_MAX), splat(-FLT_MAX)}}, totals = {0};
    tile_row first_keys = begin_tile(p, h, tile);
    block out = head_rows(p, p->attention.out, h->out_at, p->out_stride, tile);
    prefetch_rows(out);
    EACH_KEY_BLOCK (keys, tile, first_keys) {
        score(p, h, tile, &first_keys, keys);
        tile_row shrink = online_softmax(h->scores, keys.count, &peaks, &totals);
        mix_rows(p, h, shrink, h->values, h->scores, keys);
    }
    store_sums(p, h, out, (tile_row){{1 / totals.half[0], 1 / totals.half[1]}});
    for (int64_t i = 0; i < tile.count; i++)
        h->lse[tile.first + i] = peaks.half[i / LANES][i % LANES] +
                                 (float)(mu_ln(totals.half[i / LANES][i % LANES]) * M_LOG2E);
}

static void attention_task(const void *arguments, mu_range task, int thread)
{
    const problem *p = arguments;
    head h = begin_head(p, task.first, thread);
    pack_head(p, h.keys, h.k_at, ALONG_ROWS);
    pack_head(p, h.values, h.v_at, DOWN_COLUMNS);
    EACH_TILE (tile, p, &h)
        forward_tile(p, &h, tile);
}

static void attention(mu_device *device, const mu_attention *arguments)
{
    problem p = describe(device, arguments);
    mu_cpu_launch(device, p.tasks, 1, attention_task, &p);
}

/* Leaves each query's largest score in `lse`. */
static void peaks_task(const void *arguments, mu_range task, int thread)
{
    const problem *p = arguments;
    head h = begin_head(p, task.first, thread);
    pack_head(p, h.keys, h.k_at, ALONG_ROWS);
    EACH_TILE (tile, p, &h) {
        tile_row peaks = {{splat(-FLT_MAX), splat(-FLT_MAX)}}, first_keys = begin_tile(p, &h, tile);
        EACH_KEY_BLOCK (keys, tile, first_keys) {
            score(p, &h, tile, &first_keys, keys);
            for (int64_t i = 0; i < 2 * keys.count; i++)
                peaks.half[i % 2] = larger(peaks.half[i % 2], h.scores[i / 2].half[i % 2]);
        }
        memcpy(h.lse + tile.first, &peaks, (size_t)tile.count * sizeof(float));
    }
}

static void max_logits(mu_device *device, const mu_attention *arguments, mu_buffer maxima)
{
    mu_attention_shape shape = arguments->shape;
    problem p = describe(device, arguments);
    mu_cpu_launch(device, p.tasks, 1, peaks_task, &p);
    const float *peaks = arguments->lse.data;
    for (int64_t item = 0; item < shape.samples * shape.kv_heads; item++) {
        float *maximum = (float *)maxima.data + item % shape.kv_heads;
        for (int64_t i = 0; i < shape.heads / shape.kv_heads * shape.seq_len; i++)
            *maximum = fmaxf(*maximum, *peaks++ * (float)M_LN2);
    }
}

/* Packs the tile's rows of out's gradient. Returns each query's dot product of that with out. */
static tile_row pack_out_gradient(const problem *p, const head *h, mu_range tile)
{
    block d_out = head_rows(p, p->out_gradient, h->out_at, p->out_stride, tile);
    pack_rows(p, h->d_out, TILE, d_out, DOWN_COLUMNS);
    pack_columns(p, h->d_out_t, d_out);
    pack_columns(p, h->sum_t, head_rows(p, p->attention.out, h->out_at, p->out_stride, tile));
    tile_row dots = {0};
    for (int64_t at = 0; at < words_for(p->dtype, p->depth); at++) {
        for (int half = 0; half < 2; half++)
            dots.half[half] = multiply_add(is_paired(p->dtype), h->d_out_t[at].half[half],
                                           h->sum_t[at].half[half], dots.half[half]);
    }
    mu_range next = tile_from(p, h, tile.first + TILE);
    prefetch_rows(head_rows(p, p->out_gradient, h->out_at, p->out_stride, next));
    prefetch_rows(head_rows(p, p->attention.out, h->out_at, p->out_stride, next));
    return dots;
}

/* What a task of the backward pass has beyond its head. */
typedef struct {
    float *keys_down; /* the keys again, packed down their columns */
    float *key_gradients, *value_gradients;
} backward_head;

/* With P the weights: dV += P' dO, dS = P (dO V' - dO.O), dQ += dS K and dK += dS' Q. */
static void backward_tile(const problem *p, const head *h, backward_head back, mu_range tile)
{
    tile_row lse = {0}, dots = pack_out_gradient(p, h, tile);
    tile_row *scores = h->scores, *gradients = h->score_gradients;
    memcpy(&lse, h->lse + tile.first, (size_t)tile.count * sizeof(float));
    pack_rows(p, h->queries, TILE, head_rows(p, p->attention.qkv, h->q_at, p->qkv_stride, tile),
              DOWN_COLUMNS);
    tile_row first_keys = begin_tile(p, h, tile);
    block query_gradients = head_rows(p, p->qkv_gradient, h->q_at, p->qkv_stride, tile);
    prefetch_rows(query_gradients);
    EACH_KEY_BLOCK (keys, tile, first_keys) {
        score(p, h, tile, &first_keys, keys);
        dot_rows(p, gradients, h->values, h->d_out_t, keys, 1);
        for (int half = 0; half < 2; half++) {
            vector own_lse = lse.half[half], dot = dots.half[half];
            for (int64_t key = 0; key < keys.count; key++) {
                vector weight = power_of_two(scores[key].half[half] - own_lse);
                scores[key].half[half] = weight;
                gradients[key].half[half] = weight * (gradients[key].half[half] - dot);
            }
        }
        mix_queries(p, h, back.value_gradients, h->d_out, scores, keys);
        mix_queries(p, h, back.key_gradients, h->queries, gradients, keys);
        mix_rows(p, h, (tile_row){{splat(1), splat(1)}}, back.keys_down, gradients, keys);
    }
    store_sums(p, h, query_gradients, (tile_row){{splat(score_scale(p)), splat(score_scale(p))}});
}

static void attention_backward_task(const void *arguments, mu_range task, int thread)
{
    const problem *p = arguments;
    head h = begin_head(p, task.first, thread);
    int64_t size = p->length * p->depth;
    float *partial = p->partials + task.first * 2 * size;
    backward_head back = {h.keys, partial, partial + size};
    pack_head(p, h.keys, h.k_at, ALONG_ROWS);
    pack_head(p, h.values, h.v_at, ALONG_ROWS);
    if (is_paired(p->dtype)) { /* floats are the same both ways, and pairs take half the room */
        back.keys_down += size / 2;
        pack_head(p, back.keys_down, h.k_at, DOWN_COLUMNS);
    }
    memset(partial, 0, (size_t)(2 * size) * sizeof(float));
    EACH_TILE (tile, p, &h)
        backward_tile(p, &h, back, tile);
}

/* Adds up, in order, the partial sums of the tasks that use each key and value. */
static void add_partials(const void *arguments, mu_range rows, int thread)
{
    const problem p = *(const problem *)arguments;
    mu_attention_shape shape = p.attention.shape;
    int64_t size = p.length * p.depth, tasks_per_kv = shape.heads / shape.kv_heads * p.parts;
    for (int64_t part = 0; part < 2 * shape.kv_heads; part++) { /* the keys, then the values */
        int64_t kv_head = part % shape.kv_heads, is_value = part / shape.kv_heads;
        float scale = is_value ? 1 : score_scale(&p);
        for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
            int64_t task = (row / shape.seq_len * shape.kv_heads + kv_head) * tasks_per_kv;
            const float *partials =
                p.partials + (2 * task + is_value) * size + row % shape.seq_len * p.depth;
            EACH_VECTOR (at, n, shape.head_dim) {
                vector sum = {0};
                for (int64_t i = 0; i < tasks_per_kv; i++)
                    sum += *(const vector *)(partials + 2 * i * size + at);
                store(p.qkv_gradient,
                      row * p.qkv_stride + (shape.heads + part) * shape.head_dim + at, n,
                      sum * scale);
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
    mu_cpu_launch(device, p.tasks, 1, attention_backward_task, &p);
    mu_cpu_launch(device, shape.samples * shape.seq_len, mu_cpu_row_grain(p.out_stride),
                  add_partials, &p);
    if (arguments->angles.data)
        device->ops->rope(device, qkv_gradient, arguments->angles, arguments->document_starts,
                          shape, true);
}

void MU_CPU_INSTALL(attention)(mu_device_ops *ops)
{
    ops->attention_workspace = attention_workspace;
    ops->attention = attention;
    ops->attention_backward = attention_backward;
    ops->max_logits = max_logits;
}
