/*
 * Vectors of floats, as wide as the instruction set that this file is compiled for.
 *
 * A row's tail goes through the same vector code as its body, padded with zeros, so an element
 * rounds alike wherever a shard begins. For the same reason the compiler may not fuse operations
 * on its own (-ffp-contract=off): `fused` says where.
 *
 * No result depends on the width, so every instruction set that has a fused multiply-add gives the
 * same bits. Subnormal numbers are kept, since x86 and arm64 would flush different results to zero.
 * They cost some processors a hundred cycles each, so the kernels avoid making them in plenty.
 */
#pragma once

#include "device/cpu/backend.h"

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define ZIP_LOW 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define ZIP_HIGH 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define ZIP_LOW 0, 8, 1, 9, 2, 10, 3, 11
#define ZIP_HIGH 4, 12, 5, 13, 6, 14, 7, 15
#else
#define LANES 4
#define ZIP_LOW 0, 4, 1, 5
#define ZIP_HIGH 2, 6, 3, 7
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUT_OF_LINE static __attribute__((noinline, unused))
#define UNROLLED _Pragma("GCC unroll 16")

typedef float vector __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t mask __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(2 * LANES)));

enum { CACHE_LINE = 64 };

/* Steps `at` through [0, count) by vectors; `n` is the number of lanes in use. */
#define EACH_VECTOR(at, n, count) \
    for (int64_t at = 0, n; ((n) = mu_min((count) - (at), LANES)) > 0; (at) += LANES)

/* Compiles a statement once for each dtype, with `dtype` as a constant, and runs the right one. */
#define FOR_DTYPE(dtype, statement)      \
    do {                                 \
        if ((dtype) == MU_FP32) {        \
            (dtype) = MU_FP32;           \
            statement;                   \
        } else if ((dtype) == MU_BF16) { \
            (dtype) = MU_BF16;           \
            statement;                   \
        } else {                         \
            (dtype) = MU_FP16;           \
            statement;                   \
        }                                \
    } while (0)

INLINE vector splat(float value)
{
    return value - (vector){0};
}

INLINE vector lane_numbers(void)
{
    vector numbers;
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        numbers[lane] = (float)lane;
    return numbers;
}

/* a b + c */
INLINE vector fused(vector a, vector b, vector c)
{
#if defined(__AVX512F__)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
    UNROLLED
    for (int lane = 0; lane < LANES; lane++)
        c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
#else
    return a * b + c;
#endif
}

INLINE vector choose(mask condition, vector yes, vector no)
{
    return (vector)((condition & (mask)yes) | (~condition & (mask)no));
}

/* `b` if either is NaN. */
INLINE vector larger(vector a, vector b)
{
#if defined(__AVX512F__)
    return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
    return _mm256_max_ps(a, b);
#else
    return choose(a > b, a, b);
#endif
}

INLINE vector square_root(vector value)
{
#if defined(__AVX512F__)
    return _mm512_sqrt_ps(value);
#elif defined(__AVX2__)
    return _mm256_sqrt_ps(value);
#else
    for (int lane = 0; lane < LANES; lane++)
        value[lane] = __builtin_sqrtf(value[lane]);
    return value;
#endif
}

/* Keeps the first `n` lanes, and puts `other` in the rest. */
INLINE vector first_lanes(vector value, int64_t n, float other)
{
    return n == LANES ? value : choose(lane_numbers() < (float)n, value, splat(other));
}

/*
 * A sum along a row is kept in SUM_LANES interleaved parts, whatever the width of a vector. The
 * vectors that hold them take turns: the next to be added to is always the first.
 */
enum { SUM_LANES = 16, SUM_VECTORS = SUM_LANES / LANES };

typedef struct {
    vector parts[SUM_VECTORS];
} row_sum;

/* Adds a b, the products of the row's next vector. */
INLINE void row_sum_add(row_sum *sum, vector a, vector b)
{
    vector added = fused(a, b, sum->parts[0]);
    UNROLLED
    for (int i = 0; i + 1 < SUM_VECTORS; i++)
        sum->parts[i] = sum->parts[i + 1];
    sum->parts[SUM_VECTORS - 1] = added;
}

/* Adds the parts that lie half of them apart, again and again. Whose turn it is does not matter. */
INLINE float row_sum_total(row_sum sum)
{
    UNROLLED
    for (int half = SUM_VECTORS / 2; half > 0; half /= 2) {
        UNROLLED
        for (int i = 0; i < half; i++)
            sum.parts[i] += sum.parts[i + half];
    }
    vector value = sum.parts[0];
    UNROLLED
    for (int lanes = LANES; lanes > 1; lanes /= 2)
        value = __builtin_shufflevector(value, value, ZIP_LOW) +
                __builtin_shufflevector(value, value, ZIP_HIGH);
    return value[0];
}

INLINE float lane_largest(vector value)
{
    UNROLLED
    for (int lanes = LANES; lanes > 1; lanes /= 2)
        value = larger(__builtin_shufflevector(value, value, ZIP_LOW),
                       __builtin_shufflevector(value, value, ZIP_HIGH));
    return value[0];
}

INLINE void transpose(vector rows[LANES])
{
    UNROLLED
    for (int lanes = LANES; lanes > 1; lanes /= 2) {
        vector zipped[LANES];
        UNROLLED
        for (int64_t i = 0; i < LANES / 2; i++) {
            zipped[2 * i] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], ZIP_LOW);
            zipped[2 * i + 1] = __builtin_shufflevector(rows[i], rows[i + LANES / 2], ZIP_HIGH);
        }
        UNROLLED
        for (int i = 0; i < LANES; i++)
            rows[i] = zipped[i];
    }
}

