/* What a kernel and its launch need of the simulator. */
#pragma once

#include <cuda_runtime_api.h>
#include <stdint.h>

typedef struct {
    void (*run)(const void *call); /* one thread */
    const void *address;           /* of the kernel, for reports */
    dim3 grid, block;
    size_t call_size;
} sim_kernel;

/* `call` is the kernel with its arguments; it is copied. */
cudaError_t sim_launch(sim_kernel kernel, const void *call, size_t shared_bytes,
                       cudaStream_t stream);

/* `line` tells one barrier, shuffle or ballot of the source from another. */
void sim_barrier(int line);

/* The value of the lane whose number is ours xor `distance`, or a bit for each non-zero value. */
enum { SIM_BALLOT = -1 };
uint64_t sim_warp_call(int line, unsigned mask, int distance, uint64_t value);
