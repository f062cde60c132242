"""The peer's model, trained by DeepSpeed's engine with DeepSpeed's own Muon.

It is set up as DeepSpeed's users do, through a config. In bf16 the model is cast, and the engine
keeps master weights in fp32.
"""

from __future__ import annotations

import time
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.zero.muon import original_muon
from torch_trainer import Json, Trainer


class Loss(torch.nn.Module):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__()
        self.model = trainer.model
        self.trainer = trainer

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        return self.trainer.loss(samples)


class DeepSpeedTrainer(Trainer):
    def __init__(self, config: Json, micro_batch_size: int, stage: int, *, bf16: bool) -> None:
        super().__init__(config, torch.float32)
        muon, adamw, _ = self.groups
        optimizer = {
            "muon_lr": muon["lr"],
            "adam_lr": adamw["lr"],
            "weight_decay": muon["weight_decay"],
            # DeepSpeed has only the standard form in bf16, and only the Gram form in fp32.
            "ns_method": "standard" if bf16 else "gram",
        }
        module = Loss(self)
        self.engine, *_ = deepspeed.initialize(
            model=module,
            model_parameters=list(module.parameters()),
            config={
                "train_batch_size": config["train"]["batch_size"],
                "train_micro_batch_size_per_gpu": micro_batch_size,
                "gradient_clipping": config["train"].get("grad_clip", 1.0),
                "bf16": {"enabled": bf16},
                "zero_optimization": {"stage": stage},
                "optimizer": {"type": "Muon", "params": optimizer},
            },
        )
        if stage > 0:
            self.time_early_updates()

    def time_early_updates(self) -> None:
        """ZeRO orthogonalizes at the end of the backward pass, and not in the engine's step."""
        muon_update = original_muon.muon_update

        def timed(*args: Any, **keys: Any) -> torch.Tensor:
            began = time.perf_counter()
            update = muon_update(*args, **keys)
            self.early_update_s += time.perf_counter() - began
            return update

        original_muon.muon_update = timed

    def head_loss(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """The logits are widened, as the models of transformers do for their own loss."""
        logits = self.model.lm_head(hidden).float()
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def backward(self, batch: torch.Tensor, micro_batch_size: int) -> float:
        self.early_update_s = total = 0.0
        for index, micro_batch in enumerate(batch.split(micro_batch_size)[self.rank :: self.ranks]):
            if index > 0:
                self.engine.step()  # which only counts the previous micro-batch
            loss = self.engine(micro_batch)
            self.engine.backward(loss)
            total += loss.item() * len(micro_batch) / len(batch)
        return total

    def update(self) -> None:
        self.engine.step()
