"""Train without sharding: every rank holds the whole model, and sums the few gradients once in a step.

It stands in for DeepSpeed's engine where the LLM is frozen or has LoRA, and stores its state as that does at stage 0.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidllm.artifacts.checkpoints import OPTIMIZER_FOLDER
from vidllm.artifacts.tensors import write_tensors
from vidllm.distributed import collectives
from vidllm.distributed.replicated_optimizer import TOWER_FOLDER, Read, ReplicatedOptimizer
from vidllm.distributed.zero.config import ZeroSettings
from vidllm.distributed.zero.optimizer_state import OptimizerStateMetadata, by_parameter, prefixes_of


@dataclass
class _LossScaler:
    """fp16's dynamic loss scale, by the rule and the defaults of DeepSpeed's."""

    scale: float = 2.0**16
    overflows: int = 0
    good_steps: int = 0

    def update(self, has_overflowed: bool) -> None:
        self.overflows += has_overflowed
        self.good_steps = 0 if has_overflowed else self.good_steps + 1
        if has_overflowed and self.overflows > 1:
            self.scale = max(self.scale / 2, 1)
        elif self.good_steps > 1 and self.good_steps % 1000 == 1:
            self.scale *= 2
            self.overflows = 0


class ReplicatedEngine:
    """Has the methods of `Engine`. Only `step` and `load` are collective."""

    stage = 0
    is_sharded = False

    def __init__(
        self,
        model: nn.Module,
        parts: Mapping[str, nn.Module],
        optimizers: Mapping[str, ReplicatedOptimizer],
        settings: ZeroSettings,
        tower: ReplicatedOptimizer | None = None,
    ) -> None:
        """`optimizers` has one for each of the `parts` that trains."""
        self.model = model.train()
        self._optimizers = optimizers
        self._tower = tower
        self._all = {**optimizers, "tower": tower} if tower else optimizers
        self._settings = settings
        self._prefixes = prefixes_of(model, parts)
        self._max_norm: float = settings.deepspeed["gradient_clipping"] or math.inf
        self._scaler = _LossScaler() if settings.deepspeed["fp16"]["enabled"] else None
        self._rates: Mapping[str, float] = {}
        self._steps = 0

    def begin(self, rates: Mapping[str, float]) -> None:
        """Begin a step, with a learning rate for each part."""
        self._rates = rates

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward pass."""
        return self.model(*args, **kwargs)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        """Add the gradient of this rank's loss."""
        (loss * self.loss_scale).backward()
        for optimizer in self._optimizers.values():
            optimizer.collect()

    def step(self) -> float:
        """Take the optimizer step, and return the gradient norm before clipping. If not finite, nothing changes."""
        norm = float(torch.stack([optimizer.reduce(self.loss_scale) for optimizer in self._all.values()]).norm())
        is_finite = math.isfinite(norm)
        for part, optimizer in self._all.items():
            if is_finite:
                optimizer.step(self._rates[part], min(self._max_norm / (norm + 1e-6), 1))
            optimizer.zero_grad()
        self._steps += is_finite
        if self._scaler:
            self._scaler.update(has_overflowed=not is_finite)
        return norm if is_finite else math.nan

    def gathered(self, room: float) -> AbstractContextManager[None]:
        """Do nothing, since every rank has all weights."""
        return nullcontext()

    def save(self, folder: Path) -> None:
        """Write the optimizers' state into a checkpoint, from rank 0."""
        if collectives.rank() == 0:
            each = self._optimizers.items()
            state = (
                (self._prefixes[part] + name, t) for part, optimizer in each for name, t in optimizer.named_state()
            )
            write_tensors(folder / OPTIMIZER_FOLDER, state)
            metadata = OptimizerStateMetadata.of(self._settings, self._steps, self.loss_scale)
            metadata.model_copy(update={"prefixes": self._prefixes}).write(folder)
        if self._tower:
            self._tower.save(folder / TOWER_FOLDER)

    def load(self, folder: Path, zero_gradient_step: Callable[[], None]) -> None:
        """Restore the optimizers, from a checkpoint of either engine at any stage."""
        saved = OptimizerStateMetadata.read(folder)
        with by_parameter(folder, saved) as read:
            for part, optimizer in self._optimizers.items():
                optimizer.restore(partial(_read_with_prefix, read, saved.prefixes[part]), saved.steps)
        if self._tower:
            self._tower.load(folder / TOWER_FOLDER, saved.steps)
        self._steps = saved.steps
        if self._scaler:
            self._scaler.scale = saved.loss_scale

    def close(self) -> None:
        """Do nothing, since it has no hooks."""

    @property
    def loss_scale(self) -> float:
        """The factor by which fp16 scales the loss, or 1."""
        return self._scaler.scale if self._scaler else 1.0


def _read_with_prefix(read: Read, prefix: str, name: str, key: str) -> torch.Tensor:
    return read(prefix + name, key)
