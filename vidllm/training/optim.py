"""Parameter groups, and the learning rates of each step."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from vidllm.compat.torch import full_shape
from vidllm.config import TrainableParts, TrainConfig
from vidllm.distributed.replicated_optimizer import ReplicatedOptimizer
from vidllm.model.lora import adapter_names, is_adapter
from vidllm.vision.streaming import StreamingEncoder


def freeze(connector: nn.Module, llm: nn.Module, trainable: TrainableParts) -> None:
    """Turn off the gradients of all that does not train. What a connector has frozen itself stays frozen."""
    for module, mode in [(connector, trainable.connector), (llm, trainable.llm)]:
        for name, parameter in module.named_parameters():
            if mode == "frozen" or (mode == "lora" and not is_adapter(name)):
                parameter.requires_grad_(False)


def parameter_groups(parts: Mapping[str, nn.Module], weight_decay: float) -> list[dict[str, Any]]:
    """Return the optimizer's groups: for each part that trains, one with weight decay and one without."""
    groups = []
    for part, module in parts.items():
        trained = _trained(module)
        for decays in (True, False):
            if members := [parameter for name, parameter in trained.items() if _decays(name, parameter) == decays]:
                groups.append({"params": members, "part": part, "weight_decay": weight_decay if decays else 0.0})
    return groups


def tower_optimizer(encoder: StreamingEncoder, train: TrainConfig) -> ReplicatedOptimizer:
    """Let the tower train, or only its adapters if it has any, and return its optimizer."""
    # Each of its chunks has a backward pass of its own.
    return _replicated(encoder.unfreeze(adapter_names(encoder.tower) or None), train, in_hooks=True)


def replicated_optimizers(parts: Mapping[str, nn.Module], train: TrainConfig) -> dict[str, ReplicatedOptimizer]:
    """Return an optimizer for each unsharded part that trains."""
    trained = {part: _trained(module) for part, module in parts.items()}
    return {part: _replicated(weights, train, in_hooks=False) for part, weights in trained.items() if weights}


def _replicated(parameters: Mapping[str, nn.Parameter], train: TrainConfig, in_hooks: bool) -> ReplicatedOptimizer:
    decay = {name: train.weight_decay if _decays(name, weight) else 0.0 for name, weight in parameters.items()}
    return ReplicatedOptimizer(parameters, decay, adam_settings(train), in_hooks)


def _trained(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def adam_settings(train: TrainConfig) -> dict[str, Any]:
    """Return AdamW's arguments, other than the rate and the weight decay."""
    return {"betas": train.betas, "eps": train.eps}


def _decays(name: str, parameter: torch.Tensor) -> bool:
    return len(full_shape(parameter)) > 1 and "norm" not in name and not name.endswith("bias")


class LRSchedule:
    """The learning rate of each part at each step, with transformers' warm-up and decay.

    It is a function of the step alone, so there is no state to lose on resuming.
    """

    def __init__(self, train: TrainConfig, steps: int) -> None:
        self._peaks: dict[str, float] = train.lr.model_dump(exclude_none=True)
        self.warmup = int(train.warmup) if train.warmup >= 1 else math.ceil(round(train.warmup * steps, 6))
        name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
        [self._factor] = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), self.warmup, steps).lr_lambdas

    def __call__(self, step: int) -> dict[str, float]:
        return {part: peak * self._factor(step - 1) for part, peak in self._peaks.items()}
