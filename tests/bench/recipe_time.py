"""Measures what the refinements of Muon add to the time of a step.

The model is the preset `toy`, whose small batch gives the optimizer a large share of a step. A
shared machine's speed changes from one second to the next, by more than what is to be measured. So
in each round all variants are live at once, and take turns of a few milliseconds, between SIGCONT
and SIGSTOP. A variant's clock runs only during its own turns.

Each round has new processes, since where a process's memory happens to lie also changes its speed.
The rounds are thus independent, and give a confidence interval. A second plain run shows whether
the method finds a difference where there is none.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from recipe import Keys, spread
from runs import execute, write_any_text

TURN_SECONDS, WARM_UP_STEPS = 0.02, 2
ROUNDS, STUDENTS_T = 20, 2.093  # for 95%, and that many rounds

PLAIN: Keys = {
    "optimizer.muon.normuon_beta": 0,
    "optimizer.muon.momentum_warmup_steps": 0,
    "optimizer.muon.orthogonalize": "exact",
    "optimizer.tail_average_steps": 0,
    "train.z_loss": 0,
}
# The runs are so short that all their steps are in the tail, where the average costs the most.
VARIANTS: dict[str, Keys] = {
    "Plain Muon": PLAIN,
    "Plain Muon again": PLAIN,
    "The recipe": {},
    "Plain Muon with QK-clip": PLAIN | {"optimizer.qk_clip": 100},
}


class Turn(NamedTuple):
    began: float
    ended: float
    cpu_seconds: float  # of the training thread


class TimedRun:
    """A muond that runs only during its turns."""

    def __init__(self, command: list[object], keys: Keys, folder: Path) -> None:
        flags = [word for key, v in keys.items() for word in ("--set", f"{key}={json.dumps(v)}")]
        self.folder, self.log = folder, folder.with_suffix(".log")
        self.turns: list[Turn] = []
        with self.log.open("w") as log:
            words = [*command, "--run-dir", folder, *flags]
            self.process = subprocess.Popen([str(word) for word in words], stderr=log)
        self.stop()

    def stop(self) -> None:
        os.kill(self.process.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def cpu_seconds(self) -> float:
        return int(Path(f"/proc/{self.process.pid}/schedstat").read_text().split()[0]) / 1e9

    def take_turn(self) -> None:
        before, began = self.cpu_seconds(), time.time()
        os.kill(self.process.pid, signal.SIGCONT)
        time.sleep(TURN_SECONDS)
        self.stop()
        self.turns.append(Turn(began, time.time(), self.cpu_seconds() - before))

    def step_seconds(self, cpu_time: bool) -> float:
        if self.process.returncode != 0:
            raise SystemExit(f"muond failed:\n{self.log.read_text()}")
        lines = (self.folder / "metrics.jsonl").read_text().splitlines()
        ends = [json.loads(line)["time"] for line in lines[WARM_UP_STEPS - 1 :]]
        total = 0.0
        for began, ended, cpu_seconds in self.turns:
            overlap = max(0, min(ended, ends[-1]) - max(began, ends[0]))
            total += overlap * (cpu_seconds / (ended - began) if cpu_time else 1)
        return total / (len(ends) - 1)


def time_round(command: list[object], shared: Keys, cpu_time: bool) -> dict[str, float]:
    """Each variant's seconds per step."""
    runs: dict[str, TimedRun] = {}
    with tempfile.TemporaryDirectory(prefix="muond-bench-") as folder:
        try:
            for name, keys in VARIANTS.items():
                runs[name] = TimedRun(command, keys | shared, Path(folder, name))
            while live := [run for run in runs.values() if run.process.poll() is None]:
                for run in random.sample(live, len(live)):
                    run.take_turn()
        finally:
            for run in runs.values():
                run.process.kill()
                run.process.wait()
        return {name: run.step_seconds(cpu_time) for name, run in runs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--steps", type=int, default=10, help="of each variant in each round")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine: one thread's processor time"
    )
    parser.add_argument("--quick", action="store_true", help="only try the benchmark out")
    options = parser.parse_args()
    muond = options.build / "bin/muond"
    with tempfile.TemporaryDirectory(prefix="muond-bench-") as folder:
        config = Path(folder, "toy.json")
        config.write_text(execute([muond, "--init", "toy"])[0])
        text = write_any_text(Path(folder))
        shared = {"data.train": [str(text)], "device": "cpu", "train.steps": options.steps}
        shared |= {"train.threads": 1} if options.cpu_time else {}
        rounds = [
            time_round([muond, "--config", config], shared, options.cpu_time)
            for _ in range(2 if options.quick else ROUNDS)
        ]
    plain, *others = VARIANTS
    print(f"{plain}: {spread([1000 * times[plain] for times in rounds], '.1f')} ms a step")
    for name in others:
        changes = [100 * (times[name] / times[plain] - 1) for times in rounds]
        mean = statistics.fmean(changes)
        margin = STUDENTS_T * statistics.stdev(changes) / math.sqrt(len(changes))
        print(f"{name}: {mean:+.1f}% (95% interval {mean - margin:+.1f}% to {mean + margin:+.1f}%)")


if __name__ == "__main__":
    main()
