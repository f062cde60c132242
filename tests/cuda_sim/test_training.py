"""muond trains through the CUDA and NCCL code: on the simulator, or on real cards."""

import os
from collections.abc import Callable

import numpy as np
import pytest
from harness import Checkpoint, Run, assert_same_run

Runs = Callable[..., Run]

NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}

# QK-norm, biases and an untied head; aligned sizes; and attention in two tiles.
WIDE = {
    "model.model_type": "qwen3",
    "model.attention_bias": True,
    "model.tie_word_embeddings": False,
    "model.vocab_size": 256,
    "model.hidden_size": 32,
    "model.intermediate_size": 48,
    "model.num_attention_heads": 4,
    "model.num_key_value_heads": 2,
    "model.head_dim": 8,
    "data.seq_len": 72,
    "train.batch_size": 3,
    "train.recompute": True,
}
REFINED = {
    "optimizer.muon.normuon_beta": 0.9,
    "optimizer.muon.cautious_decay": True,
    "optimizer.muon.momentum_warmup_steps": 3,
    "optimizer.adamw.cautious_decay": True,
    "optimizer.tail_average_steps": 2,
    "train.z_loss": 0.01,
}


def assert_close(found: Run, expected: Run, start: Checkpoint, tolerance: float) -> None:
    """Each tensor is off by at most `tolerance` times the way that it has come since `start`."""
    ours, theirs = found.checkpoint(), expected.checkpoint()
    assert ours.manifest["updates"] == theirs.manifest["updates"] > 0
    for name, wanted in theirs.tensors.items():
        error = np.linalg.norm(ours.tensors[name] - wanted)
        assert error <= tolerance * np.linalg.norm(wanted - start.tensors[name]), name
    for a, b in zip(found.history(), expected.history(), strict=True):
        assert a == pytest.approx(b, rel=tolerance / 10)


def on_the_cpu(gpu_run: Runs, keys: dict[str, object]) -> tuple[Run, Checkpoint]:
    """A finished run, and its state before the first step."""
    run = gpu_run(keys | {"device": "cpu"})
    run.train("--until", 0)
    start = run.checkpoint()
    run.train()
    return run, start


@pytest.mark.parametrize(
    ("dtype", "model", "ranks", "environment", "tolerance"),
    [
        ("fp32", {}, 1, NO_TF32, 1e-4),
        ("fp32", WIDE, 2, NO_TF32, 1e-4),
        ("fp32", {"optimizer.muon.orthogonalize": "per_head"}, 2, NO_TF32, 1e-4),
        ("fp32", REFINED, 2, NO_TF32, 1e-4),
        ("fp32", {}, 3, {}, 0.1),
        ("fp16", {}, 1, {}, 0.1),
        ("bf16", WIDE, 1, {}, 0.2),
    ],
)
def test_agrees_with_the_cpu(
    gpu_run: Runs,
    dtype: str,
    model: dict[str, object],
    ranks: int,
    environment: dict[str, str],
    tolerance: float,
) -> None:
    keys = model | {"train.dtype": dtype, "train.steps": 4}
    expected, start = on_the_cpu(gpu_run, keys)
    run = gpu_run(keys)
    assert "the short self-test passed" in run.train(ranks=ranks, env=environment)
    assert_close(run, expected, start, tolerance)


@pytest.mark.parametrize(("turn", "dtype"), list(enumerate(["fp32", "bf16", "fp16"])))
def test_resumes_on_the_same_bits_at_each_stage(gpu_run: Runs, turn: int, dtype: str) -> None:
    """Over the three dtypes, each stage is stopped and resumed on each of 1, 2 and 3 ranks."""
    keys = {
        "train.dtype": dtype,
        "optimizer.momentum_dtype": dtype,
        "checkpoint.state_dtype": "fp32",
    }
    steady = gpu_run(keys)
    steady.train()
    assert steady.checkpoint().manifest["updates"] == 12
    for stage in (1, 2, 3):
        run = gpu_run(keys | {"train.zero_stage": stage})
        schedule = {"MUOND_SIM_SEED": str(stage)}
        run.train("--until", 2, ranks=(turn + stage) % 3 + 1, env=schedule)
        log = run.train(ranks=(turn + stage + 1) % 3 + 1, env=schedule)
        assert "continues on the same bits" in log
        assert_same_run(run, steady)


