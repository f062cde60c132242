"""muond for arm64, under QEMU, gives the bits that x86-64 does."""

import golden
import pytest
from harness import assert_same_run
from processors import needs, train_on, train_side_by_side


@pytest.mark.parametrize("case", golden.CASES)
def test_the_golden_digests(case, tmp_path):
    assert "," not in golden.check(case, "neon", tmp_path)


@needs("avx2")
@pytest.mark.parametrize("moves", [("avx2", "avx512", "neon"), ("neon", "avx2")], ids="-".join)
def test_a_run_moves_between_processors(new_run, moves):
    keys = golden.REFINED | {"train.eval_every": 1}
    moved, steady = new_run(keys), new_run(keys)
    steady.train()
    for index, instruction_set in enumerate(moves, start=1):
        until = keys["train.steps"] * index // len(moves)
        log = train_on(instruction_set, moved, "--until", until)
        assert index == 1 or "the run continues on the same bits" in log
    assert_same_run(moved, steady)
    assert not list(moved.dir.glob("checkpoints/*/pinned"))


@needs("avx2")
def test_ranks_on_two_architectures_train_together(new_run):
    """Each repeats the other's micro-batches, even those that overflow into NaNs of unlike bits."""
    keys = golden.SHORT | golden.CASES["refined_fp16"] | {"train.verify_every": 1}
    mixed, steady = new_run(keys), new_run(keys)
    train_side_by_side(mixed, "avx2", "neon")
    steady.train()
    assert_same_run(mixed, steady)
    assert mixed.history()[0]["skipped"]
