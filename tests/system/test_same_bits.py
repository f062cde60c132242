"""The promise: ranks, threads, stages and interruptions change nothing."""

import os
import signal

import numpy as np
import pytest
from harness import ENDLESS, assert_same_run


@pytest.mark.parametrize("mode", ["exact", "local"])
def test_pause_stop_and_resume_on_other_ranks_and_threads(new_run, mode):
    keys = ENDLESS | {"optimizer.muon.orthogonalize": mode, "train.eval_every": 5}
    run = new_run(keys)
    daemon = run.start(ranks=2)
    daemon.wait_until("running", step=3)
    paused = run.ctl("pause")
    assert paused["state"] == "paused"
    assert run.ctl("checkpoint")["step"] == paused["step"]
    assert run.ctl("resume")["state"] == "running"
    daemon.wait_until("running", step=paused["step"] + 2)
    stopped = run.ctl("stop")["step"]
    daemon.wait()

    daemon = run.start("--set", "train.threads=2", ranks=3)
    daemon.wait_until("running", step=stopped + 2)
    os.kill(daemon.pids()[-1], signal.SIGTERM)
    daemon.wait(75)
    end = run.checkpoint().manifest["step"] + 10
    assert "continues on the same bits" in run.train("--until", end, "--set", "train.threads=3")

    steady = new_run(keys | {"optimizer.muon.blocks": 2})
    steady.train("--until", end)
    assert_same_run(run, steady)


def test_per_head_blocks_on_other_ranks_and_stages(new_run):
    keys = {"optimizer.muon.orthogonalize": "per_head", "train.sum_group": 1, "train.steps": 9}
    steady, moved = new_run(keys), new_run(keys)
    steady.train()
    for stage, ranks in ((1, 2), (2, 5), (3, 3)):
        moved.edit({"train.zero_stage": stage}).train("--until", 3 * stage, ranks=ranks)
    assert_same_run(moved, steady)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_stages_and_rank_counts(new_run, dtype):
    keys = {"train.dtype": dtype, "train.sum_group": 4, "train.steps": 12}
    steady = new_run(keys)
    steady.train()
    for stage in (1, 2, 3):
        for ranks in (1, 2, 3, 5):
            run = new_run(keys | {"train.zero_stage": stage})
            run.train(ranks=ranks)
            assert_same_run(run, steady)

    moving = new_run(keys)
    for until, stage, ranks in [(2, 3, 5), (5, 1, 2), (8, 2, 3), (10, 1, 5), (12, 3, 1)]:
        moving.edit({"train.zero_stage": stage}).train("--until", until, ranks=ranks)
    assert_same_run(moving, steady)


@pytest.mark.parametrize(
    ("ranks", "group", "batch", "dtype", "stage"),
    [
        (4, 2, 13, "fp32", 2),
        (4, 2, 13, "bf16", 2),
        (6, 3, 19, "fp32", 3),
        (6, 2, 5, "fp16", 2),
        (3, 7, 6, "bf16", 3),
    ],
)
def test_sum_groups_that_span_several_ranks(new_run, ranks, group, batch, dtype, stage):
    keys = {"train.dtype": dtype, "train.sum_group": group, "train.batch_size": batch}
    run, steady = new_run(keys | {"train.zero_stage": stage}), new_run(keys)
    steady.train()
    run.train(ranks=ranks)
    assert_same_run(run, steady)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_an_untied_output_layer(new_run, dtype):
    keys = {"model.tie_word_embeddings": False, "train.dtype": dtype, "train.sum_group": 2}
    run, steady = new_run(keys), new_run(keys)
    steady.train()
    for until, stage, ranks in [(3, 1, 3), (6, 2, 4), (9, 3, 3), (12, 2, 3), (16, 3, 4)]:
        run.edit({"train.zero_stage": stage}).train("--until", until, ranks=ranks)
    assert_same_run(run, steady)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_16_bit_momentum_saved_as_fp32(new_run, stage, dtype):
    keys = {
        "train.dtype": dtype,
        "train.zero_stage": stage,
        "train.sum_group": 2,
        "optimizer.momentum_dtype": dtype,
        "checkpoint.state_dtype": "fp32",
    }
    run, steady = new_run(keys), new_run(keys)
    steady.train()
    run.train("--until", 5, ranks=2)
    saved = run.checkpoint()

    daemon = run.start("--paused", ranks=2)
    daemon.wait_until("paused")
    run.ctl("checkpoint")
    restored = run.checkpoint()
    assert restored.path != saved.path
    assert restored.differing(saved) == []
    momenta = [name for name in saved.tensors if name.endswith(".momentum")]
    assert len(momenta) == 14
    for name in momenta:
        assert saved.manifest["tensors"][name]["dtype"] == "F32"
        assert np.any(restored.tensors[name])

    run.ctl("resume")
    assert f"converted from fp32 to {dtype} exactly" in daemon.wait()
    assert_same_run(run, steady)
    assert run.checkpoint().manifest["updates"] >= saved.manifest["updates"] + 10


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_recompute(new_run, dtype):
    kept = new_run({"train.dtype": dtype})
    kept.train()
    for keys in (["recompute"], ["recompute_mlp"], ["recompute", "recompute_mlp"]):
        redone = new_run({"train.dtype": dtype} | {f"train.{key}": True for key in keys})
        redone.edit({"train.zero_stage": 3}).train(ranks=2)
        assert_same_run(redone, kept)


def test_more_ranks_than_rows_or_micro_batches(new_run):
    keys = {
        "model.hidden_size": 2,
        "model.intermediate_size": 3,
        "model.num_attention_heads": 1,
        "train.batch_size": 3,
    }
    run, steady = new_run(keys), new_run(keys)
    steady.train()
    run.edit({"train.zero_stage": 3}).train("--until", 4, ranks=5)
    run.train(ranks=4)
    assert_same_run(run, steady)


def test_defaults_survive_a_kill_before_the_first_checkpoint(new_run):
    keys = {"optimizer.muon.orthogonalize": "local", "train.zero_stage": 1}
    run, steady = new_run(keys), new_run(keys)
    steady.train(ranks=3)
    daemon = run.start("--paused", ranks=3)
    daemon.wait_until("paused")
    daemon.kill()
    assert run.names() == []
    run.train()
    assert run.checkpoint().group("muon")["blocks"] == 3
    assert run.checkpoint().manifest["settings"]["train.sum_group"] == 2
    assert_same_run(run, steady)


def test_the_loss_scale_is_part_of_the_state(new_run):
    keys = {
        "train.dtype": "fp16",
        "train.steps": 40,
        "loss_scale": {"initial_scale_power": 20, "window": 4},
    }
    run, steady = new_run(keys), new_run(keys)
    steady.train()
    scales = [line["loss_scale"] for line in steady.metrics()]
    assert {b / a for a, b in zip(scales, scales[1:], strict=False)} == {0.5, 1, 2}  # noqa: RUF007
    for until in range(1, 41, 3):
        run.train("--until", until)
    assert_same_run(run, steady)
