#include "optim/newton_schulz.h"

#include "base/common.h"
#include "base/random.h"
#include "device/cpu/cpu.h"
#include "device/plain.h"
#include "optim/plain_muon.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { MAX = 96 * 96 };

typedef struct {
    int64_t rows, columns;
    float values[MAX];
} matrix;

static const char *const methods[] = {"standard", "gram"};

/* A sum of `rank` outer products, whose weights fall from 1 to `smallest`. */
static matrix make(int64_t rows, int64_t columns, int64_t rank, double smallest)
{
    matrix m = {rows, columns};
    for (int64_t k = 0; k < rank; k++) {
        float left[96], right[96];
        mu_random_normal(2 * (uint64_t)k, 0, rows,
                         pow(smallest, (double)k / (double)mu_max(rank - 1, 1)), left);
        mu_random_normal(2 * (uint64_t)k + 1, 0, columns, 1, right);
        for (int64_t i = 0; i < rows * columns; i++)
            m.values[i] += left[i / columns] * right[i % columns];
    }
    return m;
}

/* Takes over `given`. */
static json_t *muon_group(json_t *given)
{
    mu_error error;
    json_t *group = mu_keys_complete(mu_muon.keys, "", given, NULL, &error);
    assert_non_null(group);
    json_object_set_new(group, "optimizer", json_string("muon"));
    json_decref(given);
    return group;
}

static mu_ns_settings settings_of(json_t *group)
{
    mu_muon_settings settings;
    mu_keys_bind(mu_muon.keys, group, &settings);
    return settings.ns;
}

static matrix orthogonalized(mu_device *device, mu_dtype dtype, json_t *group, matrix m)
{
    mu_error error;
    mu_block_extent extent = {
        .elements = m.rows * m.columns, .rows = m.rows, .side = mu_min(m.rows, m.columns)};
    mu_memory memory = {device};
    mu_ns_take_memory(&memory, dtype, extent);
    assert_true(mu_memory_allocate(&memory, &error));
    mu_ns_settings bound = settings_of(group);
    mu_newton_schulz(device, &bound, (mu_buffer){m.values, MU_FP32}, m.rows, m.columns,
                     mu_ns_take_memory(&memory, dtype, extent));
    assert_true(device->ops->finish(device, &error));
    mu_memory_release(&memory);
    return m;
}

/* The distance of `found` from the plain result for `m`, relative to that. */
static double error_of(json_t *group, const matrix *m, const matrix *found)
{
    double *expected = plain_zeros(MAX), squares = 0, error_squares = 0;
    for (int i = 0; i < MAX; i++)
        expected[i] = m->values[i];
    mu_ns_settings bound = settings_of(group);
    plain_orthogonalize(&bound, expected, m->rows, m->columns);
    for (int i = 0; i < MAX; i++) {
        squares += expected[i] * expected[i];
        error_squares += pow(found->values[i] - expected[i], 2);
    }
    free(expected);
    return sqrt(error_squares / squares);
}

/* Takes over `given`. */
static void expect_close(mu_device *device, json_t *given, matrix m, double tolerance)
{
    json_t *group = muon_group(given);
    matrix found = orthogonalized(device, MU_FP32, group, m);
    double error = error_of(group, &m, &found);
    if (!(error < tolerance))
        fail_msg("%" PRId64 " x %" PRId64 ": the error is %g with %s", m.rows, m.columns, error,
                 json_dumps(group, 0));
    json_decref(group);
}

static void test_shapes_and_scales(void **device)
{
    static const int64_t shapes[][2] = {{1, 1},   {1, 17},  {17, 1}, {16, 16},
                                        {19, 53}, {53, 19}, {67, 96}};
    static const char *const adjustments[] = {"original", "match_rms_adamw", "spectral_unclamped"};
    for (int i = 0; i < MU_COUNT(shapes); i++) {
        for (int n = 0; n < 6; n++)
            expect_close(
                *device,
                json_pack("{ss ss}", "ns_method", methods[n % 2], "adjust_lr", adjustments[n % 3]),
                make(shapes[i][0], shapes[i][1], 96, 1), 1e-4);
    }
}

/* The map of the default coefficients never settles, and magnifies any rounding a little more each
 * time. */
