/*
 * Stands in for the compiler's header, so that the kernels for AVX-512 run on a processor with only
 * AVX2. It has the intrinsics that they use, and the compiler lowers their other vector code.
 */
#pragma once

#include <stdint.h>

typedef float __m512 __attribute__((vector_size(64), may_alias));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __mmask16;
typedef uint32_t __mmask32;

enum { _MM_FROUND_TO_NEAREST_INT };

__m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c);
__m512 _mm512_max_ps(__m512 a, __m512 b);
__m512 _mm512_sqrt_ps(__m512 a);

__m512i _mm512_cvtepu16_epi32(__m256i a);
__m256i _mm512_cvtepi32_epi16(__m512i a);
__m512 _mm512_cvtph_ps(__m256i a);
__m256i _mm512_cvtps_ph(__m512 a, int rounding);

__m256i _mm256_maskz_loadu_epi16(__mmask16 present, const void *from);
__m512i _mm512_maskz_loadu_epi16(__mmask32 present, const void *from);

/* AVX-512 BF16 */
__m256i _mm512_cvtneps_pbh(__m512 a);
__m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low);
__m512 _mm512_dpbf16_ps(__m512 sums, __m512bh a, __m512bh b);
