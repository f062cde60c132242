#include "lm/model/rope.h"

#include "base/elementary.h"

#include <math.h>

static double clamp_fraction(double value)
{
    return fmin(fmax(value, 0), 1);
}

/* The pair, as a real number, that makes so many turns over the original context. */
static double pair_with_turns(const mu_rope *rope, int64_t head_dim, double turns)
{
    return (double)head_dim * mu_ln((double)rope->original_length / (turns * 2 * M_PI)) /
           (2 * mu_ln(rope->theta));
}

static double kept_by_yarn(const mu_rope *rope, int64_t head_dim, int64_t pair)
{
    double low = pair_with_turns(rope, head_dim, rope->beta_fast);
    double high = pair_with_turns(rope, head_dim, rope->beta_slow);
    low = fmax(rope->truncate ? floor(low) : low, 0);
    high = fmin(rope->truncate ? ceil(high) : high, (double)head_dim - 1);
    return 1 - clamp_fraction(((double)pair - low) / (high == low ? 0.001 : high - low));
}

static double kept_by_llama3(const mu_rope *rope, double frequency)
{
    double turns = (double)rope->original_length * frequency / (2 * M_PI);
    return clamp_fraction((turns - rope->low_freq_factor) /
                          (rope->high_freq_factor - rope->low_freq_factor));
}

/* In radians per position. */
static double frequency_of(const mu_rope *rope, int64_t head_dim, int64_t pair)
{
    double frequency = mu_pow(rope->theta, -2.0 * (double)pair / (double)head_dim);
    double kept = 0; /* the fraction that is not slowed down */
    switch (rope->type) {
    case MU_ROPE_DEFAULT:
        return frequency;
    case MU_ROPE_LINEAR:
        break;
    case MU_ROPE_LLAMA3:
        kept = kept_by_llama3(rope, frequency);
        break;
    case MU_ROPE_YARN:
        kept = kept_by_yarn(rope, head_dim, pair);
        break;
    }
    return frequency * (kept + (1 - kept) / rope->factor);
}

void mu_rope_angles(const mu_rope *rope, int64_t head_dim, int64_t seq_len, double score_factor,
                    float *angles)
{
    double length = sqrt(score_factor) * (rope->type == MU_ROPE_YARN ? rope->attention_factor : 1);
    int64_t half = head_dim / 2;
    for (int64_t pair = 0; pair < half; pair++) {
        double frequency = frequency_of(rope, head_dim, pair);
        for (int64_t position = 0; position < seq_len; position++) {
            float *row = angles + position * head_dim;
            mu_sine_and_cosine turn = mu_sincos((double)position * frequency);
            row[pair] = (float)(length * turn.cos);
            row[half + pair] = (float)(length * turn.sin);
        }
    }
}
