/*
 * Wraps oneDNN, which computes bf16 matmuls on processors with AMX. The library is optional: the
 * build does not need it, and it is loaded only on such a processor. It picks its own kernels, and
 * is only ever asked to work on the calling thread.
 */
#pragma once

#include "device/cpu/backend.h"

bool mu_library_processor_has_amx(void);

/* Whether the processor has AMX, and the library is installed and uses it. It is then loaded. */
bool mu_library_uses_amx(void);

/* Loads version 3 or 2, on any processor. The functions below need this to have succeeded. */
bool mu_library_load(void);

/* What decides its bits: "oneDNN 2.6.3 amx". */
mu_text mu_library_kind(void);

/* `a` and `b` are both fp32, or both bf16, which needs AVX-512. */
bool mu_library_matmul(const mu_tile_matmul *call);
