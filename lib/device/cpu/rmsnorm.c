/* RMSNorm: y = w x / sqrt(mean(x^2) + eps). */
#include "device/cpu/vector.h"

#include <math.h>

/* The weight's gradient is summed within blocks of rows, and then over the blocks in order. */
enum { BLOCK_ROWS = 64, AHEAD = 4 /* rows that are being fetched */ };

typedef struct {
    mu_rmsnorm_shape shape;
    mu_buffer in, weight, out; /* in the backward pass, `out` is its gradient */
    mu_buffer in_gradient;
    bool adds;
    float *block_sums; /* [blocks, width] */
} rmsnorm_arguments;

INLINE float inverse_rms(row_sum squares, mu_rmsnorm_shape shape)
{
    return 1 / sqrtf(row_sum_total(squares) / (float)shape.width + shape.eps);
}

INLINE vector gain(const rmsnorm_arguments *with, int64_t at, int64_t n)
{
    return load(with->weight, at, n) + with->shape.weight_offset;
}

/* All buffers have the dtype of `in`. Saying so lets the compiler drop the others' branches. */
INLINE rmsnorm_arguments of_one_dtype(rmsnorm_arguments with)
{
    with.weight.dtype = with.out.dtype = with.in_gradient.dtype = with.in.dtype;
    return with;
}

INLINE void forward_rows(rmsnorm_arguments with, mu_range rows)
{
    mu_rmsnorm_shape shape = with.shape;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        for (int64_t segment = 0; segment < shape.segments; segment++) {
            int64_t start = row * shape.stride + segment * shape.width;
            row_sum squares = {0};
            EACH_VECTOR (at, n, shape.width) {
                prefetch(with.in, start + AHEAD * shape.stride + at);
                prefetch(with.out, start + AHEAD * shape.stride + at);
                vector x = load(with.in, start + at, n);
                row_sum_add(&squares, x, x);
            }
            float scale = inverse_rms(squares, shape);
            EACH_VECTOR (at, n, shape.width)
                store(with.out, start + at, n,
                      load(with.in, start + at, n) * scale * gain(&with, at, n));
        }
    }
}

static void rmsnorm_range(const void *arguments, mu_range rows, int thread)
{
    rmsnorm_arguments with = *(const rmsnorm_arguments *)arguments;
    FOR_DTYPE(with.in.dtype, forward_rows(of_one_dtype(with), rows));
}

static void rmsnorm(mu_device *device, mu_buffer out, mu_buffer in, mu_buffer weight,
                    mu_rmsnorm_shape shape)
{
    rmsnorm_arguments with = {.shape = shape, .in = in, .weight = weight, .out = out};
    mu_cpu_launch(device, shape.rows, mu_cpu_row_grain(shape.segments * shape.width), rmsnorm_range,
                  &with);
}

/* With s = 1 / rms(x) and g = w dy: dx = s g - s^3 mean(g x) x, and dw += s x dy. */
INLINE void backward_vector(const rmsnorm_arguments *with, int64_t start, mu_buffer weight_gradient)
{
    int64_t width = with->shape.width;
    row_sum squares = {0}, products = {0};
    EACH_VECTOR (at, n, width) {
        prefetch(with->out, start + AHEAD * with->shape.stride + at);
        prefetch(with->in_gradient, start + AHEAD * with->shape.stride + at);
        vector x = load(with->in, start + at, n);
        row_sum_add(&squares, x, x);
        row_sum_add(&products, load(with->out, start + at, n) * gain(with, at, n), x);
    }
    float scale = inverse_rms(squares, with->shape);
    float pull = -scale * scale * row_sum_total(products) / (float)width;
    EACH_VECTOR (at, n, width) {
        vector unit = load(with->in, start + at, n) * scale;
        vector dy = load(with->out, start + at, n);
        vector dx = fused(unit, splat(pull), dy * gain(with, at, n) * scale);
        if (with->adds)
            dx += load(with->in_gradient, start + at, n);
        store(with->in_gradient, start + at, n, dx);
        store(weight_gradient, at, n, fused(unit, dy, load(weight_gradient, at, n)));
    }
}

INLINE void backward_rows(rmsnorm_arguments with, mu_range rows)
{
    float *sums = with.block_sums + rows.first / BLOCK_ROWS * with.shape.width;
    memset(sums, 0, (size_t)with.shape.width * sizeof *sums);
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        for (int64_t segment = 0; segment < with.shape.segments; segment++)
            backward_vector(&with, row * with.shape.stride + segment * with.shape.width,
                            floats(sums));
    }
}

static void rmsnorm_backward_range(const void *arguments, mu_range rows, int thread)
{
    rmsnorm_arguments with = *(const rmsnorm_arguments *)arguments;
    FOR_DTYPE(with.in.dtype, backward_rows(of_one_dtype(with), rows));
}

static int64_t rmsnorm_workspace(const mu_device *device, mu_rmsnorm_shape shape)
{
    return mu_divide_up(shape.rows, BLOCK_ROWS) * shape.width * (int64_t)sizeof(float);
}

static void rmsnorm_backward(mu_device *device, mu_buffer in_gradient, bool adds,
                             mu_buffer weight_gradient, mu_buffer out_gradient, mu_buffer in,
                             mu_buffer weight, mu_rmsnorm_shape shape, void *workspace)
{
    rmsnorm_arguments with = {.shape = shape,
                              .in = in,
                              .weight = weight,
                              .out = out_gradient,
                              .in_gradient = in_gradient,
                              .adds = adds,
                              .block_sums = workspace};
    mu_cpu_launch(device, shape.rows, BLOCK_ROWS, rmsnorm_backward_range, &with);
    device->ops->bias_backward(device, weight_gradient, floats(workspace),
                               mu_divide_up(shape.rows, BLOCK_ROWS), shape.width);
}

void MU_CPU_INSTALL(rmsnorm)(mu_device_ops *ops)
{
    ops->rmsnorm = rmsnorm;
    ops->rmsnorm_workspace = rmsnorm_workspace;
    ops->rmsnorm_backward = rmsnorm_backward;
}
