"""The tail average: its value, who gets it, and what a change of the config does to it.

test_refinements.py compares it with PyTorch, and moves it across kills and rank counts.
"""

import json
import re
import subprocess

import numpy as np
import pytest
from harness import TIMEOUT, assert_same_run, muonctl, read_safetensors, wait_for
from pretrained import export, tune
from reference import muond
from test_validation import ENDLESS_VALIDATION, OFTEN

STEPS, SUFFIX = "optimizer.tail_average_steps", ".tail_average"
AVERAGED = {STEPS: 2}
UP = "model.layers.0.mlp.up_proj.weight"


def averages(checkpoint):
    return {n.removesuffix(SUFFIX): t for n, t in checkpoint.tensors.items() if n.endswith(SUFFIX)}


def restarted(checkpoint):
    """The parameters whose average equals their weights."""
    return [n for n, t in averages(checkpoint).items() if np.array_equal(t, checkpoint.tensors[n])]


def evaluate(run):
    return json.loads(muond("--config", run.config_path, "--run-dir", run.dir, "--eval").stdout)


def test_it_is_the_blend_with_an_average_of_the_last_steps(new_run):
    run = new_run(AVERAGED | {"checkpoint.keep_every": 1})
    run.train()
    before_tail, *tail = map(run.checkpoint, run.names()[-11:])
    assert len(restarted(before_tail)) == 20
    for name in averages(before_tail):
        average = before_tail.tensors[name].astype(float)
        for checkpoint in tail:
            weights = checkpoint.tensors[name].astype(float)
            average += (weights - average) / 2
            expected = 0.4 * weights + 0.6 * average
            np.testing.assert_allclose(checkpoint.tensors[name + SUFFIX], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("keys", "ranks", "stage"),
    [
        ({}, 2, 1),
        ({"train.dtype": "bf16"}, 3, 3),
        ({"train.freeze": ["*embed*", "*v_proj*"]}, 3, 2),
    ],
)
def test_it_changes_no_bit_of_the_training_and_its_own_are_steady(new_run, keys, ranks, stage):
    keys = keys | {"train.eval_every": 3, "train.sum_group": 2}
    plain, steady, moved = new_run(keys), new_run(keys | AVERAGED), new_run(keys | AVERAGED)
    plain.train()
    steady.train()
    moved.train("--until", 9)
    moved.edit({"train.zero_stage": stage}).train(ranks=ranks)
    assert_same_run(moved, steady)
    ours, theirs = steady.checkpoint(), plain.checkpoint()
    assert all(np.array_equal(ours.tensors[name], t) for name, t in theirs.tensors.items())
    assert sorted(averages(ours)) == sorted(n for g in ours.manifest["groups"] for n in g["params"])
    pairs = zip(steady.history(), plain.history(), strict=True)
    assert [a["step"] for a, b in pairs if a != b] == [9, 12, 15, 16]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_validation_eval_and_export_have_the_same_model(new_run, dtype):
    run = new_run(AVERAGED | {"train.dtype": dtype})
    run.train(ranks=2)
    folder = export(run, "--dtype", "fp32")
    exported, expected = read_safetensors(folder / "model.safetensors"), averages(run.checkpoint())
    assert exported.keys() == expected.keys()
    assert all(np.array_equal(exported[name], expected[name]) for name in expected)
    again = new_run({"model": {"from": str(folder)}, "train.dtype": dtype})
    val_loss = run.metrics()[-1]["val_loss"]
    assert evaluate(run)["val_loss"] == evaluate(again)["val_loss"] == val_loss


def test_a_sample_comes_from_it(new_run):
    def sample(run):
        flags = ["--config", run.config_path, "--run-dir", run.dir, "--sample", "the "]
        return subprocess.check_output([*run.command, *flags], timeout=TIMEOUT)

    plain, run = new_run(), new_run({STEPS: 50})
    plain.train()
    run.train()
    again = new_run({"model": {"from": str(export(run, "--dtype", "fp32"))}})
    again.train("--until", 0)
    assert sample(again) == sample(run) != sample(plain)


def test_under_lora_it_is_that_of_the_factors(new_run):
    run = tune(new_run, "llama", {"lora.rank": 2, STEPS: 3, "optimizer.adamw.lr": 0.02})
    run.train(ranks=2)
    factors = averages(run.checkpoint())
    assert factors and all("lora_" in name for name in factors)
    folder = export(run, "--adapter", "--dtype", "fp32", name="adapter")
    adapter = read_safetensors(folder / "adapter_model.safetensors")
    assert all(np.array_equal(adapter[f"base_model.model.{n}"], t) for n, t in factors.items())
    merged = tune(new_run, export(run, "--dtype", "fp32"))
    assert evaluate(merged)["val_loss"] == pytest.approx(run.metrics()[-1]["val_loss"], abs=1e-5)


