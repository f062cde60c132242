"""Tries EMA-Nesterov, which muond does not have, in PyTorch, on top of what bench/recipe.py found.

It takes each gradient at the weights plus a multiple of their recent steps. It is tuned on the seed
that recipe.py tunes on, and compared on its five others. Run this with a Python that has torch and
transformers, and with the arguments that recipe.py had.
"""

from __future__ import annotations

import functools
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch_trainer import Trainer, byte_samples, lr_factor, read_checkpoint

sys.path.append(str(Path(__file__).resolve().parents[1] / "bench"))
from recipe import SEEDS, TUNING_SEED, Bench, Keys, make_config, open_bench, parse_options, spread
from runs import execute

STEP_MEMORY = 0.03  # a fraction of the run
LOOKAHEADS = (0.3, 1.0, 3.0)


def start(bench: Bench, keys: Keys, seed: int) -> Trainer:
    """From muond's own first weights and groups."""
    options = bench.options
    config = make_config(keys, options.steps, seed, options.train, options.val)
    with tempfile.TemporaryDirectory(prefix="muond-bench-") as name:
        path, run = Path(name, "config.json"), Path(name, "run")
        path.write_text(json.dumps(config))
        execute([options.build / "bin/muond", "--config", path, "--run-dir", run, "--until", 0])
        trainer = Trainer(config, torch.float32)
        trainer.restore(*read_checkpoint(run / "checkpoints/latest"))
    return trainer


@torch.no_grad()
def validate(trainer: Trainer, path: Path) -> float:
    samples = byte_samples([path], trainer.config["data"]["seq_len"])
    return sum(float(trainer.loss(part)) * len(part) for part in samples.split(64)) / len(samples)


def train(bench: Bench, keys: Keys, seed: int, lookahead: float) -> float:
    """The validation loss at the end of a run."""
    trainer = start(bench, keys, seed)
    config, steps = trainer.config, bench.options.steps
    samples = byte_samples([bench.options.train], config["data"]["seq_len"])
    order = torch.randperm(len(samples), generator=torch.Generator().manual_seed(seed))
    size = config["train"]["batch_size"]
    parameters = list(trainer.params.values())
    weights = torch.nn.utils.parameters_to_vector(parameters).detach()
    torch.nn.utils.vector_to_parameters(weights, parameters)  # which become views of `weights`
    recent_step = torch.zeros_like(weights)
    for step in range(steps):
        before = weights.clone()
        if 0.1 <= step / steps < 0.8:
            weights += lookahead * lr_factor(config["schedule"], step, steps) * recent_step
        trainer.backward(samples[order[(step * size + torch.arange(size)) % len(order)]], size)
        weights.copy_(before)
        trainer.update()
        recent_step.lerp_(weights - before, min(1, 1 / (STEP_MEMORY * steps)))
    return validate(trainer, bench.options.val)


def main() -> None:
    torch.set_num_threads(1)
    bench = open_bench(parse_options(__doc__))
    with ThreadPoolExecutor(1) as pool:
        refined = bench.tune_muon(pool).refined | {"schedule.final_fraction": 0}

    @functools.cache
    def loss(seed: int, lookahead: float) -> float:
        found = train(bench, refined, seed, lookahead)
        print(f"seed {seed}, look-ahead {lookahead}: {found}", flush=True)
        return found

    lookahead = min(LOOKAHEADS, key=lambda value: loss(TUNING_SEED, value))
    changes = [loss(seed, lookahead) - loss(seed, 0) for seed in SEEDS]
    print(f"EMA-Nesterov with {lookahead}: the loss changes by {spread(changes, '+.4f')}")


if __name__ == "__main__":
    main()
