"""Which parameters train, and at what rate in each update."""

import math
from typing import Any

import torch
from transformers import get_scheduler

from vidllm.config import TrainConfig
from vidllm.distributed.replicated_optimizer import ReplicatedOptimizer
from vidllm.distributed.zero.weights import full_shape
from vidllm.model.video_llm import VideoLLM
from vidllm.vision.streaming import StreamingEncoder


def parameter_groups(model: VideoLLM, train: TrainConfig, lora: bool) -> list[dict[str, Any]]:
    """Freeze what has no rate. Return two groups for each other part: with weight decay, and without."""
    groups = []
    for part in ("connector", "llm"):
        rate, module = getattr(train.lr, part), getattr(model, part)
        for name, parameter in module.named_parameters():
            if rate is None or (part == "llm" and lora and ".lora_" not in name):
                parameter.requires_grad_(False)
        for decays in (True, False):
            named = module.named_parameters()
            members = [p for name, p in named if p.requires_grad and _decays(name, p) == decays]
            if members:
                groups.append({"params": members, "part": part, "weight_decay": train.weight_decay * decays})
    return groups


def tower_optimizer(encoder: StreamingEncoder, train: TrainConfig) -> ReplicatedOptimizer | None:
    if train.lr.tower is None:
        return None
    parameters = encoder.unfreeze()
    decay = {name: train.weight_decay * _decays(name, parameter) for name, parameter in parameters.items()}
    return ReplicatedOptimizer(parameters, decay, adam_settings(train))


def adam_settings(train: TrainConfig) -> dict[str, Any]:
    return {"betas": train.betas, "eps": train.eps}


def _decays(name: str, parameter: torch.Tensor) -> bool:
    return len(full_shape(parameter)) > 1 and "norm" not in name and not name.endswith("bias")


class LRSchedule:
    """A function of the step alone, so there is no state to lose on resuming. The shapes are transformers'."""

    def __init__(self, train: TrainConfig, steps: int) -> None:
        self._peaks: dict[str, float] = train.lr.model_dump(exclude_none=True)
        self.warmup = int(train.warmup) if train.warmup >= 1 else math.ceil(round(train.warmup * steps, 6))
        name = "constant_with_warmup" if train.schedule == "constant" else train.schedule
        [self._factor] = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), self.warmup, steps).lr_lambdas

    def __call__(self, step: int) -> dict[str, float]:
        return {part: peak * self._factor(step - 1) for part, peak in self._peaks.items()}
