"""diagnostics.jsonl: what its figures mean, that it is whole, and that it changes no bit."""

import json
import math

import numpy as np
import pytest
from harness import ENDLESS, ROOT, assert_undisturbed, muonctl
from pretrained import FAMILIES, needs_pytorch, torch_python, tune

EVERY = "train.diagnostics_every"
UP = "model.layers.1.mlp.up_proj.weight"


def diagnostics(run):
    lines = map(json.loads, (run.dir / "diagnostics.jsonl").read_text().splitlines())
    return [line | {"time": None} for line in lines]


def rms(values):
    return math.sqrt(np.mean(np.square(values, dtype=np.float64)))


def test_the_figures_are_those_of_the_checkpoints(new_run):
    """Without decay Muon's update is Newton-Schulz's result, and the first momentum a gradient."""
    keys = {EVERY: 1, "optimizer.muon.weight_decay": 0, "schedule": None, "train.grad_clip": 0}
    run = new_run(keys | {"checkpoint.keep_every": 1, "train.steps": 2})
    run.train(ranks=2)
    before, after = (run.checkpoint(name).tensors for name in run.names()[-2:])
    first, second = (line["tensors"] for line in diagnostics(run))
    assert len(second) == 20
    for name, figures in second.items():
        update = after[name].astype(np.float64) - before[name]
        expected = {"weight_rms": rms(before[name]), "update_rms": rms(update)}
        expected["update_ratio"] = rms(update) / rms(before[name])
        if name.endswith("proj.weight"):
            scale = 0.02 * math.sqrt(max(1, update.shape[0] / update.shape[1]))
            singular_values = np.linalg.svd(update / scale, compute_uv=False)
            expected["orthogonality_error"] = rms(singular_values**2 - 1)
            gradient = before[f"{name}.momentum"] / 0.05
        else:
            gradient = before[f"{name}.exp_avg"] / 0.1
        assert figures == pytest.approx(expected | {"grad_rms": figures["grad_rms"]}, rel=1e-4)
        assert first[name]["grad_rms"] == pytest.approx(rms(gradient), rel=1e-5)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_they_change_no_bit_and_are_whole_after_a_kill_on_other_ranks(new_run, dtype):
    keys = ENDLESS | {"train.dtype": dtype, "checkpoint.every_steps": 7, "train.sum_group": 2}
    moved, steady, plain = new_run(keys | {EVERY: 3}), new_run(keys | {EVERY: 3}), new_run(keys)
    moved.edit({"train.zero_stage": 3, "train.recompute": True, "train.verify_every": 2})
    daemon = moved.start(ranks=3)
    daemon.wait_until(step=16)
    daemon.kill()
    with (moved.dir / "diagnostics.jsonl").open("a") as file:
        file.write('{"step":1000000,"time":1,"tens')
    end = len((moved.dir / "metrics.jsonl").read_text().splitlines()) + 10
    moved.edit({"train.zero_stage": 1}).train("--until", end, ranks=2)
    assert_undisturbed(moved, steady)
    assert_undisturbed(moved, plain)
    assert [line["step"] for line in diagnostics(moved)] == list(range(3, end + 1, 3))
    assert diagnostics(moved) == diagnostics(steady)
    assert not list(plain.dir.glob("diagnostics*"))


def test_they_are_turned_on_live_and_a_rewind_cuts_them(new_run):
    """Twenty layers make a line much longer than any of the metrics."""
    run = new_run(ENDLESS | {"model.num_hidden_layers": 20})
    run.train("--until", 2)
    daemon = run.start("--paused")
    daemon.wait_until("paused")
    assert "has no diagnostics" in run.ctl("diagnostics", expect=1)
    run.ctl("set", f"{EVERY}=1")
    run.ctl("resume")
    daemon.wait_until(step=4)
    run.ctl("pause")
    step = daemon.wait_until("paused")["step"]
    saved = run.ctl("checkpoint", "--keep")["path"]
    run.ctl("resume")
    daemon.wait_until(step=step + 2)
    run.ctl("set", f"{EVERY}=0")
    run.ctl("stop")
    daemon.wait()
    assert run.ctl("diagnostics")["step"] >= step + 2
    assert run.ctl("diagnostics", "--step", 3)["step"] == 3
    before = diagnostics(run)

    daemon = run.start("--paused")
    daemon.wait_until("paused")
    run.ctl("resume", "--from", saved)
    daemon.wait_until(step=step + 2)
    run.ctl("stop")
    daemon.wait()
    after = diagnostics(run)
    assert [line["step"] for line in after] == list(range(3, run.metrics()[-1]["step"] + 1))
    assert after[:step] == before[:step]
    abandoned = (run.dir / "diagnostics.abandoned.jsonl").read_text().splitlines()
    assert json.loads(abandoned[-1])["step"] == before[-1]["step"]


