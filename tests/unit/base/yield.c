/* The clock and the scheduler are this file's own, so nothing here depends on real time. */
#include "base/yield.h"

#include <sched.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include <cmocka.h>

enum { SECOND = 1000000 };

static int64_t microseconds = SECOND, yield_takes, yields;

int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    *tp = (struct timespec){microseconds / SECOND, microseconds % SECOND * 1000};
    return 0;
}

int sched_yield(void)
{
    microseconds += yield_takes;
    yields++;
    return 0;
}

/* Polls for a second, with a nap whenever it may not yield. Returns the time spent in yields. */
static int64_t poll_beside(int64_t neighbours_turn)
{
    yield_takes = neighbours_turn;
    yields = 0;
    for (int64_t end = microseconds + SECOND; microseconds < end;) {
        if (!mu_try_yield())
            microseconds += 100;
    }
    return yields * yield_takes;
}

static void a_busy_neighbour_gets_few_yields_and_a_brief_one_gets_all(void **state)
{
    assert_int_equal(poll_beside(50), SECOND);
    assert_in_range(poll_beside(3000), 1, SECOND / 10);
    assert_in_range(poll_beside(50), SECOND * 9 / 10, SECOND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_busy_neighbour_gets_few_yields_and_a_brief_one_gets_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
