"""Where the threads of real ranks may run. The unit tests have the larger machines."""

import os

import pytest
from harness import assert_same_run, wait_for
from placing import AS_CORES, BOTH, CPUS, FIRST, SECOND, start_on, threads_of, with_files

DEFAULT = {"train.threads": None}


def compute_threads(daemon, count):
    """The training thread's CPUs and then the other compute threads', once they have their name."""
    (pid,) = daemon.pids()
    wait_for(lambda: len(threads_of(pid)[1]) == count - 1, f"{count} compute threads")
    training, compute, _ = threads_of(pid)
    return [training, *compute]


def test_two_ranks_take_a_cpu_each_and_end_on_the_same_bits(new_run):
    run, unplaced = new_run(DEFAULT), new_run({"train.placement": "off"})
    daemon = start_on(CPUS, run, ranks=2)
    assert sorted(sorted(os.sched_getaffinity(pid)) for pid in daemon.pids()) == [
        CPUS[:1],
        CPUS[1:],
    ]
    assert daemon.log.count("placement: rank 0 on CPU ") == 1 and "1 thread each" in daemon.log
    run.ctl("resume")
    daemon.wait()
    assert "placement: off" in unplaced.train(ranks=3)
    assert_same_run(run, unplaced)


def test_helpers_are_not_confined_to_the_cpu_of_their_rank(new_run):
    daemon = start_on(CPUS, new_run(), *AS_CORES, ranks=2)
    for pid in daemon.pids():
        training, _, helpers = threads_of(pid)
        assert len(training) == 1 and helpers and all(cpus == BOTH for cpus in helpers)


def test_threads_are_pinned_only_while_they_fill_the_cores(new_run):
    run = new_run(DEFAULT)
    daemon = start_on(CPUS, run, *AS_CORES)
    assert compute_threads(daemon, 2) == [BOTH, SECOND]
    assert "; threads are pinned to cores" in daemon.log
    for keys, expected in [
        ({"train.placement": "off"}, [BOTH, BOTH]),
        ({"train.placement": "auto"}, [BOTH, SECOND]),
        ({"train.threads": 1}, [BOTH]),
        ({"train.threads": 3}, [BOTH, BOTH, BOTH]),
    ]:
        run.edit(keys).ctl("reload")
        assert compute_threads(daemon, len(expected)) == expected


def test_a_reload_divides_the_first_cpus_again(new_run):
    run = new_run()
    daemon = start_on(CPUS, run, *AS_CORES, ranks=2)
    run.edit({"train.threads": 2}).ctl("reload")
    assert [os.sched_getaffinity(pid) for pid in daemon.pids()] == [BOTH, BOTH]


def test_no_thread_leaves_the_cpus_it_was_given(new_run):
    daemon = start_on(SECOND, new_run({"train.threads": 2}))
    training, compute, helpers = threads_of(daemon.pids()[0])
    assert all(cpus == SECOND for cpus in [training, *compute, *helpers])


def test_a_launchers_binding_stands(new_run):
    reverse = (
        f'set -- $((OMPI_COMM_WORLD_RANK ? {CPUS[0]} : {CPUS[-1]})) "$@"; exec taskset -c "$@"'
    )
    daemon = start_on(CPUS, new_run(), "sh", "-c", reverse, "sh", ranks=2)
    assert f"placement: rank 0 on CPU {CPUS[1]} (" in daemon.log
    assert {frozenset(threads_of(pid)[0]) for pid in daemon.pids()} == set(
        map(frozenset, [FIRST, SECOND])
    )


@pytest.mark.parametrize(
    "files",
    [{"cpu.max": "150000 100000"}, {"cpu/cpu.cfs_quota_us": 1500, "cpu/cpu.cfs_period_us": 1000}],
    ids=["cgroup-v2", "cgroup-v1"],
)
def test_a_container_with_a_quota_pins_nothing(new_run, files):
    daemon = start_on(CPUS, new_run(DEFAULT), *with_files("/sys/fs/cgroup", files), *AS_CORES)
    assert compute_threads(daemon, 2) == [BOTH, BOTH]