def test_it_starts_from_the_weights_and_is_dropped_as_the_plan_says(new_run):
    run = new_run({"train.freeze": ["*embed*"]})
    run.train("--until", 7)
    assert f'add "{STEPS}" to resume.override' in run.edit(AVERAGED).train("--until", 8)
    assert averages(run.checkpoint()) == {}

    run.edit({"resume.override": ["tail_average_steps", "train.freeze"]})
    assert "starts from the present weights for 19 tensors" in run.train("--until", 8, ranks=2)
    assert len(restarted(run.checkpoint())) == 19
    assert "tail average" not in run.train("--until", 10)
    before = averages(run.checkpoint())

    log = run.edit({"train.freeze": ["*up_proj*"]}).train("--until", 10, ranks=3)
    assert "the present weights for 1 tensor" in log and "is dropped for 2 tensors" in log
    after = averages(run.checkpoint())
    assert restarted(run.checkpoint()) == ["model.embed_tokens.weight"] and UP not in after
    assert all(np.array_equal(after[name], before[name]) for name in after.keys() & before.keys())

    assert "the tail average is dropped for 18 tensors" in run.edit({STEPS: 0}).train()
    assert averages(run.checkpoint()) == {}


def test_a_longer_run_has_a_later_tail(new_run):
    extended, steady = (new_run(AVERAGED | {"schedule": None}) for _ in range(2))
    extended.train()
    extended.edit({"train.steps": 30}).train()
    steady.edit({"train.steps": 30}).train()
    assert extended.checkpoint().differing(steady.checkpoint()) == []


def test_a_run_that_is_shorter_than_its_tail_gets_a_warning(new_run):
    warning = "the run's first weights stay in the model"
    assert warning not in new_run({STEPS: 3}).train("--check")
    assert warning in new_run({STEPS: 4}).train("--check")


def test_an_end_that_comes_too_soon_for_it_gets_a_warning(new_run):
    run = new_run({STEPS: 10, "train.steps": 1000})
    assert "make up" not in run.train("--until", 4)
    assert "make up" not in run.train("--check", "--set", "train.steps=54")
    warning = "up to step 4 make up 21% of the model that it ends with"  # 0.6 * 0.9**10
    assert warning in run.train("--check", "--set", "train.steps=14")

    daemon = run.start("--paused")
    daemon.wait_until("paused")
    run.ctl("set", "train.steps=14")
    run.ctl("set", "muon.lr=0.01")
    run.ctl("stop")
    assert daemon.wait().count(warning) == 1

    log = run.edit({STEPS: 2, "resume.override": [STEPS]}).train("--check")
    assert f"{STEPS} changes from 10 to 2" in log and "make up" not in log


def test_a_finished_run_can_go_back_to_its_latest_weights(new_run):
    plain, run = new_run(), new_run({STEPS: 50})
    plain.train()
    run.train()
    assert "would do nothing" in run.edit({STEPS: 2, "resume.override": [STEPS]}).train(expect=78)
    assert "the tail average is dropped" in run.edit({STEPS: 0}).train()
    assert run.checkpoint().differing(plain.checkpoint()) == []
    assert evaluate(run)["val_loss"] == plain.metrics()[-1]["val_loss"]


def test_a_save_during_its_validation_has_the_latest_weights_too(new_run):
    run = new_run(ENDLESS_VALIDATION | OFTEN | AVERAGED)
    plain = new_run(ENDLESS_VALIDATION | {"data.val": None})
    run.start().wait_until("running")
    wait_for(lambda: any(int(name[:6]) >= 3 for name in run.names()), "the saves")
    run.ctl("stop")
    plain.train()
    ours, theirs = run.checkpoint(), plain.checkpoint()
    assert ours.manifest["validation"]["samples"] > 0 and restarted(ours) == []
    assert all(np.array_equal(ours.tensors[name], t) for name, t in theirs.tensors.items())


def test_a_checkpoint_whose_average_is_missing_or_misshapen_is_refused(new_run):
    run = new_run(AVERAGED)
    run.train("--until", 8)
    checkpoint = run.checkpoint()
    checkpoint.manifest["tensors"][UP + SUFFIX]["shape"] = [37, 17]
    checkpoint.write_manifest()
    assert f"lacks {UP}{SUFFIX}" in run.train(expect=65)
    assert SUFFIX in muonctl("export", run.dir, run.folder / "out", expect=1).stderr
    del checkpoint.manifest["tensors"][UP + SUFFIX]
    checkpoint.write_manifest()
    assert f"lacks {UP}{SUFFIX}" in run.train(expect=65)


def test_check_counts_its_memory(new_run):
    """The masters of an fp32 run are then no longer the working weights themselves."""

    def planned(keys):
        report = new_run(keys | {"model.vocab_size": 1 << 16, "model.hidden_size": 48}).train(
            "--check"
        )
        return {kind: float(size) for kind, size in re.findall(r"  (\w.*?) +([\d.]+) MiB", report)}

    plain, averaged = planned({}), planned(AVERAGED)
    for kind in ("optimizer state", "master weights"):
        assert averaged[kind] - plain.get(kind, 0) == pytest.approx(plain["weights"], abs=0.2)