static void test_every_step_count(void **device)
{
    for (int steps = 1; steps <= MU_MAX_NS_STEPS; steps++) {
        for (int n = 0; n < 2; n++) {
            expect_close(*device,
                         json_pack("{ss si s[fff]}", "ns_method", methods[n], "ns_steps", steps,
                                   "ns_coefficients", 1.875, -1.25, 0.375),
                         make(13, 31, 96, 1), 1e-5);
            if (steps <= 10)
                expect_close(*device,
                             json_pack("{ss si}", "ns_method", methods[n], "ns_steps", steps),
                             make(13, 31, 96, 1), 1e-3);
        }
    }
}

static void test_ill_conditioned_and_rank_deficient(void **device)
{
    for (int n = 0; n < 4; n++) {
        const matrix cases[] = {make(24, 70, 24, 1e-6), make(70, 24, 3, 1), make(24, 70, 1, 1)};
        for (int i = 0; i < MU_COUNT(cases); i++)
            expect_close(*device,
                         json_pack("{ss ss*}", "ns_method", methods[n % 2], "ns_coefficients",
                                   n < 2 ? NULL : "polar_express"),
                         cases[i], 2e-3);
    }
}

/* Rounding errors in a null space grow, but no singular value may leave the range of the map. */
static void test_many_iterations_stay_bounded(void **device)
{
    for (int n = 0; n < 2 * MU_MAX_NS_STEPS; n++) {
        json_t *group = muon_group(json_pack("{si ss*}", "ns_steps", n / 2 + 1, "ns_coefficients",
                                             n % 2 ? "polar_express" : NULL));
        matrix found = orthogonalized(*device, MU_FP32, group, make(24, 70, 2, 1e-3));
        double squares = 0;
        for (int i = 0; i < MAX; i++)
            squares += (double)found.values[i] * found.values[i];
        assert_true(squares < 24 * 1.21 * 1.21);
        json_decref(group);
    }
}

static void test_the_input_scale_does_not_matter(void **device)
{
    static const float scales[] = {1e-10f, 1e15f, 1e30f, 0};
    for (int n = 0; n < 2 * MU_COUNT(scales); n++) {
        json_t *group = muon_group(json_pack("{ss}", "ns_method", methods[n % 2]));
        matrix m = make(19, 53, 96, 1), scaled = m;
        for (int i = 0; i < MAX; i++)
            scaled.values[i] *= scales[n / 2];
        matrix found = orthogonalized(*device, MU_FP32, group, scaled);
        if (scales[n / 2] > 0)
            assert_true(error_of(group, &m, &found) < 1e-4);
        for (int i = 0; scales[n / 2] == 0 && i < MAX; i++)
            assert_true(found.values[i] == 0);
        json_decref(group);
    }
}

/* By power iteration. */
static double largest_singular_value(const matrix *m)
{
    double right[96], square = 0;
    for (int i = 0; i < 96; i++)
        right[i] = sin(i + 1);
    for (int round = 0; round < 40; round++) {
        double left[96] = {0}, next[96] = {0}, squares = 0;
        for (int64_t i = 0; i < m->rows * m->columns; i++)
            left[i / m->columns] += m->values[i] * right[i % m->columns];
        for (int64_t i = 0; i < m->rows * m->columns; i++)
            next[i % m->columns] += m->values[i] * left[i / m->columns];
        for (int i = 0; i < 96; i++)
            squares += next[i] * next[i];
        square = sqrt(squares);
        for (int i = 0; i < 96; i++)
            right[i] = next[i] / square;
    }
    return sqrt(square);
}

static json_t *group_with(const char *method, int steps, bool polar)
{
    return muon_group(json_pack("{ss si ss*}", "ns_method", method, "ns_steps", steps,
                                "ns_coefficients", polar ? "polar_express" : NULL));
}

/*
 * A GPU iterates in fp16 in a 16-bit run. Each step magnifies the input's rounding, most of all in
 * a null space. So a few iterations on full rank are compared, and all must stay in the map's
 * range.
 */
