"""When a run saves, and which checkpoints it keeps."""

import os
import random
import signal
import time

import pytest
from harness import ENDLESS, Connection, assert_same_run, wait_for
from ranks import freeze, pid_of_rank, thaw
from test_preemption import WATCHED, slow_syncs


def steps_kept(run):
    return [int(name.split("-")[-1]) for name in run.names()]


def test_a_background_save_equals_a_blocking_one_of_its_step(new_run):
    keys = {"checkpoint.every_steps": 1, "checkpoint.keep": 16, "train.dtype": "bf16"}
    background, blocking = new_run(keys), new_run(keys | {"checkpoint.background": False})
    background.train("--set", "train.threads=2", ranks=2)
    blocking.train(ranks=2)
    assert steps_kept(background) == steps_kept(blocking) == list(range(1, 17))
    for name in background.names():
        a, b = background.checkpoint(name), blocking.checkpoint(name)
        assert a.differing(b) == []
        for key in ("files", "groups", "data", "updates"):
            assert a.manifest[key] == b.manifest[key]


def test_saving_every_step_while_clients_also_ask_for_saves(new_run):
    run, steady = new_run(ENDLESS | {"checkpoint.every_steps": 1}), new_run(ENDLESS)
    daemon = run.start(ranks=3)
    path = daemon.wait_until("running")["socket"]
    with Connection(path) as first, Connection(path) as second:
        for _ in range(10):
            step = first.call("status")["step"]
            first.send("checkpoint")
            assert second.call("checkpoint")["step"] >= step
            assert first.receive()["result"]["step"] >= step
    end = run.ctl("stop")["step"]
    assert "not saved" not in daemon.wait()
    steady.train("--until", end)
    assert_same_run(run, steady)


def test_requests_that_wait_together_share_a_save(new_run):
    run = new_run({"checkpoint.keep": 100})
    daemon = run.start("--paused")
    path = daemon.wait_until("paused")["socket"]
    clients = [Connection(path) for _ in range(40)]
    freeze(daemon)
    for client in clients:
        client.send("checkpoint")
    thaw(daemon)
    paths = {client.receive()["result"]["path"] for client in clients}
    assert len(paths) == len(run.names()) < len(clients)


def test_saves_by_time(new_run):
    run = new_run(ENDLESS | {"checkpoint.every_seconds": 0.05})
    run.start(ranks=2)
    wait_for(lambda: any(name >= "000003" for name in run.names()), "three saves")


def test_milestones_and_pins_outlive_retention(new_run):
    run = new_run({"checkpoint": {"every_steps": 2, "keep": 2, "keep_every": 5}})
    run.train("--until", 3)
    daemon = run.start("--paused")
    daemon.wait_until("paused")
    pinned = run.ctl("checkpoint", "--keep")["path"]
    run.ctl("resume")
    daemon.wait()
    assert steps_kept(run) == [3, 5, 10, 15, 16]
    listed = run.ctl("list")["checkpoints"]
    assert listed[0]["path"] == pinned
    assert [item["step"] for item in listed if item["pinned"]] == [3, 5, 10, 15]
    assert run.checkpoint().manifest["step"] == 16


def test_retention_follows_commits_and_not_steps(new_run):
    run = new_run({"checkpoint": {"every_steps": 2, "keep": 3}})
    run.train("--until", 12)
    daemon = run.start("--paused", "--until", 10)
    daemon.wait_until("paused")
    run.ctl("resume", "--from", run.names()[0])
    daemon.wait()
    assert steps_kept(run) == [12, 8, 10]
    assert "restored step 10" in run.train()


@pytest.mark.parametrize("background", [True, False])
def test_state_that_is_not_finite_is_never_committed(new_run, background):
    run = new_run({"checkpoint": {"every_steps": 1, "keep": 1, "background": background}})
    run.train("--until", 3)
    run.edit({"optimizer.muon": {"lr": 1e38, "weight_decay": 1e3}})
    log = run.train(ranks=2, expect=70)
    assert "holds values that are not finite" in log
    assert steps_kept(run) == [3, 3]  # before and after the edit
    assert run.ctl("verify")["ok"]


def test_repeated_signals_to_any_rank_stop_all_at_one_step(new_run):
    keys = ENDLESS | {"checkpoint.every_steps": 2, "train.eval_every": 3}
    run, steady = new_run(keys), new_run(keys)
    chance = random.Random(4)
    step = 0
    for rank, number in enumerate([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]):
        daemon = run.start(ranks=3)
        daemon.wait_until("running", step=step + 1)
        target = os.pidfd_open(daemon.pids()[rank])
        time.sleep(chance.uniform(0, 0.05))
        with pytest.raises(ProcessLookupError):
            while True:
                signal.pidfd_send_signal(target, number)
                time.sleep(chance.uniform(0, 0.005))
        os.close(target)
        log = daemon.wait(75)
        step = run.checkpoint().manifest["step"]
        assert f"stopped at step {step}\n" in log
        assert len(run.metrics()) == step
    run.train("--until", step + 10)
    steady.train("--until", step + 10)
    assert_same_run(run, steady)


@pytest.mark.parametrize("rank", [0, 1])  # rank 0 goes on writing the metrics
def test_a_stuck_background_save_is_a_hang(new_run, rank):
    run = new_run(WATCHED | {"checkpoint.background": True})
    daemon = run.start(ranks=2)
    path = daemon.wait_until("running")["socket"]
    victim = pid_of_rank(daemon, rank)
    with slow_syncs(victim, 1000), Connection(path) as client:
        client.send("checkpoint")
        wait_for(lambda: "the job has hung" in daemon.log, "the watchdog's report")
    blame = f"; rank {rank} (process {victim} on {os.uname().nodename}) is stuck\n"
    assert blame in daemon.wait(75)
