/*
 * One thread's matrix product in fp32, after Goto and van de Geijn.
 *
 * Up to DEPTH terms of `b` are packed into narrow panels, which stay in the second-level cache. A
 * strip of a few rows of `a` meets each panel in turn, with its sums in registers. Meanwhile the
 * next rows of `a` are fetched, since in training they are rarely in a near cache.
 * docs/performance.md compares this with the matrix libraries.
 *
 * An element adds its terms in order, in blocks that depend on `k` alone. So its bits do not depend
 * on how the result is cut into tiles.
 */
#pragma once

#include "device/cpu/block.h"

enum {
    STRIP = 6,
    PANEL_VECTORS = LANES == 16 ? 4 : 2, /* STRIP times this many sums fit the registers */
    PANEL = PANEL_VECTORS * LANES,
    BAND = 48, /* rows of `a` that are widened or transposed together: whole strips and vectors */
    DEPTH = 256,
    MOST_COLUMNS = 320,
    CACHE_LINE = 64,
    BAND_PITCH = DEPTH + CACHE_LINE / sizeof(float), /* spreads the rows over the cache's sets */
};

typedef struct {
    float band[BAND * BAND_PITCH], panels[DEPTH * MOST_COLUMNS];
} panel_room;

/* What is left of a block that is being prefetched, `share` cache lines at a time. */
typedef struct {
    const char *row;
    int64_t rows, row_bytes, stride_bytes, at, share;
} lookahead;

static lookahead look_ahead(block next, int64_t turns)
{
    int64_t size = mu_dtype_size(next.corner.dtype), bytes = next.columns * size;
    int64_t lines = next.rows * mu_divide_up(bytes, CACHE_LINE);
    return (lookahead){next.corner.data, next.rows, bytes, next.stride * size,
                       .share = mu_divide_up(lines, mu_max(1, turns))};
}

INLINE void fetch_share(lookahead *next)
{
    for (int64_t line = 0; line < next->share && next->rows > 0; line++) {
        __builtin_prefetch(next->row + next->at, 0, 2);
        next->at += CACHE_LINE;
        if (next->at >= next->row_bytes) {
            next->row += next->stride_bytes;
            next->rows--;
            next->at = 0;
        }
    }
}

/* Some rows of one panel, from a block of at most PANEL columns. */
INLINE void copy_to_panel(float *panel, block from)
{
    for (int64_t row = 0; row < from.rows; row++) {
        prefetch(from.corner, (row + from.rows) * from.stride);
        EACH_VECTOR (at, n, from.columns)
            store_whole(floats(panel), row * PANEL + at,
                        load(from.corner, row * from.stride + at, n));
    }
}

/* Leaves panels of [terms, PANEL]. Beyond the last column, they hold what was there. */
OUT_OF_LINE void pack_panels(float *panels, mu_matrix b, mu_range terms, int64_t width)
{
    /* Memory is read a few whole rows at a time. */
    int64_t step = b.transposed ? terms.count : 8;
    for (int64_t top = 0; top < terms.count; top += step) {
        mu_range some = {terms.first + top, mu_min(step, terms.count - top)};
        for (int64_t left = 0; left < width; left += PANEL) {
            block from = block_of(b, some, (mu_range){left, mu_min(PANEL, width - left)});
            float *to = panels + left * terms.count + top * PANEL;
            if (b.transposed)
                transpose_block((block){floats(to), PANEL}, from);
            else
                copy_to_panel(to, from);
        }
    }
}

/* A band of `a` as rows of floats. */
static block straighten(float *room, mu_matrix a, mu_range rows, mu_range terms)
{
    block from = block_of(a, rows, terms), to = {floats(room), BAND_PITCH, rows.count, terms.count};
    if (a.transposed)
        transpose_block(to, from);
    else if (a.buffer.dtype != MU_FP32)
        copy_block(to, from);
    else
        return from;
    return to;
}

