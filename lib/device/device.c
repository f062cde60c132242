#include "device/device.h"

#include "device/cpu/cpu.h"
#include "device/cuda/module.h"

#include <stdlib.h>
#include <string.h>

bool mu_device_name_valid(const char *name)
{
    if (strncmp(name, "cuda:", 5) == 0) {
        size_t digits = strspn(name + 5, "0123456789");
        return digits >= 1 && digits <= 3 && !name[5 + digits];
    }
    return strcmp(name, "auto") == 0 || strcmp(name, "cpu") == 0 || strcmp(name, "cuda") == 0;
}

mu_device *mu_device_open(const char *name, int threads, mu_error *error)
{
    const int place = 0;
    if (strcmp(name, "cpu") == 0)
        return mu_cpu_open(NULL, threads, error);
    mu_error lack;
    const mu_cuda_module *cuda = mu_cuda_load(&lack);
    int count = cuda ? cuda->count(&lack) : 0;
    if (count == 0 && strcmp(name, "auto") == 0)
        return mu_cpu_open(NULL, threads, error);
    if (count == 0) {
        mu_error_set(error, MU_CONFIG, "device is \"%s\", but %s", name, lack.text);
        return NULL;
    }
    const char *number = strchr(name, ':');
    int index = number ? (int)strtol(number + 1, NULL, 10) : place % count;
    if (index < count)
        return cuda->open(index, error);
    mu_error_set(error, MU_CONFIG, "device is \"%s\", but this process sees %d GPU%s", name, count,
                 mu_text_plural(count));
    return NULL;
}

void mu_device_close(mu_device *device)
{
    if (device)
        device->ops->close(device);
}
