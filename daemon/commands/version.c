#include "daemon/commands/version.h"

#include "cli/print.h"
#include "comm/mpi.h"
#include "daemon/process/build.h"
#include "device/cpu/cpu.h"
#include "device/cuda/load.h"
#include "restore/arithmetic.h"

#include <jansson.h>
#include <uv.h>
#include <xxhash.h>

static void print_cpu(void)
{
    mu_error error = {0};
    const char *set = mu_cpu_chosen_set(&error);
    mu_text library = mu_cpu_library();
    if (set)
        mu_print_line(stdout, "cpu:       %s%s%s", set, library.text[0] ? ", " : "", library.text);
    else
        mu_print_line(stdout, "cpu:       not available: %s", error.text);
}

static void print_cuda(void)
{
    mu_cuda_library cuda = mu_cuda_find();
    mu_text gpus = mu_text_of("%d GPU%s", cuda.count, mu_text_plural(cuda.count));
    if (!cuda.module) {
        mu_print_line(stdout, "cuda:      not available: %s", cuda.lack.text);
        return;
    }
    mu_print_line(stdout, "cuda:      built with %s; %s", cuda.module->libraries().text,
                  cuda.count ? gpus.text : cuda.lack.text);
    mu_print_line(stdout, "module:    %s", cuda.module->identity);
}

void mu_version_print(void)
{
    unsigned xxhash = XXH_versionNumber();
    printf("muond %s\n", mu_build_name().text);
    printf("bits:      arithmetic version %d\n", MU_ARITHMETIC_VERSION);
    print_cpu();
    print_cuda();
    mu_print_line(stdout, "mpi:       %s", mu_mpi_library().text);
    printf("libraries: libuv %s, Jansson %s, xxHash %u.%u.%u\n", uv_version_string(),
           jansson_version_str(), xxhash / 10000, xxhash / 100 % 100, xxhash % 100);
}
