#include "optim/schedule.h"

#include "base/elementary.h"

#include <math.h>

static double warmup_factor(const mu_schedule *schedule, int64_t update)
{
    double done = (double)(update + 1), length = (double)schedule->warmup_steps;
    return schedule->warmup_kind == MU_WARMUP_LOG && length > 1 ? mu_ln(done) / mu_ln(length)
                                                                : done / length;
}

double mu_schedule_factor(const mu_schedule *schedule, int64_t update, int64_t steps)
{
    if (update < schedule->warmup_steps)
        return warmup_factor(schedule, update);
    int64_t start =
        schedule->kind == MU_WSD ? steps - schedule->decay_steps : schedule->warmup_steps;
    if (schedule->kind == MU_CONSTANT || update < start)
        return 1;
    double progress = update < steps ? (double)(update - start) / (double)(steps - start) : 1;
    double shape =
        schedule->kind == MU_COSINE ? (1 + mu_sincos(M_PI * progress).cos) / 2 : 1 - progress;
    return schedule->final_fraction + (1 - schedule->final_fraction) * shape;
}
