/*
 * The innermost part of a matmul: a strip of a few rows of `a` times a narrow panel of `b`, with
 * the sums in registers.
 *
 * Meanwhile it prefetches its result, and whatever the caller needs next, since in training neither
 * is often in a near cache. They come a line at a time, because a burst of prefetches would stall
 * the sums.
 */
#pragma once

#include "device/cpu/terms.h"

enum {
    STRIP = 6,
    PANEL_VECTORS = LANES == 16 ? 4 : 2, /* STRIP times this many sums fit the registers */
    PANEL = PANEL_VECTORS * LANES,
    UNROLL = LANES == 16 ? 4 : 16, /* words from one fetch to the next */
};

/* What is left of a block that is being fetched. */
typedef struct {
    const char *row;
    int64_t rows, row_bytes, stride_bytes, at;
} lookahead;

static lookahead look_ahead(block next)
{
    int64_t size = mu_dtype_size(next.corner.dtype);
    int64_t skew = (int64_t)((uintptr_t)next.corner.data % CACHE_LINE);
    return (lookahead){.row = (const char *)next.corner.data - skew,
                       .rows = next.columns > 0 ? next.rows : 0,
                       .row_bytes = next.columns * size + skew,
                       .stride_bytes = next.stride * size};
}

INLINE void fetch_line(lookahead *next)
{
    if (next->rows == 0)
        return;
    __builtin_prefetch(next->row + next->at, 0, 2);
    next->at += CACHE_LINE;
    if (next->at >= next->row_bytes) {
        next->row += next->stride_bytes;
        next->rows--;
        next->at = 0;
    }
}

/* Rows of `depth` words each, which begin `pitch` bytes apart. `depth` is a multiple of UNROLL. */
typedef struct {
    const char *first;
    int64_t pitch, depth;
} word_rows;

/* out = alpha sums + beta addend, where the addend may be absent. */
typedef struct {
    block out, addend;
    float alpha, beta;
} epilogue;

INLINE epilogue epilogue_within(epilogue whole, mu_range rows, mu_range columns)
{
    whole.out = block_within(whole.out, rows, columns);
    whole.addend = block_within(whole.addend, rows, columns);
    return whole;
}

/* clang-format off */
#define EACH_SUM(i, j, vectors)                      \
    UNROLLED for (int64_t i = 0; (i) < STRIP; (i)++) \
    UNROLLED for (int64_t j = 0; (j) < (vectors); (j)++)
/* clang-format on */

INLINE void prefetch_row(block of, int64_t row)
{
    const char *first = mu_buffer_at(of.corner, row * of.stride).data;
    for (int64_t at = 0; at < PANEL * mu_dtype_size(of.corner.dtype); at += CACHE_LINE)
        __builtin_prefetch(first + at);
}

/* sums = strip panel. A strip of fewer than STRIP `rows` repeats its last. */
INLINE void micro_kernel(vector sums[STRIP][PANEL_VECTORS], bool paired, word_rows strip,
                         int64_t rows, const vector *panel, int64_t vectors, const epilogue *then,
                         lookahead *next)
{
    const word *row[STRIP];
    UNROLLED
    for (int i = 0; i < STRIP; i++)
        row[i] = (const word *)(strip.first + mu_min(i, rows - 1) * strip.pitch);
    EACH_SUM (i, j, vectors)
        sums[i][j] = splat(0);
    for (int64_t at = 0; at < strip.depth; at += UNROLL) {
        int64_t turn = at / UNROLL;
        if (turn < STRIP)
            prefetch_row(then->out, turn);
        else if (turn - STRIP < STRIP && then->addend.corner.data)
            prefetch_row(then->addend, turn - STRIP);
        fetch_line(next);
#pragma GCC unroll 4 /* with more, GCC runs out of AVX2's registers */
        for (int64_t step = 0; step < UNROLL; step++) {
            EACH_SUM (i, j, vectors)
                sums[i][j] = multiply_add(paired, splat_word(row[i] + at + step),
                                          panel[(at + step) * PANEL_VECTORS + j], sums[i][j]);
        }
    }
}