@pytest.mark.parametrize(("stage", "device"), [(2, "cuda"), (3, "cuda"), (3, "cuda:0")])
def test_process_groups_keep_the_bits(gpu_run: Runs, stage: int, device: str) -> None:
    """In two process groups of two, weights and gradients move within a group and between them."""
    keys = {"train.steps": 3, "train.sum_group": 2}
    steady = gpu_run(keys)
    steady.train()
    grouped = gpu_run(keys | {"train.zero_stage": stage, "device": device})
    log = grouped.train(ranks=4)
    if device == "cuda" and "MUOND_CUDA_MODULE" in os.environ:  # real cards may be fewer than four
        assert "exchange over NCCL" in log
    assert_same_run(grouped, steady)


def test_the_refinements_keep_their_bits_across_rank_counts(gpu_run: Runs) -> None:
    keys = REFINED | {"train.steps": 4, "optimizer.muon.orthogonalize": "per_head"}
    moved, steady = gpu_run(keys), gpu_run(keys)
    moved.train("--until", 2, ranks=3)
    moved.train(ranks=2)
    steady.train()
    assert_same_run(moved, steady)


def test_ranks_that_share_a_card(gpu_run: Runs) -> None:
    keys = {
        "train.steps": 3,
        "train.zero_stage": 3,
        "optimizer.muon.orthogonalize": "local",
        "optimizer.muon.blocks": 4,
        "checkpoint.background": False,
    }
    steady, shared = gpu_run(keys), gpu_run(keys | {"device": "cuda:0"})
    assert "bf16" in steady.train()
    assert "exchange over MPI through pinned memory" in shared.train(ranks=3)
    assert_same_run(shared, steady)


def test_a_checkpoint_moves_between_cpu_and_gpu(gpu_run: Runs) -> None:
    keys = {"train.dtype": "fp32", "train.steps": 6}
    expected, start = on_the_cpu(gpu_run, keys)
    run = gpu_run(keys | {"device": "cpu"})
    run.train("--until", 2)
    for device, ranks, until in [("cuda", 2, 4), ("cpu", 1, 6)]:
        saved = run.checkpoint()
        daemon = run.edit({"device": device}).start(
            "--paused", "--until", until, ranks=ranks, env=NO_TF32
        )
        daemon.wait_until("paused")
        run.ctl("checkpoint")
        assert run.checkpoint().path != saved.path
        assert run.checkpoint().differing(saved) == []
        run.ctl("resume")
        assert "the kind of device changes" in daemon.wait()
    assert_close(run, expected, start, 1e-4)


@pytest.mark.parametrize(("ranks", "sharding"), [(2, {}), (4, {"train.zero_stage": 2})])
def test_a_background_save_holds_its_own_step(
    gpu_run: Runs, ranks: int, sharding: dict[str, object]
) -> None:
    keys = sharding | {"train.steps": 3, "train.dtype": "fp32", "checkpoint.every_steps": 1}
    background, blocking = gpu_run(keys), gpu_run(keys | {"checkpoint.background": False})
    background.train(ranks=ranks)
    blocking.train()
    assert len(blocking.names()) == 3
    assert background.names() == blocking.names()
    for name in blocking.names():
        assert background.checkpoint(name).differing(blocking.checkpoint(name)) == []


def test_an_overflow_skips_the_step(gpu_run: Runs) -> None:
    run = gpu_run(
        {
            "train.dtype": "fp16",
            "train.steps": 6,
            "loss_scale": {"initial_scale_power": 22, "hysteresis": 1},
        }
    )
    run.train()
    skipped = [line["skipped"] for line in run.metrics()]
    assert skipped[0] and not all(skipped)
    assert all(np.isfinite(tensor).all() for tensor in run.checkpoint().tensors.values())
