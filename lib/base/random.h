/*
 * Random numbers without state: each is a function of a key and a counter, so any rank computes
 * any part of a stream. Checkpoints depend on these functions, and golden tests pin them.
 */
#pragma once

#include <stdint.h>

uint64_t mu_random(uint64_t key, uint64_t counter);

/* The key of the stream called `name`. */
uint64_t mu_random_key(uint64_t seed, const char *name);

/* Values [first, first + count) of a stream of normal numbers with mean 0. */
typedef void mu_normal_sampler(uint64_t key, int64_t first, int64_t count, double deviation,
                               float *values);
mu_normal_sampler mu_random_normal;

/* As the C library rounds them. This is only to draw an older LoRA run's base again. */
mu_normal_sampler mu_random_normal_by_libm;

/* Where a keyed permutation of [0, size) sends `index`. */
int64_t mu_random_permute(uint64_t key, int64_t size, int64_t index);
