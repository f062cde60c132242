#include "daemon/node/openmpi.h"

#include "base/json.h"
#include "comm/mpi.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

static const mu_cluster_config CLUSTER = {.socket = {"/run/muond/control.sock"}};

/* Those of both versions, since the library that is loaded decides which ones count. */
static json_t *usual_values(void)
{
    return json_pack("{ss ss ss ss ss ss}", "ess_base_jobid", "2100690944", "ess_base_nspace",
                     "prterun-a-10.example-77@0", "ess_base_vpid", "2", "ess_base_num_procs", "317",
                     "orte_hnp_uri", "2100690944.0;tcp://10.9.0.1,10.8.0.1:60199", "prte_hnp_uri",
                     "prterun-a-10.example-77@0.0;tcp://10.9.0.1:60199:24");
}

static bool has_version_4(void)
{
    return strstr(mu_mpi_library().text, "v4.");
}

static void only_the_known_values_reach_orted(void **state)
{
    json_t *values = usual_values();
    json_object_set_new(values, "orte_launch_agent", json_string("something"));
    json_t *words = mu_openmpi_orted(&CLUSTER, values, &(mu_error){0});
    assert_string_equal(json_string_value(json_array_get(words, 0)),
                        has_version_4() ? "orted" : "prted");
    assert_true(mu_json_lists(
        words, mu_json_get_text(values, has_version_4() ? "orte_hnp_uri" : "prte_hnp_uri")));
    assert_false(mu_json_lists(words, "orte_launch_agent") || mu_json_lists(words, "something"));
    json_decref(words);
    json_decref(values);
}

static void odd_values_are_refused_by_name(void **state)
{
    const char *job = has_version_4() ? "ess_base_jobid" : "ess_base_nspace";
    const char *uri = has_version_4() ? "orte_hnp_uri" : "prte_hnp_uri";
    const char *const cases[][2] = {{"ess_base_vpid", ""},
                                    {"ess_base_vpid", "2 3"},
                                    {job, "--help"},
                                    {job, "$HOME"},
                                    {uri, "file:/etc/hosts"}};
    for (int i = 0; i < MU_COUNT(cases); i++) {
        mu_error error;
        json_t *values = usual_values();
        json_object_set_new(values, cases[i][0], json_string(cases[i][1]));
        assert_null(mu_openmpi_orted(&CLUSTER, values, &error));
        assert_non_null(strstr(error.text, cases[i][0]));
        json_decref(values);
    }
}

static void the_trace_names_a_rank_that_dies(void **state)
{
    static const struct {
        const char *event;
        int rank;
    } cases[] = {
        {"ACTIVATE PROC [[7,1],12] STATE ABORTED BY SIGNAL AT a.c:1", 12},
        {"ACTIVATE PROC [[7,1],0] STATE FAILED TO START AT a.c:1", 0},
        {"ACTIVATE PROC [prterun-a-9@1,3] STATE EXITED WITH NON-ZERO STATUS AT a.c:1", 3},
        {"ACTIVATE PROC [[7,1],2] STATE RUNNING AT a.c:1", -1},
        {"ACTIVATE PROC [[7,0],2] STATE FAILED TO START AT a.c:1", -1}, /* a daemon */
        {"ACTIVATING JOB prterun-a-9@1 STATE RUNNING", -1},
    };
    static const char *const starts[] = {"[a:9] [[7,0],0]", "[a:9] [prterun-a-9@0,0] [17.5]"};
    static const char *const unfinished[] = {"", "\r45% [00:01, 9it/s]", "[rank0] "};
    for (int i = 0; i < MU_COUNT(cases); i++) {
        for (int j = 0; j < MU_COUNT(starts); j++) {
            for (int k = 0; k < MU_COUNT(unfinished); k++) {
                mu_text line = mu_text_of("%s%s %s", unfinished[k], starts[j], cases[i].event);
                int rank = 99;
                assert_ptr_equal(mu_openmpi_find_trace(line.text, &rank),
                                 line.text + strlen(unfinished[k]));
                assert_int_equal(rank, cases[i].rank);
            }
        }
    }
    assert_null(mu_openmpi_find_trace("<6>step 5, loss 2.1", &(int){0}));
    assert_null(mu_openmpi_find_trace("[rank0] ACTIVATION checkpointing is on", &(int){0}));
}

static void each_launchers_variable_makes_a_rank(void **state)
{
    const char *const names[] = {"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"};
    for (int i = 0; i < MU_COUNT(names); i++) {
        assert_false(mu_mpi_launched());
        setenv(names[i], "1", 1);
        assert_true(mu_mpi_launched());
        unsetenv(names[i]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_known_values_reach_orted),
        cmocka_unit_test(odd_values_are_refused_by_name),
        cmocka_unit_test(the_trace_names_a_rank_that_dies),
        cmocka_unit_test(each_launchers_variable_makes_a_rank),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
