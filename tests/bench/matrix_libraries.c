/*
 * Compares matrix libraries on one thread, on tiles such as the CPU back end asks for.
 *
 *     matrix_libraries LIBRARY.so...
 *
 * Each library is loaded at run time, so the build depends on none of the candidates. They take
 * turns on every shape, and the fastest call counts.
 */
#include "base/common.h"

#include <dlfcn.h>
#include <math.h>
#include <stdio.h>

enum { MOST_LIBRARIES = 8, TURNS = 20, CALLS = 40, ELEMENTS = 512 * 512 };
enum { CBLAS_ROW_MAJOR = 101, CBLAS_PLAIN = 111, CBLAS_TRANSPOSED = 112 };

typedef struct {
    int (*dnnl)(char, char, int64_t, int64_t, int64_t, float, const float *, int64_t, const float *,
                int64_t, float, float *, int64_t);
    void (*cblas)(int, int, int, int, int, int, float, const float *, int, const float *, int,
                  float, float *, int);
} library;

typedef struct {
    char a, b; /* 'N', or 'T' for transposed */
    int m, n, k;
} shape;

static const shape shapes[] = {
    {'N', 'N', 256, 288, 256}, {'T', 'N', 256, 288, 256}, {'N', 'T', 256, 288, 256},
    {'N', 'N', 512, 128, 128}, {'T', 'N', 64, 128, 256},  {'N', 'N', 16, 96, 256},
};

static _Alignas(64) float a[ELEMENTS], b[ELEMENTS], c[ELEMENTS];

static bool load(library *found, const char *name)
{
    void *handle = dlopen(name, RTLD_NOW);
    if (!handle)
        return false;
    *(void **)&found->dnnl = dlsym(handle, "dnnl_sgemm");
    *(void **)&found->cblas = dlsym(handle, "cblas_sgemm");
    return found->dnnl || found->cblas;
}

static double gigaflops(const library *with, shape s)
{
    int a_stride = s.a == 'N' ? s.k : s.m, b_stride = s.b == 'N' ? s.n : s.k;
    double began = mu_now();
    if (with->dnnl)
        with->dnnl(s.a, s.b, s.m, s.n, s.k, 1, a, a_stride, b, b_stride, 0, c, s.n);
    else if (with->cblas)
        with->cblas(CBLAS_ROW_MAJOR, s.a == 'N' ? CBLAS_PLAIN : CBLAS_TRANSPOSED,
                    s.b == 'N' ? CBLAS_PLAIN : CBLAS_TRANSPOSED, s.m, s.n, s.k, 1, a, a_stride, b,
                    b_stride, 0, c, s.n);
    return 2e-9 * s.m * s.n * s.k / (mu_now() - began);
}

static void compare(const library *libraries, int count, shape s)
{
    double best[MOST_LIBRARIES] = {0};
    for (int call = 0; call < TURNS * count * CALLS; call++) {
        int turn = call / CALLS % count;
        best[turn] = fmax(best[turn], gigaflops(&libraries[turn], s));
    }
    printf("\n%c%c %4d %4d %4d ", s.a, s.b, s.m, s.n, s.k);
    for (int i = 0; i < count; i++)
        printf("%18.0f", best[i]);
}

int main(int argc, char **argv)
{
    library libraries[MOST_LIBRARIES] = {0};
    int count = argc - 1;
    if (count < 1 || count > MOST_LIBRARIES) {
        fprintf(stderr, "usage: matrix_libraries LIBRARY.so...\n");
        return 2;
    }
    setenv("OMP_NUM_THREADS", "1", 1);
    for (int i = 0; i < count; i++) {
        if (!load(&libraries[i], argv[i + 1])) {
            fprintf(stderr, "%s: not found, or it has no sgemm\n", argv[i + 1]);
            return 1;
        }
    }
    for (int i = 0; i < ELEMENTS; i++)
        a[i] = b[i] = (float)(i % 17) / 17;
    printf("%-18s", "GFLOP/s");
    for (int i = 0; i < count; i++)
        printf("%18s", argv[i + 1]);
    for (int i = 0; i < MU_COUNT(shapes); i++)
        compare(libraries, count, shapes[i]);
    printf("\n");
    return 0;
}