INLINE void add_addend(vector sums[STRIP][PANEL_VECTORS], block addend, float beta)
{
    EACH_SUM (i, j, PANEL_VECTORS)
        sums[i][j] = fused(splat(beta), load_whole(addend.corner, i * addend.stride + j * LANES),
                           sums[i][j]);
}

INLINE void store_sums(block out, vector sums[STRIP][PANEL_VECTORS])
{
    EACH_SUM (i, j, PANEL_VECTORS)
        store_whole(out.corner, i * out.stride + j * LANES, sums[i][j]);
}

/* The usual case, whose sums never leave the registers: a whole strip, and whole panels. */
INLINE void whole_panels(bool paired, const epilogue *results, word_rows strip,
                         const vector *panels, lookahead *next)
{
    lookahead ahead = *next;
    for (int64_t left = 0; left < results->out.columns; left += PANEL) {
        epilogue then = epilogue_within(*results, (mu_range){0, STRIP}, (mu_range){left, PANEL});
        vector sums[STRIP][PANEL_VECTORS];
        micro_kernel(sums, paired, strip, STRIP, panels + left / LANES * strip.depth, PANEL_VECTORS,
                     &then, &ahead);
        if (then.alpha != 1) {
            EACH_SUM (i, j, PANEL_VECTORS)
                sums[i][j] *= then.alpha;
        }
        if (then.addend.corner.data)
            FOR_DTYPE(then.addend.corner.dtype, add_addend(sums, then.addend, then.beta));
        FOR_DTYPE(then.out.corner.dtype, store_sums(then.out, sums));
    }
    *next = ahead;
}

OUT_OF_LINE void whole_panels_of_floats(const epilogue *results, word_rows strip,
                                        const vector *panels, lookahead *next)
{
    whole_panels(false, results, strip, panels, next);
}

OUT_OF_LINE void whole_panels_of_pairs(const epilogue *results, word_rows strip,
                                       const vector *panels, lookahead *next)
{
    whole_panels(true, results, strip, panels, next);
}

INLINE void part_of_panel(vector kept[STRIP][PANEL_VECTORS], bool paired, word_rows strip,
                          const vector *panel, int64_t vectors, const epilogue *then,
                          lookahead *next)
{
    vector sums[STRIP][PANEL_VECTORS];
    if (paired)
        micro_kernel(sums, true, strip, then->out.rows, panel, vectors, then, next);
    else
        micro_kernel(sums, false, strip, then->out.rows, panel, vectors, then, next);
    EACH_SUM (i, j, vectors)
        kept[i][j] = sums[i][j];
}

/* At the result's edges and diagonal. A narrow result, as of a LoRA factor, costs less. */
OUT_OF_LINE void edge_panel(mu_dtype dtype, epilogue then, word_rows strip, const vector *panel,
                            lookahead *next)
{
    vector sums[STRIP][PANEL_VECTORS];
    block out = then.out, addend = then.addend;
    int64_t vectors = mu_divide_up(out.columns, LANES);
    if (vectors == 1)
        part_of_panel(sums, is_paired(dtype), strip, panel, 1, &then, next);
    else if (vectors == 2 && PANEL_VECTORS > 2)
        part_of_panel(sums, is_paired(dtype), strip, panel, 2, &then, next);
    else if (vectors == 3 && PANEL_VECTORS > 3)
        part_of_panel(sums, is_paired(dtype), strip, panel, PANEL_VECTORS - 1, &then, next);
    else
        part_of_panel(sums, is_paired(dtype), strip, panel, PANEL_VECTORS, &then, next);
    for (int64_t i = 0; i < out.rows; i++) {
        EACH_VECTOR (at, n, out.columns) {
            vector result = then.alpha * sums[i][at / LANES];
            if (addend.corner.data)
                result =
                    fused(splat(then.beta), load(addend.corner, i * addend.stride + at, n), result);
            store(out.corner, i * out.stride + at, n, result);
        }
    }
}
