"""Train a module that is replicated on every rank, beside the sharded engine."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from vidllm.artifacts.tensors import read_tensors, write_tensors
from vidllm.distributed import collectives

MOMENTS = ("exp_avg", "exp_avg_sq")


class ReplicatedOptimizer:
    """AdamW for weights that every rank holds in full, such as a trained tower's.

    Every rank applies the same summed gradient to the same fp32 masters, so the copies stay identical. Unlike DDP, it
    can share its gradient norm, clipping and loss scale with the engine.
    """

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
        """Collective, once per step. Sum the ranks' gradients, take `scale` off them, and return their norm."""
        dist.all_reduce(self._gradient)
        self._gradient /= scale
        return torch.stack([part.norm() for part in self._gradient.split(1 << 24)]).norm()

    @torch.no_grad()
    def step(self, rate: float, clipping: float) -> None:
        """Update the weights at this learning rate, with the gradient multiplied by `clipping`."""
        self._gradient *= clipping
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        for name, parameter in self._parameters.items():
            parameter.copy_(self._masters[name])

    def zero_grad(self) -> None:
        """Clear the gradient."""
        self._gradient.zero_()

    def save(self, folder: Path) -> None:
        """Write the optimizer's state from rank 0. Any number of ranks can read it."""
        if collectives.rank() == 0:
            state = named_adam_state(self._optimizer, self._masters)
            write_tensors(folder, ((name, tensor.cpu()) for name, tensor in state))

    def load(self, folder: Path, steps: int) -> None:
        """Restore what `save` wrote, for an optimizer that had taken so many steps."""
        for master in self._masters.values():
            moments = {key: torch.zeros_like(master) for key in MOMENTS}
            self._optimizer.state[master] = {"step": master.new_full((), steps), **moments}
        saved = read_tensors(folder)
        for name, tensor in named_adam_state(self._optimizer, self._masters):
            tensor.copy_(saved[name])


def _collect(total: torch.Tensor, parameter: torch.Tensor) -> None:
    """Move a weight's gradient into its total, so that chunks add up in fp32."""
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None


def named_adam_state(
    optimizer: torch.optim.Optimizer, masters: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each fp32 master weight as `NAME/fp32`, and its moments likewise. Before the first step they are zeros."""
    for name, master in masters.items():
        state = optimizer.state.get(master, {})
        yield f"{name}/fp32", master.detach()
        for key in MOMENTS:
            yield f"{name}/{key}", state[key] if key in state else torch.zeros_like(master)
