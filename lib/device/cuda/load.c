/* Finds and loads the module. This is the only file here that is linked into the program. */
#include "device/cuda/module.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

/* The build folder is laid out like an installation, so one relative path serves both. */
static bool find_module(char path[PATH_MAX], mu_error *error)
{
    static const char relative[] = "/../lib/muond/cuda.so";
    ssize_t length = readlink("/proc/self/exe", path, PATH_MAX - sizeof relative);
    char *slash = length > 0 ? memrchr(path, '/', (size_t)length) : NULL;
    if (!slash)
        return mu_fail_errno(error, MU_CONFIG, "this program's folder is unknown");
    memcpy(slash, relative, sizeof relative);
    if (access(path, F_OK) != 0)
        return mu_fail(error, MU_CONFIG,
                       "there is no CUDA module at %s; build muond with the CUDA toolkit and NCCL",
                       path);
    /* Asking the module would first load a gigabyte of libraries. */
    if (!dlopen("libcuda.so.1", RTLD_LAZY))
        return mu_fail(error, MU_CONFIG, "the NVIDIA driver is missing (%s)", dlerror());
    return true;
}

const mu_cuda_module *mu_cuda_load(mu_error *error)
{
    char found[PATH_MAX];
    const char *path = secure_getenv("MUOND_CUDA_MODULE");
    if (!path || !*path) {
        if (!find_module(found, error))
            return NULL;
        path = found;
    }
    void *library = dlopen(path, RTLD_NOW);
    const mu_cuda_module *module = library ? dlsym(library, "mu_cuda_entry") : NULL;
    if (!module) {
        mu_error_set(error, MU_CONFIG, "the CUDA module does not load: %s", dlerror());
        return NULL;
    }
    const mu_cuda_module own = {MU_CUDA_BUILD};
    if (strcmp(module->version, own.version) != 0 || module->interface_size != own.interface_size) {
        mu_error_set(error, MU_CONFIG, "%s belongs to another build of muond (%s)", path,
                     module->version);
        return NULL;
    }
    return module;
}
