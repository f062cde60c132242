#include "daemon/deadline.h"

#include "base/common.h"

#include <math.h>

static const double LEAST_DATE = 1e9; /* in 2001; any less counts from now */
static const double CAUTION = 1.5, EXIT_SECONDS = 2;

mu_deadline mu_deadline_of(const mu_options *options)
{
    double given = options->deadline;
    if (given > 0 && given < LEAST_DATE)
        given += mu_wall_time();
    /* A node daemon would launch its ranks again at once. */
    const char *text = options->supervised ? NULL : getenv("SLURM_JOB_END_TIME");
    double slurm = text ? strtod(text, NULL) : 0;
    return (mu_deadline){slurm >= LEAST_DATE && (given == 0 || slurm < given) ? slurm : given};
}

bool mu_deadline_is_near(mu_deadline *deadline, double save_seconds)
{
    if (deadline->at == 0)
        return false;
    double now = mu_now();
    if (deadline->asked_at > 0)
        deadline->longest_wait = fmax(deadline->longest_wait, now - deadline->asked_at);
    deadline->asked_at = now;
    deadline->longest_save = fmax(deadline->longest_save, save_seconds);
    /* To go on is to risk the next wait, then a save that has just begun, then the final one. */
    double needed = CAUTION * (deadline->longest_wait + 2 * deadline->longest_save) + EXIT_SECONDS;
    return mu_wall_time() + needed >= deadline->at;
}
