#!/usr/bin/env python3
"""Show each ZeRO stage's memory per rank, as planned and as measured, on more and more ranks."""

from __future__ import annotations

import argparse
import re
import tempfile
from pathlib import Path

import runs
from runs import Workload


def planned_mib(build: Path, workload: Workload, ranks: int) -> float:
    with tempfile.TemporaryDirectory(prefix="muond-bench-") as folder:
        config = workload.changed("train", threads=max(1, runs.CORES // ranks)).write(Path(folder))
        plan, _ = runs.execute(
            [build / "bin/muond", "--config", config, "--check", "--ranks", ranks]
        )
    (total,) = re.findall(r"total +([\d.]+) MiB", plan)
    return float(total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="any text of 100 kB or more")
    parser.add_argument("--build", type=Path, default=runs.TESTS.parent / "build")
    parser.add_argument("--workload", default="smollm2-135m")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    options = parser.parse_args()
    base = Workload.read(options.workload, options.text, steps=1)
    print("stage  ranks  planned MiB  measured MiB  ratio")
    for stage in (1, 2, 3):
        # Stage 1 adds several micro-batches before it sends. Rank 0, the largest, always has work.
        workload = base.changed("train", zero_stage=stage, sum_group=2 if stage == 1 else 1)
        for ranks in options.ranks:
            plan = planned_mib(options.build, workload, ranks)
            peak = runs.run_muond(options.build, workload, ranks).peak_mib
            print(
                f"{stage:5}  {ranks:5}  {plan:11.0f}  {peak:12.0f}  {plan / peak:5.2f}", flush=True
            )


if __name__ == "__main__":
    main()
