#include "device/device.h"

#include "device/cpu/cpu.h"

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
    if (strncmp(name, "cuda", 4) == 0) {
        mu_error_set(error, MU_CONFIG, "device is \"%s\", but this build has no CUDA back end",
                     name);
        return NULL;
    }
    return mu_cpu_open(NULL, threads, error);
}

void mu_device_close(mu_device *device)
{
    if (device)
        device->ops->close(device);
}
