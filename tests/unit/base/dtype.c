#include "base/dtype.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static const struct {
    mu_dtype dtype;
    int fraction_bits, bias;
    uint16_t infinity;
} formats[] = {{MU_BF16, 7, 127, 0x7f80}, {MU_FP16, 10, 15, 0x7c00}};

/* What a pattern without a sign means, with infinity taken as one more step. */
static double meaning(int format, unsigned bits)
{
    int width = formats[format].fraction_bits, exponent = (int)(bits >> width);
    unsigned fraction = bits & ((1U << width) - 1);
    return ldexp(exponent ? fraction + (1U << width) : fraction,
                 (exponent ? exponent : 1) - formats[format].bias - width);
}

static void expect_narrowing(mu_dtype dtype, float value, unsigned expected)
{
    uint16_t found[2];
    mu_dtype_convert(found, dtype, (float[]){value, -value}, MU_FP32, 2);
    assert_int_equal(found[0], expected);
    assert_int_equal(found[1], expected | 0x8000);
}

static void every_finite_value_and_tie(void **state)
{
    for (int format = 0; format < 2; format++) {
        mu_dtype dtype = formats[format].dtype;
        for (unsigned bits = 0; bits < formats[format].infinity; bits++) {
            uint16_t both[] = {(uint16_t)bits, (uint16_t)(bits | 0x8000)};
            float value = (float)meaning(format, bits), wide[2];
            float tie = (float)((value + meaning(format, bits + 1)) / 2);
            mu_dtype_convert(wide, MU_FP32, both, dtype, 2);
            assert_int_equal(mu_float_bits(wide[0]), mu_float_bits(value));
            assert_int_equal(mu_float_bits(wide[1]), mu_float_bits(-value));
            assert_true(mu_dtype_all_finite(both, dtype, 2));
            expect_narrowing(dtype, value, bits);
            expect_narrowing(dtype, nextafterf(tie, 0), bits);
            expect_narrowing(dtype, tie, bits + bits % 2);
            expect_narrowing(dtype, nextafterf(tie, INFINITY), bits + 1);
        }
    }
}

static void infinities_and_nans_stay_what_they_are(void **state)
{
    const float faint_nan = mu_float_from_bits(0x7f800001);
    assert_false(mu_dtype_all_finite((float[]){1, faint_nan}, MU_FP32, 2));
    assert_true(mu_dtype_all_finite((float[]){3e38f, faint_nan}, MU_FP32, 1));
    for (int format = 0; format < 2; format++) {
        mu_dtype dtype = formats[format].dtype;
        uint16_t half;
        expect_narrowing(dtype, INFINITY, formats[format].infinity);
        mu_dtype_convert(&half, dtype, &faint_nan, MU_FP32, 1);
        assert_in_range(half, formats[format].infinity + 1, 0x7fff);
        for (half = formats[format].infinity; half < 0x8000; half++) {
            float wide;
            mu_dtype_convert(&wide, MU_FP32, &half, dtype, 1);
            assert_int_equal(fpclassify(wide),
                             half == formats[format].infinity ? FP_INFINITE : FP_NAN);
            assert_false(mu_dtype_all_finite(&half, dtype, 1));
        }
    }
}

static void tags_read_back(void **state)
{
    mu_dtype found;
    for (mu_dtype dtype = 0; dtype < MU_DTYPES; dtype++)
        assert_true(mu_dtype_from_tag(mu_dtype_tag(dtype), &found) && found == dtype);
    assert_false(mu_dtype_from_tag("F64", &found));
    assert_false(mu_dtype_from_tag(NULL, &found));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_finite_value_and_tie),
        cmocka_unit_test(infinities_and_nans_stay_what_they_are),
        cmocka_unit_test(tags_read_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
