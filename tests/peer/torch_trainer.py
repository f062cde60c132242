"""The training step of muond in PyTorch, on the transformers model classes."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

Json = dict[str, Any]

MUON_DEFAULTS = {
    "lr": 0.02, "momentum": 0.95, "nesterov": True, "weight_decay": 0.0, "eps": 1e-15,
    "ns_steps": 5, "ns_coefficients": [[3.4445, -4.7750, 2.0315]],
    "adjust_lr": "original", "orthogonalize": "exact", "blocks": 1,
    "momentum_start": 0.85, "momentum_warmup_steps": 0, "normuon_beta": 0.0,
}  # fmt: skip
ADAMW_DEFAULTS = {"lr": 3e-4, "betas": [0.9, 0.95], "eps": 1e-8, "weight_decay": 0.0}
UPDATE_SCALES = {
    "original": lambda rows, cols: math.sqrt(max(1, rows / cols)),
    "match_rms_adamw": lambda rows, cols: 0.2 * math.sqrt(max(rows, cols)),
    "spectral_unclamped": lambda rows, cols: math.sqrt(rows / cols),
}


def read_config(path: Path) -> Json:
    config = json.loads(path.read_text())
    for split in ("train", "val"):
        config["data"][split] = [path.parent / name for name in config["data"].get(split, [])]
    return config


def read_checkpoint(folder: Path) -> tuple[Json, dict[str, torch.Tensor]]:
    """Return the manifest, and every tensor put together from the ranks' rows."""
    manifest = json.loads((folder / "manifest.json").read_text())
    shards = [load_file(folder / file["name"]) for file in manifest["files"]]
    tensors = {}
    for name, entry in manifest["tensors"].items():
        tensors[name] = torch.cat([shard[name] for shard in shards if name in shard])
        if list(tensors[name].shape) != entry["shape"]:
            raise ValueError(f"{name}: its rows do not add up to {entry['shape']}")
    return manifest, tensors


def byte_samples(files: list[Path], seq_len: int) -> torch.Tensor:
    """Return the samples of some text files in file order, one row of seq_len + 1 bytes each."""
    stream = bytearray(b"".join(file.read_bytes() for file in files))
    return torch.frombuffer(stream, dtype=torch.uint8).long().unfold(0, seq_len + 1, seq_len)


def lr_factor(schedule: Json, update: int, steps: int) -> float:
    warmup, floor = schedule.get("warmup_steps", 0), schedule.get("final_fraction", 0.1)
    if update < warmup:
        return (update + 1) / warmup
    kind = schedule.get("kind", "constant")
    start = steps - schedule["decay_steps"] if kind == "wsd" else warmup
    if kind == "constant" or update < start:
        return 1.0
    progress = min(1.0, (update - start) / (steps - start))
    shape = (1 + math.cos(math.pi * progress)) / 2 if kind == "cosine" else 1 - progress
    return floor + (1 - floor) * shape


def newton_schulz(matrix: torch.Tensor, group: Json) -> torch.Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = x / x.norm().clamp(min=group["eps"])
    table = group["ns_coefficients"]
    for step in range(group["ns_steps"]):
        a, b, c = table[min(step, len(table) - 1)]
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if tall else x


def normuon(block: torch.Tensor, second_moment: torch.Tensor, beta: float) -> torch.Tensor:
    """Updates `second_moment`, which has a value for each of the longer side's rows or columns."""
    across = 1 if block.shape[0] >= block.shape[1] else 0
    second_moment.lerp_(block.square().mean(across), 1 - beta)
    even = block / second_moment.clamp(min=1e-10).sqrt().unsqueeze(across)
    return even * (block.norm() / even.norm().clamp(min=1e-10))


def decay(weights: torch.Tensor, direction: torch.Tensor, group: Json, lr: float) -> None:
    """`direction` is what the update subtracts, up to a positive factor."""
    if group.get("cautious_decay"):
        weights.sub_(weights * (direction * weights >= 0), alpha=lr * group["weight_decay"])
    else:
        weights.mul_(1 - lr * group["weight_decay"])


