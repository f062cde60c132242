/*
 * Runs a check on every instruction set that the processor has, in every dtype, and on 1, 2 and 3
 * threads. All that the check `expect`s must have the same bits on each number of threads, and
 * on the instruction sets that promise so.
 */
#pragma once

#include "base/common.h"
#include "device/plain.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

typedef struct {
    mu_device *device;
    const mu_device_ops *ops;
    mu_dtype dtype;
    uint64_t draws, digest;
    void *blocks[512]; /* freed after the check */
    int block_count;
} test_case;

/* A buffer, and beside it what it should hold. The check updates both, each in its own way. */
typedef struct {
    mu_buffer buffer;
    double *plain;
    int64_t count;
} tensor;

typedef void test_body(test_case *t);

void test_case_execute(void **check);
#define TEST_CASE(check)                                           \
    {                                                              \
#check, test_case_execute, .initial_state = &(test_body *) \
        {                                                          \
            check                                                  \
        }                                                          \
    }

/* Exactly `bytes`, so that a sanitizer sees any excess, and full of NaNs. */
void *test_memory(test_case *t, int64_t bytes);

/* For results: NaNs in the buffer, and zeros beside it. */
tensor test_blank(test_case *t, mu_dtype dtype, int64_t count);
tensor test_random(test_case *t, mu_dtype dtype, int64_t count, double deviation);
int32_t *test_tokens(test_case *t, int64_t count, int64_t vocabulary);

/* Sets an element on both sides, rounded to the dtype. */
void tensor_set(tensor x, int64_t index, double value);

/* Each element may be off by its own rounding, and by `tolerance` times the largest element. */
void test_expect(test_case *t, tensor x, double tolerance);

/* The greatest relative error of rounding to a dtype. */
double rounding_error(mu_dtype dtype);