def test_a_skipped_step_shows_which_gradients_overflowed(new_run):
    run = new_run({EVERY: 1, "train.dtype": "fp16", "loss_scale.initial_scale_power": 40})
    run.train("--until", 1)
    (line,) = diagnostics(run)
    assert line["skipped"] and line["tensors"][UP].keys() == {"weight_rms", "grad_rms"}
    outliers = run.ctl("diagnostics")["outliers"]
    assert {"name": UP, "figure": "grad_rms", "value": None} in outliers
    assert "step 1, which was skipped" in muonctl("diagnostics", run.dir).stdout


def test_muonctl_shows_the_tensor_that_departs_from_its_peers(new_run):
    group = {"name": "fast", "optimizer": "muon", "match": [UP], "lr": 0.2}
    keys = {"model.num_hidden_layers": 4, "optimizer.groups": [group], "train.steps": 1}
    run = new_run(keys | {EVERY: 1, "schedule": None})
    run.train()
    result = run.ctl("diagnostics", "--factor", 6)
    assert {(o["name"], o["figure"]) for o in result["outliers"]} == {
        (UP, "update_rms"),
        (UP, "update_ratio"),
    }
    assert result["outliers"][0]["value"] / result["outliers"][0]["peers"] > 8
    assert result["figures"]["update_rms"]["max_name"] == UP
    assert UP in muonctl("diagnostics", run.dir).stdout.partition("OUTLIER")[2]
    assert "No figure is more than 99" in muonctl("diagnostics", run.dir, "--factor", 99).stdout


def test_a_tensor_without_a_gradient_is_an_outlier_even_without_peers(new_run):
    """LoRA's B starts at zero, so the first loss does not depend on A."""
    run = tune(new_run, "llama", {EVERY: 1, "lora.rank": 2, "lora.targets": [UP]})
    run.train("--until", 1)
    name = UP.replace(".weight", ".lora_A.weight")
    assert run.ctl("diagnostics")["outliers"] == [{"name": name, "figure": "grad_rms", "value": 0}]


LOGITS = """
import json, sys, torch
from pathlib import Path
sys.path.insert(0, sys.argv[1])
from torch_trainer import Trainer, byte_samples, read_checkpoint, read_config
torch.set_num_threads(1)
found = []
for path, checkpoint in json.loads(sys.argv[2]):
    config = read_config(Path(path))
    folder = Path(path).parent / config["model"]["from"]
    config["model"] = json.loads((folder / "config.json").read_text())
    config["model"].pop("use_cache", None)
    trainer = Trainer(config, torch.float64)
    trainer.restore(*read_checkpoint(Path(checkpoint)))
    trainer.watch_logits()
    samples = byte_samples(config["data"]["train"], config["data"]["seq_len"])
    size = config["train"]["batch_size"]
    trainer.backward(samples[(size + torch.arange(size)) % len(samples)], size)
    found.append([largest.tolist() for largest in trainer.max_logits.values()])
print(json.dumps(found))
"""


@needs_pytorch
def test_the_largest_logits_are_those_of_transformers_in_every_family(new_run):
    keys = {EVERY: 2, "data.shuffle": False, "checkpoint.keep_every": 1}
    runs = [tune(new_run, family, keys) for family in FAMILIES]
    for run in runs:
        run.train("--until", 2)
    cases = [(run.config_path, run.dir / "checkpoints" / run.names()[-2]) for run in runs]
    done = torch_python("-B", "-c", LOGITS, ROOT / "tests/peer", json.dumps(cases, default=str))
    for run, expected in zip(runs, json.loads(done.stdout.splitlines()[-1]), strict=True):
        layers = diagnostics(run)[0]["layers"].values()
        np.testing.assert_allclose([x["max_logit_by_head"] for x in layers], expected, rtol=1e-4)
        assert all(layer["max_logit"] == max(layer["max_logit_by_head"]) for layer in layers)


def test_the_metrics_count_the_operations_that_are_done(new_run):
    def flops_per_token(keys):
        run = new_run(keys)
        run.train("--until", 1)
        (line,) = run.metrics()
        assert "mfu" not in line
        return line["flops_per_s"] / line["tokens_per_s"]

    layer, head, attention = 18 * (18 + 6 + 6 + 18 + 3 * 37), 257 * 18, 2 * 18 * 10
    full = 6 * (2 * (layer + attention) + head)
    assert flops_per_token({}) == pytest.approx(full, rel=0.01)
    assert flops_per_token({"train.freeze": "*proj*"}) == pytest.approx(full - 4 * layer, rel=0.01)
