/*
 * The operands of products, as the micro-kernels read them.
 *
 * A word is the 32 bits that one instruction multiplies in each lane. It is one term of the sum,
 * widened to a float, except where the instruction set multiplies bf16: there it is a pair of
 * neighbouring terms. Packing cuts a block into words, and pads them with zeros. After that the
 * two forms differ only in the instruction that multiplies them.
 */
#pragma once

#include "device/cpu/block.h"

/* The direction in which the terms of one sum follow each other in a block. */
typedef enum { ALONG_ROWS, DOWN_COLUMNS } direction;

/* Words in an operand itself may be aligned to only two bytes. */
typedef uint32_t word __attribute__((aligned(2), may_alias));

INLINE vector splat_word(const word *from)
{
    return (vector)(*from + (words){0});
}

#if defined(__AVX512BF16__)

INLINE bool is_paired(mu_dtype dtype)
{
    return dtype == MU_BF16;
}

/* sums + a b, or the sum of both products of each pair. */
INLINE vector multiply_add(bool paired, vector a, vector b, vector sums)
{
    return paired ? _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b) : fused(a, b, sums);
}

/* Rounds 2 LANES floats to bf16, in their order. */
INLINE vector pair_along(vector first, vector second)
{
    return (vector)_mm512_cvtne2ps_pbh(second, first);
}

/* Rounds two rows to bf16, and pairs the values of each lane. */
INLINE vector pair_down(vector upper, vector lower)
{
    typedef uint16_t pairs __attribute__((vector_size(4 * LANES)));
    pairs rows = (pairs)pair_along(upper, lower);
    return (vector)__builtin_shufflevector(rows, rows, ZIP_LOW, ZIP_HIGH);
}

INLINE vector load_pairs(block from, direction terms, int64_t row, int64_t at)
{
    const uint16_t *values = from.corner.data;
    if (terms == ALONG_ROWS) {
        __mmask32 present = (__mmask32)((1ULL << mu_min(from.columns - 2 * at, 32)) - 1);
        return (vector)_mm512_maskz_loadu_epi16(present, values + row * from.stride + 2 * at);
    }
    __mmask16 present = (__mmask16)((1U << mu_min(from.columns - at, LANES)) - 1);
    values += 2 * row * from.stride + at;
    __m256i upper = _mm256_maskz_loadu_epi16(present, values);
    __m256i lower =
        _mm256_maskz_loadu_epi16(2 * row + 1 < from.rows ? present : 0, values + from.stride);
    return (vector)__builtin_shufflevector((halves)upper, (halves)lower, ZIP_LOW, ZIP_HIGH);
}

#else

INLINE bool is_paired(mu_dtype dtype)
{
    return false;
}

INLINE vector multiply_add(bool paired, vector a, vector b, vector sums)
{
    return fused(a, b, sums);
}

/* Nothing is paired, so these are never reached. */
#define pair_along(first, second) (__builtin_unreachable(), splat(0))
#define pair_down(upper, lower) (__builtin_unreachable(), splat(0))
#define load_pairs(from, terms, row, at) (__builtin_unreachable(), splat(0))

#endif

INLINE int64_t words_for(mu_dtype dtype, int64_t terms)
{
    return is_paired(dtype) ? (terms + 1) / 2 : terms;
}

INLINE int64_t terms_in(mu_dtype dtype, int64_t count)
{
    return is_paired(dtype) ? 2 * count : count;
}

/* The rows and columns of a block, counted in words. */
INLINE block in_words(block from, direction terms)
{
    if (terms == ALONG_ROWS)
        from.columns = words_for(from.corner.dtype, from.columns);
    else
        from.rows = words_for(from.corner.dtype, from.rows);
    return from;
}

/* The words from column `at` of a row, both counted in words. Beyond the block, they are zero. */
INLINE vector load_words(block from, direction terms, int64_t row, int64_t at)
{
    block extent = in_words(from, terms);
    if (row >= extent.rows || at >= extent.columns)
        return splat(0);
    if (is_paired(from.corner.dtype))
        return load_pairs(from, terms, row, at);
    return load(from.corner, row * from.stride + at, mu_min(from.columns - at, LANES));
}

/* The part of a block that makes a square of words from that row and column on, or less. */
INLINE block square_at(block from, direction terms, int64_t row, int64_t at)
{
    int64_t extent = terms_in(from.corner.dtype, LANES);
    int64_t height = terms == DOWN_COLUMNS ? extent : LANES;
    int64_t width = terms == ALONG_ROWS ? extent : LANES;
    return block_within(from, mu_range_piece(from.rows, height, row / LANES),
                        mu_range_piece(from.columns, width, at / LANES));
}

INLINE void store_square(float *to, int64_t stride, block from, direction terms, bool transposed)
{
    vector square[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++)
        square[i] = load_words(from, terms, i, 0);
    if (transposed)
        transpose(square);
    UNROLLED
    for (int i = 0; i < LANES; i++)
        *(vector *)(to + i * stride) = square[i];
}

/* At a block's edges. Any dtype and size, through memory. */
OUT_OF_LINE void store_partial_square(float *to, int64_t stride, block from, direction terms,
                                      bool transposed)
{
    vector square[LANES];
    for (int i = 0; i < LANES; i++)
        square[i] = load_words(from, terms, i, 0);
    store_square(to, stride, (block){floats((float *)square), LANES, LANES, LANES}, ALONG_ROWS,
                 transposed);
}

/* Where packed words go. Both extents are whole vectors, and are those before any transposing. */
typedef struct {
    float *words;
    int64_t stride, rows, columns;
    bool transposed;
} packed_block;

INLINE void pack_squares(packed_block to, block from, direction terms)
{
    block whole = square_at((block){from.corner, from.stride, INT32_MAX, INT32_MAX}, terms, 0, 0);
    for (int64_t row = 0; row < to.rows; row += LANES) {
        for (int64_t at = 0; at < to.columns; at += LANES) {
            float *corner =
                to.words + (to.transposed ? at * to.stride + row : row * to.stride + at);
            block part = square_at(from, terms, row, at);
            whole.corner = part.corner;
            if (part.rows == whole.rows && part.columns == whole.columns)
                store_square(corner, to.stride, whole, terms, to.transposed);
            else
                store_partial_square(corner, to.stride, part, terms, to.transposed);
        }
    }
}

/* Fills all of `to`: with the block's words, and with zeros beyond them. */
OUT_OF_LINE void pack(packed_block to, block from, direction terms)
{
    if (is_paired(from.corner.dtype) && terms == DOWN_COLUMNS) {
        from.corner.dtype = MU_BF16; /* as it is already; the compiler then knows it */
        pack_squares(to, from, DOWN_COLUMNS);
    } else {
        FOR_DTYPE(from.corner.dtype, pack_squares(to, from, ALONG_ROWS));
    }
}
