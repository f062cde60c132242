/*
 * The elementary functions that decide a run's bits. The C library's may differ in the last bit
 * between versions and processors. These are made only of operations that IEEE 754 rounds
 * correctly, in a fixed order, so they give the same bits everywhere.
 */
#pragma once

typedef struct {
    double sin, cos;
} mu_sine_and_cosine;

/* The natural logarithm and its inverse, within 2 units in the last place. */
double mu_ln(double x);
double mu_exp(double x);

/* For x >= 0. The error grows with |y ln x|, by up to 3 units in the last place for each 1. */
double mu_pow(double x, double y);

/* Within 2^-52. Beyond |x| = 2^27, the error may be as large as that of rounding x. */
mu_sine_and_cosine mu_sincos(double x);
