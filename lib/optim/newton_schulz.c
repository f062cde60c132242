/*
 * An iteration is X = (a + b R + c R^2) X with R = X X'. The Gram form (Dao-AILab) carries R
 * through a segment of several iterations and collects their factors in Q, so that only the first
 * and the last matmul of the segment touch the long side. Rounding gives R negative eigenvalues
 * that grow with each iteration, so segments are short, and shorter still in bf16. The standard
 * form is the same code with segments of one iteration.
 *
 * A tall matrix is never transposed: R is X' X, and Q multiplies from the right.
 */
#include "optim/newton_schulz.h"

#include "base/common.h"

#include <math.h>

/* Normalised values need fp16's precision more than bf16's range, but no CPU multiplies fp16. */
mu_dtype mu_ns_dtype(const mu_device *device, mu_dtype run_dtype)
{
    if (!device->is_host)
        return run_dtype == MU_FP32 ? MU_FP32 : MU_FP16;
    return run_dtype == MU_BF16 && device->bf16_products.text[0] ? MU_BF16 : MU_FP32;
}

mu_ns_workspace mu_ns_take_memory(mu_memory *memory, mu_dtype dtype, mu_block_extent extent)
{
    int64_t square = extent.side * extent.side;
    mu_ns_workspace work;
    work.x = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, extent.elements);
    work.spare_x = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, extent.elements);
    work.r = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, square);
    work.z = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, square);
    work.q = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, square);
    work.spare_q = mu_memory_take(memory, MU_MEMORY_WORKSPACE, dtype, square);
    work.squares =
        mu_memory_take_bytes(memory, MU_MEMORY_WORKSPACE, extent.rows * (int64_t)sizeof(double));
    return work;
}

/* The segment that starts at iteration `first`. A square matrix gains nothing from long ones. */
static mu_range segment_at(const mu_ns_settings *settings, mu_dtype dtype, int64_t first,
                           int64_t rows, int64_t columns)
{
    int64_t length = first == 0 || dtype == MU_BF16 ? 2 : 3;
    if (settings->method == MU_NS_STANDARD || rows == columns)
        length = 1;
    return (mu_range){first, mu_min(length, settings->steps - first)};
}

double mu_ns_cost(const mu_ns_settings *settings, int64_t rows, int64_t columns)
{
    double side = (double)mu_min(rows, columns), length = (double)mu_max(rows, columns), cost = 0;
    for (mu_range segment = segment_at(settings, MU_FP32, 0, rows, columns); segment.count;
         segment = segment_at(settings, MU_FP32, segment.first + segment.count, rows, columns))
        cost += side * side * (3 * length + (double)(4 * segment.count - 3) * side);
    return cost;
}

double mu_ns_scale(const mu_ns_settings *settings, int64_t rows, int64_t columns)
{
    double aspect = (double)rows / (double)columns;
    if (settings->adjust_lr == MU_ADJUST_MATCH_RMS)
        return 0.2 * sqrt((double)mu_max(rows, columns));
    return sqrt(settings->adjust_lr == MU_ADJUST_SPECTRAL ? aspect : fmax(1, aspect));
}

static void swap(mu_buffer *a, mu_buffer *b)
{
    mu_buffer held = *a;
    *a = *b;
    *b = held;
}

/* out = alpha f g + beta f, for symmetric matrices that commute */
static void square_matmul(mu_device *device, int64_t side, mu_buffer out, float alpha, mu_buffer f,
                          mu_buffer g, float beta)
{
    device->ops->matmul(device, &(mu_matmul){.m = side,
                                             .n = side,
                                             .k = side,
                                             .a = {f, side},
                                             .b = {g, side},
                                             .out = out,
                                             .addend = f,
                                             .alpha = alpha,
                                             .beta = beta,
                                             .symmetric = true});
}

