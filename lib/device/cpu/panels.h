/*
 * One thread's part of a matmul, after Goto and van de Geijn.
 *
 * A slice of up to DEPTH words of `b` is packed into narrow panels, which stay in the second-level
 * cache while the rows of `a` go past them, a band at a time. docs/performance.md compares this
 * with the matrix libraries.
 *
 * An element adds its terms in order, in slices that depend on `k` alone. So its bits depend
 * neither on how the result is cut into tiles nor on the width of a vector.
 */
#pragma once

#include "device/cpu/micro_kernel.h"

enum {
    MAX_ROWS = 576,
    MAX_COLUMNS = LANES == 16 ? 384 : 320,
    BAND = 48, /* whole strips and vectors */
    DEPTH = 256,
    DEPTH_ALIGNMENT = 16,
    BAND_PITCH = DEPTH + CACHE_LINE / sizeof(word), /* spreads the rows over the cache's sets */
};

/* A part of the result, of at most MAX_ROWS by MAX_COLUMNS. It begins at a whole panel. */
typedef struct {
    mu_range rows, columns;
} tile;

typedef struct {
    float band[BAND * BAND_PITCH], panels[DEPTH * MAX_COLUMNS];
    float sums[MAX_ROWS * MAX_COLUMNS]; /* the tile, between slices */
} tile_scratch;

static int64_t slice_count(const mu_matmul *p)
{
    return mu_divide_up(words_for(p->b.buffer.dtype, p->k), DEPTH);
}

/* The words that so many terms take in a panel. */
static int64_t depth_of(const mu_matmul *p, int64_t terms)
{
    return mu_round_up(words_for(p->b.buffer.dtype, terms), DEPTH_ALIGNMENT);
}

/* The slices are about equal. */
static mu_range slice_terms(const mu_matmul *p, int64_t slice)
{
    int64_t depth = depth_of(p, mu_divide_up(p->k, slice_count(p)));
    return mu_range_piece(p->k, terms_in(p->b.buffer.dtype, depth), slice);
}

/* Leaves panels of [depth, PANEL] words. It reads `b` along its rows, which memory serves best. */
static void pack_panels(float *panels, const mu_matmul *p, mu_range terms, mu_range columns)
{
    bool transposed = p->b.transposed;
    int64_t depth = depth_of(p, terms.count), step = transposed ? depth : DEPTH_ALIGNMENT;
    for (int64_t top = 0; top < depth; top += step) {
        mu_range some = mu_range_piece(terms.count, terms_in(p->b.buffer.dtype, step), top / step);
        some.first += terms.first;
        for (int64_t left = 0; left < columns.count; left += PANEL) {
            mu_range panel = {columns.first + left, mu_min(PANEL, columns.count - left)};
            pack((packed_block){.words = panels + left * depth + top * PANEL,
                                .stride = PANEL,
                                .rows = transposed ? PANEL : step,
                                .columns = transposed ? step : PANEL,
                                .transposed = transposed},
                 block_of(p->b, some, panel), transposed ? ALONG_ROWS : DOWN_COLUMNS);
        }
    }
}

/* All of `b` can be packed ahead, one slice after another. This is where some panels then lie. */
static float *panels_within(float *packed, const mu_matmul *p, mu_range terms, mu_range columns)
{
    return packed + depth_of(p, terms.first) * mu_round_up(p->n, PANEL) +
           columns.first * depth_of(p, terms.count);
}

/* What a tile reads of `b` for a slice. */
static block source_of(float *packed, const mu_matmul *p, mu_range terms, mu_range columns)
{
    if (!packed)
        return block_of(p->b, terms, columns);
    return (block){.corner = floats(panels_within(packed, p, terms, columns)),
                   .rows = 1,
                   .columns = columns.count * depth_of(p, terms.count)};
}

