/*
 * Matrix products. oneDNN's own threading would make the bits depend on the thread count, so the
 * result is cut into tiles by its shape alone, and oneDNN computes each on one thread. Operands in
 * 16 bits are widened tile by tile.
 */
#include "device/cpu/vector.h"

#include <dnnl.h>
#include <omp.h>

enum {
    LARGEST_TILE = 512,
    SMALLEST_TILE = 64,
    LEAST_TILES = 4,
    SYMMETRIC_STRIP = 64,
};

_Static_assert(3 * LARGEST_TILE * LARGEST_TILE <= MU_CPU_SCRATCH, "three tiles fit the scratch");

typedef struct {
    mu_product product;
    mu_cpu *cpu;
    int64_t tile_rows, tile_columns;
    int64_t across; /* tiles in a row of tiles */
} tiling;

/* A rectangle of a row-major array. */
typedef struct {
    mu_buffer corner;
    int64_t stride, rows, columns;
} block;

static block block_of(mu_matrix matrix, mu_range rows, mu_range columns)
{
    mu_range down = matrix.transposed ? columns : rows, along = matrix.transposed ? rows : columns;
    return (block){mu_buffer_at(matrix.buffer, down.first * matrix.stride + along.first),
                   matrix.stride, down.count, along.count};
}

static void copy_block(block to, block from)
{
    for (int64_t row = 0; row < from.rows; row++)
        copy_row(mu_buffer_at(to.corner, row * to.stride),
                 mu_buffer_at(from.corner, row * from.stride), from.columns);
}

/* Where the block's fp32 form lives: in place, or in `scratch`. */
static block fp32_place(block original, float *scratch)
{
    if (original.corner.dtype == MU_FP32)
        return original;
    return (block){floats(scratch), original.columns, original.rows, original.columns};
}

static block widened(block original, float *scratch)
{
    block wide = fp32_place(original, scratch);
    if (wide.corner.data != original.corner.data)
        copy_block(wide, original);
    return wide;
}

static void multiply_tile(const tiling *tiles, mu_range rows, mu_range columns, int thread)
{
    const mu_product *p = &tiles->product;
    const int64_t tile_size = (int64_t)LARGEST_TILE * LARGEST_TILE;
    float *scratch = tiles->cpu->scratch + (int64_t)thread * MU_CPU_SCRATCH;
    block out = block_of((mu_matrix){p->out, p->n, false}, rows, columns);
    block sums = fp32_place(out, scratch);
    float beta = 0;
    if (p->addend.data) {
        block addend = block_of((mu_matrix){p->addend, p->n, false}, rows, columns);
        if (addend.corner.data != sums.corner.data)
            copy_block(sums, addend);
        beta = p->beta;
    }
    int64_t depth = p->a.buffer.dtype == MU_FP32 ? p->k : LARGEST_TILE;
    omp_set_num_threads(1);
    for (int64_t first = 0; first < p->k; first += depth) {
        mu_range terms = {first, mu_min(depth, p->k - first)};
        block a = widened(block_of(p->a, rows, terms), scratch + tile_size);
        block b = widened(block_of(p->b, terms, columns), scratch + 2 * tile_size);
        if (dnnl_sgemm(p->a.transposed ? 'T' : 'N', p->b.transposed ? 'T' : 'N', rows.count,
                       columns.count, terms.count, p->alpha, a.corner.data, a.stride, b.corner.data,
                       b.stride, beta, sums.corner.data, sums.stride) != dnnl_success)
            atomic_store(&tiles->cpu->root->product_failed, true);
        beta = 1;
    }
    if (sums.corner.data != out.corner.data)
        copy_block(out, sums);
}

static void general_task(const void *arguments, mu_range task, int thread)
{
    const tiling *tiles = arguments;
    multiply_tile(
        tiles, mu_range_piece(tiles->product.m, tiles->tile_rows, task.first / tiles->across),
        mu_range_piece(tiles->product.n, tiles->tile_columns, task.first % tiles->across), thread);
}

/* Copies the lower triangle's part of some rows to the upper triangle. */
static void mirror(mu_buffer matrix, int64_t size, mu_range rows)
{
    EACH_VECTOR (down, height, rows.count) {
        int64_t top = rows.first + down;
        for (int64_t left = 0; left <= top; left += LANES) {
            int64_t width = mu_min(LANES, size - left);
            vector square[LANES] = {0};
            for (int64_t i = 0; i < height; i++)
                square[i] = load(matrix, (top + i) * size + left, width);
            transpose(square);
            for (int64_t i = 0; i < width; i++) {
                int64_t at = (left + i) * size + top;
                if (left == top)
                    square[i] =
                        choose(lane_numbers() > (float)i, square[i], load(matrix, at, height));
                store(matrix, at, height, square[i]);
            }
        }
    }
}

/* One strip of rows, up to the diagonal. The longest strips go first, to even out the threads. */
static void symmetric_task(const void *arguments, mu_range task, int thread)
{
    const tiling *tiles = arguments;
    int64_t size = tiles->product.m;
    mu_range rows = mu_range_piece(size, tiles->tile_rows,
                                   mu_divide_up(size, tiles->tile_rows) - 1 - task.first);
    int64_t width = rows.first + rows.count;
    for (int64_t index = 0; index * LARGEST_TILE < width; index++)
        multiply_tile(tiles, rows, mu_range_piece(width, LARGEST_TILE, index), thread);
    mirror(tiles->product.out, size, rows);
}

static int64_t tile_side(int64_t size, int64_t parts)
{
    return mu_round_up(mu_divide_up(size, parts), 16);
}

static void multiply(mu_device *device, const mu_product *product)
{
    tiling tiles = {.product = *product, .cpu = (mu_cpu *)device};
    if (product->symmetric) {
        tiles.tile_rows = mu_min(mu_max(SYMMETRIC_STRIP, tile_side(product->m, 8)), LARGEST_TILE);
        mu_cpu_run(device, mu_divide_up(product->m, tiles.tile_rows), 1, symmetric_task, &tiles);
        return;
    }
    int64_t down = mu_divide_up(product->m, LARGEST_TILE),
            across = mu_divide_up(product->n, LARGEST_TILE);
    while (down * across < LEAST_TILES || down * across % 2) {
        bool tall = product->m / down >= product->n / across;
        if ((tall ? product->m / (down + 1) : product->n / (across + 1)) < SMALLEST_TILE)
            break;
        *(tall ? &down : &across) += 1;
    }
    tiles.tile_rows = tile_side(product->m, down);
    tiles.tile_columns = tile_side(product->n, across);
    tiles.across = mu_divide_up(product->n, tiles.tile_columns);
    mu_cpu_run(device, mu_divide_up(product->m, tiles.tile_rows) * tiles.across, 1, general_task,
               &tiles);
}

void MU_CPU_INSTALL(multiply)(mu_device_ops *ops)
{
    ops->multiply = multiply;
}
