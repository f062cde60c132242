#!/usr/bin/env python3
"""Measure muond against the best PyTorch or DeepSpeed set-up. Run it on an idle machine."""

from __future__ import annotations

import argparse
import contextlib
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
from contenders import Muond, Peer
from race import Entry, Race, choose_setups
from runs import MuondResult, Ratio, Result, Workload

STEPS = {"tiny": 21, "small": 7, "smollm2-135m": 2}
STEPS_PER_TURN = {"tiny": 10, "small": 2, "smollm2-135m": 1}
AT_ONCE = {"tiny": 8, "small": 8, "smollm2-135m": 2}  # of the peer's set-ups; both fit in 20 GiB
BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}  # in /proc/cpuinfo; the last is arm64's

# The aims. In fp32, either the speed or the fraction of the peak will do.
SPEED_TARGETS = {"fp32": 1.8, "bf16": 2.0}
FP32_PEAK_TARGET = 0.68
BF16_OPTIMIZER_TARGET = 2.0
MEMORY_TARGETS = {"smollm2-135m": 0.55}


def show(label: str, text: str) -> None:
    print(f"  {label:<48}{text}", flush=True)


def typical(results: Sequence[Result]) -> Result:
    return Result(
        statistics.median(result.tokens_per_s for result in results),
        statistics.median(result.optimizer_s for result in results),
        statistics.median(result.peak_mib for result in results),
    )


@dataclass
class Bench:
    name: str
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

    def share_of_peak(self, result: Result) -> float:
        return self.workload.flops / self.workload.tokens * result.tokens_per_s / self.peak

    def report(self, label: str, result: Result) -> None:
        show(
            label,
            f"{result.tokens_per_s:8.1f} tokens/s {self.share_of_peak(result):4.0%} of peak  "
            f"optimizer {result.optimizer_s:7.4f} s {result.peak_mib:6.0f} MiB",
        )


def show_target(label: str, figure: str, target: str, *, met: bool) -> None:
    show(label, f"{figure}; target {target}: {'met' if met else 'MISSED'}")


def show_targets(bench: Bench, dtype: str, entry: Entry, peak_mib: float) -> None:
    scores = entry.scores
    fastest = min(scores, key=lambda setup: scores[setup].speed)
    speed, target = scores[fastest].speed, SPEED_TARGETS[dtype]
    label, figure = f"{dtype} tokens per second", f"{speed} against {fastest}"
    if dtype == "fp32":
        share = bench.share_of_peak(typical(entry.turns))
        met = speed.median >= target or share >= FP32_PEAK_TARGET
        either = f"{target}x or {FP32_PEAK_TARGET:.0%}"
        show_target(label, f"{figure}, {share:.1%} of peak", either, met=met)
    else:
        show_target(label, figure, f"{target}x", met=speed.median >= target)

    fastest = min(scores, key=lambda setup: scores[setup].optimizer)
    speed, target = scores[fastest].optimizer, BF16_OPTIMIZER_TARGET
    label, figure = f"{dtype} optimizer's speed", f"{speed} against {fastest}"
    if dtype == "bf16":
        show_target(label, figure, f"{target}x", met=speed.median >= target)
    else:
        show(label, figure)

    peaks = {setup: scores[setup].theirs[-1].peak_mib for setup in scores if setup.processes == 1}
    if not peaks:
        show(f"{dtype} peak memory", f"{peak_mib:.0f} MiB; no set-up had one process")
        return
    leanest = min(peaks, key=peaks.__getitem__)
    ratio = peak_mib / peaks[leanest]
    label, figure = f"{dtype} peak memory", f"{peak_mib:.0f} MiB, {ratio:.3f}x against {leanest}"
    if limit := MEMORY_TARGETS.get(bench.name):
        show_target(label, figure, f"{limit}x", met=ratio <= limit)
    else:
        show(label, figure)


def race_in(bench: Bench, dtype: str) -> None:
    options = bench.options
    workload = bench.workload.changed("train", dtype=dtype, steps=10**6)
    workload = workload.changed("checkpoint", every_seconds=0)
    setups = choose_setups(workload, options.setups)
    with contextlib.ExitStack() as alive:
        entries = [
            Entry(alive.enter_context(contextlib.closing(Muond(options.build, workload, changes))))
            for changes in ([[], options.also] if options.also else [[]])
        ]
        Race(
            entries,
            launch=partial(Peer, options.python, workload),
            rounds=options.rounds,
            steps=STEPS_PER_TURN[bench.name],
            at_once=options.at_once or AT_ONCE[bench.name],
        ).run(setups)
        peaks = [entry.muond.peak_mib_with_save() for entry in entries]
    for entry in entries:
        bench.report(f"{entry.muond.name}, {len(entry.turns)} rounds", typical(entry.turns))
    for setup, score in sorted(entries[0].scores.items(), key=lambda item: item[1].speed):
        bench.report(f"{setup}, {len(score.theirs)} rounds", typical(score.theirs))
    show_targets(bench, dtype, entries[0], peaks[0])
    if options.also:
        print(f"  muond-also, with {' '.join(options.also)}:")
        show("against muond", str(Ratio.of("tokens_per_s", entries[1].turns, entries[0].turns)))
        show_targets(bench, dtype, entries[1], peaks[1])


def against_peer(bench: Bench) -> None:
    """Speed and memory against PyTorch and DeepSpeed"""
    for dtype in bench.options.dtypes:
        if dtype == "bf16" and BF16_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split()):
            print("  bf16 is not compared, since this processor cannot multiply it")
        else:
            print(f"  {dtype}, in tokens per second:", flush=True)
            race_in(bench, dtype)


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
    add("--python", type=Path, default=sys.executable, help="with torch, transformers, deepspeed")
    add("--workloads", nargs="+", choices=STEPS, help="by default, each part has its own")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--steps", type=int, help="per run, at least 2; by default each workload has its own")
    add("--rounds", type=int, default=5, help="how often the compared runs take turns")
    add("--dtypes", nargs="+", choices=SPEED_TARGETS, default=list(SPEED_TARGETS), help="for peer")
    add("--setups", nargs="+", metavar="PATTERN", help="the peer's, such as 'torch-*-1x4' or '*'")
    add("--also", nargs="+", metavar="KEY=VALUE", help="race a second muond with these settings")
    add("--at-once", type=int, help="how many of the peer's set-ups are in memory together")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 2:
        parser.error("--steps must be at least 2, since the first step does not count")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.at_once is not None and options.at_once < 1:
        parser.error("--at-once must be at least 1")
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
        bench = Bench(name, workload.changed("checkpoint", background=False), options, peak)
        for part in options.parts:
            measure, usual = PARTS[part]
            if options.workloads or name in usual:
                print(f"\n{name}: {measure.__doc__}", flush=True)
                measure(bench)


if __name__ == "__main__":
    main()