class Trainer:
    """Under torchrun the micro-batches and the Muon matrices are divided among the ranks."""

    def __init__(self, config: Json, dtype: torch.dtype, device: str = "cpu") -> None:
        self.config = config
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.ranks = dist.get_world_size() if dist.is_initialized() else 1
        torch.manual_seed(config.get("seed", 0))
        model_config = AutoConfig.for_model(**config["model"], use_cache=False)
        with torch.device(device):
            self.model = AutoModelForCausalLM.from_config(model_config, attn_implementation="sdpa")
        self.model.to(dtype)
        self.ns_dtype = dtype
        self.params = dict(self.model.named_parameters())
        self.groups = self.default_groups()
        self.state: dict[str, torch.Tensor] = {}
        self.step = 0
        self.early_update_s = 0.0  # the optimizer's work that the latest `backward` included
        self.passes_mask = False
        self.averages: dict[str, torch.Tensor] = {}  # of the weights, before the blend with them
        self.max_logits: dict[int, torch.Tensor] = {}  # by layer, for each key head
        if config["optimizer"].get("qk_clip"):
            self.watch_logits()

    def watch_logits(self) -> None:
        """Put plain attention, which notes its largest logits, in the place of PyTorch's."""

        def attend(
            module: Any,
            query: torch.Tensor,
            key: torch.Tensor,
            value: torch.Tensor,
            mask: object,
            scaling: float,
            sliding_window: int | None = None,
            **_: object,
        ) -> tuple[torch.Tensor, None]:
            positions = torch.arange(key.shape[2])
            behind = positions[:, None] - positions
            hidden = (behind < 0) | (behind >= (sliding_window or len(positions)))
            logits = query.unflatten(1, (key.shape[1], -1)) @ key.unsqueeze(2).mT * scaling
            logits = logits.masked_fill(hidden, -math.inf)
            largest = logits.detach().amax((0, 2, 3, 4))
            before = self.max_logits.get(module.layer_idx, largest)
            self.max_logits[module.layer_idx] = largest.maximum(before)
            return (logits.softmax(-1) @ value.unsqueeze(2)).flatten(1, 2).transpose(1, 2), None

        transformers.AttentionInterface.register("watched", attend)
        self.model.config._attn_implementation = "watched"

    def default_groups(self) -> list[Json]:
        muon = MUON_DEFAULTS | self.config["optimizer"].get("muon", {}) | {"optimizer": "muon"}
        adamw = ADAMW_DEFAULTS | self.config["optimizer"].get("adamw", {}) | {"optimizer": "adamw"}
        vectors = [name for name, param in self.params.items() if param.ndim == 1]
        hidden = [name for name in self.params if ".layers." in name and name not in vectors]
        if self.config["optimizer"].get("matrices") == "adamw":
            hidden = []
        tables = [name for name in self.params if name not in vectors + hidden]
        return [
            muon | {"name": "muon", "params": hidden},
            adamw | {"name": "adamw", "params": tables},
            adamw | {"name": "no_decay", "params": vectors, "weight_decay": 0.0},
        ]

    @torch.no_grad()
    def restore(self, manifest: Json, tensors: dict[str, torch.Tensor]) -> None:
        self.step = manifest["step"]
        self.groups = [
            (MUON_DEFAULTS if group["optimizer"] == "muon" else ADAMW_DEFAULTS) | group
            for group in manifest["groups"]
        ]
        for name, param in self.params.items():
            param.copy_(tensors[name])
        like = next(iter(self.params.values()))
        self.state = {n: t.to(like, copy=True) for n, t in tensors.items() if n not in self.params}

    def loss(self, samples: torch.Tensor) -> torch.Tensor:
        inputs = samples[:, :-1]
        mask = torch.ones_like(inputs) if self.passes_mask else None
        hidden = self.model.model(input_ids=inputs, attention_mask=mask).last_hidden_state
        return self.head_loss(hidden, samples[:, 1:])

    def head_loss(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model.lm_head(hidden)
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
        if weight := self.config["train"].get("z_loss"):
            z_loss = weight * logits.logsumexp(-1).square().mean()
            loss = loss + (z_loss - z_loss.detach())  # it has a gradient, but is not reported
        return loss

    def compile_layers(self) -> None:
        """One compiled layer serves for all, so a deep model compiles as fast as a shallow one.

        The attention mask also stays outside the compiled code. Inside it, transformers would
        write the causal mask out as a tensor, which flash attention does not take. Version 4 does
        that outside too, unless it is given a mask of ones.
        """
        self.passes_mask = transformers.__version__.startswith("4.")
        for layer in self.model.model.layers:
            layer.compile()
        self.head_loss = torch.compile(self.head_loss)

    def backward(self, batch: torch.Tensor, micro_batch_size: int) -> float:
        """Leave the clipped gradient of the batch in the parameters; return this rank's loss."""
        self.model.zero_grad()
        self.max_logits.clear()
        losses = []
        for micro_batch in batch.split(micro_batch_size)[self.rank :: self.ranks]:
            loss = self.loss(micro_batch) * (len(micro_batch) / len(batch))
            loss.backward()
            losses.append(loss.detach())
        if self.ranks > 1:
            for work in [dist.all_reduce(p.grad, async_op=True) for p in self.params.values()]:
                work.wait()
        if clip := self.config["train"].get("grad_clip", 1.0):
            torch.nn.utils.clip_grad_norm_(self.params.values(), clip)
        return sum(loss.item() for loss in losses)

    @torch.no_grad()
    def update(self) -> None:
        factor = lr_factor(self.config["schedule"], self.step, self.config["train"]["steps"])
        self.begin_averages()
        self.step += 1
        for group in self.groups:
            lr = group["lr"] * factor
            (self.muon if group["optimizer"] == "muon" else self.adamw)(group, lr)
        if limit := self.config["optimizer"].get("qk_clip"):
            self.qk_clip(limit)
        for name, average in self.averages.items():
            average.lerp_(self.params[name], 1 / self.config["optimizer"]["tail_average_steps"])
            share = self.config["optimizer"].get("tail_average_share", 0.6)
            self.state[f"{name}.tail_average"] = self.params[name].lerp(average, share)

    def begin_averages(self) -> None:
        """A checkpoint has only the blend, so a replay must start before the tail does."""
        tail = 5 * self.config["optimizer"].get("tail_average_steps", 0)
        if self.step == self.config["train"]["steps"] - tail:
            self.averages = {name: param.clone() for name, param in self.params.items()}

    def qk_clip(self, limit: float) -> None:
        for layer, largest in self.max_logits.items():
            attention = self.model.model.layers[layer].self_attn
            factors = (limit / largest.clamp(min=limit)).sqrt()
            for param in (*attention.q_proj.parameters(), *attention.k_proj.parameters()):
                param.view(len(factors), -1).mul_(factors[:, None])

    def buffer(self, name: str, kind: str) -> torch.Tensor:
        if f"{name}.{kind}" not in self.state:
            self.state[f"{name}.{kind}"] = torch.zeros_like(self.params[name])
        return self.state[f"{name}.{kind}"]

    def block_rows(self, name: str, group: Json) -> int:
        has_heads = name.split(".")[-2] in ("q_proj", "k_proj", "v_proj")
        if group["orthogonalize"] == "per_head" and has_heads:
            return int(self.model.model.layers[0].self_attn.head_dim)
        blocks = group["blocks"] if group["orthogonalize"] == "local" else 1
        return math.ceil(len(self.params[name]) / blocks)

    def second_moments(self, name: str, blocks: list[torch.Tensor]) -> list[torch.Tensor]:
        lengths = [max(block.shape) for block in blocks]
        zeros = self.params[name].new_zeros(sum(lengths))
        return list(self.state.setdefault(f"{name}.second_moment", zeros).split(lengths))

    def muon(self, group: Json, lr: float) -> None:
        names = sorted(group["params"], key=lambda name: -self.params[name].numel())
        beta = group["momentum"]
        if (warmup := group["momentum_warmup_steps"]) > self.step - 1:
            beta += (group["momentum_start"] - beta) * (1 - (self.step - 1) / warmup)
        for name in names[self.rank :: self.ranks]:
            param, rows = self.params[name], self.block_rows(name, group)
            momentum = self.buffer(name, "momentum").lerp_(param.grad, 1 - beta)
            direction = param.grad.lerp(momentum, beta) if group["nesterov"] else momentum
            blocks = [newton_schulz(b.to(self.ns_dtype), group) for b in direction.split(rows)]
            if group["normuon_beta"]:
                pairs = zip(blocks, self.second_moments(name, blocks), strict=True)
                blocks = [normuon(*pair, group["normuon_beta"]) for pair in pairs]
            for weights, block in zip(param.split(rows), blocks, strict=True):
                decay(weights, block, group, lr)
                weights.add_(block, alpha=-lr * UPDATE_SCALES[group["adjust_lr"]](*block.shape))
        if self.ranks > 1:
            for index, name in enumerate(names):
                dist.broadcast(self.params[name], index % self.ranks)

    def adamw(self, group: Json, lr: float) -> None:
        beta1, beta2 = group["betas"]
        for name in group["params"]:
            param = self.params[name]
            mean = self.buffer(name, "exp_avg").lerp_(param.grad, 1 - beta1)
            square = self.buffer(name, "exp_avg_sq").mul_(beta2)
            square.addcmul_(param.grad, param.grad, value=1 - beta2)
            root = (square / (1 - beta2**self.step)).sqrt_().add_(group["eps"])
            decay(param, mean, group, lr)
            param.addcdiv_(mean, root, value=-lr / (1 - beta1**self.step))
