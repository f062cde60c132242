/* Placements on machines that hwloc makes up from a description. */
#include "placement/placement.h"
#include "base/common.h"
#include "base/random.h"
#include "base/text.h"

#include <hwloc/glibc-sched.h>
#include <math.h>
#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

/* As Linux numbers them, the hyperthreads of core i are CPUs i and i + 8. */
#define TWO_SOCKETS "package:2 [numa] core:4 pu:2(indexes=0,8,1,9,2,10,3,11,4,12,5,13,6,14,7,15)"
#define CHIPLETS "package:2 [numa] l3:2 core:6 pu:1"
#define LARGE "package:2 group:2 [numa] l3:2 core:8 pu:2"

enum { MAX_RANKS = 40 };

typedef struct {
    mu_placement_node node;
    mu_placement_request ranks[MAX_RANKS];
} machine;

static machine m;

static cpu_set_t set_of(const char *list)
{
    cpu_set_t set;
    hwloc_bitmap_t bits = hwloc_bitmap_alloc();
    assert_int_equal(hwloc_bitmap_list_sscanf(bits, list), 0);
    hwloc_cpuset_to_glibc_sched_affinity(m.node.topology, bits, &set, sizeof set);
    hwloc_bitmap_free(bits);
    return set;
}

static mu_text text_of(cpu_set_t set)
{
    mu_text text;
    hwloc_bitmap_t bits = hwloc_bitmap_alloc();
    hwloc_cpuset_from_glibc_sched_affinity(m.node.topology, bits, &set, sizeof set);
    hwloc_bitmap_list_snprintf(text.text, sizeof text.text, bits);
    hwloc_bitmap_free(bits);
    return text;
}

static int discard_machine(void **state)
{
    if (m.node.topology)
        hwloc_topology_destroy(m.node.topology);
    m = (machine){0};
    return 0;
}

static void launch(const char *description, const char *allowed, int ranks, int threads)
{
    discard_machine(NULL);
    m.node = (mu_placement_node){.ranks = m.ranks, .count = ranks};
    assert_int_equal(hwloc_topology_init(&m.node.topology), 0);
    assert_int_equal(hwloc_topology_set_synthetic(m.node.topology, description), 0);
    assert_int_equal(hwloc_topology_load(m.node.topology), 0);
    for (int i = 0; i < ranks; i++)
        m.ranks[i] = (mu_placement_request){
            .rank = i, .threads = threads, .quota = INFINITY, .allowed = set_of(allowed)};
}

static void expect_ranks(const char *expected)
{
    mu_path found = {""};
    for (int i = 0; i < m.node.count; i++)
        found = mu_path_of("%s%s%s", found.text, i ? " " : "",
                           text_of(mu_placement_of_rank(&m.node, i).rank).text);
    assert_string_equal(found.text, expected);
}

static void expect_threads(int rank, const char *expected)
{
    mu_placement placement = mu_placement_of_rank(&m.node, rank);
    mu_path found = {""};
    for (int i = 0; i < placement.threads; i++)
        found = mu_path_of("%s%s%s", found.text, i ? " " : "",
                           text_of(mu_placement_of_thread(&m.node, &placement, i)).text);
    assert_string_equal(found.text, expected);
}

static void expect_helpers(int rank, const char *expected)
{
    assert_string_equal(text_of(mu_placement_of_rank(&m.node, rank).helpers).text, expected);
}

static void ranks_divide_sockets_and_then_caches(void **state)
{
    launch(TWO_SOCKETS, "0-15", 2, 8);
    expect_ranks("0-3,8-11 4-7,12-15");
    launch(TWO_SOCKETS, "0-15", 4, 4);
    expect_ranks("0-1,8-9 2-3,10-11 4-5,12-13 6-7,14-15");
    launch(CHIPLETS, "0-23", 4, 6);
    expect_ranks("0-5 6-11 12-17 18-23");
}

static void what_is_left_over_goes_to_keep_boundaries(void **state)
{
    launch(CHIPLETS, "1-23", 2, 11);
    expect_ranks("1-11 12-23");
    launch(CHIPLETS, "0-22", 2, 11);
    expect_ranks("0-11 12-22");
    launch(CHIPLETS, "0-23", 5, 4);
    expect_ranks("0-3 4-7 8-11 12-17 18-23");
}

