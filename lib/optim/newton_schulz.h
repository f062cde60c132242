/* Newton-Schulz iteration, which brings the singular values of a matrix close to 1. */
#pragma once

#include "optim/algorithm.h"

enum { MU_MAX_NS_STEPS = 32 };

typedef enum { MU_NS_STANDARD, MU_NS_GRAM } mu_ns_method;
typedef enum { MU_ADJUST_ORIGINAL, MU_ADJUST_MATCH_RMS, MU_ADJUST_SPECTRAL } mu_adjust_lr;

typedef struct {
    int64_t steps;
    double coefficients[MU_MAX_NS_STEPS][3]; /* a, b and c of each iteration */
    mu_ns_method method;
    double eps; /* the smallest norm that the matrix is divided by */
    mu_adjust_lr adjust_lr;
} mu_ns_settings;

typedef struct {
    mu_buffer x, spare_x;       /* [rows, columns] */
    mu_buffer r, z, q, spare_q; /* [side, side], for the shorter side */
    double *squares;            /* [rows] */
} mu_ns_workspace;

/* The dtype to iterate in: 16 bits only in a 16-bit run, and only where that is faster. */
mu_dtype mu_ns_dtype(const mu_device *device, mu_dtype run_dtype);

mu_ns_workspace mu_ns_take_memory(mu_memory *memory, mu_dtype dtype, mu_block_extent extent);

/* The floating-point operations for one fp32 matrix, with one triangle of each symmetric matmul. */
double mu_ns_cost(const mu_ns_settings *settings, int64_t rows, int64_t columns);

/* What `adjust_lr` multiplies the orthogonalised form by. */
double mu_ns_scale(const mu_ns_settings *settings, int64_t rows, int64_t columns);

/* Replaces the fp32 `matrix` with its orthogonalised form, times the scale of `adjust_lr`. */
void mu_newton_schulz(mu_device *device, const mu_ns_settings *settings, mu_buffer matrix,
                      int64_t rows, int64_t columns, mu_ns_workspace work);

/* Fills the `residuals` of a block whose values mu_newton_schulz has just replaced. */
void mu_ns_residuals(const mu_block_update *block, const mu_ns_settings *settings,
                     mu_ns_workspace work);
