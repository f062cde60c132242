"""muond --init prints configs that work."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import BIN, ROOT, make_text
from reference import muond, read_config


def write_preset(folder: Path, *name: str) -> Path:
    """Also makes the data that it names."""
    (folder / "train.txt").write_text(make_text(20000, seed=1))
    (folder / "tokens").mkdir()
    tokens = np.arange(5000, dtype="<u2") % 200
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


def test_an_unknown_preset_is_refused_with_the_list() -> None:
    done = muond("--init", "7b", expect=78)
    assert done.stdout == ""
    assert 'no preset "7b"; choose from toy, 135m, 1b, finetune' in done.stderr


def test_a_config_that_cannot_be_written_is_an_error() -> None:
    with open("/dev/full", "w") as full:
        done = subprocess.run([BIN / "muond", "--init"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 1
    assert b"No space left" in done.stderr
