#include "base/random.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include <cmocka.h>

/* Saved runs depend on these values. */
static void golden_values(void **state)
{
    assert_int_equal(mu_random(0, 0), 0x48218226ff3cd4bf);
    assert_int_equal(mu_random(1, 2), 0xae72313066e64cc0);
    assert_int_equal(mu_random_key(1, "model.norm.weight"), 0x376fab51997987ad);

    const int64_t order[] = {8, 3, 0, 5, 4, 9, 2, 1, 7, 6};
    for (int i = 0; i < 10; i++)
        assert_int_equal(mu_random_permute(5, 10, i), order[i]);
    assert_int_equal(mu_random_permute(5, 1000000000000, 123456789), 630948879620);

    const float expected[] = {-0.00646982528f, -0.015001663f, 0.0160494056f, -0.00235616276f};
    float normals[4];
    mu_random_normal(5, 0, 4, 0.02, normals);
    assert_memory_equal(normals, expected, sizeof expected);
}

static void any_part_of_a_stream_is_the_same(void **state)
{
    float whole[80];
    mu_random_normal(9, 0, 80, 1, whole);
    for (int first = 0; first < 40; first++) {
        for (int count = 0; count < 40; count++) {
            float part[42] = {0};
            mu_random_normal(9, first, count, 1, part + 1);
            assert_memory_equal(part + 1, whole + first, (size_t)count * sizeof(float));
            assert_true(part[0] == 0 && part[count + 1] == 0);
        }
    }
}

static void normals_have_the_moments_of_normals(void **state)
{
    enum { COUNT = 200000 };
    static float values[COUNT + 1];
    double mean = 0, variance = 0, kurtosis = 0, correlation = 0;
    mu_random_normal(2, 0, COUNT + 1, 3, values);
    for (int i = 0; i < COUNT; i++) {
        double x = values[i] / 3.0;
        mean += x / COUNT;
        variance += x * x / COUNT;
        kurtosis += x * x * x * x / COUNT;
        correlation += x * values[i + 1] / 3 / COUNT;
    }
    assert_true(fabs(mean) < 0.01 && fabs(correlation) < 0.01);
    assert_true(fabs(variance - 1) < 0.015 && fabs(kurtosis - 3) < 0.1);
}

static void permutations_reach_every_index_once(void **state)
{
    enum { LARGEST = 300 };
    for (int size = 1; size <= LARGEST; size++) {
        bool seen[LARGEST] = {0};
        for (int i = 0; i < size; i++) {
            int64_t image = mu_random_permute((uint64_t)size, size, i);
            assert_in_range(image, 0, size - 1);
            assert_false(seen[image]);
            seen[image] = true;
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(golden_values),
        cmocka_unit_test(any_part_of_a_stream_is_the_same),
        cmocka_unit_test(normals_have_the_moments_of_normals),
        cmocka_unit_test(permutations_reach_every_index_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
