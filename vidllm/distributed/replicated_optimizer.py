"""Train a module that is whole on every rank, in step with the engine."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from vidllm.artifacts.tensors import read_tensors, write_tensors
from vidllm.distributed import collectives
from vidllm.distributed.zero.optimizer_state import MOMENTS


class ReplicatedOptimizer:
    """Every rank applies the same summed gradient to the same fp32 masters, so the copies stay identical."""

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], decay: Mapping[str, float], adam: dict[str, Any]
    ) -> None:
        self._parameters = parameters
        self._masters = {name: p.detach().to(torch.float32, copy=True) for name, p in parameters.items()}
        sizes = [master.numel() for master in self._masters.values()]
        self._gradient = next(iter(self._masters.values())).new_zeros(sum(sizes))
        for (name, master), part in zip(self._masters.items(), self._gradient.split(sizes), strict=True):
            master.grad = part.view_as(master)
            parameters[name].register_post_accumulate_grad_hook(partial(_collect, master.grad))
        groups = [
            {"params": [master for name, master in self._masters.items() if decay[name] == rate], "weight_decay": rate}
            for rate in sorted(set(decay.values()))
        ]
        self._optimizer = torch.optim.AdamW(groups, lr=0.0, fused=self._gradient.is_cuda, **adam)

    def reduce(self, scale: float) -> torch.Tensor:
        """Collective, once per update. Sum the ranks' gradients, take `scale` off them, and return their norm."""
        dist.all_reduce(self._gradient)
        self._gradient /= scale
        return torch.stack([part.norm() for part in self._gradient.split(1 << 24)]).norm()

    @torch.no_grad()
    def step(self, rate: float, clipping: float) -> None:
        self._gradient *= clipping
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        for name, parameter in self._parameters.items():
            parameter.copy_(self._masters[name])

    def zero_grad(self) -> None:
        self._gradient.zero_()

    def save(self, folder: Path) -> None:
        """Rank 0 writes its copy, which any number of ranks can read."""
        if collectives.rank() == 0:
            write_tensors(folder, ((name, tensor.cpu()) for name, tensor in self._state(steps=0).items()))

    def load(self, folder: Path, steps: int) -> None:
        self._optimizer.state.clear()
        saved = read_tensors(folder)
        for name, tensor in self._state(steps).items():
            tensor.copy_(saved[name])

    def _state(self, steps: int) -> dict[str, torch.Tensor]:
        """Return the masters and moments by name. Before its first step Adam has none, so they are made."""
        tensors: dict[str, torch.Tensor] = {}
        for name, master in self._masters.items():
            state = self._optimizer.state[master]
            if not state:
                state |= {"step": master.new_full((), steps)} | {key: torch.zeros_like(master) for key in MOMENTS}
            tensors |= {f"{name}/fp32": master} | {f"{name}/{key}": state[key] for key in MOMENTS}
        return tensors


def _collect(total: torch.Tensor, parameter: torch.Tensor) -> None:
    """Chunks add up in fp32."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
