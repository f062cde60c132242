/*
 * The state of the CPU back end, and the parallel loop that its kernels are launched with. A loop
 * is cut into ranges by its size alone, so the number of threads cannot change a result.
 */
#pragma once

#include "base/common.h"
#include "base/pool.h"
#include "device/cpu/packed_weights.h"
#include "device/device.h"

#include <stdatomic.h>

enum {
    MU_CPU_GRAIN = 16384,         /* elements that are worth a task of their own */
    MU_CPU_SCRATCH = 1024 * 1024, /* floats per thread, for copies of a matmul's blocks */
};

typedef struct mu_cpu mu_cpu;
struct mu_cpu {
    mu_device device;
    mu_device_ops ops;
    int threads;
    bool uses_library; /* for bf16 matmuls */
    mu_pool *pool;     /* NULL in the view that a for_each job gets, which stays on its thread */
    int thread;        /* of such a view */
    float *scratch;    /* [threads, MU_CPU_SCRATCH] */
    mu_packed_weights *packed_weights; /* NULL in a view */
    mu_cpu *root;                      /* the device that a view is of, or itself */
    atomic_bool matmul_failed;
};

typedef void mu_cpu_kernel(const void *arguments, mu_range range, int thread);

/* Cuts [0, total) into ranges of `grain`, and calls the kernel for each. */
void mu_cpu_launch(mu_device *device, int64_t total, int64_t grain, mu_cpu_kernel *kernel,
                   const void *arguments);

/* The grain for a kernel over rows of `width`. */
static inline int64_t mu_cpu_row_grain(int64_t width)
{
    return mu_max(1, MU_CPU_GRAIN / width);
}

/* out[m, n] = alpha a[m, k] b[k, n] + beta out, on the calling thread. `out` is fp32. */
typedef struct {
    int64_t m, n, k;
    mu_matrix a, b, out;
    float alpha, beta;
} mu_tile_matmul;

/* Each kernel file fills in its part of the table, under a name that carries the instruction set.
 */
#define MU_CPU_MODEL_PARTS(X, set) X(matmul, set) X(layers, set) X(rmsnorm, set) X(attention, set)
#define MU_CPU_STATE_PARTS(X, set) X(elementwise, set) X(optimizer, set)
#define MU_CPU_PARTS(X, set) MU_CPU_MODEL_PARTS(X, set) MU_CPU_STATE_PARTS(X, set)
#define MU_CPU_DECLARE(part, set) void mu_cpu_install_##part##_##set(mu_device_ops *ops);
#define MU_CPU_NAME(part, set) mu_cpu_install_##part##_##set
#define MU_CPU_EXPAND(part, set) MU_CPU_NAME(part, set)
#define MU_CPU_INSTALL(part) MU_CPU_EXPAND(part, MU_CPU_SET)

MU_CPU_PARTS(MU_CPU_DECLARE, generic)
MU_CPU_PARTS(MU_CPU_DECLARE, avx2)
MU_CPU_PARTS(MU_CPU_DECLARE, avx512)
MU_CPU_MODEL_PARTS(MU_CPU_DECLARE, avx512_bf16)

/* These are the same in every instruction set. */
void mu_cpu_install_digest(mu_device_ops *ops);
