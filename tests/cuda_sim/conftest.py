"""Takes the system tests' harness and fixtures, and makes their runs use a GPU."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

SYSTEM = Path(__file__).resolve().parents[1] / "system"
sys.path.insert(0, str(SYSTEM))
new_run = runpy.run_path(str(SYSTEM / "conftest.py"))["new_run"]

# Few tokens, since the simulator is slow; and still a short last micro-batch.
SMALL = {
    "device": "cuda",
    "data.seq_len": 11,
    "train.steps": 12,
    "train.batch_size": 7,
    "train.sum_group": 2,
    "train.eval_samples": 3,
}


@pytest.fixture
def gpu_run(new_run: Callable[..., Any]) -> Callable[..., Any]:
    return lambda keys=None: new_run(SMALL | (keys or {}))
