"""muond --init prints configs that work."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BIN, ROOT, make_text
from pretrained import MODELS
from reference import muond, read_config, rows


def write_preset(folder: Path, *name: str) -> Path:
    """Also makes the data that it names."""
    (folder / "train.txt").write_text(make_text(20000, seed=1))
    (folder / "tokens").mkdir()
    tokens = np.arange(5000, dtype="<u2") % 50
    header = np.array([20240520, 1, tokens.size] + [0] * 253, "<i4")
    for part in ("train", "val"):
        (folder / f"tokens/{part}-0.bin").write_bytes(header.tobytes() + tokens.tobytes())
    (folder / "run.json").write_text(muond("--init", *name).stdout)
    return folder / "run.json"


def test_the_default_is_a_toy_that_learns(tmp_path: Path) -> None:
    config = write_preset(tmp_path)
    assert config.read_text() == (ROOT / "examples/toy.json").read_text()
    muond("--config", config, "--until", 5, "--set", "device=cpu", "--socket", tmp_path / "s")
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in lines]
    assert losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize(("name", "size"), [("135m", "134.5M"), ("1b", "1074M")])
def test_large_presets_pass_the_check(tmp_path: Path, name: str, size: str) -> None:
    config = write_preset(tmp_path, name)
    plan = muond("--config", config, "--check", "--ranks", 8, "--set", "device=cpu").stdout
    assert f"{size} parameters" in plan

    keys = read_config(config)
    decay_begins = keys["train"]["steps"] - keys["schedule"]["decay_steps"]
    assert decay_begins % keys["checkpoint"]["keep_every"] == 0


def test_the_fine_tune_improves_a_model(tmp_path: Path) -> None:
    config = write_preset(tmp_path, "finetune")
    shutil.copytree(MODELS / "llama", tmp_path / "model")
    small = ["--set", "device=cpu", "--set", "data.seq_len=16", "--set", "train.eval_every=5"]
    muond("--config", config, "--until", 10, *small, "--socket", tmp_path / "s")
    lines = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert lines[9]["val_loss"] < lines[4]["val_loss"]


def test_an_unknown_preset_is_refused_with_the_list() -> None:
    done = muond("--init", "7b", expect=78)
    assert done.stdout == ""
    names = [name for name in rows(muond("--help").stdout) if name[0] != "-"]
    assert done.stderr.endswith(f'no preset "7b"; choose from {", ".join(names)}\n')


def test_a_config_that_cannot_be_written_is_an_error() -> None:
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN / "muond", "--init"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert b"No space left" in done.stderr