/* Leaves the product of the segment's factors in q. Overwrites r. */
static void collect_factors(mu_device *device, const mu_ns_settings *settings, mu_range segment,
                            int64_t side, mu_ns_workspace *work)
{
    for (int64_t i = segment.first; i < segment.first + segment.count; i++) {
        float a = (float)settings->coefficients[i][0], b = (float)settings->coefficients[i][1],
              c = (float)settings->coefficients[i][2];
        square_matmul(device, side, work->z, c, work->r, work->r, b); /* Z = b R + c R^2 */
        if (i + 1 < segment.first + segment.count) {                  /* R = (a + Z)^2 R */
            square_matmul(device, side, work->spare_q, 1, work->r, work->z, a);
            square_matmul(device, side, work->r, 1, work->spare_q, work->z, a);
        }
        if (i == segment.first) { /* Q = a + Z */
            swap(&work->q, &work->z);
            device->ops->add_diagonal(device, work->q, a, side);
        } else { /* Q = Q (a + Z) */
            square_matmul(device, side, work->spare_q, 1, work->q, work->z, a);
            swap(&work->q, &work->spare_q);
        }
    }
}

/* R = X X', or X' X if that is smaller */
static void gram_matrix(mu_device *device, int64_t rows, int64_t columns,
                        const mu_ns_workspace *work)
{
    bool tall = rows > columns;
    device->ops->matmul(device, &(mu_matmul){.m = mu_min(rows, columns),
                                             .n = mu_min(rows, columns),
                                             .k = mu_max(rows, columns),
                                             .a = {work->x, columns, tall},
                                             .b = {work->x, columns, !tall},
                                             .out = work->r,
                                             .alpha = 1,
                                             .symmetric = true});
}

void mu_newton_schulz(mu_device *device, const mu_ns_settings *settings, mu_buffer matrix,
                      int64_t rows, int64_t columns, mu_ns_workspace work)
{
    bool tall = rows > columns;
    int64_t side = mu_min(rows, columns);
    float scale = (float)mu_ns_scale(settings, rows, columns);
    /* The matrix may lie anywhere in a shard, and a GPU's matmul rounds by its alignment. */
    bool direct = device->is_host;
    device->ops->row_squares(device, work.squares, matrix, rows, columns);
    device->ops->normalize(device, work.x, matrix, work.squares, rows, columns, settings->eps);
    for (mu_range segment = segment_at(settings, work.x.dtype, 0, rows, columns); segment.count;
         segment =
             segment_at(settings, work.x.dtype, segment.first + segment.count, rows, columns)) {
        gram_matrix(device, rows, columns, &work);
        collect_factors(device, settings, segment, side, &work);
        mu_matrix x = {work.x, columns, false}, q = {work.q, side, false};
        bool last = direct && segment.first + segment.count == settings->steps;
        device->ops->matmul(device, &(mu_matmul){.m = rows,
                                                 .n = columns,
                                                 .k = side,
                                                 .a = tall ? x : q,
                                                 .b = tall ? q : x,
                                                 .out = last ? matrix : work.spare_x,
                                                 .alpha = last ? scale : 1});
        swap(&work.x, &work.spare_x);
    }
    if (!direct)
        device->ops->axpby(device, matrix, scale, work.x, 0, (mu_buffer){0}, rows * columns);
}

void mu_ns_residuals(const mu_block_update *block, const mu_ns_settings *settings,
                     mu_ns_workspace work)
{
    mu_device *device = block->device;
    int64_t rows = block->rows, columns = block->columns, side = mu_min(rows, columns);
    device->ops->axpby(device, work.x, (float)(1 / mu_ns_scale(settings, rows, columns)),
                       block->values, 0, (mu_buffer){0}, rows * columns);
    gram_matrix(device, rows, columns, &work);
    device->ops->add_diagonal(device, work.r, -1, side);
    /* Squares are taken of fp32 values, and z may have room for only half as many of those. */
    mu_buffer wide = {work.z.data, MU_FP32};
    for (int64_t first = 0, height = mu_max(side / 2, 1); first < side; first += height) {
        int64_t count = mu_min(height, side - first);
        device->ops->convert(device, wide, mu_buffer_at(work.r, first * side), count * side);
        device->ops->row_squares(device, block->residuals + first, wide, count, side);
    }
}
