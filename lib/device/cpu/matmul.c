/*
 * The result of a matmul is cut into tiles, and one thread computes each: through panels.h, or
 * with oneDNN for bf16 on a processor with AMX.
 */
#include "device/cpu/library.h"
#include "device/cpu/mirror.h"
#include "device/cpu/panels.h"

enum {
    ROW_ALIGNMENT = 16,
    SYMMETRIC_COLUMNS = 192,
    PACKED_COLUMNS = 4 * PANEL, /* by one task */
    SMALLEST_AREA = 64 * 64,    /* that is worth a task of its own */
    LIBRARY_THREADS = 4,        /* fixed, since the library's bits depend on a tile's shape */
};

/* What a tile costs beyond its own sums, as measured on Zen 4. */
enum {
    PACKING_A = 16,   /* more columns */
    PACKING_B = 24,   /* more rows */
    SHARED_ROW = 100, /* more columns, since prefetchers take the lines that a neighbour writes */
};

_Static_assert(sizeof(tile_scratch) <= MU_CPU_SCRATCH * sizeof(float), "the scratch is enough");

typedef struct {
    mu_matmul call;
    mu_cpu *cpu;
    bool by_library;
    float *packed; /* all of `b` in panels, or NULL */
    int64_t tile_rows, tile_columns;
} tiling;

static mu_matrix part_of(mu_matrix matrix, mu_range rows, mu_range columns)
{
    return (mu_matrix){block_of(matrix, rows, columns).corner, matrix.stride, matrix.transposed};
}

/* The library adds to fp32 sums in place. */
static bool matmul_by_library(const mu_matmul *p, tile part, epilogue results, tile_scratch *own)
{
    mu_range terms = {0, p->k};
    block sums = results.out;
    if (p->out.dtype != MU_FP32)
        sums = (block){floats(own->sums), MAX_COLUMNS, sums.rows, sums.columns};
    if (results.addend.corner.data && results.addend.corner.data != sums.corner.data)
        copy_block(sums, results.addend);
    bool ok =
        mu_library_matmul(&(mu_tile_matmul){.m = part.rows.count,
                                            .n = part.columns.count,
                                            .k = p->k,
                                            .a = part_of(p->a, part.rows, terms),
                                            .b = part_of(p->b, terms, part.columns),
                                            .out = {sums.corner, sums.stride},
                                            .alpha = p->alpha,
                                            .beta = results.addend.corner.data ? p->beta : 0});
    if (sums.corner.data != results.out.corner.data)
        copy_block(results.out, sums);
    return ok;
}

/* Tiles go along each row in turn, so a thread keeps the rows that it has in other operations. */
static tile tile_at(const tiling *tiles, int64_t index)
{
    const mu_matmul *p = &tiles->call;
    int64_t across = mu_divide_up(p->n, tiles->tile_columns);
    tile part = {mu_range_piece(p->m, tiles->tile_rows, index / across),
                 mu_range_piece(p->n, tiles->tile_columns, index % across)};
    if (p->symmetric)
        part.rows = mu_range_overlap(part.rows, (mu_range){part.columns.first, p->m});
    return part.rows.count > 0 ? part : (tile){0};
}

static void tile_task(const void *arguments, mu_range task, int thread)
{
    const tiling *tiles = arguments;
    const mu_matmul *p = &tiles->call;
    tile_scratch *own = (tile_scratch *)(tiles->cpu->scratch + (int64_t)thread * MU_CPU_SCRATCH);
    tile part = tile_at(tiles, task.first);
    if (part.rows.count == 0)
        return;
    mu_matrix out = {p->out, p->n + p->out_padding};
    mu_matrix addend = {p->beta != 0 ? p->addend : (mu_buffer){0}, out.stride};
    epilogue results = {.out = block_of(out, part.rows, part.columns),
                        .addend = block_of(addend, part.rows, part.columns),
                        .alpha = p->alpha,
                        .beta = p->beta};
    if (!tiles->by_library)
        matmul_panels(p, tiles->packed, part, tile_at(tiles, task.first + 1), results, own);
    else if (!matmul_by_library(p, part, results, own))
        atomic_store(&tiles->cpu->root->matmul_failed, true);
    if (p->symmetric)
        mirror(p->out, out.stride, part.rows, part.columns);
}

