/* RMSNorm: y = w x / sqrt(mean(x^2) + eps). */
#include "device/cuda/kernel.cuh"

/* The weight's gradient is summed within runs of vectors, and then over the runs. */
enum { RUN = 32 };

static __host__ __device__ inline int64_t vectors_of(mu_norm_shape shape)
{
    return shape.rows * shape.groups;
}

DEVICE int64_t start_of(mu_norm_shape shape, int64_t vector)
{
    return vector / shape.groups * shape.stride + vector % shape.groups * shape.width;
}

DEVICE float team_inverse_rms(float squares, mu_norm_shape shape)
{
    return 1 / sqrtf(team_sum(squares) / (float)shape.width + shape.eps);
}

KERNEL norm_kernel(mu_buffer out, mu_buffer in, mu_buffer weight, mu_norm_shape shape)
{
    if (team_row() >= vectors_of(shape))
        return;
    int64_t start = start_of(shape, team_row());
    float squares = 0;
    EACH_PACKET (at, n, shape.width) {
        packet x = load(in, start + at, n);
        EACH_ELEMENT (i)
            squares = fmaf(x[i], x[i], squares);
    }
    float scale = team_inverse_rms(squares, shape);
    EACH_PACKET (at, n, shape.width) {
        packet x = load(in, start + at, n), w = load(weight, at, n);
        store(out, start + at, n, [&](int i) { return x[i] * scale * w[i]; });
    }
}

static void norm(mu_device *device, mu_buffer out, mu_buffer in, mu_buffer weight,
                 mu_norm_shape shape)
{
    launch(device, norm_kernel, over_rows(vectors_of(shape), shape.width), out, in, weight, shape);
}

/* With s = 1 / rms(x) and g = w dy: dx = s g - s^3 mean(g x) x, and dw += s x dy. */
struct __align__(8) factors
{
    float scale; /* s */
    float pull;  /* -s^2 mean(g x) */
};

struct backward_pass {
    mu_norm_shape shape;
    mu_buffer in, weight, out_gradient, in_gradient;
    bool adds;
    float *run_sums;     /* [runs, width] */
    factors *of_vectors; /* [vectors] */
};

KERNEL factors_kernel(backward_pass p)
{
    if (team_row() >= vectors_of(p.shape))
        return;
    int64_t start = start_of(p.shape, team_row());
    float squares = 0, products = 0;
    EACH_PACKET (at, n, p.shape.width) {
        packet x = load(p.in, start + at, n), dy = load(p.out_gradient, start + at, n);
        packet w = load(p.weight, at, n);
        EACH_ELEMENT (i) {
            squares = fmaf(x[i], x[i], squares);
            products = fmaf(dy[i] * w[i], x[i], products);
        }
    }
    float scale = team_inverse_rms(squares, p.shape);
    float pull = -scale * scale * team_sum(products) / (float)p.shape.width;
    if (threadIdx.x == 0)
        p.of_vectors[team_row()] = {scale, pull};
}

/* A thread walks down one packet of columns through one run, with its part of dw in registers. */
KERNEL gradients_kernel(backward_pass p, int64_t packets)
{
    int64_t run = thread_number() / packets, at = thread_number() % packets * PACKET;
    int64_t first = run * RUN, vectors = vectors_of(p.shape);
    if (first >= vectors)
        return;
    int n = packet_size(at, p.shape.width);
    packet w = load(p.weight, at, n);
    float dw[PACKET] = {};
    for (int64_t vector = first; vector < first + RUN && vector < vectors; vector++) {
        int64_t place = start_of(p.shape, vector) + at;
        packet x = load(p.in, place, n), dy = load(p.out_gradient, place, n);
        packet before = load(p.in_gradient, place, p.adds ? n : 0);
        factors f = p.of_vectors[vector];
        store(p.in_gradient, place, n, [&](int i) {
            return fmaf(x[i] * f.scale, f.pull, dy[i] * w[i] * f.scale) + before[i];
        });
        EACH_ELEMENT (i)
            dw[i] = fmaf(x[i] * f.scale, dy[i], dw[i]);
    }
    store(floats(p.run_sums), run * p.shape.width + at, n, [&](int i) { return dw[i]; });
}

static int64_t runs_of(mu_norm_shape shape)
{
    return mu_divide_up(vectors_of(shape), RUN);
}

static int64_t run_sums_bytes(mu_norm_shape shape)
{
    return mu_round_up(runs_of(shape) * shape.width * (int64_t)sizeof(float), sizeof(factors));
}

static int64_t norm_workspace(const mu_device *, mu_norm_shape shape)
{
    return run_sums_bytes(shape) + vectors_of(shape) * (int64_t)sizeof(factors);
}

static void norm_backward(mu_device *device, mu_buffer in_gradient, bool adds,
                          mu_buffer weight_gradient, mu_buffer out_gradient, mu_buffer in,
                          mu_buffer weight, mu_norm_shape shape, void *workspace)
{
    backward_pass p = {shape, in, weight, out_gradient, in_gradient, adds};
    p.run_sums = (float *)workspace;
    p.of_vectors = (factors *)((char *)workspace + run_sums_bytes(shape));
    int64_t packets = mu_divide_up(shape.width, PACKET);
    launch(device, factors_kernel, over_rows(vectors_of(shape), shape.width), p);
    launch(device, gradients_kernel, over_threads(runs_of(shape) * packets), p, packets);
    device->ops->bias_backward(device, weight_gradient, floats(p.run_sums), runs_of(shape),
                               shape.width);
}

void mu_cuda_install_norm(mu_device_ops *ops)
{
    ops->norm = norm;
    ops->norm_workspace = norm_workspace;
    ops->norm_backward = norm_backward;
}
