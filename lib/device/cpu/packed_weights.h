/*
 * Keeps the weights as the matmuls pack them, so that each matrix is packed once per step for the
 * forward pass and once for the backward pass, and not by every thread in every micro-batch.
 *
 * That pays only while the copies stay in the last-level cache. From memory, a packed copy comes no
 * faster than the weights do. So once a model turns out not to fit, nothing more is kept, and the
 * memory goes back to the system.
 */
#pragma once

#include "device/device.h"

enum { MU_PACKED_BYTES = 32 * MU_MIB, MU_PACKED_MATRICES = 1024 };

typedef struct {
    mu_matrix matrix;
    int64_t k, n;
    uint64_t version; /* that `panels` were packed from, or 0; the caller sets it */
    float *panels;
} mu_packed_matrix;

/* It is mapped, zeroed, so its pages cost nothing until they are used. */
typedef struct {
    char memory[MU_PACKED_BYTES];
    int64_t used;
    bool overflowed;
    int count;
    mu_packed_matrix matrices[MU_PACKED_MATRICES];
} mu_packed_weights;

/* The place for the call's `b`, which takes `bytes` when it is packed. NULL if it has none. */
mu_packed_matrix *mu_packed_weights_find(mu_packed_weights *weights, const mu_matmul *call,
                                         int64_t bytes);
