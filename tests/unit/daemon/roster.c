#include "daemon/node/roster.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

enum { NODES = 5, LINKS = NODES * (NODES - 1) / 2, ALL = (1 << NODES) - 1 };

/* All nodes' standings, after they have told each other often enough. A bit of `links` per pair. */
static mu_roster settle(unsigned links)
{
    mu_roster roster = {NODES, .alike = ALL};
    for (int a = 0, link = 0; a < NODES; a++) {
        roster.nodes[a].hears |= mu_only(a);
        roster.nodes[a].follows = a;
        for (int b = a + 1; b < NODES; b++, link++) {
            roster.nodes[a].hears |= links >> link & 1 ? mu_only(b) : 0;
            roster.nodes[b].hears |= links >> link & 1 ? mu_only(a) : 0;
        }
    }
    for (int round = 0; round < NODES; round++) {
        for (roster.self = NODES - 1; roster.self >= 0; roster.self--)
            roster.nodes[roster.self].follows = mu_roster_choose(&roster);
    }
    roster.self = 0;
    return roster;
}

static mu_nodes group_of(mu_roster roster, int node)
{
    roster.self = node;
    return mu_roster_group(&roster);
}

static void any_network_gives_separate_connected_groups(void **state)
{
    for (unsigned links = 0; links < 1U << LINKS; links++) {
        mu_roster roster = settle(links);
        mu_nodes taken = 0;
        for (roster.self = 0; roster.self < NODES; roster.self++) {
            mu_nodes group = mu_roster_group(&roster);
            assert_int_equal(mu_roster_choose(&roster), roster.nodes[roster.self].follows);
            assert_int_equal(group & taken, 0);
            taken |= group;
            for (int node = 0; node < NODES; node++)
                assert_true(!(group & mu_only(node)) || !(group & ~roster.nodes[node].hears));
        }
    }
}

static void the_first_node_leads_all(void **state)
{
    mu_roster roster = settle((1U << LINKS) - 1);
    assert_int_equal(group_of(roster, 0), ALL);
    assert_int_equal(group_of(roster, 3), 0);
}

static void a_badly_connected_first_node_does_not_block_the_rest(void **state)
{
    mu_roster roster = settle(((1U << LINKS) - 1) & ~0xEU); /* node 0 hears only node 1 */
    assert_int_equal(group_of(roster, 0), 0x03);
    assert_int_equal(group_of(roster, 2), 0x1C);
}

static void leaving_and_unlike_nodes_are_left_out(void **state)
{
    mu_roster roster = settle((1U << LINKS) - 1);
    roster.nodes[1].follows = MU_NOBODY;
    roster.alike &= ~mu_only(4);
    assert_int_equal(group_of(roster, 0), 0x0D);

    roster.nodes[0].follows = MU_NOBODY;
    roster.self = 3;
    assert_int_equal(mu_roster_choose(&roster), 3);
    roster.nodes[2].follows = 2;
    assert_int_equal(mu_roster_choose(&roster), 2);
}

static void the_leader_of_a_job_speaks_until_it_ends(void **state)
{
    mu_roster roster = settle((1U << LINKS) - 1);
    roster.self = 3;
    assert_true(mu_roster_idle(&roster));
    assert_int_equal(mu_roster_speaker(&roster), 0);
    roster.nodes[2].job = 7;
    roster.nodes[2].leads = true;
    assert_false(mu_roster_idle(&roster));
    assert_int_equal(mu_roster_speaker(&roster), 2);
    roster.nodes[3].hears &= ~mu_only(2);
    assert_true(mu_roster_idle(&roster));
    assert_int_equal(mu_roster_speaker(&roster), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_network_gives_separate_connected_groups),
        cmocka_unit_test(the_first_node_leads_all),
        cmocka_unit_test(a_badly_connected_first_node_does_not_block_the_rest),
        cmocka_unit_test(leaving_and_unlike_nodes_are_left_out),
        cmocka_unit_test(the_leader_of_a_job_speaks_until_it_ends),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
