/*
 * Compares the CPU back end's own matmuls with those of matrix libraries, on one thread.
 *
 *     matrix_libraries [--quick] LIBRARY.so...
 *
 * The operands are fp32 and then bf16, and the result is fp32. Only oneDNN is tried in bf16. The
 * shapes are the MLP's of the workloads. As in training, no call finds its operands in a near
 * cache. The candidates take turns, and the median call counts. Each library is loaded at run time,
 * so the build depends on none of them.
 */
#include "base/common.h"
#include "device/cpu/cpu.h"

#include <dlfcn.h>
#include <stdio.h>

enum { MAX_CANDIDATES = 8, CALLS = 51, MATRIX = 1024 * 3072, PLACES = 7 };
enum { CBLAS_ROW_MAJOR = 101, CBLAS_PLAIN = 111, CBLAS_TRANSPOSED = 112 };

typedef struct {
    mu_device *device;
    int (*dnnl[MU_DTYPES])(char, char, int64_t, int64_t, int64_t, float, const void *, int64_t,
                           const void *, int64_t, float, float *, int64_t);
    void (*cblas)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                  float, float *, int);
} candidate;

typedef struct {
    const char *workload;
    char a, b; /* 'N', or 'T' for transposed */
    int m, n, k;
} shape;

static const shape shapes[] = {
    {"small", 'N', 'T', 1024, 1536, 256},        {"small", 'N', 'T', 1024, 256, 768},
    {"small", 'N', 'N', 1024, 256, 1536},        {"small", 'N', 'N', 1024, 768, 256},
    {"small", 'T', 'N', 1536, 256, 1024},        {"small", 'T', 'N', 256, 768, 1024},
    {"smollm2-135m", 'N', 'T', 1024, 3072, 576}, {"smollm2-135m", 'N', 'T', 1024, 576, 1536},
    {"smollm2-135m", 'N', 'N', 1024, 576, 3072}, {"smollm2-135m", 'N', 'N', 1024, 1536, 576},
    {"smollm2-135m", 'T', 'N', 3072, 576, 1024}, {"smollm2-135m", 'T', 'N', 576, 1536, 1024},
};

typedef struct {
    float a[MATRIX], b[MATRIX], out[MATRIX];
} operands;

typedef struct {
    candidate candidates[MAX_CANDIDATES];
    char *const *libraries; /* the names of all candidates but the first */
    int count, calls;
    operands *places;
} contest;

static bool load(candidate *found, const char *name)
{
    void *handle = dlopen(name, RTLD_NOW);
    if (!handle)
        return false;
    *(void **)&found->dnnl[MU_FP32] = dlsym(handle, "dnnl_sgemm");
    *(void **)&found->dnnl[MU_BF16] = dlsym(handle, "dnnl_gemm_bf16bf16f32");
    *(void **)&found->cblas = dlsym(handle, "cblas_sgemm");
    return found->dnnl[MU_FP32] || found->cblas;
}

/* False if the candidate cannot multiply this dtype, or not on this processor. */
static bool matmul(const candidate *with, shape s, mu_dtype dtype, operands *on)
{
    int a_stride = s.a == 'N' ? s.k : s.m, b_stride = s.b == 'N' ? s.n : s.k;
    mu_matrix a = {{on->a, dtype}, a_stride, s.a == 'T'};
    mu_matrix b = {{on->b, dtype}, b_stride, s.b == 'T'};
    if (with->dnnl[dtype])
        return with->dnnl[dtype](s.a, s.b, s.m, s.n, s.k, 1, on->a, a_stride, on->b, b_stride, 0,
                                 on->out, s.n) == 0;
    if (with->device)
        with->device->ops->matmul(
            with->device, &(mu_matmul){s.m, s.n, s.k, a, b, {on->out, MU_FP32}, .alpha = 1});
    else if (with->cblas && dtype == MU_FP32)
        with->cblas(CBLAS_ROW_MAJOR, a.transposed ? CBLAS_TRANSPOSED : CBLAS_PLAIN,
                    b.transposed ? CBLAS_TRANSPOSED : CBLAS_PLAIN, s.m, s.n, s.k, 1, on->a,
                    a_stride, on->b, b_stride, 0, on->out, s.n);
    else
        return false;
    return true;
}

static double gigaflops(const candidate *with, shape s, mu_dtype dtype, operands *on)
{
    double began = mu_now();
    return matmul(with, s, dtype, on) ? 2e-9 * s.m * s.n * s.k / (mu_now() - began) : 0;
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static void compare(const contest *c, shape s, mu_dtype dtype)
{
    double speeds[MAX_CANDIDATES][CALLS];
    for (int call = 0; call < c->calls * c->count; call++)
        speeds[call % c->count][call / c->count] =
            gigaflops(&c->candidates[call % c->count], s, dtype, &c->places[call % PLACES]);
    printf("%-13s%c%c %4d %4d %4d ", s.workload, s.a, s.b, s.m, s.n, s.k);
    for (int i = 0; i < c->count; i++) {
        qsort(speeds[i], (size_t)c->calls, sizeof(double), ascending);
        double median = speeds[i][c->calls / 2];
        printf("%18s", median > 0 ? mu_text_of("%.0f", median).text : "-");
    }
    printf("\n");
}

static void compare_in(const contest *c, mu_dtype dtype)
{
    for (int i = 0; i < PLACES * MATRIX; i++) {
        operands *place = &c->places[i / MATRIX];
        mu_dtype_put(place->a, dtype, i % MATRIX, (float)(i % 17) / 17);
        mu_dtype_put(place->b, dtype, i % MATRIX, (float)(i % 19) / 19);
    }
    printf("GFLOP/s in %-20s%18s", mu_dtype_name(dtype), "muond");
    for (int i = 1; i < c->count; i++)
        printf("%18s", c->libraries[i - 1]);
    printf("\n");
    for (int i = 0; i < MU_COUNT(shapes); i++)
        compare(c, shapes[i], dtype);
}

int main(int argc, char **argv)
{
    bool quick = argc > 1 && strcmp(argv[1], "--quick") == 0;
    contest c = {.libraries = argv + 1 + quick, .count = argc - quick, .calls = quick ? 1 : CALLS};
    if (c.count < 2 || c.count > MAX_CANDIDATES) {
        fprintf(stderr, "usage: matrix_libraries [--quick] LIBRARY.so...\n");
        return 2;
    }
    mu_error error;
    const char *set = mu_cpu_chosen_set(&error); /* by name, so that it does without oneDNN */
    mu_device *cpu = set ? mu_cpu_open(set, 1, &error) : NULL;
    c.places = cpu ? cpu->ops->allocate(cpu, PLACES * sizeof *c.places, true, &error) : NULL;
    if (!c.places) {
        fprintf(stderr, "%s\n", error.text);
        return 1;
    }
    c.candidates[0].device = cpu;
    setenv("OMP_NUM_THREADS", "1", 1); /* which the libraries read when they are loaded */
    for (int i = 1; i < c.count; i++) {
        if (!load(&c.candidates[i], c.libraries[i - 1])) {
            fprintf(stderr, "%s: not found, or it has no sgemm\n", c.libraries[i - 1]);
            return 1;
        }
    }
    printf("%s\n", cpu->kind.text);
    compare_in(&c, MU_FP32);
    compare_in(&c, MU_BF16);
    return 0;
}
