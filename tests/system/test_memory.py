"""The plan that --check prints, against the memory that a run really takes."""

import os
import re

import pytest

MODEL = {"model_type": "llama", "vocab_size": 4096, "hidden_size": 384, "num_hidden_layers": 6}
MEDIUM = {
    "model": MODEL | {"intermediate_size": 1024, "num_attention_heads": 6},
    "data": {"train": ["train.txt"], "seq_len": 256},
    "train": {"steps": 1, "batch_size": 2, "micro_batch_size": 1, "threads": 1},
    "optimizer.muon.ns_steps": 1,
}
HUGE = {
    "model": {
        "vocab_size": 128256,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
    "data": {"train": ["train.txt"], "seq_len": 4096},
    "train": {"steps": 9, "batch_size": 1024, "micro_batch_size": 1, "dtype": "bf16"},
}


def planned(run, *flags):
    """MiB by kind, and the idle time in percent."""
    report = run.train("--check", *flags)
    sizes = {kind: float(size) for kind, size in re.findall(r"  (\w.*?) +([\d.]+) MiB", report)}
    return sizes | {"idle": float(re.search(r"([\d.]+)% of the time", report)[1])}


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"train.dtype": "bf16", "train.zero_stage": 1},
        {"train.zero_stage": 3, "train.recompute": True, "checkpoint.background": False},
    ],
)
def test_the_plan_is_within_15_percent_of_the_peak(new_run, keys):
    run = new_run(MEDIUM | keys)
    plan = planned(run)
    assert not run.dir.exists()
    _, status, usage = os.wait4(run.start().process.pid, 0)
    assert status == 0
    assert plan["total"] == pytest.approx(usage.ru_maxrss / 1024, rel=0.15)


def test_each_stage_shards_more(new_run):
    stages = [new_run(HUGE | {"train.zero_stage": stage}) for stage in (1, 2, 3)]
    few, many = ([planned(run, "--ranks", ranks) for run in stages] for ranks in (64, 512))
    whole = 70.55e9 / 2**20
    for plan in many:
        assert plan["master weights"] == pytest.approx(4 * whole / 512, rel=0.02)
    assert many[0]["gradients"] > 4 * whole > 10 * many[1]["gradients"]
    gathered = 128256 * 8192 / 2**20  # the all-gather buffers of the largest layer
    assert many[1]["weights"] == pytest.approx(2 * (whole + gathered), rel=0.001)
    assert many[2]["weights"] < many[1]["weights"] / 10
    assert all(a["total"] > b["total"] for a, b in zip(few, many, strict=True))


def test_recompute_mlp_keeps_the_input_and_the_projections_of_one_mlp(new_run):
    kept, redone = (
        planned(new_run(HUGE | {"train.recompute_mlp": on}), "--ranks", 512) for on in (False, True)
    )
    width = HUGE["model"]["hidden_size"] + 2 * HUGE["model"]["intermediate_size"]
    layer = 4096 * width * 2 / 2**20
    assert kept["total"] - redone["total"] == pytest.approx(79 * layer, abs=0.2)


def test_idle_time(new_run):
    run = new_run({"train.batch_size": 6, "train.micro_batch_size": 1, "data.seq_len": 300})
    idle = [planned(run, "--ranks", ranks)["idle"] for ranks in (1, 3, 4, 12)]
    assert idle == pytest.approx([0, 0, 25, 50], abs=1)


def test_a_run_that_cannot_fit_is_refused_with_what_would_help(new_run):
    run = new_run(HUGE | {"model.num_hidden_layers": 1000})
    for flags in ([], ["--check"]):
        log = run.train(*flags, expect=78)
        assert "train.recompute_mlp, train.recompute, " in log and "train.zero_stage" in log
        assert "or more nodes" in log
    assert not run.dir.exists()
