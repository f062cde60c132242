#include "device/cuda/load.h"

#include "base/common.h"
#include "base/file.h"

#include <dlfcn.h>
#include <xxhash.h>

/* The build folder is laid out like an installation, so one relative path serves both. */
static bool find_module(mu_cuda_library *library, mu_path *path, mu_error *error)
{
    const char *named = secure_getenv("MUOND_CUDA_MODULE");
    if (named && *named) {
        *path = mu_path_canonical(named);
        return library->expected = true;
    }
    mu_path programs = mu_path_parent(mu_path_canonical("/proc/self/exe").text);
    *path = mu_path_from(mu_path_parent(programs.text).text, "lib/muond/cuda.so");
    /* Asking the module would first load a gigabyte of libraries. */
    library->expected = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!library->expected)
        return mu_fail(error, MU_CONFIG, "the NVIDIA driver is missing (%s)", dlerror());
    return true;
}

static bool hash_module(mu_cuda_library *library, const char *path, mu_error *error)
{
    int64_t size;
    char *bytes = mu_file_read(path, MU_GIB, &size, MU_CONFIG, error);
    if (!bytes)
        return false;
    library->hash = (uint32_t)XXH3_64bits(bytes, (size_t)size);
    free(bytes);
    return true;
}

bool mu_cuda_load(mu_cuda_library *library, mu_error *error)
{
    mu_path path;
    *library = (mu_cuda_library){0};
    if (!find_module(library, &path, error))
        return false;
    if (mu_path_missing(path.text))
        return mu_fail(error, MU_CONFIG,
                       "there is no CUDA module at %s; build muond with the CUDA toolkit and NCCL",
                       path.text);
    void *handle = dlopen(path.text, RTLD_NOW);
    const mu_cuda_module *module = handle ? dlsym(handle, "mu_cuda_entry") : NULL;
    if (!module)
        return mu_fail(error, MU_CONFIG, "the CUDA module does not load: %s", dlerror());
    const mu_cuda_module own = {MU_CUDA_BUILD};
    if (strcmp(module->version, own.version) != 0 || module->interface_size != own.interface_size)
        return mu_fail(error, MU_CONFIG, "%s belongs to another build of muond (%s)", path.text,
                       module->version);
    library->module = module;
    return hash_module(library, path.text, error);
}
