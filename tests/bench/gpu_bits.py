#!/usr/bin/env python3
"""Require the same checkpoint from one GPU, and from all at stage 3 with a stop and a resume."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import runs
from runs import Workload

STEPS = 3


def train(build: Path, workload: Workload, run: Path, gpus: int, stops: list[int]) -> Path:
    """Launch muond once for each stop, and return the last checkpoint."""
    launcher = [*runs.MPIRUN, gpus] if gpus > 1 else []
    flags = ["--config", workload.write(run.parent), "--run-dir", run]
    for stop in stops:
        runs.execute([*launcher, build / "bin/muond", *flags, "--until", stop])
    lines = (run / "metrics.jsonl").read_text().splitlines()
    if [json.loads(line)["skipped"] for line in lines] != [False] * STEPS:
        raise SystemExit(f"muond did not make {STEPS} updates on {gpus} GPU(s)")
    return run / "checkpoints/latest"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path, help="such as one in tests/workloads")
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--build", type=Path, default=runs.TESTS.parent / "build")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="muond-bits-") as name:
        folder = Path(name)
        workload = Workload(json.loads(options.config.read_text()) | {"device": "cuda"}, STEPS)
        workload = workload.changed("data", train=[str(runs.write_any_text(folder))])
        # Two micro-batches for each card. The default sum_group would depend on their count.
        sizes = {"batch_size": 2 * options.gpus, "micro_batch_size": 1, "sum_group": 2}
        workload = workload.changed("train", steps=STEPS + 1, dtype="bf16", **sizes)
        steady = train(options.build, workload, folder / "one", 1, [STEPS])
        sharded = workload.changed("train", zero_stage=3)
        resumed = train(options.build, sharded, folder / "all", options.gpus, [1, STEPS])
        return subprocess.call([options.build / "bin/muonctl", "diff", steady, resumed])


if __name__ == "__main__":
    raise SystemExit(main())
