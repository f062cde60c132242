/* Newton-Schulz iteration, which brings the singular values of a matrix close to 1. */
#pragma once

#include "device/memory.h"
#include "optim/group.h"

/* The largest sizes among the matrices that one workspace serves. Starts as all zeros. */
typedef struct {
    int64_t elements, rows, side;
} mu_ns_extent;

typedef struct {
    mu_buffer x, spare_x;       /* [rows, columns] */
    mu_buffer r, z, q, spare_q; /* [side, side], for the shorter side */
    double *squares;            /* [rows] */
} mu_ns_workspace;

void mu_ns_extent_include(mu_ns_extent *extent, int64_t rows, int64_t columns);
mu_ns_workspace mu_ns_take_memory(mu_memory *memory, mu_dtype dtype, mu_ns_extent extent);

/* The floating-point operations for one matrix, with one triangle of each symmetric product. */
double mu_ns_cost(const mu_group *group, int64_t rows, int64_t columns);

/* Replaces the fp32 `matrix` with its orthogonalised form, times the scale of `adjust_lr`. */
void mu_newton_schulz(mu_device *device, const mu_group *group, mu_buffer matrix, int64_t rows,
                      int64_t columns, mu_ns_workspace work);
