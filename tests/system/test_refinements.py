"""The refinements of Muon: against PyTorch, across kills and rank counts, and turned on midway."""

import json
import os
import subprocess

import numpy as np
import pytest
from harness import ENDLESS, ROOT, TIMEOUT, assert_same_run, assert_undisturbed
from pretrained import needs_pytorch, tune

NORMUON = {"optimizer.muon.normuon_beta": 0.9}
TWO_KEY_HEADS = {
    "model.num_attention_heads": 4,
    "model.num_key_value_heads": 2,
    "model.head_dim": 4,
}
ALONE = {
    "normuon": NORMUON,
    "cautious": {"optimizer.muon.cautious_decay": True, "optimizer.adamw.cautious_decay": True},
    "warm-up": {"optimizer.muon.momentum_start": 0.5, "optimizer.muon.momentum_warmup_steps": 5},
    "per-head": {"optimizer.muon.orthogonalize": "per_head"},
    "z-loss": {"train.z_loss": 0.01},
    "qk-clip": {"optimizer.qk_clip": 0.02},
    "tail average": {"optimizer.tail_average_steps": 2, "optimizer.tail_average_share": 0.7},
}
CASES = ALONE | {
    "together": {path: value for keys in ALONE.values() for path, value in keys.items()},
    # The 37 rows of up_proj become a tall block of 19 and a square one. Others become wide ones.
    "normuon on blocks": NORMUON
    | {"optimizer.muon.orthogonalize": "local", "optimizer.muon.blocks": 2},
    "qk-clip with biases": ALONE["qk-clip"] | {"model.model_type": "qwen2"} | TWO_KEY_HEADS,
    "adamw": {"optimizer.matrices": "adamw"},
}
# With so strong a decay, a wrong choice of the weights that decay would show.
DECAY = {"optimizer.muon.weight_decay": 0.5, "optimizer.adamw.weight_decay": 0.5}
Q, UP = "model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight"

REPLAY = """
import json, sys
from pathlib import Path
from replay import replay
worst = [max(replay(*map(Path, paths)).values()) for paths in json.loads(sys.argv[1])]
print(json.dumps(worst))
"""


@needs_pytorch
def test_each_matches_float64_pytorch(new_run):
    """PyTorch goes on from step 1. Without the refinement, it must end somewhere else."""
    base = DECAY | {"data.shuffle": False, "train.steps": 12, "checkpoint.keep_every": 1}
    runs = [new_run(base | keys) for keys in ({}, *CASES.values())]
    for run in runs:
        run.train()
    first = [run.dir / "checkpoints" / run.names()[-12] for run in runs]
    last = [run.checkpoint().path for run in runs]
    pairs = [(index, index) for index in range(len(runs))]
    pairs += [(0, index) for index, name in enumerate(ALONE, 1) if name != "tail average"]
    replays = [(runs[ours].config_path, first[ours], last[theirs]) for ours, theirs in pairs]
    done = subprocess.run(
        [os.environ["MUOND_TORCH_PYTHON"], "-B", "-c", REPLAY, json.dumps(replays, default=str)],
        cwd=ROOT / "tests/peer",
        env=os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=3 * TIMEOUT,
    )
    assert done.returncode == 0, done.stderr
    errors = json.loads(done.stdout.splitlines()[-1])
    matches = dict(zip(["plain", *CASES], errors, strict=False))
    assert max(matches.values()) < 1e-4, matches
    assert min(errors[len(runs) :]) > 0.02, errors


@pytest.mark.parametrize("name", CASES)
def test_each_keeps_its_bits_across_a_kill_and_rank_counts(new_run, name):
    keys = CASES[name] | DECAY | ENDLESS | {"train.sum_group": 2, "checkpoint.every_steps": 7}
    if "optimizer.tail_average_steps" in keys:  # all of this run is then its tail
        keys |= {"train.steps": 5 * 10**6, "optimizer.tail_average_steps": 10**6}
    moved = new_run(keys)
    moved.train("--until", 2)
    daemon = moved.edit({"train.zero_stage": 3}).start(ranks=3)
    daemon.wait_until(step=16)
    daemon.kill()
    end = len((moved.dir / "metrics.jsonl").read_text().splitlines()) + 10
    log = moved.edit({"train.zero_stage": 1}).train("--until", end, ranks=2)
    assert "the run continues on the same bits" in log
    assert_undisturbed(moved, new_run(keys))