/*
 * 2^x for x up to 127, within two units in the last place. NaN stays NaN. From -63 down it is 0, so
 * that its products with gradients are not subnormal. The series is 2^64 times too large for that:
 * the other factor's exponent then runs out by itself.
 */
INLINE vector power_of_two(vector x)
{
    const float rounder = 0x1.8p23f + 63; /* adding it leaves round(x) + 63 in the low bits */
    x = larger(splat(-63), x);
    vector rounded = x + rounder;
    vector fraction = x - (rounded - rounder);
    vector series = splat(0x1p64f * 1.5403530e-4f); /* (ln 2)^n / n! */
    series = fused(series, fraction, splat(0x1p64f * 1.3333558e-3f));
    series = fused(series, fraction, splat(0x1p64f * 9.6181291e-3f));
    series = fused(series, fraction, splat(0x1p64f * 5.5504109e-2f));
    series = fused(series, fraction, splat(0x1p64f * 2.4022651e-1f));
    series = fused(series, fraction, splat(0x1p64f * 6.9314718e-1f));
    series = fused(series, fraction, splat(0x1p64f));
    return series * (vector)((words)rounded << 23);
}

/* An average that only decays would end on a subnormal number, and stay there. */
INLINE vector flush_subnormal(vector value)
{
    return choose(((words)value & 0x7f800000) == 0, splat(0), value);
}

INLINE vector widen(halves narrow, mu_dtype dtype)
{
#if defined(__AVX512F__)
    return dtype == MU_BF16 ? (vector)((words)_mm512_cvtepu16_epi32((__m256i)narrow) << 16)
                            : _mm512_cvtph_ps((__m256i)narrow);
#elif defined(__AVX2__)
    return dtype == MU_BF16 ? (vector)((words)_mm256_cvtepu16_epi32((__m128i)narrow) << 16)
                            : _mm256_cvtph_ps((__m128i)narrow);
#else
    if (dtype == MU_BF16)
        return (vector)(__builtin_convertvector(narrow, words) << 16);
    vector wide;
    for (int lane = 0; lane < LANES; lane++)
        wide[lane] = mu_fp16_widen(narrow[lane]);
    return wide;
#endif
}

INLINE halves narrow(vector wide, mu_dtype dtype)
{
#if defined(__AVX512BF16__)
    if (dtype == MU_BF16) /* this alone makes zeros of subnormal numbers */
        return (halves)_mm512_cvtneps_pbh(wide);
#endif
    if (dtype == MU_BF16) {
        words bits = (words)wide;
        vector rounded = (vector)(bits + 0x7fff + (bits >> 16 & 1));
        /* NOLINTNEXTLINE(misc-redundant-expression): true for NaN */
        words kept = (words)choose(wide != wide, (vector)(bits | 0x400000), rounded);
#if defined(__AVX512F__)
        return (halves)_mm512_cvtepi32_epi16((__m512i)(kept >> 16));
#else
        return __builtin_convertvector(kept >> 16, halves);
#endif
    }
#if defined(__AVX512F__)
    return (halves)_mm512_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
    return (halves)_mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT);
#else
    halves result;
    for (int lane = 0; lane < LANES; lane++)
        result[lane] = mu_fp16_narrow(wide[lane]);
    return result;
#endif
}

INLINE vector round_through(vector value, mu_dtype dtype)
{
    return dtype == MU_FP32 ? value : widen(narrow(value, dtype), dtype);
}

INLINE vector load_whole(mu_buffer from, int64_t at)
{
    if (from.dtype == MU_FP32) {
        vector value;
        memcpy(&value, (const float *)from.data + at, sizeof value);
        return value;
    }
    halves value;
    memcpy(&value, (const uint16_t *)from.data + at, sizeof value);
    return widen(value, from.dtype);
}

INLINE void store_whole(mu_buffer to, int64_t at, vector value)
{
    if (to.dtype == MU_FP32) {
        memcpy((float *)to.data + at, &value, sizeof value);
    } else {
        halves narrowed = narrow(value, to.dtype);
        memcpy((uint16_t *)to.data + at, &narrowed, sizeof narrowed);
    }
}

/* Tails are rare, and kept out of the loops' way. */
OUT_OF_LINE vector load_tail(mu_buffer from, int64_t n)
{
    vector padded = {0};
    memcpy(&padded, from.data, (size_t)(n * mu_dtype_size(from.dtype)));
    return load_whole((mu_buffer){&padded, from.dtype}, 0);
}

OUT_OF_LINE void store_tail(mu_buffer to, int64_t n, vector value)
{
    vector padded;
    store_whole((mu_buffer){&padded, to.dtype}, 0, value);
    memcpy(to.data, &padded, (size_t)(n * mu_dtype_size(to.dtype)));
}

/* `n` elements, and zeros in the other lanes. */
INLINE vector load(mu_buffer from, int64_t at, int64_t n)
{
    return __builtin_expect(n == LANES, 1) ? load_whole(from, at)
                                           : load_tail(mu_buffer_at(from, at), n);
}

INLINE void store(mu_buffer to, int64_t at, int64_t n, vector value)
{
    if (__builtin_expect(n == LANES, 1))
        store_whole(to, at, value);
    else
        store_tail(mu_buffer_at(to, at), n, value);
}

/* `at` may lie beyond the buffer. */
INLINE void prefetch(mu_buffer from, int64_t at)
{
    __builtin_prefetch(mu_buffer_at(from, at).data);
}

INLINE mu_buffer floats(float *data)
{
    return (mu_buffer){data, MU_FP32};
}

/* Copies `count` elements between any two dtypes. */
INLINE void copy_row(mu_buffer to, mu_buffer from, int64_t count)
{
    EACH_VECTOR (at, n, count)
        store(to, at, n, load(from, at, n));
}
