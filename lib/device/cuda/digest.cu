/* Exact sums and checksums. They add integers, so no result depends on the order of its terms. */
#include "device/cuda/kernel.cuh"

/* The digits of an mu_sum that an fp32 value can reach. Its last bit is worth 2^(exponent - 150).
 */
enum { DIGIT_BITS = 32, LAST_BIT = 1074 - 150, FIRST_DIGIT = 28, LAST_DIGIT = 37 };
enum { FRACTION_BITS = 23, NOT_FINITE = 0xff };

DEVICE int exponent_of(float value)
{
    return (int)(__float_as_uint(value) >> FRACTION_BITS & 0xff);
}

/* What a value adds to one digit. */
DEVICE int64_t digit_of(float value, int digit)
{
    uint32_t bits = __float_as_uint(value);
    int exponent = exponent_of(value), place = (exponent ? exponent : 1) + LAST_BIT;
    int64_t mantissa = (bits & ((1U << FRACTION_BITS) - 1)) | (exponent ? 1U << FRACTION_BITS : 0);
    int64_t shifted = exponent == NOT_FINITE ? 0 : mantissa << place % DIGIT_BITS;
    int above = digit - place / DIGIT_BITS;
    int64_t part = above == 0 ? shifted & UINT32_MAX : above == 1 ? shifted >> DIGIT_BITS : 0;
    return bits >> 31 ? -part : part;
}

/* The values are one row, which stays in the cache. Each digit takes a pass, with its carry. */
KERNEL sum_exactly_kernel(mu_sum *sum, const float *values, int64_t count)
{
    if (own_row() > 0)
        return;
    int64_t carry = 0, not_finite = 0;
    for (int digit = FIRST_DIGIT; digit <= LAST_DIGIT; digit++) {
        int64_t total = threadIdx.x == 0 ? sum->digits[digit] + carry : 0;
        for (int64_t at = threadIdx.x; at < count; at += blockDim.x)
            total += digit_of(values[at], digit);
        total = row_sum(total);
        carry = total >> DIGIT_BITS;
        if (threadIdx.x == 0)
            sum->digits[digit] = digit < LAST_DIGIT ? total & UINT32_MAX : total;
    }
    for (int64_t at = threadIdx.x; at < count; at += blockDim.x)
        not_finite += exponent_of(values[at]) == NOT_FINITE;
    not_finite = row_sum(not_finite);
    if (threadIdx.x == 0)
        sum->non_finite += not_finite;
}

static void sum_exactly(mu_device *device, mu_sum *sum, const float *values, int64_t count)
{
    launch(device, sum_exactly_kernel, over_rows(count > 0, count), sum, values, count);
}

/* This and the next are mu_random, which is compiled for the host only. */
DEVICE uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

DEVICE uint64_t random_word(uint64_t key, uint64_t counter)
{
    return mix(key ^ mix((counter + 1) * 0x9e3779b97f4a7c15));
}

/* Each block adds to words of its own. */
KERNEL checksum_kernel(uint64_t *words, const float *values, uint64_t position, int64_t count)
{
    uint64_t sum = 0, not_finite = 0;
    for (int64_t at = thread_number(); at < count; at += (int64_t)gridDim.x * BLOCK) {
        float value = values[at];
        sum += random_word(__float_as_uint(value), position + (uint64_t)at);
        not_finite += exponent_of(value) == NOT_FINITE;
    }
    sum = row_sum(sum);
    not_finite = row_sum(not_finite);
    if (threadIdx.x == 0) {
        words[blockIdx.x] += sum;
        words[MU_CHECKSUM_PARTS + blockIdx.x] += not_finite;
    }
}

static void checksum(mu_device *device, uint64_t *words, const float *values, uint64_t position,
                     int64_t count)
{
    geometry shape = over_packets(count);
    shape.blocks = mu_min(shape.blocks, MU_CHECKSUM_PARTS);
    launch(device, checksum_kernel, shape, words, values, position, count);
}

void mu_cuda_install_digest(mu_device_ops *ops)
{
    ops->sum_exactly = sum_exactly;
    ops->checksum = checksum;
}
