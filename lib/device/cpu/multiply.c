/*
 * Matrix products. The library's own threading would make the bits depend on the thread count, so
 * the result is cut into tiles by its shape alone, and the library computes each on one thread.
 *
 * It is fastest on floats with `b` not transposed, and a block of `b` that stays in the
 * second-level cache. So the terms are taken in blocks, which are widened and transposed as needed.
 * Only bf16 on a processor that multiplies it goes to the library as it is.
 */
#include "device/cpu/block.h"
#include "device/cpu/library.h"

enum {
    LARGEST_SIDE = 576,
    LARGEST_AREA = 256 * 288,
    DEPTH = 256,    /* the most terms in a block */
    ALIGNMENT = 16, /* of the edges of tiles and blocks */
    SYMMETRIC_COLUMNS = 96,
    PITCH = LARGEST_SIDE + ALIGNMENT,
};

typedef struct {
    float sums[LARGEST_SIDE * PITCH], a[LARGEST_SIDE * PITCH], b[DEPTH * PITCH];
} scratch;

_Static_assert(sizeof(scratch) <= MU_CPU_SCRATCH * sizeof(float), "the scratch is large enough");
_Static_assert(LARGEST_SIDE % SYMMETRIC_COLUMNS == 0, "the diagonal stays within one tile's rows");

typedef struct {
    mu_product product;
    mu_cpu *cpu;
    bool native; /* the library takes the operands as they are */
    int64_t tile_rows, tile_columns, depth;
} tiling;

static block block_of(mu_matrix matrix, mu_range rows, mu_range columns)
{
    block whole = {matrix.buffer, matrix.stride};
    return matrix.transposed ? block_within(whole, columns, rows)
                             : block_within(whole, rows, columns);
}

/* An odd number of cache lines between the rows spreads them over the cache's sets. */
static block in_scratch(float *room, int64_t rows, int64_t columns)
{
    return (block){floats(room), (mu_divide_up(columns, 16) | 1) * 16, rows, columns};
}

/* Part of an operand, in the form that the library is to get. */
static mu_matrix operand(const tiling *tiles, mu_matrix matrix, mu_range rows, mu_range columns,
                         bool straightens, float *room)
{
    block part = block_of(matrix, rows, columns), copy = part;
    if (!tiles->native && matrix.transposed && straightens) {
        transpose_block(copy = in_scratch(room, rows.count, columns.count), part);
        matrix.transposed = false;
    } else if (!tiles->native && matrix.buffer.dtype != MU_FP32) {
        copy_block(copy = in_scratch(room, part.rows, part.columns), part);
    }
    return (mu_matrix){copy.corner, copy.stride, matrix.transposed};
}

/* Leaves out, in steps, what lies above the diagonal of a tile whose corner is on it. */
static bool multiply_staircase(mu_library_product rest)
{
    mu_library_product step = rest;
    for (step.m = step.n = ALIGNMENT; step.n < rest.n; step.n += ALIGNMENT) {
        if (!mu_library_multiply(&step))
            return false;
        step.a.buffer =
            mu_buffer_at(step.a.buffer, step.m * (step.a.transposed ? 1 : step.a.stride));
        step.out.buffer = mu_buffer_at(step.out.buffer, step.m * step.out.stride);
        rest.m -= step.m;
    }
    step.m = rest.m;
    step.n = rest.n;
    return mu_library_multiply(&step);
}

/* Copies a tile's part of the lower triangle to the upper one. */
static void mirror(mu_matrix result, mu_range rows, mu_range columns)
{
    if (rows.first > columns.first) {
        transpose_block(block_of(result, columns, rows), block_of(result, rows, columns));
        return;
    }
    EACH_VECTOR (at, n, columns.count) {
        mu_range square = {columns.first + at, n};
        mu_range below = {square.first + n, rows.count - at - n};
        vector flipped[LANES] = {0};
        block diagonal = block_of(result, square, square);
        transpose_block((block){floats((float *)flipped), LANES}, diagonal);
        for (int64_t i = 0; i < n; i++)
            store(diagonal.corner, i * result.stride, n,
                  choose(lane_numbers() > (float)i, flipped[i],
                         load(diagonal.corner, i * result.stride, n)));
        transpose_block(block_of(result, square, below), block_of(result, below, square));
    }
}

