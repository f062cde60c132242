/* Exact sums and checksums, whose results do not depend on the order of their terms. */
#include "device/cpu/backend.h"

#include "base/random.h"

#include <math.h>

static void sum_exactly(mu_device *device, mu_sum *sum, const float *values, int64_t count)
{
    for (int64_t i = 0; i < count; i++)
        mu_sum_add(sum, values[i]);
}

typedef struct {
    uint64_t *words;
    const float *values;
    uint64_t position;
} checksum_arguments;

static void checksum_range(const void *arguments, mu_range range, int thread)
{
    checksum_arguments with = *(const checksum_arguments *)arguments;
    uint64_t sum = 0, not_finite = 0;
    for (int64_t i = range.first; i < range.first + range.count; i++) {
        sum += mu_random(mu_float_bits(with.values[i]), with.position + (uint64_t)i);
        not_finite += !isfinite(with.values[i]);
    }
    __atomic_fetch_add(with.words, sum, __ATOMIC_RELAXED);
    __atomic_fetch_add(with.words + MU_CHECKSUM_PARTS, not_finite, __ATOMIC_RELAXED);
}

static void checksum(mu_device *device, uint64_t *words, const float *values, uint64_t position,
                     int64_t count)
{
    mu_cpu_launch(device, count, MU_CPU_GRAIN, checksum_range,
                  &(checksum_arguments){words, values, position});
}

void mu_cpu_install_digest(mu_device_ops *ops)
{
    ops->sum_exactly = sum_exactly;
    ops->checksum = checksum;
}