def test_normuon_in_bf16_on_more_ranks_than_a_head_has_rows(new_run):
    keys = CASES["together"] | {"train.dtype": "bf16", "train.steps": 6}
    moved, steady = new_run(keys), new_run(keys)
    moved.train("--until", 3, ranks=7)
    moved.edit({"train.threads": 2}).train()
    steady.train()
    assert_same_run(moved, steady)


def test_qk_clip_holds_logits_that_would_pass_the_limit(new_run):
    """A logit is clipped after the step that showed it, so it may pass by one step's growth."""

    def largest_logits(keys):
        run = new_run(keys | {"train.steps": 150, "schedule": None, "train.diagnostics_every": 1})
        run.train()
        lines = map(json.loads, (run.dir / "diagnostics.jsonl").read_text().splitlines())
        return [max(layer["max_logit"] for layer in line["layers"].values()) for line in lines]

    free, clipped = largest_logits({}), largest_logits({"optimizer.qk_clip": 2})
    first = next(step for step, logit in enumerate(free) if logit > 2)
    assert clipped[: first + 1] == free[: first + 1]
    assert max(free) > 8 and max(clipped) < 3 and np.median(clipped[first:]) < 2.2


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model.model_type": "qwen3"}, "QK-norm would undo"),
        ({"train.freeze": "*.1.*k_proj*"}, "layers.1.self_attn.k_proj.weight, which is frozen"),
        ({"lora.rank": 2}, "q_proj.weight, which LoRA leaves as it is"),
    ],
)
def test_qk_clip_is_refused_where_it_could_not_act(new_run, keys, reason):
    run = tune(new_run, "llama", keys) if "lora.rank" in keys else new_run(keys)
    assert reason in run.train("--set", "optimizer.qk_clip=100", expect=78)
    run.start("--paused").wait_until("paused")
    assert reason in run.ctl("set", "optimizer.qk_clip=100", expect=1)


def test_qk_clip_finds_its_rows_among_frozen_tensors(new_run):
    keys = {"train.freeze": ["*embed*", "*v_proj*"], "train.steps": 1} | TWO_KEY_HEADS
    free, clipped = new_run(keys), new_run(keys | {"optimizer.qk_clip": 1e-4})
    free.train()
    clipped.train(ranks=3)
    names = [f"model.layers.{i}.self_attn.{part}_proj.weight" for i in (0, 1) for part in "kq"]
    assert sorted(clipped.checkpoint().differing(free.checkpoint())) == names


def test_the_logged_loss_leaves_out_the_z_loss(new_run):
    plain, penalised = new_run(), new_run({"train.z_loss": 0.1})
    for run in (plain, penalised):
        run.train("--until", 1)
    assert penalised.metrics()[0]["loss"] == plain.metrics()[0]["loss"]
    assert penalised.metrics()[0]["grad_norm"] != plain.metrics()[0]["grad_norm"]


