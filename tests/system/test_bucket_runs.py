"""A run whose folder is in a bucket, on a real S3 server behind a proxy that spoils requests."""

import json
import math
import os
import re
import threading
import time
from pathlib import Path

import pytest
from buckets import KEY_ID, SECRET
from fault_proxy import FAULTS, SILENT, refusal
from harness import (
    ENDLESS,
    TIMING_FREE,
    assert_same_run,
    muonctl,
    wait_for,
)
from ranks import freeze, thaw

QUICK = {"train.batch_size": 2, "data.val": None}


class RunUrl(str):
    """Stands in for a run's folder in the harness."""

    @property
    def name(self):
        return self.rpartition("/")[2]


@pytest.fixture
def bucket_run(new_run, bucket):
    def make(keys=None):
        run = new_run(keys)
        run.dir = RunUrl(bucket.url(run.dir.name))
        return run

    return make


def listed(run):
    return [item["name"] for item in run.ctl("list")["checkpoints"]]


def uploaded(run, bucket):
    return sorted({key.split("/")[2] for key in bucket.keys(f"{run.dir.name}/checkpoints/")})


def history(run, bucket):
    """The metrics, put together from their pieces as the manual says."""
    lines = []
    for key in bucket.keys(f"{run.dir.name}/metrics/"):
        first = int(Path(key).stem.split("-")[2])
        lines = [line for line in lines if line["step"] < first]
        lines += map(json.loads, bucket.get(key).splitlines())
    return [{key: line.get(key) for key in TIMING_FREE} for line in lines]


def assert_like_local(run, bucket, local):
    step = run.ctl("inspect")["step"]
    local.train("--until", step)
    muonctl("diff", run.dir, local.dir)
    assert step > 0 and history(run, bucket) == local.history()


def watched(run):
    """What watch shows of the run itself. The checkpoint's age is checked against the clock."""
    saved = run.ctl("watch", "--once")["checkpoint"]["time"]
    earliest = time.time() - saved
    line = muonctl("--run-dir", run.dir, "watch", "--once").stdout
    latest = time.time() - saved
    parts = re.fullmatch(r"[\d-]+ [\d:]+ (.*), (?:(\d+)m )?(\d+)s old\n", line)
    assert parts, line
    facts, minutes, seconds = parts.groups("0")
    assert math.floor(earliest) <= 60 * int(minutes) + int(seconds) <= math.ceil(latest)
    return facts


def elsewhere(run, bucket):
    """Make the run's owner seem to be on another machine."""
    key = bucket.keys(f"{run.dir.name}/commits/")[0]
    record = json.loads(bucket.get(key))
    record["owner"]["machine"] = "another machine"
    bucket.put(key, json.dumps(record).encode())


def test_a_run_moves_across_rank_counts_and_ends_like_a_local_one(
    bucket_run, new_run, bucket, tmp_path
):
    keys = {"checkpoint": {"every_steps": 2, "keep": 2, "keep_every": 6}, "train.eval_every": 5}
    run, local = bucket_run(keys), new_run(keys)
    assert "a new run" in run.train("--check") and bucket.keys() == []
    log = run.train("--until", 5, ranks=3) + run.train("--until", 10, ranks=2) + run.train()
    local.train("--until", 5, "--ranks", 3)
    local.train()
    assert "warning" not in log
    assert listed(run) == uploaded(run, bucket) == local.names()
    assert [item["pinned"] for item in run.ctl("list")["checkpoints"]] == [True] * 2 + [False] * 2
    assert history(run, bucket) == local.history()

    copy = new_run()
    bucket.download(run.dir.name, copy.dir)
    (copy.dir / "checkpoints/latest").symlink_to(copy.names()[-1])
    assert_same_run(copy, local)

    assert muonctl("verify", run.dir).stdout.count(": ok") == 4
    muonctl("diff", f"{run.dir}/checkpoints/latest/", local.dir)
    muonctl("--run-dir", run.dir, "diff", local.names()[0], f"{run.dir}/", expect=1)
    assert run.ctl("inspect", "--config", run.config_path)["restore"]["ok"]
    assert run.ctl("wait")["state"] == "finished"
    shown = watched(run)
    assert shown.startswith("finished; ") and shown == watched(copy)
    assert "finished" in muonctl("--run-dir", run.dir, "status", expect=3).stdout
    for source, name in ((run, "a"), (local, "b")):
        muonctl("export", source.dir, tmp_path / name)
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"]
    assert weights[0] == weights[1]
    assert run.train("--sample", "the") == local.train("--sample", "the")

    written = log.encode() + b"".join(map(bucket.get, bucket.keys()))
    assert SECRET.encode() not in written and KEY_ID.encode() not in written


