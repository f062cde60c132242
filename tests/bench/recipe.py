"""Measures the steps that AdamW, plain Muon and Muon with its refinements need to reach one loss.

Each of the three is tuned on one seed, with the same limit on the number of runs. They are
then compared on five other seeds. The loss to reach is plain Muon's last one on that seed. A run
that is cut short has not finished its decay, so each length is a run with a schedule of its own,
and the steps are interpolated between two lengths that end on either side of the loss.

Losses do not depend on the machine's load. With --cache they are kept, so the benchmark can be
interrupted, and peer/ema_nesterov.py can go on from its results.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import tempfile
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, repeat
from pathlib import Path
from typing import Any, NamedTuple

from runs import CORES, execute

Keys = dict[str, Any]  # by the path of a config's key. A number of steps is a fraction of the run.

MODEL = {
    "model_type": "llama", "vocab_size": 256, "hidden_size": 64, "intermediate_size": 192,
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip
TUNING_SEED, SEEDS = 1, (11, 12, 13, 14, 15)


@dataclass(frozen=True)
class Knob:
    """The search moves along these choices, one at a time."""

    choices: Sequence[Keys]
    start: int = 0


def knob(path: str, values: Sequence[Any], start: Any) -> Knob:
    return Knob([{path: value} for value in values], values.index(start))


def rates(path: str, start: float) -> Knob:
    return knob(path, [float(f"{start * 1.5**power:.2g}") for power in range(-6, 7)], start)


DECAYS = [0.01, 0.1, 0.3, 1]
FINAL_FRACTIONS = [0, 0.1, 0.3]
SHARED = [
    knob("schedule.decay_steps", [0.2, 0.4, 0.7], 0.7),
    knob("schedule.warmup_steps", [0.01, 0.05, 0.15, 0.3], 0.05),
    knob(
        "optimizer.adamw.betas", [[0.65, 0.95], [0.8, 0.95], [0.9, 0.95], [0.9, 0.99]], [0.9, 0.95]
    ),
    knob("schedule.final_fraction", FINAL_FRACTIONS, 0),
]
ADAMW = [
    rates("optimizer.adamw.lr", 0.005),
    *SHARED,
    knob("optimizer.adamw.weight_decay", DECAYS, 0.01),
    Knob([{"optimizer.matrices": "adamw"}]),
]
MUON = [
    rates("optimizer.muon.lr", 0.02),
    rates("optimizer.adamw.lr", 0.01),
    knob("optimizer.muon.momentum", [0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.97], 0.9),
    knob("optimizer.muon.weight_decay", DECAYS, 0.01),
    *SHARED,
    knob(
        "optimizer.muon.ns_coefficients",
        [[[3.4445, -4.775, 2.0315]], "polar_express"],
        [[3.4445, -4.775, 2.0315]],
    ),
]
REFINEMENTS: dict[str, Keys] = {
    "NorMuon": {"optimizer.muon.normuon_beta": 0.95},
    "cautious decay": {"optimizer.muon.cautious_decay": True, "optimizer.muon.weight_decay": 0.1},
    "momentum warm-up": {
        "optimizer.muon.momentum_start": 0.6,
        "optimizer.muon.momentum_warmup_steps": 0.3,
    },
    "per-head blocks": {"optimizer.muon.orthogonalize": "per_head"},
    "z-loss": {"train.z_loss": 1e-4},
}
TAIL_AVERAGE: Keys = {"optimizer.tail_average_steps": 0.05}


def make_config(keys: Keys, steps: int, seed: int, train: Path, val: Path) -> dict[str, Any]:
    config: dict[str, Any] = {
        "seed": seed,
        "device": "cpu",
        "model": MODEL,
        "data": {"train": [str(train.resolve())], "val": [str(val.resolve())], "seq_len": 64},
        "train": {"steps": steps, "batch_size": 16, "micro_batch_size": 16, "threads": 1},
        "schedule": {"kind": "wsd", "final_fraction": 0},
    }
    for path, value in keys.items():
        *sections, key = path.split(".")
        section = config
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = max(1, int(value * steps)) if key.endswith("_steps") else value
    return config


class Tuned(NamedTuple):
    muon: Keys
    refined: Keys  # the recipe without a tail average
    recipe: Keys


@dataclass
class Bench:
    options: argparse.Namespace
    losses: dict[str, float] = field(default_factory=dict)  # by the text of a config
    lock: threading.Lock = field(default_factory=threading.Lock)

    def loss(self, keys: Keys, seed: int, steps: int | None = None) -> float:
        """The validation loss at the end of a run."""
        options = self.options
        config = make_config(keys, steps or options.steps, seed, options.train, options.val)
        text = json.dumps(config, sort_keys=True)
        if text not in self.losses:
            with tempfile.TemporaryDirectory(prefix="muond-bench-") as name:
                path, run = Path(name, "config.json"), Path(name, "run")
                path.write_text(text)
                execute([options.build / "bin/muond", "--config", path, "--run-dir", run])
                last = (run / "metrics.jsonl").read_text().splitlines()[-1]
            with self.lock:
                self.losses[text] = json.loads(last)["val_loss"]
                if options.cache:
                    options.cache.write_text(json.dumps(self.losses))
        return self.losses[text]

    def tune(self, name: str, knobs: Sequence[Knob], budget: int) -> Keys:
        """Turn each knob in turn while that helps, until the runs are spent or no knob helps."""
        tried: dict[tuple[int, ...], float] = {}

        def at(position: Sequence[int]) -> Keys:
            return merged(k.choices[index] for k, index in zip(knobs, position, strict=True))

        def loss_at(position: tuple[int, ...]) -> float:
            if position not in tried and len(tried) < budget:
                tried[position] = self.loss(at(position), TUNING_SEED)
            return tried.get(position, math.inf)

        best, before = tuple(k.start for k in knobs), None
        while best != before:
            before = best
            for index, direction in ((i, d) for i in range(len(knobs)) for d in (1, -1)):
                while 0 <= (choice := best[index] + direction) < len(knobs[index].choices):
                    moved = (*best[:index], choice, *best[index + 1 :])
                    if loss_at(best) <= loss_at(moved):
                        break
                    best = moved
        keys = json.dumps(at(best))
        print(f"{name} ends at {loss_at(best):.4f} after {len(tried)} runs: {keys}", flush=True)
        return at(best)

    def choose_refinements(self, muon: Keys, pool: Executor) -> Keys:
        """Those that lower the loss.

        One run is too noisy to judge a refinement by. So each run has an odd number of them, in
        every such combination, and each is judged by the half of the runs that have it.
        """
        names = list(REFINEMENTS)
        mixes = [mix for size in range(1, len(names) + 1, 2) for mix in combinations(names, size)]
        keys = [muon | merged(REFINEMENTS[name] for name in mix) for mix in mixes]
        losses = dict(zip(mixes, pool.map(self.loss, keys, repeat(TUNING_SEED)), strict=True))
        mean = statistics.fmean(losses.values())
        effects = {
            name: 2 * (statistics.fmean(losses[mix] for mix in mixes if name in mix) - mean)
            for name in names
        }
        residuals = [
            loss - mean - sum(effects[name] * ((name in mix) - 0.5) for name in names)
            for mix, loss in losses.items()
        ]
        error = 2 * math.hypot(*residuals) / math.sqrt(len(mixes) * (len(mixes) - len(names) - 1))
        for name, effect in effects.items():
            print(
                f"{name} changes the loss by {effect:+.4f} (standard error {error:.4f})", flush=True
            )
        return merged(REFINEMENTS[name] for name in names if effects[name] < 0)

    def tune_muon(self, pool: Executor) -> Tuned:
        """The recipe starts where plain Muon's search ended, and takes 16 + 4 runs.

        An average may stand in for the end of the decay, so it is tried with each such end.
        """
        muon = self.tune("Muon", MUON, self.options.budget)
        refined = muon | self.choose_refinements(muon, pool)
        ends = [TAIL_AVERAGE | {"schedule.final_fraction": end} for end in FINAL_FRACTIONS]
        tried = [refined | keys for keys in ({}, *ends)]
        losses = list(pool.map(self.loss, tried, repeat(TUNING_SEED)))
        recipe = tried[losses.index(min(losses))]
        print(f"The recipe ends at {min(losses):.4f}: {json.dumps(recipe)}", flush=True)
        return Tuned(muon, refined, recipe)

    def steps_to(self, keys: Keys, steps: int, ratio: float, seed: int, target: float) -> float:
        """Lengthen or shorten the run by `ratio` until its last loss crosses the target."""
        above = self.loss(keys, seed, steps) - target
        for _ in range(6):
            other = round(steps * ratio if above > 0 else steps / ratio)
            other_above = self.loss(keys, seed, other) - target
            if (other_above > 0) != (above > 0):
                return float(steps * (other / steps) ** (above / (above - other_above)))
            steps, above = other, other_above
        return math.inf if above > 0 else steps


def merged(parts: Iterable[Keys]) -> Keys:
    return {path: value for keys in parts for path, value in keys.items()}


def spread(values: Sequence[float], form: str) -> str:
    """The mean and the standard deviation, then the range."""
    mean = statistics.fmean(values)
    deviation = statistics.stdev(values) if math.isfinite(mean) else math.nan
    low, high = min(values), max(values)
    return f"{mean:{form}} ± {deviation:{form.lstrip('+')}} ({low:{form}} to {high:{form}})"


def parse_options(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("train", type=Path, help="a text file of a megabyte or more")
    parser.add_argument("val", type=Path, help="other text of the same kind")
    parser.add_argument("--build", type=Path, default=Path("build"))
    parser.add_argument("--cache", type=Path, help="a file that keeps the loss of each run")
    parser.add_argument("--steps", type=int, default=400, help="of plain Muon's run")
    parser.add_argument("--budget", type=int, default=20, help="runs to tune AdamW, and Muon")
    parser.add_argument("--quick", action="store_true", help="only try the benchmark out")
    options = parser.parse_args()
    if options.quick:
        options.steps, options.budget = 8, 2
    return options


def open_bench(options: argparse.Namespace) -> Bench:
    cached = options.cache and options.cache.exists()
    return Bench(options, json.loads(options.cache.read_text()) if cached else {})


def compare(bench: Bench, pool: Executor) -> None:
    tuning_adamw = pool.submit(bench.tune, "AdamW", ADAMW, bench.options.budget)
    muon, refined, recipe = bench.tune_muon(pool)
    targets = list(pool.map(bench.loss, repeat(muon), SEEDS))
    print(f"\nMuon ends at {spread(targets, '.4f')}", flush=True)

    def show(name: str, keys: Keys, guess: float, ratio: float) -> None:
        losses = pool.map(bench.loss, repeat(keys), SEEDS)
        changes = [loss - target for loss, target in zip(losses, targets, strict=True)]
        print(f"{name}: the loss changes by {spread(changes, '+.4f')}", flush=True)
        search = partial(bench.steps_to, keys, round(guess * bench.options.steps), ratio)
        steps = list(pool.map(search, SEEDS, targets))
        print(f"{name}: reaches Muon's loss in {spread(steps, '.0f')} steps", flush=True)

    show("The recipe without a tail average", refined, guess=1, ratio=1.12)
    show("The recipe", recipe, guess=1 / 1.12**2, ratio=1.12)
    gains = [bench.loss(recipe, seed) - bench.loss(refined, seed) for seed in SEEDS]
    print(f"The tail average: the loss changes by {spread(gains, '+.4f')}", flush=True)
    show("AdamW", tuning_adamw.result(), guess=2, ratio=1.5)


def main() -> None:
    options = parse_options(__doc__)
    with ThreadPoolExecutor(CORES) as pool:
        compare(open_bench(options), pool)


if __name__ == "__main__":
    main()
