#include "device/test_case.h"

#include <math.h>

static mu_attention describe(test_case *t, mu_attention_shape shape, plain_mask mask, tensor qkv,
                             tensor out)
{
    int64_t workspace = t->ops->attention_workspace(t->device, shape, MU_ATTENTION_AUTO);
    return (mu_attention){
        .shape = shape,
        .window = mask.window,
        .document_starts = {mask.document_starts, mask.document_starts},
        .qkv = qkv.buffer,
        .out = out.buffer,
        .lse = test_blank(t, MU_FP32, out.count / shape.head_dim).buffer,
        .workspace = test_memory(t, workspace),
    };
}

/* From where the maxima stand, they only rise. */
static void check_max_logits(test_case *t, const mu_attention *attention, tensor qkv,
                             double tolerance)
{
    mu_attention_shape shape = attention->shape;
    int64_t width = (shape.heads + 2 * shape.kv_heads) * shape.head_dim;
    tensor maxima = test_random(t, MU_FP32, shape.kv_heads, 1);
    for (int64_t i = 0; i < shape.samples * shape.seq_len * shape.heads; i++) {
        int64_t row = i / shape.heads, position = row % shape.seq_len, head = i % shape.heads;
        int64_t kv_head = head / (shape.heads / shape.kv_heads);
        const double *query = qkv.plain + row * width + head * shape.head_dim;
        int64_t seen =
            position + 1 - mu_attention_first_key(attention, row / shape.seq_len, position);
        for (int64_t back = 0; back < seen; back++) {
            const double *key =
                qkv.plain + (row - back) * width + (shape.heads + kv_head) * shape.head_dim;
            double dot = 0;
            for (int64_t at = 0; at < shape.head_dim; at++)
                dot += query[at] * key[at];
            maxima.plain[kv_head] = fmax(maxima.plain[kv_head], dot / sqrt((double)shape.head_dim));
        }
    }
    t->ops->max_logits(t->device, attention, maxima.buffer);
    test_expect(t, maxima, tolerance);
}

static void check_masked(test_case *t, mu_attention_shape shape, plain_mask mask, double deviation,
                         double tolerance)
{
    int64_t rows = shape.samples * shape.seq_len;
    tensor qkv = test_random(t, t->dtype,
                             rows * (shape.heads + 2 * shape.kv_heads) * shape.head_dim, deviation);
    tensor out = test_blank(t, t->dtype, rows * shape.heads * shape.head_dim);
    mu_attention attention = describe(t, shape, mask, qkv, out);
    check_max_logits(t, &attention, qkv, tolerance);
    t->ops->attention(t->device, &attention);
    plain_attention(out.plain, qkv.plain, shape, mask);
    if (t->dtype == MU_BF16 &&
        t->device->bf16_products.text[0]) /* the weights are then rounded too */
        tolerance += rounding_error(MU_BF16);
    test_expect(t, out, tolerance);

    tensor incoming = test_random(t, t->dtype, out.count, 1);
    tensor gradient = test_blank(t, t->dtype, qkv.count);
    t->ops->attention_backward(t->device, &attention, gradient.buffer, incoming.buffer);
    plain_attention_backward(gradient.plain, incoming.plain, qkv.plain, shape, mask);
    /* The backward pass reads `out`, which is rounded. */
    test_expect(t, gradient, tolerance + deviation * rounding_error(t->dtype));
}

static void check_attention(test_case *t, mu_attention_shape shape, double deviation,
                            double tolerance)
{
    check_masked(t, shape, (plain_mask){0}, deviation, tolerance);
}

static plain_mask documents(test_case *t, mu_attention_shape shape, const int *lengths)
{
    int32_t *starts = test_memory(t, shape.samples * shape.seq_len * (int64_t)sizeof *starts);
    plain_document_starts(starts, shape, lengths);
    return (plain_mask){.document_starts = starts};
}

static void odd_shapes(test_case *t)
{
    check_attention(
        t,
        (mu_attention_shape){.samples = 1, .seq_len = 1, .heads = 1, .kv_heads = 1, .head_dim = 2},
        1, 2e-6);
    check_attention(t,
                    (mu_attention_shape){
                        .samples = 2, .seq_len = 37, .heads = 3, .kv_heads = 1, .head_dim = 18},
                    1, 2e-6);
    check_attention(t,
                    (mu_attention_shape){
                        .samples = 1, .seq_len = 141, .heads = 1, .kv_heads = 1, .head_dim = 6},
                    1, 2e-6);
    check_attention(
        t,
        (mu_attention_shape){.samples = 1, .seq_len = 9, .heads = 2, .kv_heads = 2, .head_dim = 70},
        1, 2e-6);
}

static void aligned_shapes(test_case *t)
{
    check_attention(t,
                    (mu_attention_shape){
                        .samples = 2, .seq_len = 32, .heads = 4, .kv_heads = 2, .head_dim = 32},
                    1, 2e-6);
    check_attention(t,
                    (mu_attention_shape){
                        .samples = 1, .seq_len = 128, .heads = 1, .kv_heads = 1, .head_dim = 64},
                    1, 2e-6);
}

