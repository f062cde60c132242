/*
 * The model's small row-wise operations: embeddings, biases, RoPE, the MLP's gate and the loss. One
 * thread computes each sum, in a fixed order.
 */
#include "device/cpu/vector.h"

#include "base/elementary.h"

#include <math.h>

/* Sums down the rows are cut by columns, so that each element adds its terms in row order. */
enum { TASK_COLUMNS = 128 };

typedef struct {
    mu_buffer out, in;
    const int32_t *tokens;
    int64_t rows, width;
} row_arguments;

static void embed_range(const void *arguments, mu_range rows, int thread)
{
    row_arguments with = *(const row_arguments *)arguments;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++)
        copy_row(mu_buffer_at(with.out, row * with.width),
                 mu_buffer_at(with.in, with.tokens[row] * with.width), with.width);
}

static void embed(mu_device *device, mu_buffer out, mu_buffer table, const int32_t *tokens,
                  int64_t rows, int64_t width)
{
    mu_cpu_launch(
        device, rows, mu_cpu_row_grain(width), embed_range,
        &(row_arguments){.out = out, .in = table, .tokens = tokens, .rows = rows, .width = width});
}

INLINE void add_row(mu_buffer sum, mu_buffer term, int64_t count)
{
    EACH_VECTOR (at, n, count)
        store(sum, at, n, load(sum, at, n) + load(term, at, n));
}

/* Adds each row of `in` to the row of `out` that its token names, or to the first. */
static void scatter_range(const void *arguments, mu_range columns, int thread)
{
    row_arguments with = *(const row_arguments *)arguments;
    for (int64_t row = 0; row < with.rows; row++) {
        int64_t target = with.tokens ? with.tokens[row] : 0;
        add_row(mu_buffer_at(with.out, target * with.width + columns.first),
                mu_buffer_at(with.in, row * with.width + columns.first), columns.count);
    }
}

static void embed_backward(mu_device *device, mu_buffer table_gradient, mu_buffer out_gradient,
                           const int32_t *tokens, int64_t rows, int64_t width)
{
    int64_t columns = rows * width > MU_CPU_GRAIN ? TASK_COLUMNS : width;
    mu_cpu_launch(device, width, columns, scatter_range,
                  &(row_arguments){.out = table_gradient,
                                   .in = out_gradient,
                                   .tokens = tokens,
                                   .rows = rows,
                                   .width = width});
}

static void add_bias_range(const void *arguments, mu_range rows, int thread)
{
    row_arguments with = *(const row_arguments *)arguments;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++)
        add_row(mu_buffer_at(with.out, row * with.width), with.in, with.width);
}

static void add_bias(mu_device *device, mu_buffer values, mu_buffer bias, int64_t rows,
                     int64_t width)
{
    mu_cpu_launch(
        device, rows, mu_cpu_row_grain(width), add_bias_range,
        &(row_arguments){.out = values, .in = bias, .tokens = NULL, .rows = rows, .width = width});
}

static void bias_backward(mu_device *device, mu_buffer bias_gradient, mu_buffer out_gradient,
                          int64_t rows, int64_t width)
{
    device->ops->zero(device, bias_gradient, width);
    embed_backward(device, bias_gradient, out_gradient, NULL, rows, width);
}

typedef struct {
    mu_buffer qkv;
    float *angles;
    const int32_t *starts;
    mu_attention_shape shape;
    float direction;
} rope_arguments;

static void rope_range(const void *arguments, mu_range rows, int thread)
{
    rope_arguments with = *(const rope_arguments *)arguments;
    mu_attention_shape shape = with.shape;
    int64_t half = shape.head_dim / 2, stride = (shape.heads + 2 * shape.kv_heads) * shape.head_dim;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        int64_t position = row % shape.seq_len - (with.starts ? with.starts[row] : 0);
        mu_buffer angles = floats(with.angles + position * shape.head_dim);
        EACH_VECTOR (at, n, half) {
            vector cosine = load(angles, at, n), sine = load(angles, half + at, n) * with.direction;
            for (int64_t head = 0; head < shape.heads + shape.kv_heads; head++) {
                int64_t first = row * stride + head * shape.head_dim + at;
                vector x = load(with.qkv, first, n), y = load(with.qkv, first + half, n);
                store(with.qkv, first, n, fused(x, cosine, -y * sine));
                store(with.qkv, first + half, n, fused(y, cosine, x * sine));
            }
        }
    }
}

static void rope(mu_device *device, mu_buffer qkv, mu_buffer angles, mu_document_starts starts,
                 mu_attention_shape shape, bool backward)
{
    mu_cpu_launch(device, shape.samples * shape.seq_len,
                  mu_cpu_row_grain(shape.heads * shape.head_dim), rope_range,
                  &(rope_arguments){.qkv = qkv,
                                    .angles = angles.data,
                                    .starts = starts.on_device,
                                    .shape = shape,
                                    .direction = backward ? -1.0f : 1.0f});
}

typedef struct {
    mu_buffer out, gate_up;
    int64_t width;
    bool gelu, backward;
} glu_arguments;

INLINE vector sigmoid(vector x)
{
    return 1 / (1 + power_of_two(larger(splat(-40), x) * (float)-M_LOG2E));
}