def test_a_folder_that_is_copied_in_goes_on_and_can_be_branched(bucket_run, new_run, bucket):
    run, local = bucket_run(), new_run()
    local.train("--until", 7)
    bucket.upload(local.dir, run.dir.name)
    branch = new_run({"resume.from": f"{run.dir}/checkpoints/{local.names()[0]}"})
    branch.train()
    assert "restored step 7" in run.train()
    local.train()
    muonctl("diff", run.dir, local.dir)
    assert branch.checkpoint().differing(local.checkpoint()) == []
    lines = bucket.get(f"{run.dir.name}/metrics.jsonl").splitlines()
    assert [json.loads(line)["loss"] for line in lines] == [m["loss"] for m in local.metrics()]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_at_every_request_of_a_save_and_of_a_restore(bucket_run, new_run, bucket, fault):
    """Each request fails once, and passes when it is sent again. The files take several parts."""
    keys = QUICK | {"model.vocab_size": 100_000, "checkpoint.keep": 1}
    run, failed, struck, lock = bucket_run(keys), set(), set(), threading.Lock()
    run.train("--until", 1)

    def every_other_time(request):
        with lock:
            failed.symmetric_difference_update([request.method + request.target])
            if request.method + request.target not in failed:
                return None
            struck.add((request.method, "commits" in request.key, "uploadId" in request.query))
            return fault

    bucket.proxy.set_rule(every_other_time)
    log = run.train("--until", 2, ranks=2)
    bucket.proxy.heal()
    assert "restored step 1 " in log and "saved step 2 " in log and "warning" not in log
    assert struck >= {
        *((method, True, False) for method in ("GET", "PUT")),
        *((method, False, False) for method in ("GET", "PUT", "POST", "DELETE")),
        *((method, False, True) for method in ("PUT", "POST")),
    }
    assert "restored step 2 " in run.train("--until", 3)
    assert listed(run) == uploaded(run, bucket) and bucket.uploads() == []
    assert_like_local(run, bucket, new_run(keys))


def kill_during_upload(run, bucket, file):
    """Return the folder of the checkpoint that was being saved."""
    held = []

    def hold(request):
        if request.method != "PUT" or not request.key.endswith(file):
            return None
        held.append(request.key.removesuffix(f"/{file}"))
        return SILENT

    bucket.proxy.set_rule(hold)
    daemon = run.start()
    daemon.wait_until(step=21)
    wait_for(lambda: held and len(history(run, bucket)) > 20)
    daemon.kill()
    bucket.proxy.heal()
    return held[-1]


def test_diagnostics_are_whole_after_a_kill(bucket_run, new_run, bucket):
    """With so many layers, each line is longer than a piece of the metrics."""
    keys = QUICK | {"train.diagnostics_every": 2, "train.batch_size": 1, "schedule": None}
    keys |= {"model.num_hidden_layers": 170, "checkpoint.every_steps": 20, "train.steps": 8}
    run, local = bucket_run(keys | ENDLESS), new_run(keys)
    run.train("--until", 3)
    kill_during_upload(run, bucket, "manifest.xxh")
    assert run.ctl("diagnostics", "--step", 9)["step"] == 8
    run.edit(keys).train("--until", 5)
    assert run.ctl("diagnostics")["step"] == 4
    run.train()
    local.train()
    theirs = bucket.get(f"{run.dir.name}/diagnostics.jsonl").splitlines()
    ours = (local.dir / "diagnostics.jsonl").read_bytes().splitlines()
    assert len(theirs) == 4 and len(theirs[0]) > 256 << 10
    assert [x.partition(b"skipped")[2] for x in theirs] == [
        x.partition(b"skipped")[2] for x in ours
    ]


def test_kills_leave_whole_metrics_and_no_waste(bucket_run, new_run, bucket):
    keys = QUICK | ENDLESS | {"checkpoint": {"every_steps": 20, "keep": 1}}
    run = bucket_run(keys)
    run.train("--until", 3)
    kill_during_upload(run, bucket, "rank-00000.safetensors")
    dead = kill_during_upload(run, bucket, "manifest.xxh")
    assert listed(run) == ["000001-step-3"]
    bucket.call("POST", f"{dead}/rank-00001.safetensors", uploads="")
    assert bucket.uploads()
    log = run.train("--until", 50)
    assert "restored step 3 " in log and "since the ranks crash" in log
    assert listed(run) == uploaded(run, bucket) and bucket.uploads() == []
    assert_like_local(run, bucket, new_run(keys))


@pytest.mark.parametrize("fault", ["cut", SILENT])
def test_training_goes_on_while_the_store_is_down(bucket_run, new_run, bucket, fault):
    keys = QUICK | ENDLESS | {"checkpoint.every_steps": 10, "train.hang_seconds": 4}
    run = bucket_run(keys)
    daemon = run.start()
    daemon.wait_until(step=21)
    bucket.proxy.outage(fault)
    wait_for(lambda: run.ctl("status")["save_error"], "the outage to be noticed")
    daemon.wait_until(step=run.ctl("status")["step"] + 100)
    status = run.ctl("status")
    assert status["unsaved_steps"] == status["step"] - status["checkpoint"]["step"] >= 100
    assert "steps unsaved" in muonctl("--run-dir", run.dir, "status").stdout
    bucket.proxy.heal()
    wait_for(lambda: run.ctl("status")["checkpoint"]["step"] > status["step"], "a save")
    assert run.ctl("status")["save_error"] is None
    assert b"muond_unsaved_steps{" in bucket.get(f"{run.dir.name}/status.prom")
    run.ctl("stop")
    assert "saves resume when it is back" in daemon.wait()
    assert_like_local(run, bucket, new_run(keys))