static void a_long_head_that_is_split_among_tasks(test_case *t)
{
    check_attention(t,
                    (mu_attention_shape){
                        .samples = 1, .seq_len = 515, .heads = 1, .kv_heads = 1, .head_dim = 2},
                    1, 2e-6);
}

static void scores_beyond_the_range_of_exp(test_case *t)
{
    check_attention(t,
                    (mu_attention_shape){
                        .samples = 1, .seq_len = 100, .heads = 2, .kv_heads = 1, .head_dim = 16},
                    8, 1e-4);
}

static void windows(test_case *t)
{
    static const int64_t sizes[] = {1, 2, 16, 33, 100, 1000};
    for (int i = 0; i < MU_COUNT(sizes); i++)
        check_masked(t,
                     (mu_attention_shape){
                         .samples = 1, .seq_len = 141, .heads = 2, .kv_heads = 1, .head_dim = 6},
                     (plain_mask){sizes[i]}, 1, 2e-6);
}

static void document_boundaries(test_case *t)
{
    mu_attention_shape shape = {
        .samples = 2, .seq_len = 141, .heads = 2, .kv_heads = 1, .head_dim = 6};
    plain_mask mask = documents(t, shape, (const int[]){1, 1, 14, 16, 77, 5, 64, 0});
    check_masked(t, shape, mask, 1, 2e-6);
    mask.window = 20;
    check_masked(t, shape, mask, 1, 2e-6);
}

/* A weight of 0 times a NaN is a NaN, so only keys that are never touched leave no trace. */
static void masked_tiles_are_skipped(test_case *t)
{
    enum { HALF = 64, WIDTH = 4 };
    mu_attention_shape shape = {
        .samples = 1, .seq_len = (int64_t)2 * HALF, .heads = 1, .kv_heads = 1, .head_dim = WIDTH};
    const plain_mask masks[] = {documents(t, shape, (const int[]){HALF, 0}),
                                {.window = HALF / 2 + 1}};
    for (int i = 0; i < MU_COUNT(masks); i++) {
        tensor qkv = test_random(t, t->dtype, shape.seq_len * 3 * WIDTH, 1);
        tensor out = test_blank(t, t->dtype, shape.seq_len * WIDTH);
        tensor gradient = test_blank(t, t->dtype, qkv.count);
        for (int at = 0; at < HALF / 2 * 3 * WIDTH; at++)
            tensor_set(qkv, at, NAN);
        mu_attention attention = describe(t, shape, masks[i], qkv, out);
        t->ops->attention(t->device, &attention);
        t->ops->attention_backward(t->device, &attention, gradient.buffer,
                                   test_random(t, t->dtype, out.count, 1).buffer);
        for (int64_t at = gradient.count / 2; at < gradient.count; at++)
            assert_true(isfinite(mu_dtype_get(gradient.buffer.data, t->dtype, at)));
    }
}

static void rope_both_ways(test_case *t)
{
    static const mu_attention_shape shapes[] = {
        {2, 37, 3, 1, 18}, {1, 3, 1, 1, 2}, {2, 64, 4, 2, 64}};
    for (int index = 0; index < 2 * MU_COUNT(shapes); index++) {
        mu_attention_shape shape = shapes[index / 2];
        int64_t half = shape.head_dim / 2, width = (shape.heads + 2 * shape.kv_heads) * 2 * half;
        bool backward = index % 2;
        tensor qkv = test_random(t, t->dtype, shape.samples * shape.seq_len * width, 1);
        tensor angles = test_blank(t, MU_FP32, shape.seq_len * shape.head_dim);
        const double *frequencies = test_random(t, MU_FP32, half, 1).plain;
        for (int64_t i = 0; i < angles.count; i++) {
            int64_t position = i / shape.head_dim;
            double angle = (double)position * frequencies[i % half];
            tensor_set(angles, i, i % shape.head_dim < half ? cos(angle) : sin(angle));
        }
        int32_t starts[2 * 64];
        plain_document_starts(starts, shape, (const int[]){5, 1, 40, 0});
        const int32_t *documents = index / 2 == 2 ? NULL : starts;
        t->ops->rope(t->device, qkv.buffer, angles.buffer,
                     (mu_document_starts){documents, documents}, shape, backward);
        plain_rope(qkv.plain, frequencies, documents, shape, backward ? -1 : 1);
        test_expect(t, qkv, 2e-7);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_CASE(odd_shapes),
        TEST_CASE(aligned_shapes),
        TEST_CASE(a_long_head_that_is_split_among_tasks),
        TEST_CASE(scores_beyond_the_range_of_exp),
        TEST_CASE(windows),
        TEST_CASE(document_boundaries),
        TEST_CASE(masked_tiles_are_skipped),
        TEST_CASE(rope_both_ways),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
