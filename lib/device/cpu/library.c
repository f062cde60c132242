#include "device/cpu/library.h"

#include "base/common.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

/* The part of oneDNN's interface that we use, which is the same in versions 2 and 3. */
enum { DNNL_SUCCESS = 0, DNNL_RUNTIME_SEQ = 1, DNNL_RUNTIME_OMP = 2, DNNL_ISA_AMX = 0x3e7 };

typedef struct {
    int major, minor, patch;
    const char *hash;
    unsigned cpu_runtime;
} dnnl_version;

typedef int dnnl_gemm(char a_form, char b_form, int64_t m, int64_t n, int64_t k, float alpha,
                      const void *a, int64_t a_stride, const void *b, int64_t b_stride, float beta,
                      float *out, int64_t out_stride);

typedef struct {
    const dnnl_version *(*version)(void);
    int (*effective_isa)(void);
    dnnl_gemm *fp32_gemm, *bf16_gemm;
    int (*get_threads)(void); /* OpenMP's, or NULL if the library has no threads */
    void (*set_threads)(int threads);
} functions;

static functions dnnl; /* all NULL until the library is loaded */

#define FIND(function, handle, name) ((*(void **)&(function) = dlsym(handle, name)) != NULL)

static bool find_openmp(functions *found, void *handle)
{
    return FIND(found->get_threads, handle, "omp_get_max_threads") &&
           FIND(found->set_threads, handle, "omp_set_num_threads");
}

/* A build with other threads than OpenMP's, such as TBB's, cannot be kept on the calling thread. */
static bool find_functions(functions *found, void *handle)
{
    if (!FIND(found->version, handle, "dnnl_version") ||
        !FIND(found->effective_isa, handle, "dnnl_get_effective_cpu_isa") ||
        !FIND(found->fp32_gemm, handle, "dnnl_sgemm") ||
        !FIND(found->bf16_gemm, handle, "dnnl_gemm_bf16bf16f32"))
        return false;
    /* The library is bound to the process's own OpenMP if there is one, such as PyTorch's. */
    if (found->version()->cpu_runtime == DNNL_RUNTIME_OMP)
        return find_openmp(found, RTLD_DEFAULT) || find_openmp(found, handle);
    return found->version()->cpu_runtime == DNNL_RUNTIME_SEQ;
}

static void load(void)
{
    static const char *const names[] = {"libdnnl.so.3", "libdnnl.so.2"};
    for (int i = 0; i < MU_COUNT(names) && !dnnl.version; i++) {
        functions found = {0};
        void *handle = dlopen(names[i], RTLD_NOW | RTLD_LOCAL);
        if (handle && find_functions(&found, handle))
            dnnl = found;
    }
}

bool mu_library_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return dnnl.version != NULL;
}

bool mu_library_processor_has_amx(void)
{
#if defined(__x86_64__)
    enum { FEATURES = 7, AMX_BF16 = 1 << 22 };
    unsigned unused, edx;
    return __get_cpuid_count(FEATURES, 0, &unused, &unused, &unused, &edx) && (edx & AMX_BF16);
#else
    return false;
#endif
}

/* The library has the last word, since Linux may refuse a process the use of AMX. */
bool mu_library_uses_amx(void)
{
    return mu_library_processor_has_amx() && mu_library_load() &&
           (dnnl.effective_isa() & DNNL_ISA_AMX) == DNNL_ISA_AMX;
}

mu_text mu_library_kind(void)
{
    const dnnl_version *version = dnnl.version();
    return mu_text_of("oneDNN %d.%d.%d%s", version->major, version->minor, version->patch,
                      mu_library_uses_amx() ? " amx" : "");
}

static bool matmul(const mu_tile_matmul *p)
{
    dnnl_gemm *gemm = p->a.buffer.dtype == MU_BF16 ? dnnl.bf16_gemm : dnnl.fp32_gemm;
    return gemm(p->a.transposed ? 'T' : 'N', p->b.transposed ? 'T' : 'N', p->m, p->n, p->k,
                p->alpha, p->a.buffer.data, p->a.stride, p->b.buffer.data, p->b.stride, p->beta,
                p->out.buffer.data, p->out.stride) == DNNL_SUCCESS;
}

static bool matmul_on_this_thread(const mu_tile_matmul *call)
{
    if (!dnnl.set_threads)
        return matmul(call);
    int threads = dnnl.get_threads(); /* PyTorch, in the same process, has the same setting */
    dnnl.set_threads(1);
    bool ok = matmul(call);
    dnnl.set_threads(threads);
    return ok;
}

/*
 * Some of oneDNN's kernels point the stack pointer at the start of a block from malloc. A signal's
 * frame would overwrite whatever lies before that block, so signals wait for the matmul.
 */
bool mu_library_matmul(const mu_tile_matmul *call)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &before);
    bool ok = matmul_on_this_thread(call);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return ok;
}