def test_ranks_outlast_a_store_that_refuses_their_last_save(bucket_run, new_run, bucket):
    keys = QUICK | {"train.hang_seconds": 4}
    run = bucket_run(keys)
    daemon = run.start("--paused", ranks=2)
    daemon.wait_until("paused")
    bucket.proxy.outage("error")
    run.ctl("resume")
    daemon.wait_until("stopping")
    wait_for(lambda: sum("stall-" in request.key for request in bucket.proxy.requests) > 40)
    bucket.proxy.set_rule(lambda request: refusal(403, "AccessDenied"))
    wait_for(lambda: "the ranks stay alive" in daemon.log)
    assert run.ctl("status")["unsaved_steps"] == 16
    bucket.proxy.heal()
    daemon.wait()
    assert run.ctl("inspect")["step"] == len(history(run, bucket)) == 16


def test_a_second_job_is_refused_and_a_frozen_one_is_replaced(bucket_run, new_run, bucket):
    run = bucket_run(QUICK)
    sockets = Path(os.environ["XDG_RUNTIME_DIR"])
    old = run.start("--paused")
    old.wait_until("paused")
    elsewhere(run, bucket)
    assert "is in use by another muond" in run.train("--socket", sockets / "a", expect=1)
    run.ctl("checkpoint")

    freeze(old)
    run.train("--socket", sockets / "b", "--until", 5)
    names = listed(run)
    thaw(old)
    muonctl("--run-dir", run.dir, "resume", expect=None)
    assert "was taken over" in old.wait(expect=1)
    assert listed(run) == uploaded(run, bucket) == names
    assert_like_local(run, bucket, new_run(QUICK))


def test_of_jobs_that_start_together_one_runs(bucket_run):
    run = bucket_run(QUICK)
    sockets = Path(os.environ["XDG_RUNTIME_DIR"])
    jobs = [run.start("--paused", "--socket", sockets / str(i)) for i in range(4)]
    wait_for(lambda: sum(job.process.poll() is None for job in jobs) <= 1)
    assert sorted(str(job.process.poll()) for job in jobs) == ["1", "1", "1", "None"]
    assert sum("another muond" in job.log for job in jobs) == 3


def test_a_store_that_creates_a_file_twice_is_refused(bucket_run, bucket):
    def rule(request):
        return (200, b"") if "If-None-Match" in request.headers else None

    bucket.proxy.set_rule(rule)
    assert "created twice" in bucket_run().train(expect=78)
    assert bucket.keys() == []


def test_damage_pins_and_a_rewind(bucket_run, new_run, bucket):
    keys = QUICK | {"checkpoint": {"every_steps": 2, "keep": 3}}
    run = bucket_run(keys)
    run.train("--until", 6)
    first, second, third = listed(run)
    folder = f"{run.dir.name}/checkpoints"
    data = bucket.get(f"{folder}/{third}/rank-00000.safetensors")
    bucket.put(f"{folder}/{third}/rank-00000.safetensors", data[:-4] + b"\0\0\x80?")
    bucket.put(f"{folder}/{first}/pinned", b"")
    assert "fails its checksum" in muonctl("verify", run.dir, expect=1).stdout

    daemon = run.start("--paused")
    assert daemon.wait_until("paused")["checkpoint"]["path"] == bucket.url(f"{folder}/{second}")
    assert f"set aside as {third}.damaged" in daemon.log
    run.ctl("resume", "--from", 2)
    daemon.wait()
    assert "restored step 2 " in daemon.log
    assert {first, third} <= set(listed(run)) and "set aside" in muonctl("list", run.dir).stdout
    assert_like_local(run, bucket, new_run(keys))

    bucket.put(bucket.keys(f"{run.dir.name}/commits/")[0], b"{}")
    assert "newest commit record is invalid" in run.train(expect=65)


def test_mistakes_are_named(bucket_run, bucket):
    run = bucket_run()
    assert "is not a run's folder" in run.ctl("list", expect=1)
    assert "there is no checkpoint" in run.ctl("inspect", bucket.url("nothing"), expect=1)
    assert "is a URL" in run.ctl("export", run.dir, bucket.url("exported"), expect=1)
    wrong = {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
    log = run.train(env=wrong, expect=78)
    assert "SignatureDoesNotMatch" in log and "wrong-secret" not in log
    done = muonctl("--run-dir", run.dir, "status", env=os.environ | wrong, expect=3)
    assert "SignatureDoesNotMatch" in done.stderr
    run.dir = RunUrl("s3://no-such-bucket/run")
    assert "no-such-bucket" in run.train(expect=78)
