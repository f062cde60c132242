#include "device/test_case.h"

#include "base/random.h"
#include "device/cpu/cpu.h"

#include <math.h>
#include <xxhash.h>

enum { MAX_THREADS = 3 };

static uint64_t execute_once(test_body *check, const char *set, mu_dtype dtype, int threads)
{
    mu_error error;
    test_case t = {.device = mu_cpu_open(set, threads, &error), .dtype = dtype};
    assert_non_null(t.device);
    t.ops = t.device->ops;
    check(&t);
    for (int i = 0; i < t.block_count; i++)
        free(t.blocks[i]);
    t.ops->close(t.device);
    return t.digest;
}

/* Without a fused multiply-add, or with products of bf16, a set has bits of its own. */
static bool is_portable(const char *set, mu_dtype dtype)
{
    return strcmp(set, "generic") != 0 && (dtype != MU_BF16 || strcmp(set, "avx512_bf16") != 0);
}

void test_case_execute(void **check)
{
    test_body *function = *(test_body **)*check;
    for (mu_dtype dtype = 0; dtype < MU_DTYPES; dtype++) {
        const char *set, *reference = NULL;
        uint64_t portable = 0;
        for (int index = 0; (set = mu_cpu_instruction_set(index)); index++) {
            uint64_t alone = execute_once(function, set, dtype, 1);
            for (int threads = 2; threads <= MAX_THREADS; threads++) {
                if (execute_once(function, set, dtype, threads) != alone)
                    fail_msg("%s, %s: other bits on %d threads", set, mu_dtype_name(dtype),
                             threads);
            }
            if (!is_portable(set, dtype))
                continue;
            if (reference && alone != portable)
                fail_msg("%s, %s: other bits than with %s", set, mu_dtype_name(dtype), reference);
            reference = set;
            portable = alone;
        }
    }
}

void *test_memory(test_case *t, int64_t bytes)
{
    assert_in_range(t->block_count, 0, MU_COUNT(t->blocks) - 1);
    void **block = &t->blocks[t->block_count++];
    assert_int_equal(posix_memalign(block, MU_DEVICE_ALIGNMENT, (size_t)bytes), 0);
    return memset(*block, 0xff, (size_t)bytes);
}

tensor test_blank(test_case *t, mu_dtype dtype, int64_t count)
{
    int64_t plain_bytes = count * (int64_t)sizeof(double);
    return (tensor){{test_memory(t, count * mu_dtype_size(dtype)), dtype},
                    memset(test_memory(t, plain_bytes), 0, (size_t)plain_bytes),
                    count};
}

void tensor_set(tensor x, int64_t index, double value)
{
    mu_dtype_put(x.buffer.data, x.buffer.dtype, index, (float)value);
    x.plain[index] = mu_dtype_get(x.buffer.data, x.buffer.dtype, index);
}

tensor test_random(test_case *t, mu_dtype dtype, int64_t count, double deviation)
{
    tensor x = test_blank(t, dtype, count);
    for (int64_t i = 0; i < count; i++)
        tensor_set(x, i, deviation * sqrt(3) * 0x1p-31 * (int32_t)mu_random(1, t->draws++));
    return x;
}

int32_t *test_tokens(test_case *t, int64_t count, int64_t vocabulary)
{
    int32_t *tokens = test_memory(t, count * (int64_t)sizeof *tokens);
    for (int64_t i = 0; i < count; i++)
        tokens[i] = (int32_t)(mu_random(1, t->draws++) % (uint64_t)vocabulary);
    return tokens;
}

double rounding_error(mu_dtype dtype)
{
    return dtype == MU_FP32 ? 0x1p-24 : dtype == MU_BF16 ? 0x1p-8 : 0x1p-11;
}

void test_expect(test_case *t, tensor x, double tolerance)
{
    mu_error error;
    assert_true(t->ops->finish(t->device, &error));
    double largest = 0, rounding = rounding_error(x.buffer.dtype);
    for (int64_t i = 0; i < x.count; i++)
        largest = fmax(largest, fabs(x.plain[i]));
    double slack = tolerance * largest + (x.buffer.dtype == MU_FP16 ? 0x1p-25 : 0); /* subnormals */
    for (int64_t i = 0; i < x.count; i++) {
        double found = mu_dtype_get(x.buffer.data, x.buffer.dtype, i);
        if (!(fabs(found - x.plain[i]) <= rounding * fabs(x.plain[i]) + slack))
            fail_msg("%s, %s: element %" PRId64 " of %" PRId64 " is %.9g, not %.9g",
                     t->device->kind.text, mu_dtype_name(t->dtype), i, x.count, found, x.plain[i]);
    }
    t->digest = XXH3_64bits_withSeed(x.buffer.data,
                                     (size_t)(x.count * mu_dtype_size(x.buffer.dtype)), t->digest);
}
