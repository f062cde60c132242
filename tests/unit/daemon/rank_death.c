/* What the supervisor of a leader does when a rank dies and mpirun does not end. */
#include "daemon/node/supervisor.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

enum { NODES = 3, ALL = (1 << NODES) - 1 };

static mu_member nodes[NODES];
static mu_supervisor leader;

/* Returns the seconds that pass until the leader takes that action. */
static int seconds_until(mu_action_kind kind)
{
    for (int seconds = 0; seconds < 60; seconds++) {
        for (mu_action action; mu_supervisor_next(&leader, &action);) {
            if (action.kind == kind)
                return seconds;
        }
        mu_supervisor_set_time(&leader, leader.reading + 1);
    }
    return -1;
}

static int launch_on_all_nodes(void **state)
{
    for (int node = 0; node < NODES; node++)
        nodes[node] = (mu_member){.name = "N"};
    mu_supervisor_setup setup = {.nodes = nodes, .size = NODES, .ranks = 1, .first_launch_id = 1};
    mu_supervisor_init(&leader, &setup, 0);
    mu_supervisor_configure(&leader, NODES, 600);
    for (int node = 1; node < NODES; node++) {
        mu_heartbeat heartbeat = {.reachable = {{ALL}}, .precedence = (uint64_t)node, .ranks = 1};
        mu_supervisor_on_config(&leader, node, true);
        mu_supervisor_on_heartbeat(&leader, node, &heartbeat);
    }
    return seconds_until(MU_ACTION_LAUNCH) < 0;
}

static void only_the_first_death_counts(void **state)
{
    mu_supervisor_on_rank_death(&leader, 2, 2);
    mu_supervisor_set_time(&leader, leader.reading + 1);
    mu_supervisor_on_rank_death(&leader, 1, 1);
    assert_int_equal(leader.launch.death.rank, 2);
    assert_int_equal(seconds_until(MU_ACTION_KILL), 5);
    mu_supervisor_on_end(&leader, &(mu_launch_end){.error.code = MU_FAILED, .failed = true});
    assert_int_equal(nodes[0].strikes.count + nodes[1].strikes.count, 0);
    assert_int_equal(nodes[2].strikes.count, 1);
}

static void the_kill_gives_no_strike_if_the_ranks_blame_nobody(void **state)
{
    mu_supervisor_on_rank_death(&leader, 2, 2);
    assert_int_equal(seconds_until(MU_ACTION_KILL), 6);
    mu_supervisor_on_end(
        &leader, &(mu_launch_end){.error.code = MU_FAILED, .failed = true, .reported = true});
    for (int node = 0; node < NODES; node++)
        assert_int_equal(nodes[node].strikes.count, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(only_the_first_death_counts, launch_on_all_nodes),
        cmocka_unit_test_setup(the_kill_gives_no_strike_if_the_ranks_blame_nobody,
                               launch_on_all_nodes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
