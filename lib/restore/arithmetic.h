/*
 * What decides a run's bits, apart from its config and its data. Checkpoints record it, a restore
 * compares it to tell whether the bits will differ, and all ranks of a job must agree on it.
 *
 * It has two parts. The arithmetic is a version number, and whatever a run uses that the version
 * does not cover: a processor's own bf16 products, or a program's model. The class of the device is
 * one for all CPUs, and one for each kind of GPU, whose bits no test here can pin.
 */
#pragma once

#include "base/dtype.h"
#include "base/text.h"

/*
 * Raise this with any change that gives some run other bits, even through a new default that
 * checkpoints do not record. Only a change within the CUDA module is noticed without it. The
 * digests in tests/system/golden.json pin it, for runs on a CPU.
 */
enum { MU_ARITHMETIC_VERSION = 1 };

/* What the version does not cover. Each is NULL or empty if there is no such thing. */
typedef struct {
    const char *kernels, *bf16_products; /* as the device names them */
    const char *runtime;                 /* of a model that a program computes */
} mu_arithmetic;

/* Of a run in `dtype`: "version 1", or "version 1, bf16 products by avx512_bf16". */
mu_text mu_arithmetic_name(const mu_arithmetic *arithmetic, mu_dtype dtype);

/* "cpu" for any kind of CPU, and else the `kind` of device itself. */
const char *mu_device_class(const char *kind);

/* False if either is NULL. */
bool mu_same_device_class(const char *kind, const char *other);