/* What the busiest thread does, counted in elements of the result. */
static int64_t longest_share(const tiling *tiles, int64_t rows, int64_t columns, int64_t threads)
{
    int64_t down = mu_divide_up(tiles->call.m, rows), across = mu_divide_up(tiles->call.n, columns);
    int64_t each = mu_divide_up(down * across, threads);
    bool shares_rows = across > 1 && each % across != 0;
    return (rows + (tiles->packed ? 0 : PACKING_B)) *
           (each * (columns + PACKING_A) + (shares_rows ? SHARED_ROW : 0));
}

/* Of the cuts into a few tiles more than the fewest, takes the one that should end soonest. */
static void cut_tiles(tiling *tiles, int64_t threads)
{
    const mu_matmul *p = &tiles->call;
    int64_t down = mu_divide_up(p->m, MAX_ROWS), across = mu_divide_up(p->n, MAX_COLUMNS);
    int64_t best = INT64_MAX;
    for (int64_t i = 0; i < threads; i++) {
        for (int64_t j = 0; j <= threads / (i + 1); j++) {
            int64_t rows = mu_round_up(mu_divide_up(p->m, down + i), ROW_ALIGNMENT);
            int64_t columns = mu_round_up(mu_divide_up(p->n, across + j), PANEL);
            int64_t share = longest_share(tiles, rows, columns, threads);
            if (share < best && (best == INT64_MAX || rows * columns >= SMALLEST_AREA)) {
                best = share;
                tiles->tile_rows = rows;
                tiles->tile_columns = columns;
            }
        }
    }
}

static void pack_task(const void *arguments, mu_range task, int thread)
{
    const tiling *tiles = arguments;
    const mu_matmul *p = &tiles->call;
    int64_t across = mu_divide_up(p->n, PACKED_COLUMNS);
    mu_range terms = slice_terms(p, task.first / across);
    mu_range columns = mu_range_piece(p->n, PACKED_COLUMNS, task.first % across);
    pack_panels(panels_within(tiles->packed, p, terms, columns), p, terms, columns);
}

/* Sets `packed` if `b` is weights that are kept so, and packs them if they have changed. */
static void use_packed_weights(tiling *tiles)
{
    const mu_matmul *p = &tiles->call;
    int64_t bytes = depth_of(p, p->k) * mu_round_up(p->n, PANEL) * (int64_t)sizeof(word);
    mu_packed_matrix *kept = mu_packed_weights_find(tiles->cpu->packed_weights, p, bytes);
    if (!kept)
        return;
    tiles->packed = kept->panels;
    if (kept->version != p->b_version)
        mu_cpu_launch(&tiles->cpu->device, slice_count(p) * mu_divide_up(p->n, PACKED_COLUMNS), 1,
                      pack_task, tiles);
    kept->version = p->b_version;
}

static void matmul(mu_device *device, const mu_matmul *call)
{
    mu_cpu *cpu = (mu_cpu *)device;
    tiling tiles = {.call = *call,
                    .cpu = cpu,
                    .by_library = cpu->uses_library && call->a.buffer.dtype == MU_BF16,
                    .tile_rows = MAX_ROWS,
                    .tile_columns = SYMMETRIC_COLUMNS};
    int threads = cpu->pool ? cpu->threads : 1;
    if (cpu->packed_weights && !tiles.by_library)
        use_packed_weights(&tiles);
    if (!call->symmetric)
        cut_tiles(&tiles, tiles.by_library ? LIBRARY_THREADS : threads);
    mu_cpu_launch(
        device, mu_divide_up(call->m, tiles.tile_rows) * mu_divide_up(call->n, tiles.tile_columns),
        1, tile_task, &tiles);
}

void MU_CPU_INSTALL(matmul)(mu_device_ops *ops)
{
    ops->matmul = matmul;
}
