#include "optim/scaler.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

static const mu_scaler_config config = {
    .initial_scale_power = 3, .window = 3, .hysteresis = 2, .min = 2};

/* In `steps`, x is an overflow and a dot is a clean step. */
static mu_scaler after(const char *steps)
{
    mu_scaler scaler = mu_scaler_start(&config);
    for (; *steps; steps++)
        mu_scaler_update(&scaler, &config, *steps == 'x');
    return scaler;
}

static void test_overflows_use_up_the_hysteresis(void **state)
{
    assert_int_equal(after("x").scale, 8);
    assert_int_equal(after("xx").scale, 4);
    assert_int_equal(after("x..x").scale, 4);
    assert_int_equal(after("xxx").scale, 2);
}

static void test_a_clean_window_doubles_and_refills(void **state)
{
    assert_int_equal(after("..").scale, 8);
    assert_int_equal(after("..x..").scale, 8);
    assert_int_equal(after("......").scale, 32);
    assert_int_equal(after("x...x").scale, 16);
}

static void test_the_scale_stops_at_its_minimum(void **state)
{
    mu_scaler falling = after("xx"), low = after("xxxxxx");
    assert_true(mu_scaler_can_fall(&falling, &config));
    assert_int_equal(low.scale, 2);
    assert_false(mu_scaler_can_fall(&low, &config));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_overflows_use_up_the_hysteresis),
        cmocka_unit_test(test_a_clean_window_doubles_and_refills),
        cmocka_unit_test(test_the_scale_stops_at_its_minimum),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
