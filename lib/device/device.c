#include "device/device.h"

#include "device/cpu/cpu.h"
#include "device/cuda/load.h"

#include <stdlib.h>
#include <string.h>

static mu_device *open_gpu(const mu_cuda_library *cuda, const char *name, int place, int count,
                           mu_error *error)
{
    const char *number = strchr(name, ':');
    int index = number ? (int)strtol(number + 1, NULL, 10) : place % count;
    if (index >= count) {
        mu_error_set(error, MU_CONFIG, "device is \"%s\", but this process sees %d GPU%s", name,
                     count, mu_text_plural(count));
        return NULL;
    }
    mu_device *device = cuda->module->open(index, error);
    if (device)
        device->kind = mu_text_of("%s, module %08x", device->kind.text, cuda->hash);
    return device;
}

mu_device *mu_device_open(const char *name, int place, int threads, mu_error *error)
{
    if (strcmp(name, "cpu") == 0)
        return mu_cpu_open(NULL, threads, error);
    mu_cuda_library cuda;
    mu_error lack;
    int count = mu_cuda_load(&cuda, &lack) ? cuda.module->count(&lack) : 0;
    if (count > 0)
        return open_gpu(&cuda, name, place, count, error);
    if (strcmp(name, "auto") != 0) {
        mu_error_set(error, MU_CONFIG, "device is \"%s\", but %s", name, lack.text);
        return NULL;
    }
    mu_device *cpu = mu_cpu_open(NULL, threads, error);
    if (cpu && cuda.expected)
        cpu->fallback = mu_text_of("%s", lack.text);
    return cpu;
}

void mu_device_close(mu_device *device)
{
    if (device)
        device->ops->close(device);
}