/* out = alpha strip panel + beta out, where `out` is at most STRIP by PANEL. */
INLINE void meet(block out, float alpha, float beta, block strip, const vector *panel)
{
    const float *rows[STRIP];
    vector sums[STRIP][PANEL_VECTORS];
    UNROLLED
    for (int i = 0; i < STRIP; i++) {
        int64_t row = mu_min(i, out.rows - 1); /* a short strip repeats its last */
        rows[i] = (const float *)strip.corner.data + row * strip.stride;
        UNROLLED
        for (int64_t j = 0; j < PANEL_VECTORS; j++) {
            prefetch(out.corner, row * out.stride + j * LANES);
            sums[i][j] = splat(0);
        }
    }
#pragma GCC unroll 4
    for (int64_t term = 0; term < strip.columns; term++, panel += PANEL_VECTORS) {
        UNROLLED
        for (int i = 0; i < STRIP; i++) {
            UNROLLED
            for (int64_t j = 0; j < PANEL_VECTORS; j++)
                sums[i][j] = fused(splat(rows[i][term]), panel[j], sums[i][j]);
        }
    }
    UNROLLED
    for (int i = 0; i < STRIP; i++) {
        UNROLLED
        for (int64_t j = 0; j < PANEL_VECTORS; j++) {
            int64_t at = i * out.stride + j * LANES, n = mu_min(LANES, out.columns - j * LANES);
            if (i >= out.rows || n <= 0)
                continue;
            vector result = alpha * sums[i][j];
            if (beta != 0)
                result = fused(splat(beta), load(out.corner, at, n), result);
            store(out.corner, at, n, result);
        }
    }
}

/* The usual case, with the shape known to the compiler. */
OUT_OF_LINE void meet_whole(float *out, int64_t out_stride, float alpha, float beta, float *strip,
                            int64_t stride, int64_t terms, const vector *panel)
{
    meet((block){floats(out), out_stride, STRIP, PANEL}, alpha, beta,
         (block){floats(strip), stride, STRIP, terms}, panel);
}

OUT_OF_LINE void meet_edge(block out, float alpha, float beta, block strip, const vector *panel)
{
    out.corner.dtype = MU_FP32; /* as it is already; this spares the code for other dtypes */
    meet(out, alpha, beta, strip, panel);
}

/* Of row i, only the first `diagonal` + i + 1 columns are needed. */
static void multiply_band(block out, float alpha, float beta, block band, const float *panels,
                          block next_band, int64_t diagonal)
{
    lookahead next =
        look_ahead(next_band, mu_divide_up(out.rows, STRIP) * mu_divide_up(out.columns, PANEL));
    for (int64_t top = 0; top < out.rows; top += STRIP) {
        mu_range rows = {top, mu_min(STRIP, out.rows - top)};
        block strip = block_within(band, rows, (mu_range){0, band.columns});
        for (int64_t left = 0; left < mu_min(out.columns, diagonal + top + STRIP); left += PANEL) {
            block part =
                block_within(out, rows, (mu_range){left, mu_min(PANEL, out.columns - left)});
            const vector *panel = (const vector *)(panels + left * band.columns);
            fetch_share(&next);
            if (part.rows == STRIP && part.columns == PANEL)
                meet_whole(part.corner.data, part.stride, alpha, beta, strip.corner.data,
                           strip.stride, strip.columns, panel);
            else
                meet_edge(part, alpha, beta, strip, panel);
        }
    }
}

/* `n` is at most MOST_COLUMNS. With `lower`, what lies above the diagonal may be left out. */
static void multiply_panels(const mu_tile_product *p, bool lower, panel_room *room)
{
    int64_t depth = mu_round_up(mu_divide_up(p->k, mu_divide_up(p->k, DEPTH)), LANES);
    for (int64_t first = 0; first < p->k; first += depth) {
        mu_range terms = {first, mu_min(depth, p->k - first)};
        pack_panels(room->panels, p->b, terms, p->n);
        for (int64_t index = 0; index * BAND < p->m; index++) {
            mu_range rows = mu_range_piece(p->m, BAND, index);
            multiply_band(block_of(p->out, rows, (mu_range){0, p->n}), p->alpha,
                          first ? 1 : p->beta, straighten(room->band, p->a, rows, terms),
                          room->panels,
                          block_of(p->a, mu_range_piece(p->m, BAND, index + 1), terms),
                          lower ? rows.first : p->n);
        }
    }
}
