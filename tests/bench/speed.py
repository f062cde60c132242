#!/usr/bin/env python3
"""Measure muond against the best PyTorch set-up. Run it on an otherwise idle machine."""

from __future__ import annotations

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import runs
from runs import MuondResult, PeerSetup, Result, Workload

STEPS = {"tiny": 21, "small": 7, "smollm2-135m": 2}


def show(label: str, text: str) -> None:
    print(f"  {label:<48}{text}", flush=True)


@dataclass
class Bench:
    workload: Workload
    options: argparse.Namespace
    peak: float

    def muond(self, workload: Workload, ranks: int = 1) -> MuondResult:
        return runs.run_muond(self.options.build, workload, ranks)

    @cached_property
    def base(self) -> MuondResult:
        """One rank on all cores, which everything else is compared with."""
        result = self.muond(self.workload)
        self.report("muond", result)
        return result

    def report(self, label: str, result: Result, against: Result | None = None) -> None:
        share = self.workload.flops / self.workload.tokens * result.tokens_per_s / self.peak
        ratio = f"  {result.tokens_per_s / against.tokens_per_s:.2f}x" if against else ""
        show(
            label,
            f"{result.tokens_per_s:8.1f} tokens/s {share:4.0%} of peak  "
            f"optimizer {result.optimizer_s:7.4f} s {result.peak_mib:6.0f} MiB{ratio}",
        )


