"""The socket's methods, through muonctl and as raw JSON-RPC."""

import json
import resource
import shutil
import socket
from pathlib import Path

import pytest
from harness import ENDLESS, Connection, assert_same_run, muonctl, wait_for
from ranks import freeze, thaw

CONSTANT = ENDLESS | {"schedule": {"kind": "constant"}}


def paused_at(run, step, ranks=1):
    run.train("--until", step, ranks=ranks)
    daemon = run.start("--paused", ranks=ranks)
    daemon.wait_until("paused")
    return daemon


def test_commands_can_be_repeated(new_run):
    run = new_run(ENDLESS)
    daemon = run.start(ranks=2)
    daemon.wait_until("running", step=1)
    step = run.ctl("pause")["step"]
    assert run.ctl("pause")["step"] == step
    saved = run.ctl("checkpoint")
    assert saved == {"step": step, "path": str(run.checkpoint().path)}
    assert run.ctl("status")["step"] == len(run.metrics()) == step
    assert run.ctl("resume")["state"] == run.ctl("resume")["state"] == "running"

    path = run.ctl("status")["socket"]
    with Connection(path) as first, Connection(path) as second:
        assert first.call("pause")["state"] == second.call("pause")["state"] == "paused"
        freeze(daemon)  # or else it could exit before the second stop is sent
        first.send("stop")
        second.send("stop")
        thaw(daemon)
        assert first.receive()["result"]["state"] == "stopped"
    run.train("--until", 0)  # at once: the lock and the socket are free
    daemon.wait()


def test_preempt_exits_75_and_status_json_outlives_the_daemon(new_run):
    run = new_run(ENDLESS)
    daemon = run.start(ranks=2)
    daemon.wait_until("running", step=1)
    step = run.ctl("stop", "--preempt")["step"]
    daemon.wait(75)
    assert run.checkpoint().manifest["step"] == step
    recorded = json.loads(muonctl("--json", "--run-dir", run.dir, "status", expect=3).stdout)
    assert (recorded["state"], recorded["step"], recorded["ranks"]) == ("stopped", step, 2)
    assert recorded["hosts"] == [socket.gethostname()]


def test_saves_by_time_and_by_step(new_run):
    run = new_run({"checkpoint": {"every_steps": 5, "keep": 9}})
    run.train()
    assert run.names() == ["000001-step-5", "000002-step-10", "000003-step-15", "000004-step-16"]
    run = new_run(ENDLESS | {"checkpoint.every_seconds": 0.05})
    run.start(ranks=2).wait_until("running")
    wait_for(lambda: run.names() and run.names()[-1] > "000003")


def test_a_save_by_time_does_not_repeat_that_of_a_set(new_run):
    run = new_run(ENDLESS | {"checkpoint": {"every_seconds": 1e-6, "background": False}})
    daemon = run.start()
    daemon.wait_until("running", step=1)
    step = run.ctl("set", "muon.lr=0.01")["step"]
    daemon.wait_until("running", step=step + 1)
    _, since = daemon.log.split("set muon.lr")
    assert since.count(f"saved step {step} ") == 1


def test_muonctl_finds_the_daemon(new_run):
    muonctl("status", expect=3)
    first, second = new_run(), new_run()
    first.start("--paused").wait_until("paused")
    assert "state:      paused" in muonctl().stdout
    named = second.folder.parent / "a socket"
    second.start("--paused", "--socket", named).wait_until("paused")
    assert str(second.dir) in muonctl("status", "--socket", named).stdout

    copy = first.folder / "copy"
    shutil.copytree(first.dir, copy, ignore=shutil.ignore_patterns("*.new"))
    muonctl("--run-dir", copy, "stop", expect=3)
    assert first.ctl("status")["state"] == "paused"


def test_muonctl_times_out(tmp_path):
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(tmp_path / "s"))
        silent.listen()
        done = muonctl("--socket", tmp_path / "s", "--timeout", "0.1", "pause", expect=4)
    assert "timed out" in done.stderr


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["puase"], 'did you mean "pause"'),
        (["stop", "--premept"], 'did you mean "--preempt"'),
        (["pause", "now"], "no arguments"),
        (["set", "muon.lr"], "KEY=VALUE"),
        (["resume", "--from"], "needs a value"),
        (["resume", "--skip-steps", "some"], "whole number"),
    ],
)
def test_muonctl_usage(words, complaint):
    assert complaint in muonctl(*words, expect=2).stderr


