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
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import runs
from runs import MuondResult, PeerSetup, Result, Workload

STEPS = {"tiny": 21, "small": 7, "smollm2-135m": 2}
FINALISTS = 3  # of PyTorch's set-ups, since one run of each may rank them wrongly


def show(label: str, text: str) -> None:
    print(f"  {label:<48}{text}", flush=True)


@dataclass(frozen=True, order=True)
class Ratio:
    """Over rounds, each of which compares two runs that were close in time."""

    median: float
    least: float
    most: float

    @staticmethod
    def of(figure: str, above: Sequence[Result], below: Sequence[Result], by: float = 1) -> Ratio:
        pairs = zip(above, below, strict=True)
        ratios = [by * getattr(a, figure) / getattr(b, figure) for a, b in pairs]
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.least:.2f} to {self.most:.2f})"


def typical(results: Sequence[Result]) -> Result:
    return Result(
        statistics.median(result.tokens_per_s for result in results),
        statistics.median(result.optimizer_s for result in results),
        statistics.median(result.peak_mib for result in results),
    )


@dataclass
class Bench:
    workload: Workload
    options: argparse.Namespace
    peak: float

    def muond(self, workload: Workload, ranks: int = 1) -> MuondResult:
        return runs.run_muond(self.options.build, workload, ranks)

    @cached_property
    def base(self) -> MuondResult:
        """One rank on all cores."""
        result = self.muond(self.workload)
        self.report("muond", result)
        return result

    def in_turn(self, *others: Callable[[], Result]) -> list[Sequence[Result]]:
        """Return each round's result of one rank on all cores, and then those of the others."""
        contenders = [partial(self.muond, self.workload), *others]
        rounds = [[run() for run in contenders] for _ in range(self.options.rounds)]
        return list(zip(*rounds, strict=True))

    def report(self, label: str, result: Result) -> None:
        share = self.workload.flops / self.workload.tokens * result.tokens_per_s / self.peak
        show(
            label,
            f"{result.tokens_per_s:8.1f} tokens/s {share:4.0%} of peak  "
            f"optimizer {result.optimizer_s:7.4f} s {result.peak_mib:6.0f} MiB",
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
    peer = partial(runs.run_peer, bench.options.python, bench.workload)
    tried: dict[PeerSetup, Result] = {}

    def try_out(setups: list[PeerSetup]) -> list[PeerSetup]:
        for setup in setups:
            tried[setup] = peer(setup)
            bench.report(str(setup), tried[setup])
        return sorted(tried, key=lambda setup: -tried[setup].tokens_per_s)

    search = bench.options.search
    eager = try_out(eager_setups(bench.workload, every=search == "all"))
    to_compile = {"eager": [], "best": eager[:FINALISTS], "all": eager}[search]
    finalists = try_out([replace(setup, compiled=True) for setup in to_compile])[:FINALISTS]

    print(f"  medians of {bench.options.rounds} rounds:")
    ours, *theirs = bench.in_turn(*(partial(peer, setup) for setup in finalists))
    for label, results in zip(["muond", *finalists], [ours, *theirs], strict=True):
        bench.report(str(label), typical(results))
    memory = min(result.peak_mib for setup, result in tried.items() if setup.processes == 1)
    show("tokens per second", str(min(Ratio.of("tokens_per_s", ours, one) for one in theirs)))
    show("optimizer's speed", str(min(Ratio.of("optimizer_s", one, ours) for one in theirs)))
    show("peak memory, one process", f"{typical(ours).peak_mib / memory:.2f}x")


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
            ["perf", "report", "--stdio", "--show-nr-samples", "--sort=sym", "-i", samples.name]
        )
    counts: Counter[str] = Counter()
    for count, ring, symbol in re.findall(r"% +(\d+) +\[([.k])\] (\w+)", report):
        counts["Linux" if ring == "k" else symbol] += int(count)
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
    one, two = bench.in_turn(partial(bench.muond, bench.workload, ranks=2))
    show("tokens per second, against one rank", str(Ratio.of("tokens_per_s", two, one)))


def sixteen_bits(bench: Bench) -> None:
    """bf16 and fp16"""
    scaled = bench.workload.changed("loss_scale", initial_scale_power=10)
    for dtype in ("bf16", "fp16"):
        wide, narrow = bench.in_turn(partial(bench.muond, scaled.changed("train", dtype=dtype)))
        show(f"{dtype}, against fp32", str(Ratio.of("tokens_per_s", narrow, wide)))


def ten_times(bench: Bench) -> None:
    """Ten times the batch, the layers and the data"""
    workload = replace(bench.workload, steps=4)
    train, model = workload.config["train"], workload.config["model"]
    with tempfile.NamedTemporaryFile(suffix=".txt") as text:
        text.write(bench.options.text.read_bytes() * 10)
        text.flush()
        for label, larger in {
            "batch": workload.changed("train", batch_size=10 * train["batch_size"]),
            "layers": workload.changed("model", num_hidden_layers=10 * model["num_hidden_layers"]),
            "data": bench.workload.changed("data", train=[text.name]),
        }.items():
            base, grown = bench.in_turn(partial(bench.muond, larger))
            time = Ratio.of("tokens_per_s", base, grown, by=larger.tokens / workload.tokens)
            show(
                f"ten times the {label}",
                f"a step's work {larger.flops / workload.flops:.2f}x  time {time}  "
                f"peak memory {Ratio.of('peak_mib', grown, base).median:.2f}x",
            )


# Each part, and the workloads that it runs on unless others are asked for.
PARTS: dict[str, tuple[Callable[[Bench], None], list[str]]] = {
    "peer": (against_peer, list(STEPS)),
    "background": (background_saves, ["smollm2-135m"]),
    "profile": (where_time_goes, list(STEPS)),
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
    add("--rounds", type=int, default=5, help="how often the compared runs take turns")
    add(
        "--search",
        choices=["eager", "best", "all"],
        default="best",
        help="compile no PyTorch set-up, the best three (the default), or all, at more sizes",
    )
    options = parser.parse_args()
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2, since the first step does not count")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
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
