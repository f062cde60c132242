/* The matrix library, oneDNN. It picks its own kernels for the processor. */
#pragma once

#include "device/device.h"

/* Its version and those kernels, which decide the bits: "oneDNN 2.6.3 avx512_bf16". */
mu_text mu_library_kind(void);

/* Whether the processor multiplies bf16, so that operands need no widening. */
bool mu_library_multiplies_bf16(void);

/* out[m, n] = alpha a[m, k] b[k, n] + beta out, on the calling thread. `out` is fp32. */
typedef struct {
    int64_t m, n, k;
    mu_matrix a, b, out;
    float alpha, beta;
} mu_library_product;

/* `a` and `b` are both fp32 or both bf16. */
bool mu_library_multiply(const mu_library_product *product);
