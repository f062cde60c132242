#include "device/self_test/self_test.h"

#include "device/cpu/cpu.h"
#include "device/self_test/trial.h"

#include <math.h>

/* The first is the short test's. Together they reach each size of a GPU's teams, tiles, bands. */
static const mu_trial_shape shapes[] = {
    {3, 523, 19, 24, 40, {1, 67, 2, 1, 10}},       {1, 1, 1, 1, 1, {1, 1, 1, 1, 2}},
    {37, 54, 37, 131, 55, {2, 37, 6, 2, 18}},      {64, 128, 64, 128, 32, {2, 128, 4, 2, 64}},
    {300, 9, 300, 3, 7, {1, 9, 2, 2, 70}},         {2, 8203, 5, 9, 1101, {1, 2059, 1, 1, 4}},
    {24, 2048, 256, 256, 256, {1, 96, 2, 1, 128}}, {1, 1, 1, 2067, 3, {1, 1, 1, 1, 2}},
};

static double value_at(const mu_trial_array *array, int64_t index)
{
    return array->content == MU_TRIAL_DOUBLES ? ((const double *)array->host)[index]
                                              : mu_dtype_get(array->host, array->dtype, index);
}

/* Two right results may round to neighbours, so the last bit may differ. */
static bool compare(const mu_trial_array *found, const mu_trial_array *wanted, double slack,
                    double *worst, mu_error *error)
{
    double last_bit =
        wanted->content == MU_TRIAL_DOUBLES ? 0 : 2 * mu_trial_rounding(wanted->dtype);
    double largest = 0x1p-100, smallest_step = wanted->dtype == MU_FP16 ? 0x1p-24 : 0;
    for (int64_t i = 0; i < wanted->count; i++)
        largest = fmax(largest, fabs(value_at(wanted, i)));
    for (int64_t i = 0; i < wanted->count; i++) {
        double ours = value_at(found, i), theirs = value_at(wanted, i);
        double excess = fabs(ours - theirs) - fmax(last_bit * fabs(theirs), smallest_step);
        if (!(excess <= slack * largest))
            return mu_fail(error, MU_FAILED,
                           "element %" PRId64 " of %" PRId64 " is %.7g, and on the CPU %.7g", i,
                           wanted->count, ours, theirs);
        *worst = fmax(*worst, excess / (slack * largest));
    }
    return true;
}

static bool run_case(mu_device *device, mu_device *cpu, const mu_trial_operation *operation,
                     mu_trial_shape shape, mu_dtype dtype, double *worst, mu_error *error)
{
    mu_trial trials[] = {{cpu, dtype, shape}, {device, dtype, shape}, {device, dtype, shape, 1}};
    bool ok = true;
    for (mu_trial *trial = trials; ok && trial < trials + MU_COUNT(trials); trial++) {
        trial->slack = 1e-5;
        operation->run(trial);
        ok = mu_trial_collect(trial, error);
    }
    for (int i = 0; ok && i < trials[0].array_count; i++) {
        const mu_trial_array *first = &trials[1].arrays[i], *second = &trials[2].arrays[i];
        if (first->content == MU_TRIAL_IGNORED)
            continue;
        ok = compare(first, &trials[0].arrays[i], trials[0].slack, worst, error);
        if (ok && memcmp(first->host, second->host, (size_t)first->bytes) != 0)
            ok = mu_fail(error, MU_FAILED, "a second run gave other bits");
    }
    for (int i = 0; i < MU_COUNT(trials); i++)
        mu_trial_free(&trials[i]);
    return ok;
}

bool mu_self_test(mu_device *device, bool thorough, mu_self_test_listener *listener, void *context,
                  mu_error *error)
{
    mu_device *cpu = mu_cpu_open(NULL, 1, error);
    if (!cpu)
        return false;
    bool ok = true;
    for (const mu_trial_operation *operation = mu_trial_operations; ok && operation->name;
         operation++) {
        mu_self_test_result result = {operation->name};
        for (; ok && result.cases < (thorough ? MU_COUNT(shapes) : 1) * MU_DTYPES; result.cases++) {
            int shape = result.cases / MU_DTYPES;
            mu_dtype dtype = result.cases % MU_DTYPES;
            ok = run_case(device, cpu, operation, shapes[shape], dtype, &result.worst, error) ||
                 mu_fail_within(error, "%s fails the self-test of %s in %s, shape %d",
                                device->name.text, operation->name, mu_dtype_name(dtype), shape);
        }
        if (ok && listener)
            listener(context, result);
    }
    cpu->ops->close(cpu);
    return ok;
}
