#include "base/random.h"

#include "base/elementary.h"

#include <math.h>
#include <string.h>
#include <xxhash.h>

/* The finaliser of SplitMix64 (Steele, Lea and Flood, 2014). */
static uint64_t mix(uint64_t x)
{
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

uint64_t mu_random(uint64_t key, uint64_t counter)
{
    return mix(key ^ mix((counter + 1) * 0x9e3779b97f4a7c15));
}

uint64_t mu_random_key(uint64_t seed, const char *name)
{
    return XXH3_64bits_withSeed(name, strlen(name), seed);
}

typedef struct {
    float ln, sin, cos;
} polar_terms;

static polar_terms portable_terms(float uniform, float angle)
{
    mu_sine_and_cosine turn = mu_sincos(angle);
    return (polar_terms){(float)mu_ln(uniform), (float)turn.sin, (float)turn.cos};
}

static polar_terms libm_terms(float uniform, float angle)
{
    polar_terms terms = {.ln = logf(uniform)};
    sincosf(angle, &terms.sin, &terms.cos);
    return terms;
}

/* Box and Muller: one counter gives two neighbouring values. */
static inline void sample_normal(polar_terms (*terms_of)(float uniform, float angle), uint64_t key,
                                 int64_t first, int64_t count, double deviation, float *values)
{
    for (int64_t at = -(first % 2); at < count; at += 2) {
        uint64_t bits = mu_random(key, (uint64_t)(first + at) / 2);
        float uniform = (float)((bits >> 32) + 1) * 0x1p-32f;
        float angle = (float)(bits & 0xffffff) * (float)(2 * M_PI * 0x1p-24);
        polar_terms terms = terms_of(uniform, angle);
        float radius = (float)deviation * sqrtf(-2 * terms.ln);
        if (at >= 0)
            values[at] = radius * terms.cos;
        if (at + 1 < count)
            values[at + 1] = radius * terms.sin;
    }
}

void mu_random_normal(uint64_t key, int64_t first, int64_t count, double deviation, float *values)
{
    sample_normal(portable_terms, key, first, count, deviation, values);
}

void mu_random_normal_by_libm(uint64_t key, int64_t first, int64_t count, double deviation,
                              float *values)
{
    sample_normal(libm_terms, key, first, count, deviation, values);
}

/* A Feistel network on the next power of four, applied until the result is in range. */
int64_t mu_random_permute(uint64_t key, int64_t size, int64_t index)
{
    enum { ROUNDS = 8 };
    int half_bits = 1;
    while ((uint64_t)(size - 1) >> half_bits >> half_bits)
        half_bits++;
    uint64_t mask = (1ULL << half_bits) - 1;
    uint64_t value = (uint64_t)index;
    do {
        uint64_t left = value >> half_bits, right = value & mask;
        for (uint64_t round = 0; round < ROUNDS; round++) {
            uint64_t mixed = left ^ (mu_random(key, right * ROUNDS + round) & mask);
            left = right;
            right = mixed;
        }
        value = left << half_bits | right;
    } while (value >= (uint64_t)size);
    return (int64_t)value;
}
