/*
 * A rank's memory is planned and allocated once. Each module has one function that takes its
 * buffers from an mu_memory. That function is called twice: first to count, which is all that
 * --check needs, and again after mu_memory_allocate, to receive addresses. So the plan cannot
 * differ from what is allocated.
 *
 * A step goes through phases that never overlap on the device, such as the loss and the update. The
 * workspaces that are taken for a phase share their memory with those of all other phases.
 */
#pragma once

#include "device/device.h"

typedef enum {
    MU_MEMORY_WEIGHTS,
    MU_MEMORY_MASTER,
    MU_MEMORY_GRADIENTS,
    MU_MEMORY_OPTIMIZER,
    MU_MEMORY_ACTIVATIONS,
    MU_MEMORY_WORKSPACE,
    MU_MEMORY_HOST, /* from here on, the host can read it */
    MU_MEMORY_SNAPSHOT,
    MU_MEMORY_KINDS
} mu_memory_kind;

/* Starts with only `device` set. */
typedef struct {
    mu_device *device;
    int64_t taken[MU_MEMORY_KINDS];
    int64_t sizes[MU_MEMORY_KINDS];
    char *blocks[MU_MEMORY_KINDS];
    struct {
        bool is_open;
        int64_t taken, largest; /* the largest is part of what is taken of the workspace */
    } phase;
} mu_memory;

const char *mu_memory_kind_name(mu_memory_kind kind);

/* While counting, these return no address. */
void *mu_memory_take_bytes(mu_memory *memory, mu_memory_kind kind, int64_t bytes);
mu_buffer mu_memory_take(mu_memory *memory, mu_memory_kind kind, mu_dtype dtype, int64_t count);

/* A workspace that is taken between these holds anything when its phase begins. */
void mu_memory_begin_phase(mu_memory *memory);
void mu_memory_end_phase(mu_memory *memory);

bool mu_memory_allocate(mu_memory *memory, mu_error *error);
void mu_memory_release(mu_memory *memory);