static void equal_parts_come_before_boundaries(void **state)
{
    launch(CHIPLETS, "0-23", 3, 8);
    expect_ranks("0-7 8-15 16-23");
    expect_helpers(1, "0-23");
}

static void ranks_share_a_core_only_if_they_must(void **state)
{
    launch(TWO_SOCKETS, "0-15", 5, 2);
    expect_ranks("0,8 1,9 2-3,10-11 4-5,12-13 6-7,14-15");
    launch("core:2 pu:2", "0-3", 3, 1);
    expect_ranks("0 1 2-3");
}

static void ranks_with_more_threads_than_cpus_are_not_bound(void **state)
{
    launch("core:2 pu:1", "0-1", 3, 1);
    expect_ranks("0-1 0-1 0-1");
    launch("core:2 pu:1", "0-1", 1, 3);
    expect_threads(0, "0-1 0-1 0-1");
}

static void each_core_gets_a_thread_before_any_gets_two(void **state)
{
    launch(TWO_SOCKETS, "0-15", 2, 4);
    expect_threads(1, "4-7,12-15 5,13 6,14 7,15");
    launch(TWO_SOCKETS, "0-15", 2, 6);
    expect_threads(0, "0-3,8-11 0,8 1,9 1,9 2,10 3,11");
    launch(TWO_SOCKETS, "0-3,9", 1, 5); /* cores of unequal size */
    expect_threads(0, "0-3,9 1,9 1,9 2 3");
    launch("pu:3", "0-2", 1, 3); /* no cores at all */
    expect_threads(0, "0-2 1 2");
}

static void a_few_threads_may_use_every_core(void **state)
{
    launch(LARGE, "0-127", 1, 3);
    expect_threads(0, "0-127 0-127 0-127");
    launch(LARGE, "0-127", 2, 2);
    expect_threads(1, "64-127 64-127");
}

static void under_a_quota_ranks_keep_only_to_numa_nodes(void **state)
{
    launch(CHIPLETS, "0-23", 4, 6);
    for (int i = 0; i < 4; i++)
        m.ranks[i].quota = 23.5;
    expect_ranks("0-11 0-11 12-23 12-23");
    assert_false(mu_placement_of_rank(&m.node, 0).pinned);
    m.ranks[0].quota = 24; /* as in a pod that has cores of its own */
    expect_threads(0, "0-5 1 2 3 4 5");
}

static void a_launchers_binding_is_only_narrowed(void **state)
{
    launch(CHIPLETS, "0-11", 4, 6);
    m.ranks[1].allowed = m.ranks[3].allowed = set_of("12-23");
    expect_ranks("0-5 12-17 6-11 18-23");
    assert_int_equal(mu_placement_cpus_per_rank(&m.node, 3), 6);
    m.ranks[3].allowed = set_of("20");
    expect_ranks("0-5 12-23 6-11 20");
    expect_helpers(3, "20");
    assert_int_equal(mu_placement_cpus_per_rank(&m.node, 1), 12);
}

static void helpers_may_use_the_ranks_whole_numa_node(void **state)
{
    launch(CHIPLETS, "0-22", 23, 1);
    expect_helpers(0, "0-11");
    expect_helpers(22, "12-22");
}

static void ranks_go_near_their_gpus(void **state)
{
    launch(CHIPLETS, "0-23", 3, 1);
    m.ranks[0].near = m.ranks[2].near = set_of("12-23");
    m.ranks[1].near = set_of("0-11");
    expect_ranks("12-17 0-11 18-23");
    expect_helpers(0, "12-23");
}

static void but_not_if_few_cpus_are_allowed_there(void **state)
{
    launch(CHIPLETS, "0-13", 2, 1);
    m.ranks[0].near = m.ranks[1].near = set_of("12-23");
    expect_ranks("0-6 7-13");
    launch(CHIPLETS, "0-11", 1, 1);
    m.ranks[0].near = set_of("12-23");
    expect_ranks("0-11");
}

