/* Writes a safetensors file with checksums, a MiB at a time. */
#pragma once

#include "base/fs.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/tensor.h"

/*
 * Returns the host's view of some elements of tensor `index`, in the dtype of its buffer, valid
 * until the next call; or NULL. It is asked in order, for at most a MiB of stored bytes.
 */
typedef const void *mu_tensor_source(void *context, int index, mu_range elements, mu_error *error);

typedef struct {
    int64_t size;
    mu_hash header_hash;
} mu_written;

/*
 * Writes the held rows of each tensor, and makes the bytes durable. Tensors that are stored in 16
 * bits come last, which keeps all aligned. A value that is not finite fails with MU_DIVERGED.
 */
bool mu_tensors_write(const mu_fs *fs, const char *path, const mu_tensors *tensors,
                      mu_tensor_source *source, void *context, mu_written *written,
                      mu_error *error);
