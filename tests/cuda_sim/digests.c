/* Exact sums and checksums on the simulator, which must equal the CPU's to the last bit. */
#include "base/common.h"
#include "base/random.h"
#include "device/device.h"
#include "device/open.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { COUNT = 5000 };

typedef struct {
    float values[COUNT];
    mu_sum sum;
    uint64_t words[MU_CHECKSUM_WORDS];
} digests;

/* Takes the values in pieces of many sizes, from none to more than a block's. */
static void digest(const char *device_name, digests *host)
{
    mu_error error;
    mu_device *device = mu_device_open(device_name, 0, 1, &error);
    assert_non_null(device);
    digests *there = device->ops->allocate(device, sizeof *there, false, &error);
    device->ops->upload(device, there, host, sizeof *host);
    for (int64_t at = 0, count = 0; at < COUNT; at += count, count = 6 * count + 1) {
        count = mu_min(count, COUNT - at);
        device->ops->sum_exactly(device, &there->sum, there->values + at, count);
        device->ops->checksum(device, there->words, there->values + at, (uint64_t)at, count);
    }
    device->ops->download(device, host, there, sizeof *host);
    assert_true(device->ops->finish(device, &error));
    device->ops->release(device, there, sizeof *there, false);
    mu_device_close(device);
}

static uint64_t sum_of_half(const digests *found, int half)
{
    uint64_t sum = 0;
    for (int i = 0; i < MU_CHECKSUM_PARTS; i++)
        sum += found->words[half * MU_CHECKSUM_PARTS + i];
    return sum;
}

/* Random bits have both signs, every exponent, subnormal numbers and NaNs. */
static void any_bits_are_added_exactly(void **state)
{
    static digests gpu, cpu;
    for (int i = 0; i < COUNT; i++) {
        uint32_t bits = (uint32_t)mu_random(1, (uint64_t)i);
        memcpy(&gpu.values[i], &bits, sizeof bits);
    }
    cpu = gpu;
    digest("cuda", &gpu);
    digest("cpu", &cpu);
    assert_true(cpu.sum.non_finite > 0);
    assert_int_equal(gpu.sum.non_finite, cpu.sum.non_finite);
    assert_int_equal(sum_of_half(&gpu, 0), sum_of_half(&cpu, 0));
    assert_int_equal(sum_of_half(&gpu, 1), cpu.sum.non_finite);
    assert_int_equal(sum_of_half(&cpu, 1), cpu.sum.non_finite);

    /* Taking the values away again must leave nothing, not even in the lowest digit. */
    gpu.sum.non_finite = 0;
    for (int i = 0; i < COUNT; i++)
        mu_sum_add(&gpu.sum, isfinite(gpu.values[i]) ? -gpu.values[i] : 0);
    assert_true(mu_sum_value(&gpu.sum) == 0);
}

static void a_checksum_sees_a_sign_a_swap_and_a_nan(void **state)
{
    static digests cases[] = {{{1, 2, 0.0f}}, {{1, 2, -0.0f}}, {{2, 1, 0.0f}}, {{1, 2, NAN}}};
    for (int i = 0; i < MU_COUNT(cases); i++) {
        digest("cpu", &cases[i]);
        assert_true(i == 0 ||
                    mu_checksum_value(cases[i].words) != mu_checksum_value(cases[0].words));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_bits_are_added_exactly),
        cmocka_unit_test(a_checksum_sees_a_sign_a_swap_and_a_nan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
