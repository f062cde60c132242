/* Ends a job early enough to save before its time is up, judged by what it has measured. */
#pragma once

#include "daemon/options.h"

typedef struct {
    double at;           /* by mu_wall_time(); 0 if there is none */
    double asked_at;     /* by mu_now() */
    double longest_wait; /* between two chances to stop */
    double longest_save;
} mu_deadline;

/* The earlier of --deadline and Slurm's end of the job. */
mu_deadline mu_deadline_of(const mu_options *options);

/* Ask at every chance to stop, with the duration of the latest save: is this the last good one? */
bool mu_deadline_is_near(mu_deadline *deadline, double save_seconds);
