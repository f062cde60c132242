"""One bad node must not stop the rest, and a stall must not lose a pause."""

import contextlib
import ctypes
import os
import re
import signal
import threading
from pathlib import Path

import pytest
from harness import ENDLESS, Connection, assert_undisturbed, wait_for
from hosts import Node, bridged_hosts, cluster_keys
from machines import execute
from test_node import children, is_alive, rank_of
from test_schemas import check

CLONE_NEWNS = 0x20000


@pytest.fixture
def hosts():
    with bridged_hosts(3) as made:
        yield made


def entry_of(watcher, host):
    nodes = watcher.ctl("status").get("nodes", [])
    return next((node for node in nodes if node["name"] == host.address), {})


def state_of(watcher, host):
    return entry_of(watcher, host).get("state")


def problem_with(watcher, host):
    return entry_of(watcher, host).get("problem", "")


def wait_for_problem(watcher, host, pattern):
    wait_for(lambda: re.search(pattern, problem_with(watcher, host)), pattern)


def wait_until_paused_on(watcher, *nodes):
    """A paused job shows who takes part, and leaves the processor to the others."""
    names = sorted(node.name for node in nodes)

    def reached():
        status = watcher.ctl("status")
        return status.get("state") == "paused" and sorted(status["hosts"]) == names and status

    return wait_for(reached, f"a paused job on {names}")


class WithoutMount:
    """A host on which an empty folder hides `folder`, as a bare mount point does."""

    def __init__(self, host, folder):
        self.name, self.host, self.folder = host.name, host, folder

    def enter(self):
        self.host.enter()
        assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
        execute("mount", "--make-rprivate", "/")
        execute("mount", "-t", "tmpfs", "tmpfs", self.folder)


@pytest.mark.parametrize("bad", [0, 2], ids=["leader", "follower"])
def test_a_node_without_the_mount_is_left_out_until_it_has_it(new_run, hosts, tmp_path, bad):
    run = new_run(ENDLESS | cluster_keys(tmp_path, hosts))
    run.dir = tmp_path / "mount/run"
    run.dir.parent.mkdir()
    seen_as = [WithoutMount(h, run.dir.parent) if h is hosts[bad] else h for h in hosts]
    nodes = [Node(run, host) for host in seen_as]
    good = [node for node in nodes if node is not nodes[bad]]
    for watcher in nodes:
        wait_for_problem(watcher, hosts[bad], "is left out.*does not see the run_dir")
    check(good[0].wait_for_a_step_on(*good), "status")
    assert not any(problem_with(good[0], host) for host in hosts if host is not hosts[bad])

    pid = nodes[bad].daemon.process.pid
    execute("nsenter", "--target", pid, "--mount", "umount", "--lazy", run.dir.parent)
    good[0].wait_for_a_step_on(*nodes)
    good[0].ctl("stop")
    assert_undisturbed(run, new_run(ENDLESS))


def ranks_on(node):
    """The children of Open MPI's process there, whichever of its threads has forked them."""
    ranks = []
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for launcher in children(node.daemon.process.pid):
            for path in Path(f"/proc/{launcher}/task").glob("*/children"):
                ranks += [int(pid) for pid in path.read_text().split() if is_rank(pid)]
    return ranks


def is_rank(pid):
    return Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1:2] == [b"--supervised"]


@contextlib.contextmanager
def ranks_dying_on(node):
    done = threading.Event()

    def kill_ranks():
        while not done.wait(0.02):
            for rank in ranks_on(node):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank, signal.SIGKILL)

    killer = threading.Thread(target=kill_ranks)
    killer.start()
    try:
        yield
    finally:
        done.set()
        killer.join()


def test_a_node_whose_rank_always_dies_is_left_out_for_longer_and_longer(new_run, hosts, tmp_path):
    run = new_run(ENDLESS | cluster_keys(tmp_path, hosts))
    run.dir.mkdir()
    (run.dir / "paused").touch()
    a, b, c = (Node(run, host) for host in hosts)
    wait_until_paused_on(c, a, b, c)
    with ranks_dying_on(b):
        wait_for_problem(c, hosts[1], f"is left out.*rank 1 on {hosts[1].address} died")
        wait_for(lambda: "has had 3 faults, and is left out for 20 s" in a.daemon.log, "the third")
        wait_until_paused_on(c, a, c)
    assert "ACTIVAT" not in a.daemon.log + c.daemon.log
    a.daemon.process.send_signal(signal.SIGHUP)
    wait_until_paused_on(c, a, b, c)
    launches = a.daemon.log.count("launching")
    os.kill(ranks_on(b)[0], signal.SIGKILL)
    wait_for(lambda: a.daemon.log.count("launching") > launches, "the next launch")
    assert "has had" not in a.daemon.log.partition("is reloaded")[2]  # its record is cleared