/* A band of `a`. It is packed into `buffer`, unless it has that form already. */
static word_rows pack_band(float *buffer, mu_matrix a, mu_range rows, mu_range terms, int64_t depth)
{
    block from = block_of(a, rows, terms);
    int64_t size = mu_dtype_size(a.buffer.dtype), height = mu_round_up(rows.count, LANES);
    if (!a.transposed && terms.count * size == depth * (int64_t)sizeof(word))
        return (word_rows){from.corner.data, from.stride * size, depth};
    pack((packed_block){.words = buffer,
                        .stride = BAND_PITCH,
                        .rows = a.transposed ? depth : height,
                        .columns = a.transposed ? height : depth,
                        .transposed = a.transposed},
         from, a.transposed ? DOWN_COLUMNS : ALONG_ROWS);
    return (word_rows){(const char *)buffer, BAND_PITCH * sizeof(word), depth};
}

/* Of row i, only the first `diagonal` + i + 1 columns are needed. */
static void matmul_band(mu_dtype dtype, epilogue results, word_rows band, const float *panels,
                        int64_t diagonal, lookahead next_a, lookahead *next_b)
{
    for (int64_t top = 0; top < results.out.rows; top += STRIP) {
        lookahead *next = next_a.rows > 0 ? &next_a : next_b;
        mu_range rows = {top, mu_min(STRIP, results.out.rows - top)};
        word_rows strip = {band.first + top * band.pitch, band.pitch, band.depth};
        int64_t width = mu_min(results.out.columns, mu_round_up(diagonal + top + STRIP, LANES));
        mu_range whole = {0, rows.count == STRIP ? width / PANEL * PANEL : 0};
        epilogue usual = epilogue_within(results, rows, whole);
        (is_paired(dtype) ? whole_panels_of_pairs
                          : whole_panels_of_floats)(&usual, strip, (const vector *)panels, next);
        for (int64_t left = whole.count; left < width; left += PANEL)
            edge_panel(
                dtype,
                epilogue_within(results, rows, (mu_range){left, mu_min(PANEL, width - left)}),
                strip, (const vector *)(panels + left * band.depth), next);
    }
}

static mu_range band_of(tile part, int64_t index)
{
    mu_range rows = mu_range_piece(part.rows.count, BAND, index);
    return (mu_range){part.rows.first + rows.first, rows.count};
}

/*
 * Computes a tile, and fetches the start of the `following` one, which may be empty. `packed` is
 * all of `b` in panels, or NULL. What lies above a symmetric result's diagonal may be left out.
 */
static void matmul_panels(const mu_matmul *p, float *packed, tile part, tile following,
                          epilogue results, tile_scratch *own)
{
    int64_t slices = slice_count(p), bands = mu_divide_up(part.rows.count, BAND);
    block sums = {floats(own->sums), mu_round_up(part.columns.count, PANEL)};
    for (int64_t slice = 0; slice < slices; slice++) {
        mu_range terms = slice_terms(p, slice), next_terms = slice_terms(p, (slice + 1) % slices);
        tile next = slice + 1 < slices ? part : following;
        epilogue then = {.out = slice + 1 < slices ? sums : results.out,
                         .addend = slice > 0 ? sums : results.addend,
                         .alpha = results.alpha,
                         .beta = slice > 0 ? 1 : results.beta};
        float *panels = packed ? panels_within(packed, p, terms, part.columns) : own->panels;
        if (!packed)
            pack_panels(panels, p, terms, part.columns);
        lookahead next_b = look_ahead(source_of(packed, p, next_terms, next.columns));
        for (int64_t band = 0; band < bands; band++) {
            mu_range rows = band_of(part, band), within = {band * BAND, rows.count};
            block next_a = band + 1 < bands ? block_of(p->a, band_of(part, band + 1), terms)
                                            : block_of(p->a, band_of(next, 0), next_terms);
            matmul_band(
                p->a.buffer.dtype, epilogue_within(then, within, (mu_range){0, part.columns.count}),
                pack_band(own->band, p->a, rows, terms, depth_of(p, terms.count)), panels,
                p->symmetric ? rows.first - part.columns.first : p->n, look_ahead(next_a), &next_b);
        }
    }
}