static void multiply_tile(const tiling *tiles, mu_range rows, mu_range columns, scratch *own)
{
    const mu_product *p = &tiles->product;
    block out = block_of((mu_matrix){p->out, p->n}, rows, columns);
    block sums = p->out.dtype == MU_FP32 ? out : in_scratch(own->sums, out.rows, out.columns);
    mu_library_product part = {rows.count, columns.count, .out = {sums.corner, sums.stride},
                               .alpha = p->alpha};
    if (p->addend.data) {
        block addend = block_of((mu_matrix){p->addend, p->n}, rows, columns);
        if (addend.corner.data != sums.corner.data)
            copy_block(sums, addend);
        part.beta = p->beta;
    }
    bool staircase = p->symmetric && rows.first == columns.first && !tiles->native;
    for (int64_t first = 0; first < p->k; first += tiles->depth) {
        mu_range terms = {first, part.k = mu_min(tiles->depth, p->k - first)};
        part.a = operand(tiles, p->a, rows, terms, false, own->a);
        part.b = operand(tiles, p->b, terms, columns, true, own->b);
        if (!(staircase ? multiply_staircase(part) : mu_library_multiply(&part)))
            atomic_store(&tiles->cpu->root->product_failed, true);
        part.beta = 1;
    }
    if (sums.corner.data != out.corner.data)
        copy_block(out, sums);
    if (p->symmetric)
        mirror((mu_matrix){p->out, p->n}, rows, columns);
}

/* Tiles go down each column in turn, so that a triangle's longest come first. */
static void tile_task(const void *arguments, mu_range task, int thread)
{
    const tiling *tiles = arguments;
    const mu_product *p = &tiles->product;
    int64_t down = mu_divide_up(p->m, tiles->tile_rows);
    mu_range rows = mu_range_piece(p->m, tiles->tile_rows, task.first % down);
    mu_range columns = mu_range_piece(p->n, tiles->tile_columns, task.first / down);
    if (p->symmetric)
        rows = mu_range_overlap(rows, (mu_range){columns.first, p->m});
    if (rows.count > 0)
        multiply_tile(tiles, rows, columns,
                      (scratch *)(tiles->cpu->scratch + (int64_t)thread * MU_CPU_SCRATCH));
}

static int64_t side(int64_t size, int64_t parts)
{
    return mu_round_up(mu_divide_up(size, parts), ALIGNMENT);
}

/*
 * A large tile reads less memory for its arithmetic, and many tiles keep the threads even. A tile
 * that transposes its own part of `b` is better tall.
 */
static void cut_tiles(tiling *tiles)
{
    enum { WORTH_TWO = 2 * 64 * 64, WORTH_FOUR = 2 * 128 * 128 };
    const mu_product *p = &tiles->product;
    int64_t down = mu_divide_up(p->m, LARGEST_SIDE), across = mu_divide_up(p->n, LARGEST_SIDE);
    for (;;) {
        int64_t count = down * across, area = p->m * p->n / count;
        bool enough = count % 2 ? area < WORTH_TWO : count >= 4 || area < WORTH_FOUR;
        if (enough && area <= LARGEST_AREA)
            break;
        bool tall = p->m / down >= p->n / across * (p->b.transposed ? 2 : 1);
        *(tall ? &down : &across) += 1;
    }
    tiles->tile_rows = side(p->m, down);
    tiles->tile_columns = side(p->n, across);
}

static void multiply(mu_device *device, const mu_product *product)
{
    mu_cpu *cpu = (mu_cpu *)device;
    tiling tiles = {*product, cpu, cpu->multiplies_bf16 && product->a.buffer.dtype == MU_BF16,
                    LARGEST_SIDE, SYMMETRIC_COLUMNS};
    tiles.depth = tiles.native ? product->k : side(product->k, mu_divide_up(product->k, DEPTH));
    if (!product->symmetric)
        cut_tiles(&tiles);
    mu_cpu_run(device,
               mu_divide_up(product->m, tiles.tile_rows) *
                   mu_divide_up(product->n, tiles.tile_columns),
               1, tile_task, &tiles);
}

void MU_CPU_INSTALL(multiply)(mu_device_ops *ops)
{
    ops->multiply = multiply;
}
