/*
 * The optimizers' passes over shards and blocks: norms, momentum, NorMuon and AdamW. No result
 * depends on where a shard begins or ends.
 */
#include "device/cpu/vector.h"

#include <math.h>

typedef float half_vector __attribute__((vector_size(2 * LANES)));
typedef double doubles __attribute__((vector_size(4 * LANES)));

typedef struct {
    double *squares;
    mu_buffer values;
    int64_t rows, width;
} squares_arguments;

typedef union {
    vector whole;
    half_vector half[2];
} split_vector;

INLINE void add_squares(doubles sums[2], vector values)
{
    split_vector split = {values};
    for (int half = 0; half < 2; half++) {
        doubles value = __builtin_convertvector(split.half[half], doubles);
        sums[half] += value * value;
    }
}

static void row_squares_range(const void *arguments, mu_range rows, int thread)
{
    squares_arguments with = *(const squares_arguments *)arguments;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        doubles sums[SUM_VECTORS][2] = {0};
        mu_buffer values = floats((float *)with.values.data + row * with.width);
        for (int64_t first = 0; first < with.width; first += SUM_LANES) {
            UNROLLED
            for (int64_t i = 0; i < SUM_VECTORS; i++) {
                int64_t at = first + i * LANES;
                if (at < with.width)
                    add_squares(sums[i], load(values, at, mu_min(LANES, with.width - at)));
            }
        }
        double parts[SUM_LANES], sum = 0;
        memcpy(parts, sums, sizeof parts);
        for (int i = 0; i < SUM_LANES / 2; i++)
            sum += parts[i] + parts[i + SUM_LANES / 2];
        with.squares[row] = sum;
    }
}

static void row_squares(mu_device *device, double *squares, mu_buffer values, int64_t rows,
                        int64_t width)
{
    mu_cpu_launch(device, rows, mu_cpu_row_grain(width), row_squares_range,
                  &(squares_arguments){squares, values, rows, width});
}

static void column_squares_range(const void *arguments, mu_range columns, int thread)
{
    squares_arguments with = *(const squares_arguments *)arguments;
    mu_buffer values = floats((float *)with.values.data + columns.first);
    EACH_VECTOR (at, n, columns.count) {
        doubles sums[2] = {0};
        for (int64_t row = 0; row < with.rows; row++)
            add_squares(sums, load(values, row * with.width + at, n));
        memcpy(with.squares + columns.first + at, sums, (size_t)n * sizeof(double));
    }
}

static void column_squares(mu_device *device, double *squares, mu_buffer values, int64_t rows,
                           int64_t width)
{
    mu_cpu_launch(device, width, mu_round_up(mu_cpu_row_grain(rows), LANES), column_squares_range,
                  &(squares_arguments){squares, values, rows, width});
}

static void normalize(mu_device *device, mu_buffer out, mu_buffer in, const double *squares,
                      int64_t rows, int64_t width, double eps)
{
    double sum = 0;
    for (int64_t row = 0; row < rows; row++)
        sum += squares[row];
    float scale = (float)(1 / fmax(sqrt(sum), eps));
    device->ops->axpby(device, out, scale, in, 0, (mu_buffer){0}, rows * width);
}

typedef struct {
    mu_buffer momentum, gradient;
    mu_momentum_step step;
} momentum_arguments;

static void momentum_range(const void *arguments, mu_range range, int thread)
{
    momentum_arguments with = *(const momentum_arguments *)arguments;
    mu_buffer state = mu_buffer_at(with.momentum, range.first);
    mu_buffer gradient = floats((float *)with.gradient.data + range.first);
    vector beta = splat(with.step.beta);
    EACH_VECTOR (at, n, range.count) {
        vector fresh = load(gradient, at, n) * with.step.gradient_scale * with.step.rest;
        vector mean = flush_subnormal(fused(beta, load(state, at, n), fresh));
        store(state, at, n, mean);
        store(gradient, at, n, with.step.nesterov ? fused(beta, mean, fresh) : mean);
    }
}

static void momentum(mu_device *device, mu_buffer state, mu_buffer gradient,
                     const mu_momentum_step *step, int64_t count)
{
    mu_cpu_launch(device, count, MU_CPU_GRAIN, momentum_range,
                  &(momentum_arguments){state, gradient, *step});
}

typedef struct {
    float *values, *factors;
    int64_t width;
    bool per_row;
} scaling_arguments;