def test_the_protocol_is_strict(new_run):
    run = new_run()
    path = run.start("--paused").wait_until("paused")["socket"]
    call = '{"jsonrpc": "2.0", "id": "x", "method": %s}'
    cases = [
        ("{", -32700, None),
        ("[]", -32600, None),
        ('{"id": 7, "method": "status"}', -32600, 7),
        (call % '"statsu"', -32601, "x"),
        (call % '"stop", "params": [true]', -32602, "x"),
        (call % '"stop", "params": {"now": true}', -32602, "x"),
        (call % '"stop", "params": {"preempt": 1}', -32602, "x"),
        (call % '"resume", "params": {"skip_steps": 1}', -32602, "x"),
        (call % '"resume", "params": {"from": "nothing"}', -32000, "x"),
    ]
    with Connection(path) as client:
        # A notification gets no reply, and the last line needs no newline.
        lines = ['{"jsonrpc": "2.0", "method": "status"}', "", *(line for line, _, _ in cases)]
        client.socket.sendall("\r\n".join([*lines, call % '"status"']).encode())
        client.socket.shutdown(socket.SHUT_WR)
        for _, code, identity in cases:
            reply = client.receive()
            assert (reply["error"]["code"], reply["id"]) == (code, identity)
        assert client.receive()["result"]["state"] == "paused"
        assert client.lines.read() == b""


def test_events_are_numbered(new_run):
    run = new_run()
    path = run.start("--paused", ranks=2).wait_until("paused")["socket"]
    with Connection(path) as client:
        last = client.call("subscribe")["sequence"]
        run.ctl("resume")
        events = [json.loads(line)["params"] for line in client.lines]
    assert [event["sequence"] for event in events] == list(range(last + 1, last + 21))
    assert [event["kind"] for event in events] == [
        "state",
        *["step"] * 16,
        "state",
        "save",
        "state",
    ]
    assert events[-1]["state"] == "finished"


def test_set_acts_at_one_step_and_survives_a_kill(new_run):
    groups = [
        {"name": "up", "match": "*.up_proj.*", "optimizer": "muon", "momentum": 0.9},
        {"name": "gate", "match": "*.gate_proj.*", "optimizer": "muon", "lr": 0.03},
    ]
    run, steady = (new_run(CONSTANT | {"optimizer.groups": groups}) for _ in range(2))
    daemon = run.start(ranks=3)
    daemon.wait_until("running", step=2)
    step = run.ctl("set", "muon.lr=0.01", "adamw.weight_decay=0.1", "train.grad_clip=0.5")["step"]
    daemon.kill_ranks()  # mpirun lives on to pass their last lines to the log
    assert "set muon.lr from 0.02 to 0.01" in daemon.wait(None)
    assert "muon.lr stays 0.01" in run.train("--until", step + 10, ranks=2)
    saved = run.checkpoint()
    assert [saved.group(name)["lr"] for name in ("muon", "up", "gate")] == [0.01, 0.01, 0.03]
    assert [saved.group(name)["weight_decay"] for name in ("adamw", "no_decay")] == [0.1, 0]

    steady.train("--until", step)
    edits = {"optimizer.muon.lr": 0.01, "optimizer.adamw.weight_decay": 0.1, "train.grad_clip": 0.5}
    steady.edit(edits).train("--until", step + 10)
    assert_same_run(run, steady)

    run.edit({"optimizer.muon.lr": 0.005}).train("--until", step + 11)
    assert run.metrics()[-1]["lr"] == 0.005


def test_a_refused_set_changes_nothing(new_run):
    run, steady = new_run(), new_run()
    steady.train()
    daemon = paused_at(run, 4, ranks=2)
    for change, complaint in [
        ("muon.ns_steps=3", "cannot be changed while the run is live"),
        ("train.batch_size=3", "cannot be changed while the run is live"),
        ("muon.lrr=1", 'did you mean "muon.lr"'),
        ("muon.momentum=fast", "must be a number"),
        ("train.steps=3", "the run is at step 4"),
        ("schedule.kind=wsd", "decay_steps"),
    ]:
        assert complaint in run.ctl("set", "adamw.lr=1", change, expect=1)
    (run.dir / "checkpoints").rename(run.dir / "away")
    assert "cannot be committed" in run.ctl("set", "adamw.lr=1", expect=1)
    run.ctl("resume")
    daemon.wait()
    assert_same_run(run, steady)


def test_a_rewind_repeats_the_run(new_run):
    keys = {"checkpoint": {"every_steps": 4, "keep": 9}, "train.eval_every": 4}
    run, steady = new_run(keys), new_run(keys)
    steady.train()
    daemon = paused_at(run, 10, ranks=2)
    run.ctl("set", "muon.lr=0.5")
    abandoned = run.metrics()[4:]
    result = run.ctl("resume", "--from", "000001-step-4")
    assert (result["state"], result["step"]) == ("running", 4)
    assert "the rewind takes muon.lr from 0.5 to 0.02" in daemon.wait()
    assert_same_run(run, steady)
    kept = (run.dir / "metrics.abandoned.jsonl").read_text().splitlines()
    assert [json.loads(line) for line in kept] == abandoned