static void test_fp16(void **device)
{
    const matrix cases[] = {make(13, 31, 96, 1), make(24, 70, 24, 1e-6), make(24, 70, 3, 1),
                            make(24, 70, 1, 1)};
    for (int n = 0; n < 2 * MU_MAX_NS_STEPS; n++) {
        int steps = n / 2 + 1;
        bool polar = n % 2;
        json_t *group = group_with("gram", steps, polar);
        for (int i = 0; i < MU_COUNT(cases); i++) {
            matrix found = orthogonalized(*device, MU_FP16, group, cases[i]);
            if (i == 0 && steps <= 10)
                assert_true(error_of(group, &cases[i], &found) < 0.01);
            assert_true(largest_singular_value(&found) < (polar && steps < 5 ? 2 : 1.21));
        }
        json_decref(group);
    }
}

/* A CPU that multiplies bf16 iterates in it. Other trainers do so in the standard form. */
static void test_gram_in_bf16_is_about_as_exact_as_standard(void **device)
{
    const matrix cases[] = {make(13, 31, 96, 1), make(48, 96, 48, 1e-2), make(70, 24, 24, 1e-6),
                            make(24, 70, 3, 1)};
    for (int n = 0; n < 2 * MU_COUNT(cases); n++) {
        double errors[2];
        for (int method = 0; method < 2; method++) {
            json_t *group = group_with(methods[method], 5, n % 2);
            matrix found = orthogonalized(*device, MU_BF16, group, cases[n / 2]);
            errors[method] = error_of(group, &cases[n / 2], &found);
            json_decref(group);
        }
        assert_true(errors[1] < errors[0] + 0.02);
    }
}

/* In a diagonal matrix, rounding errors do not average out, so it is the worst case. */
static void test_bf16_stays_in_the_range_of_the_map(void **device)
{
    static const int step_counts[] = {5, 6, 7, MU_MAX_NS_STEPS};
    for (int n = 0; n < 2 * MU_COUNT(step_counts); n++) {
        json_t *group = group_with("gram", step_counts[n / 2], n % 2);
        for (int i = 0; i < 500; i++) {
            matrix m = {2, 3, {1, 0, 0, 0, (float)i / 500, 0}};
            matrix found = orthogonalized(*device, MU_BF16, group, m);
            assert_true(fabsf(found.values[0]) < 1.21f && fabsf(found.values[4]) < 1.21f);
        }
        json_decref(group);
    }
}

static void test_the_last_row_of_coefficients_repeats(void **device)
{
    json_t *group = muon_group(json_pack("{s[[iii][iii]]}", "ns_coefficients", 1, 2, 3, 4, 5, 6));
    mu_ns_settings settings = settings_of(group);
    for (int step = 0; step < MU_MAX_NS_STEPS; step++) {
        for (int i = 0; i < 3; i++)
            assert_true(settings.coefficients[step][i] == (step == 0 ? 1 : 4) + i);
    }
    json_decref(group);
}

static void test_cost(void **device)
{
    for (int n = 0; n < 2; n++) {
        json_t *group = muon_group(json_pack("{ss}", "ns_method", methods[n]));
        mu_ns_settings bound = settings_of(group);
        assert_true(mu_ns_cost(&bound, 10, 10) == 20e3);
        assert_true(mu_ns_cost(&bound, 40, 10) == (n ? 38e3 : 65e3));
        json_decref(group);
    }
}

static int open_device(void **device)
{
    *device = mu_cpu_open(NULL, 1, &(mu_error){0});
    return !*device;
}

static int close_device(void **device)
{
    ((mu_device *)*device)->ops->close(*device);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shapes_and_scales),
        cmocka_unit_test(test_every_step_count),
        cmocka_unit_test(test_ill_conditioned_and_rank_deficient),
        cmocka_unit_test(test_many_iterations_stay_bounded),
        cmocka_unit_test(test_the_input_scale_does_not_matter),
        cmocka_unit_test(test_fp16),
        cmocka_unit_test(test_gram_in_bf16_is_about_as_exact_as_standard),
        cmocka_unit_test(test_bf16_stays_in_the_range_of_the_map),
        cmocka_unit_test(test_the_last_row_of_coefficients_repeats),
        cmocka_unit_test(test_cost),
    };
    return cmocka_run_group_tests(tests, open_device, close_device);
}
