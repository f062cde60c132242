/* The elementary functions against the C library's in long double, which has 11 more bits or 60. */
#include "base/elementary.h"

#include "base/random.h"

#include <float.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

enum { TRIALS = 100000 };

static double uniform(uint64_t key, int trial, double low, double high)
{
    return low + (high - low) * (double)(mu_random(key, (uint64_t)trial) >> 11) * 0x1p-53;
}

static long double ulp(long double value)
{
    return fmaxl(ldexpl(1, ilogbl(value) - 52), DBL_TRUE_MIN);
}

static void expect_near(const char *name, double x, double found, long double right,
                        long double bound)
{
    if (!(fabsl(found - right) <= bound))
        fail_msg("%s(%a) is %a, not %La", name, x, found, right);
}

static void logarithms_are_accurate(void **state)
{
    for (int i = 0; i < TRIALS; i++) {
        double anywhere = exp2(uniform(1, i, -1074, 1024));
        double near_one = 1 + ldexp(uniform(2, i, -1, 1), -(i % 40));
        double x = i % 3 ? near_one : anywhere;
        expect_near("ln", x, mu_ln(x), logl(x), 2 * ulp(logl(x)));
    }
}

static void exponentials_are_accurate(void **state)
{
    for (int i = 0; i < TRIALS; i++) {
        double x = ldexp(uniform(3, i, -745, 709), -(i % 16));
        expect_near("exp", x, mu_exp(x), expl(x), 2 * ulp(expl(x)));
    }
}

static void powers_are_accurate(void **state)
{
    for (int i = 0; i < TRIALS; i++) {
        double beta = uniform(4, i, 0.5, 1), theta = uniform(5, i, 1, 1e8);
        double x = i % 2 ? beta : theta, y = i % 2 ? i % 1000 : uniform(6, i, -1, 0);
        expect_near("pow", x, mu_pow(x, y), powl(x, y),
                    (2 + 3 * fabs(y * log(x))) * ulp(powl(x, y)));
    }
}

static void sines_and_cosines_are_accurate(void **state)
{
    for (int i = 0; i < TRIALS; i++) {
        double x = ldexp(uniform(7, i, -1, 1), i % 40);
        long double bound = fabs(x) > 0x1p27 ? ulp(x) / 2 : 0x1p-52;
        expect_near("sin", x, mu_sincos(x).sin, sinl(x), bound);
        expect_near("cos", x, mu_sincos(x).cos, cosl(x), bound);
    }
}

/* A schedule ends on its floor, a beta may be 0, and the first position is not rotated. */
static void special_values_are_exact(void **state)
{
    assert_true(mu_ln(1) == 0 && mu_ln(0) == -INFINITY && mu_ln(INFINITY) == INFINITY);
    assert_true(mu_exp(0) == 1 && mu_exp(-INFINITY) == 0 && mu_exp(710) == INFINITY);
    assert_true(mu_pow(0, 3) == 0 && mu_pow(0, 0) == 1 && mu_pow(1, 1e9) == 1);
    assert_true(mu_pow(0.9, 1e12) == 0);
    assert_true(mu_sincos(0).sin == 0 && mu_sincos(0).cos == 1 && mu_sincos(M_PI).cos == -1);
    assert_true(isnan(mu_ln(-1)) && isnan(mu_ln(NAN)) && isnan(mu_exp(NAN)));
    assert_true(isnan(mu_sincos(INFINITY).sin) && fabs(mu_sincos(DBL_MAX).cos) <= 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(logarithms_are_accurate),
        cmocka_unit_test(exponentials_are_accurate),
        cmocka_unit_test(powers_are_accurate),
        cmocka_unit_test(sines_and_cosines_are_accurate),
        cmocka_unit_test(special_values_are_exact),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
