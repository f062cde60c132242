"""A run has one owner, whatever happened to the one before."""

import time

from harness import ENDLESS, Connection, assert_same_run, wait_for
from ranks import freeze, thaw

KEYS = ENDLESS | {"checkpoint.keep": 1}


def contents(run):
    return {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}


def test_a_second_job_is_refused(new_run):
    run = new_run(KEYS)
    owner = run.start()
    status = owner.wait_until("running")
    log = run.train("--socket", status["socket"] + "2", ranks=2, expect=1)
    assert f"is in use by another muond (process {owner.process.pid} on" in log
    run.ctl("checkpoint")


def test_a_dead_owner_does_not_block_and_its_leftovers_go(new_run):
    run = new_run(KEYS)
    run.train("--until", 2)
    dead = run.start("--paused")
    dead.wait_until("paused")
    dead.kill()
    (staging,) = (run.dir / "staging").iterdir()
    (staging / "000002-step-3").mkdir()
    (staging / "000002-step-3/rank-00000.safetensors").write_text("half")
    assert "restored step 2" in run.train("--until", 4)
    assert not {"staging", "dead"} & {path.name for path in run.dir.iterdir()}


def replace_and_wake(run, frozen, socket, new_run):
    """A network file system takes the lock from a client that is silent; here its file goes."""
    (run.dir / "lock").unlink()
    end = len(run.metrics()) + 5
    run.train("--socket", socket + "2", "--until", end)
    before = contents(run)
    thaw(frozen)
    assert "was taken over by another muond" in frozen.wait(1)
    assert contents(run).keys() - before.keys() <= {run.dir / "status.json.new"}
    for path, content in before.items():
        assert path.name == "status.json" or path.read_bytes() == content, path
    steady = new_run(ENDLESS)
    steady.train("--until", end)
    assert_same_run(run, steady)


def test_a_frozen_owner_cannot_commit_once_replaced(new_run):
    run = new_run(KEYS)
    frozen = run.start()
    socket = frozen.wait_until("running", step=2)["socket"]
    run.ctl("checkpoint")
    with Connection(socket) as client:
        freeze(frozen)
        client.send("checkpoint")
        replace_and_wake(run, frozen, socket, new_run)
        assert client.receive()["error"]["data"]["kind"] == "busy"


def test_an_owner_that_froze_within_a_save_cannot_commit(new_run):
    run = new_run(KEYS | {"checkpoint.every_steps": 1})
    frozen = run.start()
    socket = frozen.wait_until("running", step=2)["socket"]

    def frozen_before_a_commit():
        thaw(frozen)
        time.sleep(0.002)
        freeze(frozen)
        return any(run.dir.glob("staging/*/*[0-9]/manifest.json"))

    wait_for(frozen_before_a_commit)
    replace_and_wake(run, frozen, socket, new_run)
