#!/usr/bin/env python3
"""Measure muond in bf16 on one GPU and on all, beside PyTorch on one."""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
from pathlib import Path

import runs
from runs import Workload


def report(label: str, workload: Workload, tokens_per_s: float, peak_tflops: float) -> None:
    share = workload.flops / workload.tokens * tokens_per_s / (1e12 * peak_tflops)
    print(f"{label:<20}{tokens_per_s:10.0f} tokens/s {share:6.1%} of peak", flush=True)


def measure_muond(workload: Workload, options: argparse.Namespace) -> None:
    """Each GPU has the workload's batch, so all of them together have a larger one."""
    for gpus in sorted({1, options.gpus}):
        scaled = workload.changed("train", batch_size=gpus * workload.config["train"]["batch_size"])
        result = runs.run_muond(options.build, scaled, gpus)
        label = f"muond, {gpus} GPU{'s' * (gpus > 1)}"
        report(label, scaled, result.tokens_per_s, gpus * options.peak_tflops)


def measure_peer(workload: Workload, options: argparse.Namespace, folder: Path) -> None:
    command = [options.python, runs.TESTS / "peer/bench.py", workload.write(folder)]
    flags = ["--steps", workload.steps, "--micro-batch-size", options.peer_micro_batch_size]
    for label, mode in ("PyTorch eager", []), ("PyTorch compiled", ["--compile"]):
        output, _ = runs.execute([*command, "--device", "cuda", *flags, *mode])
        figures = json.loads(output.splitlines()[-1])
        report(label, workload, figures["tokens_per_s"], options.peak_tflops)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("peak_tflops", type=float, help="one card's dense bf16 peak, from its data sheet")
    add("--gpus", type=int, default=1)
    add("--build", type=Path, default=runs.TESTS.parent / "build")
    add("--workload", default="llama-1.5b", help="a name in tests/workloads")
    add("--steps", type=int, default=5, help="per run; the first does not count")
    add("--batch-size", type=int, help="per GPU; by default the workload's")
    add("--micro-batch-size", type=int, help="by default the workload's")
    add("--peer-micro-batch-size", type=int, default=4, help="0 leaves PyTorch out")
    add("--python", type=Path, default=sys.executable, help="one that has torch and transformers")
    options = parser.parse_args()
    if options.steps < 2 or options.gpus < 1 or not options.peak_tflops > 0:
        parser.error("--steps must be at least 2, and --gpus and the peak above 0")
    return options


def main() -> None:
    options = parse_options()
    sizes = {"batch_size": options.batch_size, "micro_batch_size": options.micro_batch_size}
    with tempfile.TemporaryDirectory(prefix="muond-bench-") as name:
        text = runs.write_any_text(Path(name))
        workload = Workload.read(options.workload, text, options.steps)
        workload = workload.changed("train", dtype="bf16", **{k: v for k, v in sizes.items() if v})
        workload = workload.changed("checkpoint", background=False)
        workload.config["device"] = "cuda"
        measure_muond(workload, options)
        if options.peer_micro_batch_size:
            measure_peer(workload, options, Path(name))


if __name__ == "__main__":
    main()
