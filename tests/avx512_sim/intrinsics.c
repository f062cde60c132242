/*
 * The instructions as Intel's manual defines them, a lane at a time. Only the payloads of NaNs may
 * differ. The golden digests come from a real processor, so they check this file too.
 */
#include "immintrin.h"

#include "base/dtype.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { LANES = 16 };

#define EACH_LANE(i) for (int64_t i = 0; (i) < LANES; (i)++)

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c)
{
    EACH_LANE (i)
        c[i] = fmaf(a[i], b[i], c[i]);
    return c;
}

__m512 _mm512_max_ps(__m512 a, __m512 b)
{
    EACH_LANE (i)
        a[i] = a[i] > b[i] ? a[i] : b[i];
    return a;
}

__m512 _mm512_sqrt_ps(__m512 a)
{
    EACH_LANE (i)
        a[i] = sqrtf(a[i]);
    return a;
}

__m512i _mm512_cvtepu16_epi32(__m256i a)
{
    return __builtin_convertvector(a, __m512i);
}

__m256i _mm512_cvtepi32_epi16(__m512i a)
{
    return __builtin_convertvector(a, __m256i);
}

__m512 _mm512_cvtph_ps(__m256i a)
{
    __m512 wide;
    EACH_LANE (i)
        wide[i] = mu_fp16_widen(a[i]);
    return wide;
}

__m256i _mm512_cvtps_ph(__m512 a, int rounding)
{
    __m256i narrow;
    EACH_LANE (i)
        narrow[i] = mu_fp16_narrow(a[i]);
    return narrow;
}

/* It reads nothing that the mask leaves out, so the sanitizer sees what a processor would touch. */
static void load_masked(void *to, uint32_t present, const void *from)
{
    for (size_t at = 0; present; present >>= 1, at += sizeof(uint16_t)) {
        if (present & 1)
            memcpy((char *)to + at, (const char *)from + at, sizeof(uint16_t));
    }
}

__m256i _mm256_maskz_loadu_epi16(__mmask16 present, const void *from)
{
    __m256i loaded = {0};
    load_masked(&loaded, present, from);
    return loaded;
}

__m512i _mm512_maskz_loadu_epi16(__mmask32 present, const void *from)
{
    __m512i loaded = {0};
    load_masked(&loaded, present, from);
    return loaded;
}

/* The bf16 instructions take a subnormal operand as zero, and give zero for a subnormal result. */
static __m512 flushed(__m512 a)
{
    EACH_LANE (i)
        a[i] = fabsf(a[i]) < FLT_MIN ? copysignf(0, a[i]) : a[i];
    return a;
}

__m256i _mm512_cvtneps_pbh(__m512 a)
{
    __m256i narrow;
    a = flushed(a);
    EACH_LANE (i)
        narrow[i] = mu_bf16_narrow(a[i]);
    return narrow;
}

__m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low)
{
    union {
        __m256i halves[2];
        __m512bh whole;
    } both = {{_mm512_cvtneps_pbh(low), _mm512_cvtneps_pbh(high)}};
    return both.whole;
}

/* Each lane adds the product of the upper halves and then that of the lower. Both sums round. */
__m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b)
{
    for (int shift = 0; shift <= 16; shift += 16) {
        __m512 x = (__m512)((__m512i)a << shift & 0xffff0000);
        __m512 y = (__m512)((__m512i)b << shift & 0xffff0000);
        sums = _mm512_fmadd_ps(flushed(x), flushed(y), flushed(sums));
    }
    return flushed(sums);
}
