/*
 * One thread's part of a matmul, after Goto and van de Geijn.
 *
 * A slice of up to DEPTH words of `b` is packed into narrow panels, which stay in the second-level
 * cache. The micro-kernel multiplies a strip of a few rows of `a` by one panel, with its sums in
 * registers. Meanwhile it prefetches the result, the next rows of `a` and the next slice of `b`,
 * since in training they are rarely in a near cache. They come a line at a time, because a burst of
 * prefetches would stall the sums. docs/performance.md compares this with the matrix libraries.
 *
 * An element adds its terms in order, in slices that depend on `k` alone. So its bits depend
 * neither on how the result is cut into tiles nor on the width of a vector.
 */
#pragma once

#include "device/cpu/terms.h"

enum {
    STRIP = 6,
    PANEL_VECTORS = LANES == 16 ? 4 : 2, /* STRIP times this many sums fit the registers */
    PANEL = PANEL_VECTORS * LANES,
    BAND = 48, /* rows of `a` that are packed together: whole strips and vectors */
    DEPTH = 256,
    DEPTH_ALIGNMENT = 16,
    UNROLL = LANES == 16 ? 4 : 16, /* words from one fetch to the next */
    MAX_COLUMNS = LANES == 16 ? 384 : 320,
    CACHE_LINE = 64,
    BAND_PITCH = DEPTH + CACHE_LINE / sizeof(float), /* spreads the rows over the cache's sets */
};

typedef struct {
    float band[BAND * BAND_PITCH], panels[DEPTH * MAX_COLUMNS];
} pack_buffers;

/* A part of the result. It has at most MAX_COLUMNS columns. */
typedef struct {
    mu_range rows, columns;
} tile;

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

/* Leaves panels of [depth, PANEL] words. */
static void pack_panels(float *panels, mu_matrix b, mu_range terms, mu_range columns, int64_t depth)
{
    for (int64_t left = 0; left < columns.count; left += PANEL) {
        mu_range some = {columns.first + left, mu_min(PANEL, columns.count - left)};
        pack((packed_block){.words = panels + left * depth,
                            .stride = PANEL,
                            .rows = b.transposed ? PANEL : depth,
                            .columns = b.transposed ? depth : PANEL,
                            .transposed = b.transposed},
             block_of(b, terms, some), b.transposed ? ALONG_ROWS : DOWN_COLUMNS);
    }
}

/* Rows of `depth` words each, which begin `pitch` bytes apart. */
typedef struct {
    const char *first;
    int64_t pitch, depth;
} word_rows;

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

#define EACH_SUM(i, j, vectors) \
    UNROLLED for (int64_t i = 0; i < STRIP; i++) UNROLLED for (int64_t j = 0; j < (vectors); j++)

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
        if (at < STRIP * UNROLL)
            prefetch_row(then->out, at / UNROLL);
        else if (at < 2 * STRIP * UNROLL && then->addend.corner.data)
            prefetch_row(then->addend, at / UNROLL - STRIP);
        fetch_line(next);
        UNROLLED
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

/* At the result's edges. A narrow result, as of a LoRA factor, does not pay for a whole panel. */
OUT_OF_LINE void edge_panel(mu_dtype dtype, epilogue then, word_rows strip, const vector *panel,
                            lookahead *next)
{
    vector sums[STRIP][PANEL_VECTORS];
    block out = then.out, addend = then.addend;
    if (out.columns <= LANES)
        part_of_panel(sums, is_paired(dtype), strip, panel, 1, &then, next);
    else if (PANEL_VECTORS > 2 && out.columns <= PANEL / 2)
        part_of_panel(sums, is_paired(dtype), strip, panel, PANEL_VECTORS / 2, &then, next);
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

/* Of row i, only the first `diagonal` + i + 1 columns are needed. */
static void matmul_band(mu_dtype dtype, epilogue results, word_rows band, const float *panels,
                        int64_t diagonal, lookahead next_a, lookahead *next_b)
{
    for (int64_t top = 0; top < results.out.rows; top += STRIP) {
        lookahead *next = next_a.rows > 0 ? &next_a : next_b;
        mu_range rows = {top, mu_min(STRIP, results.out.rows - top)};
        word_rows strip = {band.first + top * band.pitch, band.pitch, band.depth};
        int64_t width = mu_min(results.out.columns, mu_round_up(diagonal + top + STRIP, PANEL));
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

/* The terms of each slice but the last. */
static int64_t slice_terms(const mu_matmul *p)
{
    int64_t per_word = is_paired(p->a.buffer.dtype) ? 2 : 1, total = mu_divide_up(p->k, per_word);
    return per_word * mu_round_up(mu_divide_up(total, mu_divide_up(total, DEPTH)), DEPTH_ALIGNMENT);
}

static mu_range band_of(tile part, int64_t index)
{
    mu_range rows = mu_range_piece(part.rows.count, BAND, index);
    return (mu_range){part.rows.first + rows.first, rows.count};
}

/*
 * Computes a tile, and fetches the start of the `following` one, which may be empty. Between slices
 * the result is in `sums`, which is fp32. What lies above a symmetric result's diagonal may be left
 * out.
 */
static void matmul_panels(const mu_matmul *p, tile part, tile following, epilogue results,
                          block sums, pack_buffers *buffers)
{
    int64_t step = slice_terms(p), slices = mu_divide_up(p->k, step);
    int64_t bands = mu_divide_up(part.rows.count, BAND);
    for (int64_t slice = 0; slice < slices; slice++) {
        mu_range terms = mu_range_piece(p->k, step, slice);
        mu_range next_terms = mu_range_piece(p->k, step, (slice + 1) % slices);
        tile next = slice + 1 < slices ? part : following;
        int64_t depth = mu_round_up(words_for(p->a.buffer.dtype, terms.count), DEPTH_ALIGNMENT);
        epilogue then = {.out = slice + 1 < slices ? sums : results.out,
                         .addend = slice > 0 ? sums : results.addend,
                         .alpha = results.alpha,
                         .beta = slice > 0 ? 1 : results.beta};
        pack_panels(buffers->panels, p->b, terms, part.columns, depth);
        lookahead next_b = look_ahead(block_of(p->b, next_terms, next.columns));
        for (int64_t band = 0; band < bands; band++) {
            mu_range rows = band_of(part, band), within = {band * BAND, rows.count};
            block next_a = band + 1 < bands ? block_of(p->a, band_of(part, band + 1), terms)
                                            : block_of(p->a, band_of(next, 0), next_terms);
            matmul_band(
                p->a.buffer.dtype, epilogue_within(then, within, (mu_range){0, part.columns.count}),
                pack_band(buffers->band, p->a, rows, terms, depth), buffers->panels,
                p->symmetric ? rows.first - part.columns.first : p->n, look_ahead(next_a), &next_b);
        }
    }
}
