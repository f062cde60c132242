"""Train a workload in PyTorch and print its speed as one line of JSON.

Runs alone or under `torchrun --standalone --nproc-per-node N`. The peer's figure is the best of
eager and --compile, one process and several, and any --micro-batch-size. On a processor that
multiplies bf16, --bf16 is the peer of muond's bf16. On a GPU, gpu-check asks for --compile-layers
and --fused-attention. With --turns it stays alive, and for each number on its standard input it
takes that many steps and prints their line.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.adamw import adamw
from torch_trainer import Json, Trainer, byte_samples, read_config

WARM_UP_STEPS = 1


def clock(device: str) -> float:
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("config", type=Path)
    add("--steps", type=int, default=10)
    add("--turns", action="store_true", help="take steps as standard input asks for them")
    add("--micro-batch-size", type=int)
    add("--compile", action="store_true")
    add("--compile-layers", action="store_true", help="each layer by itself")
    add("--fused-attention", action="store_true", help="fail if it is not fused")
    add("--bf16", action="store_true", help="autocast, and Newton-Schulz in bf16")
    add("--deepspeed", type=int, metavar="STAGE", help="DeepSpeed's Muon, under torchrun")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda uses bf16")
    add("--validate", action="store_true", help="also report the validation loss")
    return parser.parse_args()


class FusedTrainer(Trainer):
    """With PyTorch's fused AdamW, which is its fastest, wherever that has the group's settings."""

    def adamw(self, group: Json, lr: float) -> None:
        names = group["params"]
        if group.get("cautious_decay") or not names:
            return super().adamw(group, lr)
        params = [self.params[name] for name in names]
        return adamw(
            params,
            [param.grad for param in params],
            [self.buffer(name, "exp_avg") for name in names],
            [self.buffer(name, "exp_avg_sq") for name in names],
            [],
            [param.new_full((), self.step - 1, dtype=torch.float32) for param in params],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=lr,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )


def make_trainer(config: Json, args: argparse.Namespace) -> Trainer:
    if args.deepspeed is not None:
        from deepspeed_trainer import DeepSpeedTrainer  # nothing else needs DeepSpeed

        trainer = DeepSpeedTrainer(config, args.micro_batch_size, args.deepspeed, bf16=args.bf16)
    else:
        dtype = torch.bfloat16 if args.device == "cuda" else torch.float32
        trainer = FusedTrainer(config, dtype, args.device)
        if args.bf16:
            trainer.loss = torch.autocast(args.device, torch.bfloat16)(trainer.loss)
            trainer.ns_dtype = torch.bfloat16
    if args.compile:
        trainer.loss = torch.compile(trainer.loss)
    if args.compile_layers:
        trainer.compile_layers()
    if args.fused_attention:  # these leave flash attention and cuDNN's
        torch.backends.cuda.enable_math_sdp(False)
        torch.backends.cuda.enable_mem_efficient_sdp(False)
    return trainer


def timed_steps(trainer: Trainer, args: argparse.Namespace) -> Iterator[tuple[float, float, float]]:
    """Train without end, and yield each step's seconds, its optimizer's, and this rank's loss."""
    size, data = trainer.config["train"]["batch_size"], trainer.config["data"]
    samples = byte_samples(data["train"], data["seq_len"]).to(args.device)
    order = torch.randperm(len(samples))
    for step in itertools.count():
        began = clock(args.device)
        batch = samples[order[(step * size + torch.arange(size)) % len(samples)]]
        loss = trainer.backward(batch, args.micro_batch_size)
        update_began = clock(args.device)
        trainer.update()
        ended = clock(args.device)
        yield ended - began, ended - update_began + trainer.early_update_s, loss


def measure(trainer: Trainer, steps: Iterator[tuple[float, float, float]]) -> Json:
    step_times, update_times, losses = zip(*steps, strict=True)
    tokens = trainer.config["train"]["batch_size"] * trainer.config["data"]["seq_len"]
    return {
        "tokens_per_s": round(tokens / statistics.median(step_times), 1),
        "optimizer_s": round(statistics.median(update_times), 4),
        "peak_rss_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "loss": round(losses[-1] * trainer.ranks, 4),
        "ranks": trainer.ranks,
    }


@torch.no_grad()
def validation_loss(trainer: Trainer, device: str) -> float:
    size, data = trainer.config["train"]["batch_size"], trainer.config["data"]
    held_out = byte_samples(data["val"], data["seq_len"]).to(device)
    total = sum(trainer.loss(part).item() * len(part) for part in held_out.split(size))
    return round(total / len(held_out), 4)


def main() -> None:
    args = parse_options()
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    config = read_config(args.config)
    args.micro_batch_size = args.micro_batch_size or config["train"]["micro_batch_size"]
    trainer = make_trainer(config, args)
    steps = timed_steps(trainer, args)
    if args.turns:
        for line in sys.stdin:
            print(json.dumps(measure(trainer, itertools.islice(steps, int(line)))), flush=True)
        return
    result = measure(trainer, itertools.islice(steps, WARM_UP_STEPS, args.steps))
    if args.validate:
        result["val_loss"] = validation_loss(trainer, args.device)
    if trainer.rank == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
