"""Low-rank adapters on a mixture's experts, whose weights are stacked as [experts, outputs, inputs].

peft's own way registers a parametrisation in each call, which ZeRO-3 cannot follow. These are stored as peft's are.
"""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from vidllm.compat.torch import full_shape

TARGET = "experts"
"""What `model.lora.targets` calls them."""
WRAPPERS = {"gate_up_proj": "base_layer.", "down_proj": ""}
"""The stacked weights, and where each one's adapter is in peft's files. peft wraps the module once for each."""


class ExpertAdapter(nn.Module):
    """An adapter of its own for each expert of one stacked weight."""

    def __init__(self, sizes: Sequence[int], rank: int, scaling: float) -> None:
        super().__init__()
        self.experts, outputs, inputs = sizes
        self.scaling = scaling
        self.lora_A = nn.Parameter(nn.init.kaiming_uniform_(torch.empty(self.experts * rank, inputs), a=math.sqrt(5)))
        self.lora_B = nn.Parameter(torch.zeros(outputs, rank * self.experts))

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return what `factors_of` does."""
        return factors_of(self.lora_A, self.lora_B, self.experts, self.scaling)


def factors_of(down: torch.Tensor, up: torch.Tensor, experts: int, scaling: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Return [experts, rank, inputs] and the scaled [experts, outputs, rank], from peft's two matrices."""
    return down.unflatten(0, (experts, -1)), up.unflatten(1, (-1, experts)).permute(2, 0, 1) * scaling


def is_experts(module: nn.Module) -> bool:
    """Say whether this is one of transformers' modules of gated experts."""
    return hasattr(module, "is_transposed") and all(hasattr(module, name) for name in WRAPPERS)


def experts_in(layers: Sequence[nn.Module]) -> list[Any]:
    """Return these decoder layers' modules of experts."""
    return [module for layer in layers for module in layer.modules() if is_experts(module)]


def sizes_of(experts: Any, name: str) -> tuple[int, int, int]:
    """Return the numbers of experts, outputs and inputs of a stacked weight."""
    count, rows, columns = full_shape(getattr(experts, name))
    return (count, columns, rows) if experts.is_transposed else (count, rows, columns)


def weight_for(experts: Any, down: torch.Tensor, up: torch.Tensor) -> str | None:
    """Return the name of the stacked weight that peft's two matrices fit. No pair fits both."""
    return next((name for name in WRAPPERS if sizes_of(experts, name)[1:] == (len(up), down.shape[-1])), None)


def add_expert_adapters(experts: Any, rank: int, scaling: float) -> None:
    """Add adapters in place. Each has a gradient in every pass, since an idle expert's part of it is zero."""
    for name in WRAPPERS:
        experts.add_module(
            f"lora_{name}", ExpertAdapter(sizes_of(experts, name), rank, scaling).to(getattr(experts, name))
        )
    experts.forward = partial(_with_adapters_folded, experts)


def adapter_of(experts: nn.Module, name: str) -> ExpertAdapter | None:
    """Return the adapter of a stacked weight, if it has one."""
    return getattr(experts, f"lora_{name}", None)


def folded(experts: Any, weight: torch.Tensor, down: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Return a stacked weight with the product of these factors added."""
    return torch.baddbmm(weight, down.mT, up.mT) if experts.is_transposed else torch.baddbmm(weight, up, down)


def _with_adapters_folded(experts: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run transformers' own code on a copy of the module whose weights have the adapters in them."""
    adapted = copy.copy(experts)
    for name in WRAPPERS:
        vars(adapted)[name] = folded(experts, getattr(experts, name), *getattr(experts, f"lora_{name}").factors())
    return type(experts).forward(adapted, *args, **kwargs)