def test_a_dead_rank_is_replaced_although_open_mpi_hangs(new_run, hosts, tmp_path):
    """mpirun waits for its daemon on a third node, which is frozen as if it had deadlocked."""
    run = new_run(ENDLESS | cluster_keys(tmp_path, hosts) | {"checkpoint.every_steps": 10})
    a, b, c = (Node(run, host) for host in hosts)
    c.wait_for_a_step_on(a, b, c)
    (orted,) = children(c.daemon.process.pid)
    os.kill(orted, signal.SIGSTOP)
    os.kill(ranks_on(b)[0], signal.SIGKILL)
    cause = f"rank 1 on {hosts[1].address} died, and mpirun has not ended the job within 5s"
    wait_for(lambda: cause in a.daemon.log and not is_alive(orted), cause)
    c.wait_for_a_step_on(a, b, c)
    c.ctl("stop")
    assert_undisturbed(run, new_run(ENDLESS))


def test_a_node_that_comes_and_goes_is_left_out(new_run, hosts, tmp_path):
    """It is the first in the list, and its own daemon forgets everything each time."""
    run = new_run(ENDLESS | cluster_keys(tmp_path, hosts))
    run.dir.mkdir()
    (run.dir / "paused").touch()
    b, c = (Node(run, host) for host in hosts[1:])

    def come_and_go():
        a = Node(run, hosts[0])

        def first_sight():
            return next((s for s in ("excluded", "working") if s == state_of(b, hosts[0])), None)

        state = wait_for(first_sight, "its return")
        if state == "working":
            wait_until_paused_on(c, a, b, c)
        else:
            wait_for(lambda: "it left the cluster" in a.daemon.log, "it to be told")
        a.daemon.kill()
        wait_for(lambda: state_of(b, hosts[0]) == "absent", "its loss")
        wait_until_paused_on(c, b, c)
        return state

    assert [come_and_go(), come_and_go()] == ["working", "working"]
    assert "has had 2 faults, and is left out for 10 s" in b.daemon.log
    wait_for(lambda: come_and_go() == "excluded", "it to be left out")


def test_a_pause_outlasts_a_frozen_leader(new_run, hosts, tmp_path):
    run = new_run(ENDLESS | cluster_keys(tmp_path, hosts))
    a, b, c = (Node(run, host) for host in hosts)
    c.wait_for_a_step_on(a, b, c)
    a.daemon.process.send_signal(signal.SIGSTOP)
    assert c.ctl("pause")
    wait_until_paused_on(c, b, c)
    wait_for((run.dir / "paused").exists, "the record")


def test_a_pause_outlasts_frozen_ranks(new_run):
    run = new_run(ENDLESS)
    daemon = run.start("--node")
    socket = daemon.wait_until("running")["socket"]
    rank = rank_of(daemon)
    os.kill(rank, signal.SIGSTOP)
    with Connection(socket) as client:
        client.send("pause")
        wait_for((run.dir / "paused").exists, "the record")
        os.kill(rank, signal.SIGKILL)
        assert "result" in client.receive()
    daemon.wait_until("paused")


def test_a_pause_while_the_data_is_late_is_kept(new_run):
    run = new_run({"data.train": ["late.txt"]})
    daemon = run.start("--node")
    daemon.wait_until("failed")
    run.ctl("pause")
    (run.folder / "train.txt").rename(run.folder / "late.txt")
    assert daemon.wait_until("paused")["step"] == 0


def test_a_pause_that_cannot_be_recorded_holds_and_is_recorded_later(new_run):
    run = new_run(ENDLESS)
    daemon = run.start("--node")
    daemon.wait_until("running")
    (run.dir / "paused/obstacle").mkdir(parents=True)
    assert run.ctl("pause")["state"] == "paused"
    wait_for(lambda: "the pause is not recorded yet" in daemon.log, "the warning")
    os.kill(rank_of(daemon), signal.SIGKILL)
    wait_for(lambda: daemon.log.count("launching") == 2, "the next launch")
    daemon.wait_until("paused")
    (run.dir / "paused").rename(run.dir / "away")
    wait_for((run.dir / "paused").is_file, "the record")