def test_a_checkpoint_from_before_the_refinements_goes_on_with_its_bits(new_run):
    old, steady = new_run(), new_run()
    old.train("--until", 5)
    checkpoint = old.checkpoint()
    for group in checkpoint.manifest["groups"]:
        for key in ("cautious_decay", "normuon_beta", "momentum_start", "momentum_warmup_steps"):
            group.pop(key, None)
    for key in ("train.z_loss", "optimizer.matrices", "optimizer.qk_clip", "schedule.warmup_kind"):
        del checkpoint.manifest["settings"][key]
    for key in ("steps", "share"):
        del checkpoint.manifest["settings"][f"optimizer.tail_average_{key}"]
    checkpoint.write_manifest()
    assert "legacy default" not in old.train("--until", 5)
    log = old.edit({"schedule.warmup_kind": "log"}).train("--check")
    assert 'warmup_kind changes from "linear" to "log"' in log
    old.edit({"schedule.warmup_kind": None})
    log = old.edit({"train.z_loss": 0.5}).train("--check")
    assert "train.z_loss changes from 0.0 to 0.5, as the config was edited" in log
    old.edit({"train.z_loss": None}).train()
    steady.train()
    assert_same_run(old, steady)


def second_moments(run):
    tensors = run.checkpoint().tensors
    return {n.removesuffix(".second_moment"): t for n, t in tensors.items() if "second_mom" in n}


def test_normuons_state_starts_at_zero_when_it_is_turned_on_or_its_blocks_change(new_run):
    run = new_run({"resume.override": ["orthogonalize"]})
    run.train("--until", 2)
    log = run.edit(NORMUON).train("--until", 3)
    assert 'add "muon.normuon_beta" to resume.override' in log and second_moments(run) == {}

    run.edit({"resume.override": ["orthogonalize", "normuon_beta"]})
    log = run.train("--until", 3)
    assert 'the group "muon" now keeps a second_moment, which starts at zero for 14 tensors' in log
    assert len(second_moments(run)) == 14 and not any(map(np.any, second_moments(run).values()))
    run.train("--until", 5, ranks=2)
    before = second_moments(run)
    assert before[Q].shape == (18,) and before[UP].shape == (37,) and all(before[Q] > 0)

    log = run.edit(ALONE["per-head"]).train("--until", 5, ranks=3)
    assert "cuts 2 tensors into other blocks, whose saved second_moment is dropped" in log
    after = second_moments(run)
    assert after[Q].tolist() == [0] * 3 * 18 and after[UP].tobytes() == before[UP].tobytes()

    log = run.edit({"optimizer.muon.normuon_beta": 0}).train()
    assert "no longer keeps a second_moment" in log and second_moments(run) == {}


def test_refinements_that_are_turned_on_live_act_as_after_a_restart(new_run):
    keys = ENDLESS | DECAY | {"resume.override": ["normuon_beta"]}
    live, restarted = new_run(keys), new_run(keys)
    daemon = live.start(ranks=2)
    daemon.wait_until(step=2)
    live.ctl("pause")
    step = daemon.wait_until("paused")["step"]
    assert "cannot be changed while" in live.ctl("set", "muon.normuon_beta=0.9", expect=1)
    live.edit(NORMUON).ctl("reload")
    live.ctl("set", "muon.cautious_decay=true", "adamw.cautious_decay=true", "train.z_loss=0.01")
    live.ctl("resume")
    daemon.wait_until(step=step + 3)
    live.ctl("stop")
    daemon.wait()
    restarted.train("--until", step)
    assert_undisturbed(live, restarted.edit(NORMUON | ALONE["cautious"] | ALONE["z-loss"]))


def test_one_key_trains_everything_with_adamw(new_run):
    run = new_run()
    run.train("--set", "optimizer.matrices=adamw", "--until", 4)
    checkpoint = run.checkpoint()
    assert checkpoint.group("muon")["params"] == [] and UP in checkpoint.group("adamw")["params"]
    assert not any(name.endswith(".momentum") for name in checkpoint.tensors)
    assert run.metrics()[-1]["lr"] == 0.005

    log = run.train("--until", 5)
    assert "the groups stay as saved" in log and "optimizer.matrices" not in log
    assert run.checkpoint().manifest["settings"]["optimizer.matrices"] == "adamw"
    log = run.edit({"resume.override": ["optimizer.matrices"]}).train()
    assert 'the group "muon" gets 14 tensors from another optimizer' in log
    assert run.checkpoint().manifest["settings"]["optimizer.matrices"] == "muon"
