/* oneDNN's wrapper is called directly, since the back end uses it only on a processor with AMX. */
#include "device/cpu/library.h"
#include "base/common.h"
#include "device/cpu/cpu.h"

#include <glob.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/time.h>

#include <cmocka.h>

static int load_library(void **state)
{
    if (mu_library_load())
        return 0;
    print_error("this test needs oneDNN, which `scripts/install-deps test` installs\n");
    return -1;
}

static void it_is_named_and_uses_amx_only_where_there_is_some(void **state)
{
    mu_text kind = mu_library_kind();
    assert_true(strncmp(kind.text, "oneDNN 2.", 9) == 0 || strncmp(kind.text, "oneDNN 3.", 9) == 0);
    assert_int_equal(strstr(kind.text, " amx") != NULL, mu_library_uses_amx());
    assert_true(mu_library_processor_has_amx() || !mu_library_uses_amx());
}

enum { M = 200, N = 150, K = 310, STRIDE = 320, ELEMENTS = STRIDE * STRIDE };

/* Small integers, whose sums are exact in any order. */
static float element(int64_t row, int64_t column)
{
    return (float)((row * 7 + column * column) % 9 - 4);
}

static mu_matrix operand(float *memory, mu_dtype dtype, bool transposed)
{
    for (int64_t i = 0; i < ELEMENTS; i++) {
        int64_t row = i / STRIDE, column = i % STRIDE;
        mu_dtype_put(memory, dtype, transposed ? column * STRIDE + row : i, element(row, column));
    }
    return (mu_matrix){{memory, dtype}, STRIDE, transposed};
}

static void check_products(mu_dtype dtype)
{
    static float a[ELEMENTS], b[ELEMENTS], out[ELEMENTS], expected[ELEMENTS];
    operand(expected, MU_FP32, false);
    for (int i = 0; i < M * N; i++) {
        float sum = 0, *result = &expected[i / N * STRIDE + i % N];
        for (int term = 0; term < K; term++)
            sum += element(i / N, term) * element(term, i % N);
        *result = 2 * sum - 0.5f * *result;
    }
    for (int form = 0; form < 4; form++) {
        assert_true(mu_library_matmul(&(mu_tile_matmul){.m = M,
                                                        .n = N,
                                                        .k = K,
                                                        .a = operand(a, dtype, form & 1),
                                                        .b = operand(b, dtype, form & 2),
                                                        .out = operand(out, MU_FP32, false),
                                                        .alpha = 2,
                                                        .beta = -0.5f}));
        for (int i = 0; i < ELEMENTS; i++)
            assert_true(out[i] == expected[i]);
    }
}

static size_t count_threads(void)
{
    glob_t tasks;
    assert_int_equal(glob("/proc/self/task/*", 0, NULL, &tasks), 0);
    size_t count = tasks.gl_pathc;
    globfree(&tasks);
    return count;
}

static void products_are_right_and_start_no_threads(void **state)
{
    size_t threads = count_threads();
    check_products(MU_FP32);
    if (strstr(mu_cpu_instruction_set(0), "avx512"))
        check_products(MU_BF16);
    assert_int_equal(count_threads(), threads);
}

static void *stack;
static size_t stack_size;
static volatile sig_atomic_t handled, astray;

static void note_frame(int number)
{
    handled++;
    astray += (uintptr_t)__builtin_frame_address(0) - (uintptr_t)stack >= stack_size;
}

/* A signal that interrupts a matmul must find the thread on its own stack. */
static void handlers_run_on_the_stack(void **state)
{
    enum { SIDE = 96, DEPTH = 1024, SIGNALS = 300 };
    static float a[SIDE * DEPTH], b[SIDE * DEPTH], out[SIDE * SIDE];
    pthread_attr_t attributes;
    assert_int_equal(pthread_getattr_np(pthread_self(), &attributes), 0);
    assert_int_equal(pthread_attr_getstack(&attributes, &stack, &stack_size), 0);
    pthread_attr_destroy(&attributes);

    sigaction(SIGALRM, &(struct sigaction){.sa_handler = note_frame}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
    for (int form = 0; handled < SIGNALS && !astray; form++) {
        bool a_turned = form & 1, b_turned = form & 2;
        assert_true(mu_library_matmul(
            &(mu_tile_matmul){.m = SIDE,
                              .n = SIDE,
                              .k = DEPTH,
                              .alpha = 1,
                              .a = {{a, MU_FP32}, a_turned ? SIDE : DEPTH, a_turned},
                              .b = {{b, MU_FP32}, b_turned ? DEPTH : SIDE, b_turned},
                              .out = {{out, MU_FP32}, SIDE}}));
    }
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    assert_int_equal(astray, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_is_named_and_uses_amx_only_where_there_is_some),
        cmocka_unit_test(products_are_right_and_start_no_threads),
        cmocka_unit_test(handlers_run_on_the_stack),
    };
    return cmocka_run_group_tests(tests, load_library, NULL);
}