/* Returns the rank's CPUs. */
static cpu_set_t check_rank(int rank)
{
    mu_placement placement = mu_placement_of_rank(&m.node, rank);
    cpu_set_t either, reached = {0};
    CPU_OR(&either, &placement.rank, &placement.helpers);
    assert_true(CPU_EQUAL(&either, &placement.helpers));
    CPU_OR(&either, &placement.helpers, &m.ranks[rank].allowed);
    assert_true(CPU_EQUAL(&either, &m.ranks[rank].allowed));
    for (int thread = 0; thread < placement.threads; thread++) {
        cpu_set_t own = mu_placement_of_thread(&m.node, &placement, thread);
        int sharing = 0;
        for (int other = 0; other < placement.threads; other++) {
            cpu_set_t others = mu_placement_of_thread(&m.node, &placement, other);
            sharing += CPU_EQUAL(&own, &others);
        }
        assert_in_range(sharing, 1, CPU_COUNT(&own));
        CPU_OR(&reached, &reached, &own);
    }
    assert_true(CPU_EQUAL(&reached, &placement.rank));
    return placement.rank;
}

static void ranks_tile_any_set_of_cpus_and_have_room_for_their_threads(void **state)
{
    static const char *const machines[] = {TWO_SOCKETS, CHIPLETS, "package:3 [numa] core:3 pu:4"};
    uint64_t draws = 0;
    for (int trial = 0; trial < 300; trial++) {
        launch(machines[trial % MU_COUNT(machines)], "0", MAX_RANKS, 1);
        cpu_set_t allowed = set_of("0"), covered = {0};
        for (int cpu = 1; cpu < hwloc_get_nbobjs_by_type(m.node.topology, HWLOC_OBJ_PU); cpu++) {
            if (mu_random(1, draws++) % 4)
                CPU_SET((size_t)cpu, &allowed);
        }
        int cpus = CPU_COUNT(&allowed), total = 0;
        m.node.count = 1 + (int)(mu_random(1, draws++) % (uint64_t)(trial % 2 ? cpus : 4)) % cpus;
        int threads = 1 + (int)(mu_random(1, draws++) % (uint64_t)(cpus / m.node.count));
        for (int i = 0; i < m.node.count; i++) {
            m.ranks[i].allowed = allowed;
            m.ranks[i].threads = threads;
        }
        for (int i = 0; i < m.node.count; i++) {
            cpu_set_t own = check_rank(i);
            CPU_OR(&covered, &covered, &own);
            total += CPU_COUNT(&own);
        }
        assert_true(CPU_EQUAL(&covered, &allowed));
        assert_int_equal(total, cpus);
    }
}

static void the_description_is_one_short_line(void **state)
{
    launch(TWO_SOCKETS, "0-15", 2, 8);
    assert_string_equal(mu_placement_describe(&m.node).text,
                        "rank 0 on CPUs 0-3,8-11 (NUMA node 0), rank 1 on CPUs 4-7,12-15 (NUMA "
                        "node 1); threads are pinned to cores");
    launch(TWO_SOCKETS, "0-15", 1, 1);
    assert_string_equal(mu_placement_describe(&m.node).text,
                        "rank 0 on CPUs 0-15 (NUMA nodes 0-1)");
    launch(CHIPLETS, "0-23", 24, 1);
    assert_non_null(
        strstr(mu_placement_describe(&m.node).text, "rank 7 on CPU 7 (NUMA node 0), and 16 more"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_divide_sockets_and_then_caches),
        cmocka_unit_test(what_is_left_over_goes_to_keep_boundaries),
        cmocka_unit_test(equal_parts_come_before_boundaries),
        cmocka_unit_test(ranks_share_a_core_only_if_they_must),
        cmocka_unit_test(ranks_with_more_threads_than_cpus_are_not_bound),
        cmocka_unit_test(each_core_gets_a_thread_before_any_gets_two),
        cmocka_unit_test(a_few_threads_may_use_every_core),
        cmocka_unit_test(under_a_quota_ranks_keep_only_to_numa_nodes),
        cmocka_unit_test(a_launchers_binding_is_only_narrowed),
        cmocka_unit_test(helpers_may_use_the_ranks_whole_numa_node),
        cmocka_unit_test(ranks_go_near_their_gpus),
        cmocka_unit_test(but_not_if_few_cpus_are_allowed_there),
        cmocka_unit_test(ranks_tile_any_set_of_cpus_and_have_room_for_their_threads),
        cmocka_unit_test(the_description_is_one_short_line),
    };
    return cmocka_run_group_tests(tests, NULL, discard_machine);
}
