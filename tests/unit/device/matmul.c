#include "device/test_case.h"

#define TOLERANCE 2e-6

typedef struct {
    int64_t m, n, k;
} sizes;

typedef enum { NO_ADDEND, OTHER_ADDEND, OUT_AS_ADDEND, ADDEND_KINDS } addend_kind;

/* A matrix with a gap after each row but the last. */
static tensor operand(test_case *t, mu_matrix *matrix, int64_t rows, int64_t columns,
                      bool transposed)
{
    int64_t down = transposed ? columns : rows, along = transposed ? rows : columns;
    int64_t stride = along + (along % 2 ? 3 : 0);
    tensor values = test_random(t, t->dtype, (down - 1) * stride + along, 1);
    *matrix = (mu_matrix){values.buffer, stride, transposed};
    return values;
}

static double element(mu_matrix matrix, const double *values, int64_t row, int64_t column)
{
    return values[matrix.transposed ? column * matrix.stride + row : row * matrix.stride + column];
}

static tensor check_product(test_case *t, mu_matmul p, tensor a, tensor b, mu_dtype out_dtype,
                            addend_kind kind)
{
    tensor addend = test_random(t, kind == OUT_AS_ADDEND ? out_dtype : t->dtype, p.m * p.n, 4);
    for (int64_t i = 0; p.symmetric && i < addend.count; i++)
        tensor_set(addend, i, addend.plain[i % p.n * p.n + i / p.n]);
    tensor out = kind == OUT_AS_ADDEND ? addend : test_blank(t, out_dtype, p.m * p.n);
    p.out = out.buffer;
    p.addend = kind == NO_ADDEND ? (mu_buffer){0} : addend.buffer;
    p.alpha = kind == OTHER_ADDEND ? 1 : 0.75f;
    p.beta = -1.5f;
    t->ops->matmul(t->device, &p);
    for (int64_t i = 0; i < out.count; i++) {
        double sum = 0;
        for (int64_t term = 0; term < p.k; term++)
            sum += element(p.a, a.plain, i / p.n, term) * element(p.b, b.plain, term, i % p.n);
        out.plain[i] = p.alpha * sum + (kind == NO_ADDEND ? 0 : p.beta * addend.plain[i]);
    }
    test_expect(t, out, TOLERANCE);
    return out;
}

static void check_general(test_case *t, sizes size, int variant)
{
    mu_matmul p = {.m = size.m, .n = size.n, .k = size.k};
    tensor a = operand(t, &p.a, p.m, p.k, variant & 1), b = operand(t, &p.b, p.k, p.n, variant & 2);
    check_product(t, p, a, b, variant & 4 ? MU_FP32 : t->dtype, variant % ADDEND_KINDS);
}

static void every_layout_addend_and_result_dtype(test_case *t)
{
    for (int variant = 0; variant < 8 * ADDEND_KINDS; variant++)
        check_general(t, (sizes){19, 35, 21}, variant);
}

static void small_and_aligned_shapes(test_case *t)
{
    static const sizes shapes[] = {{1, 1, 1}, {1, 70, 3}, {70, 1, 2}, {48, 64, 32}, {64, 96, 16}};
    for (int i = 0; i < 4 * MU_COUNT(shapes); i++)
        check_general(t, shapes[i / 4], i);
}

static void shapes_of_several_tiles(test_case *t)
{
    static const sizes shapes[] = {{1100, 5, 9},  {5, 1100, 9},  {7, 33, 1101},
                                   {131, 150, 5}, {53, 70, 270}, {13, 130, 1026}};
    for (int i = 0; i < 4 * MU_COUNT(shapes); i++)
        check_general(t, shapes[i / 4], i);
}

static void symmetric_results_are_mirrored_exactly(test_case *t)
{
    static const sizes shapes[] = {{1, 1, 5},     {18, 18, 1101}, {18, 18, 1101},
                                   {64, 64, 16},  {54, 54, 31},   {131, 131, 7},
                                   {128, 128, 8}, {595, 595, 1},  {210, 210, 530}};
    for (int i = 0; i < MU_COUNT(shapes); i++) {
        mu_matmul p = {.m = shapes[i].m, .n = shapes[i].n, .k = shapes[i].k, .symmetric = true};
        tensor x = operand(t, &p.a, p.m, p.k, i % 2);
        p.b = (mu_matrix){p.a.buffer, p.a.stride, !p.a.transposed};
        mu_buffer out = check_product(t, p, x, x, t->dtype, i % ADDEND_KINDS).buffer;
        int64_t differences = 0;
        for (int64_t at = 0; at < p.m * p.n; at++)
            differences += mu_dtype_get(out.data, out.dtype, at) !=
                           mu_dtype_get(out.data, out.dtype, at % p.n * p.n + at / p.n);
        assert_int_equal(differences, 0);
    }
}

