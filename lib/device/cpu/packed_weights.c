#include "device/cpu/packed_weights.h"

#include <sys/mman.h>

static bool holds(const mu_packed_matrix *packed, const mu_matmul *call)
{
    mu_matrix kept = packed->matrix, b = call->b;
    return kept.buffer.data == b.buffer.data && kept.buffer.dtype == b.buffer.dtype &&
           kept.stride == b.stride && kept.transposed == b.transposed && packed->k == call->k &&
           packed->n == call->n;
}

mu_packed_matrix *mu_packed_weights_find(mu_packed_weights *weights, const mu_matmul *call,
                                         int64_t bytes)
{
    if (!call->b_version || weights->overflowed)
        return NULL;
    for (int i = 0; i < weights->count; i++) {
        if (holds(&weights->matrices[i], call))
            return &weights->matrices[i];
    }
    if (weights->count == MU_PACKED_MATRICES || weights->used + bytes > MU_PACKED_BYTES) {
        weights->overflowed = true;
        madvise(weights->memory, MU_PACKED_BYTES, MADV_DONTNEED);
        return NULL;
    }
    mu_packed_matrix *added = &weights->matrices[weights->count++];
    *added = (mu_packed_matrix){.matrix = call->b,
                                .k = call->k,
                                .n = call->n,
                                .panels = (float *)(weights->memory + weights->used)};
    weights->used += mu_round_up(bytes, MU_DEVICE_ALIGNMENT);
    return added;
}