/* Both activations are x sigmoid(u), where u is x for SiLU. The slope is du / dx. */
INLINE void glu_rows(glu_arguments with, mu_range rows)
{
    with.gate_up.dtype = with.out.dtype; /* as it is; this spares the branches for other dtypes */
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        int64_t outs = row * with.width, gates = 2 * outs, ups = gates + with.width;
        int64_t next = ups + with.width; /* the next row is fetched during this one */
        EACH_VECTOR (at, n, with.width) {
            prefetch(with.gate_up, next + at);
            prefetch(with.gate_up, next + with.width + at);
            prefetch(with.out, outs + with.width + at);
            vector gate = load(with.gate_up, gates + at, n), up = load(with.gate_up, ups + at, n);
            vector u = gate, slope = splat(1);
            if (with.gelu) {
                u = gate * fused(gate * gate, splat(MU_GELU_CUBIC), splat(MU_GELU_LINEAR));
                slope = fused(gate * gate, splat(3 * MU_GELU_CUBIC), splat(MU_GELU_LINEAR));
            }
            vector opening = sigmoid(u), activation = gate * opening;
            if (with.backward) {
                vector incoming = load(with.out, outs + at, n);
                store(with.gate_up, gates + at, n,
                      incoming * up * fused(activation, (1 - opening) * slope, opening));
                store(with.gate_up, ups + at, n, incoming * activation);
            }
            store(with.out, outs + at, n, activation * up);
        }
    }
}

static void glu_range(const void *arguments, mu_range rows, int thread)
{
    glu_arguments with = *(const glu_arguments *)arguments;
    FOR_DTYPE(with.out.dtype, glu_rows(with, rows));
}

static void glu(mu_device *device, int64_t rows, glu_arguments with)
{
    mu_cpu_launch(device, rows, mu_cpu_row_grain(with.width), glu_range, &with);
}

static void swiglu(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows, int64_t width)
{
    glu(device, rows, (glu_arguments){out, gate_up, width});
}

static void swiglu_backward(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows,
                            int64_t width)
{
    glu(device, rows, (glu_arguments){out, gate_up, width, .backward = true});
}

static void geglu(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows, int64_t width)
{
    glu(device, rows, (glu_arguments){out, gate_up, width, .gelu = true});
}

static void geglu_backward(mu_device *device, mu_buffer out, mu_buffer gate_up, int64_t rows,
                           int64_t width)
{
    glu(device, rows, (glu_arguments){out, gate_up, width, .gelu = true, .backward = true});
}

typedef struct {
    float *losses, *logits;
    mu_buffer gradient;
    const int32_t *targets;
    int64_t width, stride;
    float scale, z_loss;
} loss_arguments;

INLINE void ignore_row(const loss_arguments *with, int64_t row)
{
    with->losses[row] = 0;
    if (!with->gradient.data)
        return;
    EACH_VECTOR (at, n, with->width)
        store(with->gradient, row * with->stride + at, n, splat(0));
}

static void cross_entropy_range(const void *arguments, mu_range rows, int thread)
{
    loss_arguments with = *(const loss_arguments *)arguments;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        if (with.targets[row] == MU_IGNORED_TARGET) {
            ignore_row(&with, row);
            continue;
        }
        float *values = with.logits + row * with.stride;
        float target_logit = values[with.targets[row]];
        vector peaks = splat(-INFINITY);
        row_sum sums = {0};
        EACH_VECTOR (at, n, with.width)
            peaks = larger(peaks, first_lanes(load(floats(values), at, n), n, -INFINITY));
        float peak = lane_largest(peaks);
        EACH_VECTOR (at, n, with.width) {
            vector logits = first_lanes(load(floats(values), at, n), n, -INFINITY);
            vector weights = power_of_two((logits - peak) * (float)M_LOG2E);
            store(floats(values), at, n, weights);
            row_sum_add(&sums, weights, splat(1));
        }
        float sum = row_sum_total(sums), log_sum = (float)mu_ln(sum);
        with.losses[row] = log_sum + (peak - target_logit);
        if (!with.gradient.data)
            continue;
        float of_target = values[with.targets[row]], z_slope = 2 * with.z_loss * (log_sum + peak);
        if (z_slope != 0) {
            EACH_VECTOR (at, n, with.width)
                store(floats(values), at, n, load(floats(values), at, n) * (1 + z_slope));
        }
        values[with.targets[row]] = (of_target - sum) + z_slope * of_target;
        EACH_VECTOR (at, n, with.width)
            store(with.gradient, row * with.stride + at, n,
                  load(floats(values), at, n) * (with.scale / sum));
    }
}

static void cross_entropy(mu_device *device, mu_buffer losses, mu_buffer gradient, mu_buffer logits,
                          const int32_t *targets, int64_t rows, int64_t width, int64_t stride,
                          float scale, float z_loss)
{
    mu_cpu_launch(device, rows, mu_cpu_row_grain(width), cross_entropy_range,
                  &(loss_arguments){.losses = losses.data,
                                    .logits = logits.data,
                                    .gradient = gradient,
                                    .targets = targets,
                                    .width = width,
                                    .stride = stride,
                                    .scale = scale,
                                    .z_loss = z_loss});
}

void MU_CPU_INSTALL(layers)(mu_device_ops *ops)
{
    ops->embed = embed;
    ops->embed_backward = embed_backward;
    ops->add_bias = add_bias;
    ops->bias_backward = bias_backward;
    ops->rope = rope;
    ops->swiglu = swiglu;
    ops->swiglu_backward = swiglu_backward;
    ops->geglu = geglu;
    ops->geglu_backward = geglu_backward;
    ops->cross_entropy = cross_entropy;
}
