#include "device/memory.h"

#include "base/common.h"

#include <assert.h>

/* Beyond any machine, and low enough that the kinds add up without overflow. */
#define MAX_BYTES ((int64_t)1 << 59)

const char *mu_memory_kind_name(mu_memory_kind kind)
{
    static const char *const names[MU_MEMORY_KINDS] = {
        [MU_MEMORY_WEIGHTS] = "weights",         [MU_MEMORY_MASTER] = "master weights",
        [MU_MEMORY_GRADIENTS] = "gradients",     [MU_MEMORY_OPTIMIZER] = "optimizer state",
        [MU_MEMORY_ACTIVATIONS] = "activations", [MU_MEMORY_WORKSPACE] = "workspace",
        [MU_MEMORY_HOST] = "host buffers",       [MU_MEMORY_SNAPSHOT] = "snapshot",
    };
    return names[kind];
}

static void add_bytes(int64_t *total, int64_t bytes)
{
    *total = mu_min(*total + bytes, MAX_BYTES);
}

/* These return an offset. A block fills from its start, and each phase fills it from its end. */

static int64_t take_for_good(mu_memory *memory, mu_memory_kind kind, int64_t bytes)
{
    int64_t shared = kind == MU_MEMORY_WORKSPACE ? memory->phase.largest : 0;
    int64_t offset = memory->taken[kind] - shared;
    add_bytes(&memory->taken[kind], bytes);
    return offset;
}

static int64_t take_for_phase(mu_memory *memory, int64_t bytes)
{
    add_bytes(&memory->phase.taken, bytes);
    int64_t growth = mu_max(memory->phase.taken - memory->phase.largest, 0);
    memory->phase.largest += growth;
    add_bytes(&memory->taken[MU_MEMORY_WORKSPACE], growth);
    return memory->sizes[MU_MEMORY_WORKSPACE] - memory->phase.taken;
}

void *mu_memory_take_bytes(mu_memory *memory, mu_memory_kind kind, int64_t bytes)
{
    bytes = mu_round_up(mu_min(bytes, MAX_BYTES), MU_DEVICE_ALIGNMENT);
    int64_t offset = kind == MU_MEMORY_WORKSPACE && memory->phase.is_open
                         ? take_for_phase(memory, bytes)
                         : take_for_good(memory, kind, bytes);
    if (!memory->blocks[kind])
        return NULL;
    assert(memory->taken[kind] <= memory->sizes[kind]);
    return memory->blocks[kind] + offset;
}

mu_buffer mu_memory_take(mu_memory *memory, mu_memory_kind kind, mu_dtype dtype, int64_t count)
{
    int64_t bytes = mu_min(count, MAX_BYTES) * mu_dtype_size(dtype);
    return (mu_buffer){mu_memory_take_bytes(memory, kind, bytes), dtype};
}

void mu_memory_begin_phase(mu_memory *memory)
{
    assert(!memory->phase.is_open);
    memory->phase.is_open = true;
    memory->phase.taken = 0;
}

void mu_memory_end_phase(mu_memory *memory)
{
    memory->phase.is_open = false;
}

bool mu_memory_allocate(mu_memory *memory, mu_error *error)
{
    mu_device *device = memory->device;
    memory->phase.largest = 0;
    for (mu_memory_kind kind = 0; kind < MU_MEMORY_KINDS; kind++) {
        /* Never empty, so that a rank without rows still gets buffers that are present. */
        memory->sizes[kind] = mu_max(memory->taken[kind], MU_DEVICE_ALIGNMENT);
        memory->taken[kind] = 0;
        memory->blocks[kind] =
            device->ops->allocate(device, memory->sizes[kind], kind >= MU_MEMORY_HOST, error);
        if (!memory->blocks[kind])
            return mu_fail_within(error, "no memory for the %s", mu_memory_kind_name(kind));
    }
    return true;
}

void mu_memory_release(mu_memory *memory)
{
    mu_device *device = memory->device;
    for (mu_memory_kind kind = 0; kind < MU_MEMORY_KINDS; kind++) {
        if (memory->blocks[kind])
            device->ops->release(device, memory->blocks[kind], memory->sizes[kind],
                                 kind >= MU_MEMORY_HOST);
    }
    *memory = (mu_memory){.device = device};
}