static void matmul_one(mu_device *device, void *context, int64_t index, int worker)
{
    device->ops->matmul(device, (const mu_matmul *)context + index);
}

static void jobs_give_the_bits_of_plain_calls(test_case *t)
{
    mu_matmul jobs[5], p = {150, 170, 300, .alpha = 1};
    operand(t, &p.a, p.m, p.k, false);
    operand(t, &p.b, p.k, p.n, true);
    for (int i = 0; i < MU_COUNT(jobs); i++) {
        p.out = test_blank(t, t->dtype, p.m * p.n).buffer;
        jobs[i] = p;
    }
    t->ops->matmul(t->device, &p);
    t->ops->for_each(t->device, MU_COUNT(jobs) - 1, t->device->workers, matmul_one, jobs);
    for (int i = 0; i < MU_COUNT(jobs) - 1; i++)
        assert_memory_equal(jobs[i].out.data, p.out.data, p.m * p.n * mu_dtype_size(t->dtype));
}

/* Packed copies of `b` must give the bits of `b` itself, and follow its version. */
static void weights_are_packed_once_for_each_version(test_case *t)
{
    static const sizes shapes[] = {{7, 3, 1}, {53, 450, 270}, {20, 70, 1101}};
    for (int i = 0; i < 2 * MU_COUNT(shapes); i++) {
        mu_matmul p = {shapes[i / 2].m, shapes[i / 2].n, shapes[i / 2].k, .alpha = 1};
        operand(t, &p.a, p.m, p.k, false);
        tensor b = operand(t, &p.b, p.k, p.n, i % 2);
        size_t bytes = (size_t)(p.m * p.n) * sizeof(float);
        mu_buffer plain = test_blank(t, MU_FP32, p.m * p.n).buffer;
        mu_matmul versioned = p;
        versioned.out = test_blank(t, MU_FP32, p.m * p.n).buffer;
        p.out = plain;
        for (versioned.b_version = 1; versioned.b_version <= 2; versioned.b_version++) {
            t->ops->matmul(t->device, &p);
            t->ops->matmul(t->device, &versioned);
            assert_memory_equal(versioned.out.data, plain.data, bytes);
            tensor_set(b, b.count - 1, b.plain[b.count - 1] + 1); /* it is not read again */
            t->ops->matmul(t->device, &versioned);
            assert_memory_equal(versioned.out.data, plain.data, bytes);
        }
    }
}

static void weights_that_do_not_fit_are_read_each_time(test_case *t)
{
    enum { MATRICES = 1100 };
    tensor a = test_random(t, t->dtype, 1, 1), b = test_random(t, t->dtype, MATRICES, 1);
    tensor out = test_blank(t, MU_FP32, MATRICES);
    for (int i = 0; i < 2 * MATRICES; i++) {
        int at = i % MATRICES;
        tensor_set(b, at, b.plain[at] + 1);
        t->ops->matmul(t->device, &(mu_matmul){.m = 1,
                                               .n = 1,
                                               .k = 1,
                                               .a = {a.buffer, 1},
                                               .b = {mu_buffer_at(b.buffer, at), 1},
                                               .out = mu_buffer_at(out.buffer, at),
                                               .alpha = 1,
                                               .b_version = 1});
        out.plain[at] = a.plain[0] * b.plain[at];
    }
    test_expect(t, out, TOLERANCE);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_CASE(every_layout_addend_and_result_dtype),
        TEST_CASE(small_and_aligned_shapes),
        TEST_CASE(shapes_of_several_tiles),
        TEST_CASE(symmetric_results_are_mirrored_exactly),
        TEST_CASE(jobs_give_the_bits_of_plain_calls),
        TEST_CASE(weights_are_packed_once_for_each_version),
        TEST_CASE(weights_that_do_not_fit_are_read_each_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
