#include "daemon/version.h"

#include "checkpoint/safetensors.h"
#include "cli/print.h"
#include "comm/mpi.h"
#include "device/cpu/cpu.h"
#include "device/cuda/load.h"

#include <uv.h>
#include <xxhash.h>

mu_text mu_version_build(void)
{
    int64_t size;
    char *program = mu_file_read("/proc/self/exe", MU_GIB, &size, MU_IO, &(mu_error){0});
    mu_text build =
        mu_text_of("%s+%.8s", MUOND_VERSION, program ? mu_hash_of(program, size).text : "unknown");
    free(program);
    return build;
}

static void print_cuda(void)
{
    mu_cuda_library cuda;
    mu_error lack;
    if (!mu_cuda_load(&cuda, &lack)) {
        mu_print_line(stdout, "cuda:      not available: %s", lack.text);
        return;
    }
    int count = cuda.module->count(&lack);
    mu_print_line(stdout, "cuda:      built with %s; %s", cuda.module->libraries().text,
                  count ? mu_text_of("%d GPU%s", count, mu_text_plural(count)).text : lack.text);
}

void mu_version_print(void)
{
    unsigned xxhash = XXH_versionNumber();
    printf("muond %s\n", mu_version_build().text);
    printf("cpu:       %s, %s\n", mu_cpu_instruction_set(0), mu_cpu_library().text);
    print_cuda();
    mu_print_line(stdout, "mpi:       %s", mu_mpi_library().text);
    printf("libraries: libuv %s, Jansson %s, xxHash %u.%u.%u\n", uv_version_string(),
           jansson_version_str(), xxhash / 10000, xxhash / 100 % 100, xxhash % 100);
}
