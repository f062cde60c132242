#include "base/yield.h"

#include "base/common.h"

#include <sched.h>

bool mu_try_yield(void)
{
    const double slow = 0.0005, respite = 0.05;
    static _Thread_local double refused_until;
    double before = mu_now();
    if (before < refused_until)
        return false;
    sched_yield();
    double after = mu_now();
    if (after - before > slow)
        refused_until = after + respite;
    return true;
}