def test_a_rewind_can_skip_data_and_survives_a_kill(new_run):
    # With rates of zero, a step's loss tells which samples it had.
    keys = {"optimizer": {"muon": {"lr": 0}, "adamw": {"lr": 0}}, "checkpoint.every_steps": 4}
    run, steady = new_run(keys), new_run(keys)
    steady.train()
    daemon = paused_at(run, 10)
    path = "checkpoints/000001-step-4"
    muonctl("resume", "--from", path, "--skip-steps", 3, "--paused", cwd=run.dir)
    assert run.ctl("status")["state"] == "paused"
    daemon.kill()
    run.train("--until", 13, ranks=2)
    losses = [line["loss"] for line in steady.metrics()]
    assert [line["loss"] for line in run.metrics()] == losses[:4] + losses[7:]


def test_a_refused_rewind_changes_nothing(new_run):
    run, steady, other = new_run(), new_run(), new_run({"model.intermediate_size": 5})
    steady.train("--until", 2)
    other.train("--until", 2)
    broken = shutil.copytree(steady.checkpoint().path, run.folder / "broken")
    with (broken / "rank-00000.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x01")
    steady.train()

    daemon = paused_at(run, 4, ranks=2)
    assert "another model" in run.ctl("resume", "--from", other.checkpoint().path, expect=1)
    assert "checksum" in run.ctl("resume", "--from", broken, expect=1)
    assert "No such file" in run.ctl("resume", "--from", "000009-step-9", expect=1)
    assert run.ctl("status")["state"] == "paused"
    run.ctl("resume")
    daemon.wait()
    assert_same_run(run, steady)


def test_an_interrupted_validation_is_redone(new_run):
    run = new_run({"train.steps": 2, "data.val": ["train.txt"] * 20000})  # minutes of work
    steady = new_run({"train.steps": 2})
    steady.train()
    daemon = paused_at(run, 1)
    with Connection(run.ctl("status")["socket"]) as client:
        client.call("resume")
        ticks = daemon.cpu_ticks()
        wait_for(lambda: daemon.cpu_ticks() > ticks + 30)  # far more than the step takes
        client.call("stop", preempt=True)
    daemon.wait(75)
    assert [(line["step"], "val_loss" in line) for line in run.metrics()] == [(1, 0), (2, 0)]
    run.edit({"data.val": ["val.txt"]}).train(ranks=2)
    assert_same_run(run, steady)
    assert run.metrics()[-1]["val_loss"] > 0


def test_a_rewind_loses_nothing(new_run):
    run = new_run(ENDLESS | {"checkpoint.keep": 9})
    daemon = paused_at(run, 2)
    run.ctl("resume")
    daemon.wait_until("running", step=4)
    step = run.ctl("pause")["step"]
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (50000, resource.RLIM_INFINITY))
    assert "cannot be saved first" in run.ctl("resume", "--from", run.dir, expect=1)
    assert (run.ctl("status")["state"], run.ctl("status")["step"]) == ("paused", step)

    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert run.ctl("resume", "--from", run.dir, "--paused")["step"] == 2
    _, left, _ = run.names()
    notes = run.ctl("resume", "--from", left, "--paused")["notes"]
    assert run.ctl("status")["step"] == step and "will have a gap" in notes[-1]["text"]


@pytest.mark.parametrize("then", ["rewind", "stop"])
def test_a_checkpoint_is_of_the_state_before_the_next_command(new_run, then):
    run = new_run(ENDLESS | {"train.batch_size": 3000})
    daemon = paused_at(run, 1)
    path = run.ctl("resume")["socket"]
    daemon.wait_until("running", step=2)
    with Connection(path) as first, Connection(path) as second:
        first.send("checkpoint", keep=True)
        second.call("status")
        if then == "stop":
            second.call("stop")
        else:
            second.call("resume", **{"from": "000001-step-1", "paused": True})
        saved = first.receive()["result"]
    assert saved["step"] >= 2 and (Path(saved["path"]) / "pinned").exists()


def test_milestones_outlive_their_key(new_run):
    run = new_run({"checkpoint": {"keep": 1, "keep_every": 5}})
    run.train("--until", 11)
    run.edit({"checkpoint.keep_every": 7}).train()
    assert [name.split("-")[-1] for name in run.names()] == ["5", "10", "14", "16"]


@pytest.mark.parametrize("steps", [12, 25, 100])
def test_a_divergence_is_reported_and_spares_the_healthy_checkpoints(new_run, steps):
    run = new_run({"train.steps": steps, "checkpoint": {"every_steps": 2, "keep": 2}})
    run.train("--until", 4)
    run.edit({"optimizer.muon.lr": 1e25})
    for _ in range(2):
        assert "diverged" in run.train(expect=70)
    assert run.names()[:3] == ["000001-step-2", "000002-step-4", "000003-step-4"]