def eager_setups(workload: Workload, every: bool) -> list[PeerSetup]:
    """Micro-batches from the workload's own size up, or of `every` power of two."""
    train = workload.config["train"]
    least = 1 if every else train["micro_batch_size"]
    return [
        PeerSetup(processes, least << doublings)
        for processes in (1, 2)
        for doublings in range((train["batch_size"] // processes // least).bit_length())
    ]


def against_peer(bench: Bench) -> None:
    """Speed and memory against PyTorch"""
    results: dict[PeerSetup, Result] = {}

    def measure(setups: list[PeerSetup]) -> PeerSetup:
        for setup in setups:
            results[setup] = runs.run_peer(bench.options.python, bench.workload, setup)
            bench.report(str(setup), results[setup])
        return max(results, key=lambda setup: results[setup].tokens_per_s)

    before, search = bench.base, bench.options.search
    eager = eager_setups(bench.workload, every=search == "all")
    best = measure(eager)
    to_compile = {"eager": [], "best": [best], "all": eager}[search]
    best = measure([replace(setup, compiled=True) for setup in to_compile])
    after = bench.muond(bench.workload)
    bench.report("muond, again", after)

    speed = max(before.tokens_per_s, after.tokens_per_s) / results[best].tokens_per_s
    optimizer = min(result.optimizer_s for result in results.values())
    memory = min(result.peak_mib for setup, result in results.items() if setup.processes == 1)
    show("tokens per second", f"{speed:.2f}x those of {best}")
    show("optimizer", f"{optimizer / min(before.optimizer_s, after.optimizer_s):.2f}x as fast")
    show("peak memory, one process", f"{after.peak_mib / memory:.2f}x")


def background_saves(bench: Bench) -> None:
    """Peak memory with checkpoint.background on"""
    workload = bench.workload.changed("checkpoint", background=True, every_steps=1)
    off, on = bench.base, bench.muond(replace(workload, steps=2))
    show("peak memory", f"{on.peak_mib:.0f} MiB, against {off.peak_mib:.0f} MiB with it off")


def where_time_goes(bench: Bench) -> None:
    """Where the time goes"""
    step_s = bench.workload.tokens / bench.base.tokens_per_s
    show("forward and backward", f"{bench.base.compute_s / step_s:6.1%} of a step")
    show("optimizer", f"{bench.base.optimizer_s / step_s:6.1%} of a step")
    if not shutil.which("perf"):
        show("by function", "needs perf")
        return
    with tempfile.NamedTemporaryFile() as samples:
        record = ["perf", "record", "--freq=499", f"--output={samples.name}"]
        runs.run_muond(bench.options.build, bench.workload, under=record)
        report, _ = runs.execute(
            ["perf", "report", "--stdio", "--show-nr-samples", "--sort=dso,sym", "-i", samples.name]
        )
    counts: Counter[str] = Counter()
    for count, module, ring, symbol in re.findall(r"% +(\d+) +(.+?) +\[([.k])\] (\w+)", report):
        in_library = "JIT" in module or "dnnl" in module
        counts["oneDNN" if in_library else "Linux" if ring == "k" else symbol] += int(count)
    for place, count in counts.most_common(12):
        show(f"  {place}", f"{count / counts.total():6.1%} of the process's samples")


def launch(bench: Bench) -> None:
    """From the launch to the first step"""
    results = [bench.muond(replace(bench.workload, steps=1)) for _ in range(3)]
    began = statistics.median(result.first_step_began_s for result in results)
    ended = statistics.median(result.first_step_ended_s for result in results)
    show("step 1", f"begins after {began:.2f} s, and ends after {ended:.2f} s")


def two_ranks(bench: Bench) -> None:
    """Two ranks on the same cores"""
    base, result = bench.base, bench.muond(bench.workload, ranks=2)
    bench.report("muond, 2 ranks", result, base)
    show("waiting in forward and backward", f"{result.communication_s:.4f} s a step")


def sixteen_bits(bench: Bench) -> None:
    """bf16 and fp16"""
    base = bench.base
    scaled = bench.workload.changed("loss_scale", initial_scale_power=10)
    for dtype in ("bf16", "fp16"):
        bench.report(f"muond, {dtype}", bench.muond(scaled.changed("train", dtype=dtype)), base)


def ten_times(bench: Bench) -> None:
    """Ten times the batch, the layers and the data"""
    base, workload = bench.base, replace(bench.workload, steps=4)
    train, model = workload.config["train"], workload.config["model"]
    with tempfile.NamedTemporaryFile(suffix=".txt") as text:
        text.write(bench.options.text.read_bytes() * 10)
        text.flush()
        for label, larger in {
            "batch": workload.changed("train", batch_size=10 * train["batch_size"]),
            "layers": workload.changed("model", num_hidden_layers=10 * model["num_hidden_layers"]),
            "data": bench.workload.changed("data", train=[text.name]),
        }.items():
            result = bench.muond(larger)
            slowdown = larger.tokens / result.tokens_per_s * base.tokens_per_s / workload.tokens
            show(
                f"ten times the {label}",
                f"a step's work {larger.flops / workload.flops:5.2f}x  time {slowdown:5.2f}x  "
                f"peak memory {result.peak_mib / base.peak_mib:5.2f}x",
            )


# Each part, and the workloads that it runs on unless others are asked for.
PARTS: dict[str, tuple[Callable[[Bench], None], list[str]]] = {
    "peer": (against_peer, list(STEPS)),
    "background": (background_saves, ["smollm2-135m"]),
    "profile": (where_time_goes, ["tiny", "small"]),
    "launch": (launch, ["small"]),
    "ranks": (two_ranks, ["tiny", "small"]),
    "dtypes": (sixteen_bits, ["small"]),
    "scale": (ten_times, ["tiny"]),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path, help="any text file of 100 kB or more to train on")
    add("--build", type=Path, default=runs.TESTS.parent / "build", help="with MUOND_TESTS on")
    add("--python", type=Path, default=sys.executable, help="one that has torch and transformers")
    add("--workloads", nargs="+", choices=STEPS, help="by default, each part has its own")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--steps", type=int, help="per run, at least 2; by default each workload has its own")
    add(
        "--search",
        choices=["eager", "best", "all"],
        default="best",
        help="compile no PyTorch set-up, the best eager one (the default), or all, at more sizes",
    )
    options = parser.parse_args()
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2, since the first step does not count")
    for path in options.text, options.build / "bin/muond", options.build / "tests/bin/fma_peak":
        if not path.is_file():
            parser.error(f"{path} is missing")
    return options


def main() -> None:
    options = parse_options()
    peak = runs.fma_peak(options.build)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{runs.CORES} cores of {processor[1] if processor else 'a processor'}")
    print(f"FMA peak {peak / 1e9:.0f} GFLOP/s; load {Path('/proc/loadavg').read_text().split()[0]}")
    for name in options.workloads or STEPS:
        workload = Workload.read(name, options.text, options.steps or STEPS[name])
        bench = Bench(workload.changed("checkpoint", background=False), options, peak)
        for part in options.parts:
            measure, usual = PARTS[part]
            if options.workloads or name in usual:
                print(f"\n{name}: {measure.__doc__}", flush=True)
                measure(bench)


if __name__ == "__main__":
    main()
