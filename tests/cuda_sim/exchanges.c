/* Exchanges between simulated GPUs. Each test is a job of its own, since most end in a failure. */
#include "base/common.h"
#include "comm/attach.h"
#include "comm/check.h"
#include "comm/mpi.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { COUNT = 64 };

static mu_comm *comm;
static mu_device *gpu;
static mu_buffer buffer;
static mu_error error;

static void open_card(int card)
{
    gpu = mu_device_open("cuda", card, 1, &error);
    assert_non_null(gpu);
    buffer = (mu_buffer){gpu->ops->allocate(gpu, COUNT * sizeof(float), false, &error), MU_FP32};
}

static void attach_card(int card)
{
    open_card(card);
    if (!mu_comm_attach(comm, gpu, &error))
        fail_msg("%s", error.text);
}

static int close_card(void **state)
{
    mu_comm_detach(comm);
    mu_device_close(gpu);
    return 0;
}

/* From rank 0 to rank 1. The other ranks, and one whose count is 0, post nothing. */
static void start_transfer(int64_t sent, int64_t received)
{
    int64_t count = comm->rank == 0 ? sent : comm->rank == 1 ? received : 0;
    comm->ops->post(
        comm, MU_CHANNEL_WEIGHTS,
        (mu_transfer){!comm->rank, comm->rank == 0, buffer.data, count * (int64_t)sizeof(float)});
    comm->ops->start(comm, MU_CHANNEL_WEIGHTS);
}

static void expect_error(mu_code code, const char *text)
{
    if (error.code != code || !strstr(error.text, text))
        fail_msg("expected \"%s\", not: %s", text, error.text);
}

static void expect_all_to_fail(mu_code code, const char *text)
{
    assert_false(mu_comm_agree(comm, gpu->ops->finish(gpu, &error), &error));
    expect_error(code, text);
}

/* Rank 1 passes on to rank 2 what it gets from rank 0, with no wait between the two. */
static void expect_a_relay(void)
{
    float values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = comm->rank == 0 ? (float)i : -1;
    gpu->ops->upload(gpu, buffer.data, values, sizeof values);
    start_transfer(COUNT, COUNT);
    if (comm->rank > 0)
        comm->ops->post(comm, MU_CHANNEL_WEIGHTS,
                        (mu_transfer){3 - comm->rank, comm->rank == 1, buffer.data, sizeof values});
    comm->ops->start(comm, MU_CHANNEL_WEIGHTS);
    comm->ops->wait(comm, MU_CHANNEL_WEIGHTS);
    gpu->ops->download(gpu, values, buffer.data, sizeof values);
    assert_true(mu_comm_agree(comm, gpu->ops->finish(gpu, &error), &error));
    for (int i = 0; i < COUNT; i++)
        assert_true(values[i] == (float)i);
}

static void through_nccl(void **state)
{
    attach_card(comm->rank);
    assert_string_equal(mu_comm_route(comm), "NCCL");
    expect_a_relay();
    assert_true(mu_comm_check(comm, gpu, true, &error));
    setenv("MUOND_SIM_FAULT", comm->rank == 2 ? "garble" : "", 1);
    assert_false(mu_comm_check(comm, gpu, false, &error));
    expect_error(MU_FAILED, "what rank 2 sent to rank 0 arrived damaged");
}

static void on_a_shared_card(void **state)
{
    attach_card(comm->rank % 2);
    assert_string_equal(mu_comm_route(comm), "MPI through pinned memory");
    expect_a_relay();
    assert_true(mu_comm_check(comm, gpu, true, &error));
    mu_comm_detach(comm);
    assert_string_equal(mu_comm_route(comm), "MPI");
}

static void with_a_shared_card_hidden(void **state)
{
    open_card(0);
    gpu->identity[0] = comm->rank;
    assert_false(mu_comm_attach(comm, gpu, &error));
    expect_error(MU_INTERRUPTED, "two ranks are on one GPU");
}

static void with_a_rank_that_cannot_join(void **state)
{
    setenv("MUOND_SIM_FAULT", comm->rank == 2 ? "join" : "", 1);
    open_card(comm->rank);
    assert_false(mu_comm_attach(comm, gpu, &error));
    expect_error(MU_INTERRUPTED, "rank 2: cuda:2: NCCL failed in ncclCommInitRankConfig");
}

static void of_different_sizes(void **state)
{
    attach_card(comm->rank);
    start_transfer(COUNT - 1, COUNT);
    expect_all_to_fail(MU_INTERRUPTED, "a send and its receive differ in size");
}

static void without_the_wait(void **state)
{
    attach_card(comm->rank);
    start_transfer(COUNT, COUNT);
    gpu->ops->zero(gpu, buffer, COUNT);
    expect_all_to_fail(MU_FAILED, "a wait is missing");
}

/* With far more work behind it than CUDA's queue holds. */
static void that_nobody_answers(void **state)
{
    attach_card(comm->rank);
    gpu->patience = comm->rank == 0 ? 0.2 : gpu->patience;
    start_transfer(COUNT, 0);
    comm->ops->wait(comm, MU_CHANNEL_WEIGHTS);
    for (int i = 0; i < 3000; i++)
        gpu->ops->zero(gpu, buffer, COUNT);
    expect_all_to_fail(MU_INTERRUPTED, "cuda:0: gave up on queued work, or another rank");
}

int main(int count, char **arguments)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(through_nccl, close_card),
        cmocka_unit_test_teardown(on_a_shared_card, close_card),
        cmocka_unit_test_teardown(with_a_shared_card_hidden, close_card),
        cmocka_unit_test_teardown(with_a_rank_that_cannot_join, close_card),
        cmocka_unit_test_teardown(of_different_sizes, close_card),
        cmocka_unit_test_teardown(without_the_wait, close_card),
        cmocka_unit_test_teardown(that_nobody_answers, close_card),
    };
    if (count != 2 || !(comm = mu_mpi_open(&error)))
        return 2;
    cmocka_set_test_filter(arguments[1]);
    if (cmocka_run_group_tests(tests, NULL, NULL) != 0 || !gpu)
        return 1;
    mu_mpi_close(comm);
    return 0;
}
