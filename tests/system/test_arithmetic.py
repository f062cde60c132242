"""The same bits on any processor, and in any build with the same version of the arithmetic."""

import json
import shutil
import subprocess
from pathlib import Path

import golden
import pytest
from harness import BIN, ROOT, assert_same_run, muonctl
from processors import FEATURES, is_native, needs, train_on, train_side_by_side

SAME, DIFFERENT = "the run continues on the same bits", "the bits will differ"


def pinned(run):
    return [name for name in run.names() if (run.dir / "checkpoints" / name / "pinned").exists()]


@pytest.mark.parametrize(
    ("instruction_set", "emulated"),
    [(name, False) for name in FEATURES if is_native(name)]
    + [pytest.param(name, True, marks=needs("avx2")) for name in ("avx512", "avx512_bf16")],
)
def test_the_golden_digests(instruction_set, emulated, tmp_path):
    for case in golden.CASES:
        name = golden.check(case, instruction_set, tmp_path, emulated=emulated)
        has_own_bits = instruction_set == "generic" or (
            instruction_set == "avx512_bf16" and case.endswith("bf16")
        )
        assert ("," in name) == has_own_bits, f"{case} is in {name}"


@needs("avx2")
@pytest.mark.parametrize(
    ("dtype", "other"), [("fp32", "avx512"), ("fp32", "avx512_bf16"), ("bf16", "avx512")]
)
def test_ranks_with_other_instruction_sets_train_together(new_run, dtype, other):
    keys = {"train.dtype": dtype, "train.verify_every": 1, "train.steps": 4}
    mixed, steady = new_run(keys), new_run(keys)
    train_side_by_side(mixed, "avx2", other)
    steady.train(env={"MUOND_CPU": "avx2"})
    assert_same_run(mixed, steady)


@needs("avx2")
def test_an_overflow_passes_its_check_on_other_instruction_sets(new_run):
    """Wider tiles spread NaNs to more tokens, which shows in the gradient of an untied table."""
    keys = {
        "model.tie_word_embeddings": False,
        "data.seq_len": 64,
        "train.dtype": "fp16",
        "train.verify_every": 1,
        "train.steps": 8,
        "loss_scale": {"initial_scale_power": 24, "hysteresis": 1},
    }
    mixed, steady = new_run(keys), new_run(keys)
    train_side_by_side(mixed, "avx2", "avx512")
    steady.train()
    assert_same_run(mixed, steady)
    assert mixed.history()[0]["skipped"] and not mixed.history()[-1]["skipped"]


@needs("avx2")
@pytest.mark.parametrize(("dtype", "other"), [("fp32", "generic"), ("bf16", "avx512_bf16")])
def test_another_arithmetic_is_refused_beside_and_reported_after(new_run, dtype, other):
    run, steady = new_run({"train.dtype": dtype}), new_run({"train.dtype": dtype})
    refusal = train_side_by_side(run, "avx2", other, expect=78)
    assert "its arithmetic is" in refusal and other in refusal and "set MUOND_CPU" in refusal

    train_on("avx2", steady)
    train_on("avx2", run, "--until", 4)
    log = train_on(other, run)
    assert "the arithmetic changes" in log and DIFFERENT in log
    assert pinned(run) == ["000001-step-4"] and run.checkpoint().differing(steady.checkpoint())


@pytest.mark.parametrize(
    ("changes", "same"),
    [
        ({"build": "0.0.1+00000000"}, True),
        ({"device": "cpu neon"}, True),
        ({"arithmetic": "version 0"}, False),
        ({"arithmetic": None}, False),
        ({"arithmetic": 1}, False),
        ({"device": "cuda Some GPU, 100 SMs"}, False),
    ],
)
def test_what_a_restore_compares(new_run, changes, same):
    run = new_run()
    run.train("--until", 4)
    saved = run.checkpoint()
    assert f"arithmetic: {saved.manifest['arithmetic']}\n" in muonctl("inspect", run.dir).stdout
    saved.manifest = {
        key: value for key, value in (saved.manifest | changes).items() if value is not None
    }
    saved.write_manifest()
    log = run.train("--until", 5)
    assert (SAME in log, DIFFERENT in log, bool(pinned(run))) == (same, not same, not same)


def test_a_run_keeps_its_first_defaults_on_another_processor(new_run):
    run = new_run({"train.zero_stage": 1})
    run.train("--until", 0)
    shutil.rmtree(run.dir / "checkpoints")
    path = run.dir / "origin.json"
    origin = json.loads(path.read_text())
    origin["given"]["device"] = "cpu avx512, oneDNN 2.6.3 avx512_bf16"
    path.write_text(json.dumps(origin))
    run.edit({"train.zero_stage": 2}).train("--until", 1)
    assert run.checkpoint().manifest["settings"]["train.sum_group"] == 6


def test_adapters_on_a_base_that_libm_rounded_go_on(new_run):
    run = new_run()
    shutil.copytree(ROOT / "tests/fixtures/libm-base", run.folder, dirs_exist_ok=True)
    shutil.copytree(run.folder / "checkpoint", run.dir / "checkpoints/000001-step-2")
    run.config = json.loads((run.folder / "config.json").read_text())
    muonctl("export", run.folder / "checkpoint", run.folder / "before")
    assert DIFFERENT in run.edit({}).train("--until", 3)
    assert SAME in run.train(ranks=2)
    muonctl("export", run.dir, run.folder / "after")

    fresh = new_run()
    fresh.config = run.config
    fresh.edit({}).train()
    assert fresh.checkpoint().manifest["base_hash"] != run.checkpoint().manifest["base_hash"]


@needs("generic")
def test_the_cap_on_the_instruction_set(new_run):
    def in_use(cap):
        version = subprocess.check_output(
            [BIN / "muond", "--version"], env={"MUOND_CPU": cap}, text=True
        )
        return version.partition("\ncpu:")[2].split()[0].rstrip(",")

    best_first = ["avx512_bf16", "avx512", "avx2", "generic"]
    for index, cap in enumerate(best_first):
        assert in_use(cap) == in_use(cap.upper()) == next(filter(is_native, best_first[index:]))
    assert in_use("") == in_use("neon") == in_use(best_first[0])

    run = new_run()
    complaint = run.train(env={"MUOND_CPU": "avx-512"}, expect=78)
    assert 'MUOND_CPU is "avx-512", but must be one of' in complaint and not run.dir.exists()


# IEEE 754 and C fix the results of these to the last bit.
EXACT = """ceil copysign fabs floor fma fmax fmin fmod frexp ilogb ldexp llrint llround lrint lround
           modf nearbyint nextafter rint round scalbn sqrt trunc""".split()


def test_the_engine_calls_nothing_in_libm_whose_result_can_vary():
    def symbols(path, *flags):
        listing = subprocess.check_output(["nm", "-AP", *flags, path], text=True)
        lines = (line.rpartition(": ") for line in listing.splitlines())
        return {(Path(file).name, rest.split()[0].partition("@")[0]) for file, _, rest in lines}

    libm = subprocess.check_output(["cc", "-print-file-name=libm.so.6"], text=True).strip()
    inexact = {name for _, name in symbols(libm, "--dynamic", "--defined-only")}
    inexact -= {name + suffix for name in EXACT for suffix in ("", "f")}
    calls = {
        (file, name)
        for folder in ("lib", "daemon")
        for archive in (BIN.parent / folder).rglob("*.a")
        for file, name in symbols(archive, "--undefined-only")
        if name in inexact
    }
    of_older_bases = {("libmu_base.a[random.c.o]", name) for name in ("logf", "sincosf")}
    assert calls == of_older_bases, "use base/elementary.h"