static void scale_lines_range(const void *arguments, mu_range rows, int thread)
{
    scaling_arguments with = *(const scaling_arguments *)arguments;
    for (int64_t row = rows.first; row < rows.first + rows.count; row++) {
        mu_buffer values = floats(with.values + row * with.width);
        EACH_VECTOR (at, n, with.width) {
            vector factors =
                with.per_row ? splat(with.factors[row]) : load(floats(with.factors), at, n);
            store(values, at, n, load(values, at, n) * factors);
        }
    }
}

static void normuon(mu_device *device, mu_buffer values, mu_buffer second_moment,
                    const double *squares, float *factors, const mu_normuon_step *step,
                    int64_t rows, int64_t width)
{
    float *moments = second_moment.data;
    double length = (double)mu_min(rows, width), before = 0, after = 0;
    int64_t lines = mu_max(rows, width);
    for (int64_t i = 0; i < lines; i++) {
        double square = squares[i] / (step->scale * step->scale);
        moments[i] = (float)(step->beta * moments[i] + (1 - step->beta) * square / length);
        factors[i] = 1 / sqrtf(fmaxf(moments[i], (float)MU_NORMUON_EPS));
        before += square;
        after += square * factors[i] * factors[i];
    }
    float restore = (float)(sqrt(before) / fmax(sqrt(after), MU_NORMUON_EPS));
    for (int64_t i = 0; i < lines; i++)
        factors[i] *= restore;
    mu_cpu_launch(device, rows, mu_cpu_row_grain(width), scale_lines_range,
                  &(scaling_arguments){values.data, factors, width, .per_row = rows >= width});
}

INLINE vector descended(vector weights, vector direction, mu_descent_step step)
{
    vector decayed = weights * step.decay;
    if (step.cautious)
        decayed = choose(direction * weights >= 0, decayed, weights);
    return fused(splat(-step.lr), direction, decayed);
}

typedef struct {
    float *weights, *direction;
    mu_descent_step step;
} descent_arguments;

static void descend_range(const void *arguments, mu_range range, int thread)
{
    descent_arguments with = *(const descent_arguments *)arguments;
    mu_buffer weights = floats(with.weights + range.first);
    mu_buffer direction = floats(with.direction + range.first);
    EACH_VECTOR (at, n, range.count)
        store(weights, at, n, descended(load(weights, at, n), load(direction, at, n), with.step));
}

static void descend(mu_device *device, mu_buffer weights, mu_buffer direction,
                    const mu_descent_step *step, int64_t count)
{
    mu_cpu_launch(device, count, MU_CPU_GRAIN, descend_range,
                  &(descent_arguments){weights.data, direction.data, *step});
}

typedef struct {
    float *weights, *exp_avg, *exp_avg_sq, *gradient;
    mu_adamw_step step;
} adamw_arguments;

static void adamw_range(const void *arguments, mu_range range, int thread)
{
    adamw_arguments with = *(const adamw_arguments *)arguments;
    mu_adamw_step step = with.step;
    mu_descent_step descent = {step.step_size, step.decay, step.cautious};
    EACH_VECTOR (offset, n, range.count) {
        int64_t at = range.first + offset;
        vector gradient = load(floats(with.gradient), at, n) * step.gradient_scale;
        vector mean =
            fused(splat(step.beta1), load(floats(with.exp_avg), at, n), step.rest1 * gradient);
        vector square = fused(splat(step.beta2), load(floats(with.exp_avg_sq), at, n),
                              step.rest2 * gradient * gradient);
        vector direction = mean / (square_root(square * step.correction) + step.eps);
        vector weights = load(floats(with.weights), at, n);
        store(floats(with.exp_avg), at, n, flush_subnormal(mean));
        store(floats(with.exp_avg_sq), at, n, flush_subnormal(square));
        store(floats(with.weights), at, n, descended(weights, direction, descent));
    }
}

static void adamw(mu_device *device, mu_buffer weights, mu_buffer exp_avg, mu_buffer exp_avg_sq,
                  mu_buffer gradient, const mu_adamw_step *step, int64_t count)
{
    adamw_arguments with = {.weights = weights.data,
                            .exp_avg = exp_avg.data,
                            .exp_avg_sq = exp_avg_sq.data,
                            .gradient = gradient.data,
                            .step = *step};
    mu_cpu_launch(device, count, MU_CPU_GRAIN, adamw_range, &with);
}

void MU_CPU_INSTALL(optimizer)(mu_device_ops *ops)
{
    ops->row_squares = row_squares;
    ops->column_squares = column_squares;
    ops->normalize = normalize;
    ops->momentum = momentum;
    ops->normuon = normuon;
    ops->descend = descend;
    ops->adamw = adamw;
}
