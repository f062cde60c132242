/*
 * Each function reduces its argument to a short interval and sums a Taylor series there. A constant
 * that is subtracted k times is split into parts whose products with k are exact (Cody and Waite).
 */
#include "base/elementary.h"

#include "base/common.h"

#include <math.h>

static const double LN_2[] = {0x1.62e42feep-1, 0x1.a39ef35793c76p-33};
static const double HALF_PI[] = {0x1.921fb5p+0, 0x1.110b46p-26, 0x1.1a62633145c07p-54};

/* c[0] + c[1] x + ..., as an even and an odd half that the processor computes side by side. */
#define SERIES(x, c) series(x, c, MU_COUNT(c))

static inline double series(double x, const double *c, int even_count)
{
    double square = x * x, even = c[even_count - 2], odd = c[even_count - 1];
#pragma GCC unroll 8
    for (int i = even_count - 4; i >= 0; i -= 2) {
        even = even * square + c[i];
        odd = odd * square + c[i + 1];
    }
    return even + x * odd;
}

/* With s = f / (2 + f), ln(1 + f) = 2 atanh s = f - s (f - 2 s^2 / 3 - 2 s^4 / 5 - ...). */
double mu_ln(double x)
{
    static const double atanh_terms[] = {2.0 / 3,  2.0 / 5,  2.0 / 7,  2.0 / 9,  2.0 / 11,
                                         2.0 / 13, 2.0 / 15, 2.0 / 17, 2.0 / 19, 2.0 / 21};
    if (x <= 0)
        return x == 0 ? -INFINITY : NAN;
    if (!isfinite(x))
        return x;
    int exponent;
    double mantissa = frexp(x, &exponent);
    int doubled = mantissa < M_SQRT1_2;
    double k = exponent - doubled, f = mantissa * (1 + doubled) - 1, s = f / (2 + f);
    double rest = s * (f - s * s * SERIES(s * s, atanh_terms));
    return k * LN_2[0] + (f - (rest - k * LN_2[1]));
}

double mu_exp(double x)
{
    static const double terms[] = {1.0 / 2,        1.0 / 6,         1.0 / 24,
                                   1.0 / 120,      1.0 / 720,       1.0 / 5040,
                                   1.0 / 40320,    1.0 / 362880,    1.0 / 3628800,
                                   1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};
    if (isnan(x))
        return x;
    x = fmax(fmin(x, 750), -750); /* beyond these, the result is infinite or zero */
    double k = rint(x * M_LOG2E), r = x - k * LN_2[0] - k * LN_2[1];
    return ldexp(1 + (r + r * r * SERIES(r, terms)), (int)k);
}

double mu_pow(double x, double y)
{
    return y == 0 ? 1 : mu_exp(y * mu_ln(x));
}

mu_sine_and_cosine mu_sincos(double x)
{
    static const double sine_terms[] = {
        -1.0 / 6,        1.0 / 120,        -1.0 / 5040,          1.0 / 362880,
        -1.0 / 39916800, 1.0 / 6227020800, -1.0 / 1307674368000, 1.0 / 355687428096000};
    static const double cosine_terms[] = {
        -1.0 / 2,       1.0 / 24,        -1.0 / 720,         1.0 / 40320,
        -1.0 / 3628800, 1.0 / 479001600, -1.0 / 87178291200, 1.0 / 20922789888000};
    if (!isfinite(x))
        return (mu_sine_and_cosine){NAN, NAN};
    if (fabs(x) > 0x1p27)
        x = fmod(x, 2 * M_PI);
    double k = rint(x * M_2_PI), r = x - k * HALF_PI[0] - k * HALF_PI[1] - k * HALF_PI[2];
    double sine = r + r * r * r * SERIES(r * r, sine_terms);
    double cosine = 1 + r * r * SERIES(r * r, cosine_terms);
    double by_quadrant[] = {sine, cosine, -sine, -cosine, sine};
    int64_t quadrant = (int64_t)k & 3;
    return (mu_sine_and_cosine){by_quadrant[quadrant], by_quadrant[quadrant + 1]};
}
