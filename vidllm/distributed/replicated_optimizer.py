"""AdamW for weights that every rank holds in full: a trained tower, or all that trains beside an unsharded LLM."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from vidllm.artifacts.checkpoints import OPTIMIZER_FOLDER
from vidllm.artifacts.tensors import read_tensors, write_tensors
from vidllm.distributed import collectives

MOMENTS = ("exp_avg", "exp_avg_sq")
TOWER_FOLDER = Path(OPTIMIZER_FOLDER, "tower")
"""Where a checkpoint has the tower's state."""
Read = Callable[[str, str], torch.Tensor]
"""Gives a parameter's `fp32` weight or one of its moments, by their names."""
_ALIGNMENT = 128
"""Each weight begins at a multiple of so many elements, as the fastest matrix kernels ask."""


class ReplicatedOptimizer:
    """Keeps the weights in one flat buffer, so that a step is a few kernels however many there are.

    Every rank applies the same summed gradient to the same fp32 masters, so the copies stay identical. Unlike DDP, it
    can share its gradient norm, clipping and loss scale with another optimizer.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], decay: Mapping[str, float], adam: dict[str, Any], in_hooks: bool
    ) -> None:
        """Gradients add up in fp32: `in_hooks` as each arrives, and otherwise in `collect`."""
        self._parameters = dict(sorted(parameters.items(), key=lambda item: decay[item[0]]))
        sizes = [-(-weight.numel() // _ALIGNMENT) * _ALIGNMENT for weight in self._parameters.values()]
        *self._starts, total = accumulate(sizes, initial=0)
        self._weights = next(iter(parameters.values())).detach().new_zeros(total)
        for parameter, part in zip(self._parameters.values(), self._parts(self._weights), strict=True):
            parameter.data = part.copy_(parameter.detach())
        self._state = {"fp32": self._weights.float()}
        self._state |= {key: torch.zeros_like(self._state["fp32"]) for key in MOMENTS}
        self._gradient = torch.zeros_like(self._state["fp32"])
        self._arrived = self._gradient if in_hooks else torch.zeros_like(self._weights)
        for parameter, part in zip(self._parameters.values(), self._parts(self._arrived), strict=True):
            if in_hooks:
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, part))
            else:
                parameter.grad = part  # It stays in place, where a CUDA graph can add to it.

        rates = [decay[name] for name in self._parameters]
        firsts = [self._starts[rates.index(rate)] for rate in dict.fromkeys(rates)]
        masters = self._state["fp32"].tensor_split(firsts[1:])
        groups = [
            {"params": [master], "weight_decay": rate}
            for master, rate in zip(masters, dict.fromkeys(rates), strict=True)
        ]
        self._optimizer = torch.optim.AdamW(groups, lr=0.0, fused=self._weights.is_cuda, **adam)
        for master, first in zip(masters, firsts, strict=True):
            span = slice(first, first + len(master))
            master.grad = self._gradient[span]
            self._optimizer.state[master] = {key: self._state[key][span] for key in MOMENTS}
            self._optimizer.state[master]["step"] = master.new_zeros(())

    def collect(self) -> None:
        """Add a backward pass's gradients to the step's."""
        self._gradient += self._arrived
        self._arrived.zero_()

    def reduce(self, scale: float) -> torch.Tensor:
        """Collective, once per step. Sum the ranks' gradients, take `scale` off them, and return their norm."""
        if collectives.world_size() > 1:
            dist.all_reduce(self._gradient)
        self._gradient /= scale
        return torch.stack([part.norm() for part in self._gradient.split(1 << 24)]).norm()

    def step(self, rate: float, clipping: float) -> None:
        """Update the weights at this learning rate, with the gradient multiplied by `clipping`."""
        self._gradient *= clipping
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._optimizer.step()
        self._weights.copy_(self._state["fp32"])

    def zero_grad(self) -> None:
        """Clear the gradient."""
        self._gradient.zero_()

    def named_state(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each fp32 master weight as `NAME/fp32`, and its moments likewise, on the CPU."""
        for key, flat in self._state.items():
            for name, part in zip(self._parameters, self._parts(flat.cpu()), strict=True):
                yield f"{name}/{key}", part

    def restore(self, read: Read, steps: int) -> None:
        """Take the state of an optimizer that had taken so many steps."""
        for key, flat in self._state.items():
            for name, part in zip(self._parameters, self._parts(flat), strict=True):
                part.copy_(read(name, key).flatten()[: part.numel()].view_as(part))
        for state in self._optimizer.state.values():
            state["step"].fill_(steps)

    def save(self, folder: Path) -> None:
        """Write the state from rank 0. Any number of ranks can read it."""
        if collectives.rank() == 0:
            write_tensors(folder, self.named_state())

    def load(self, folder: Path, steps: int) -> None:
        """Restore what `save` wrote."""
        saved = read_tensors(folder)
        self.restore(lambda name, key: saved[f"{name}/{key}"], steps)

    def _parts(self, flat: torch.Tensor) -> list[torch.Tensor]:
        """Return each parameter's part of a flat buffer, in its shape."""
        each = zip(self._starts, self._parameters.values(), strict=True)
        return [flat[start : start + weight.numel()].view(weight.shape) for start, weight in each]


def _move_gradient(total: torch.Tensor, parameter: torch.Tensor) -> None:
    assert parameter.grad is not None
    total += parameter.grad
    parameter.grad = None
