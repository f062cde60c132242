/* Finds and loads the module. This is the only part of the back end that is in the program. */
#pragma once

#include "device/cuda/module.h"

typedef struct {
    const mu_cuda_module *module;
    uint32_t hash; /* of its file: other kernels may give other bits */
    bool expected; /* the driver is there, or MUOND_CUDA_MODULE is set; also after a failure */
} mu_cuda_library;

/* The module stays for the rest of the process's life. The error says what is missing. */
bool mu_cuda_load(mu_cuda_library *library, mu_error *error);
