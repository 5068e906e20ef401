"""AdamW in one pass over memory: it scales a 16-bit gradient, updates the fp32 state and writes the 16-bit weights."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
import triton
import triton.language as tl

from vidllm.distributed.replicated_optimizer import MOMENTS

_BLOCK = 1024


def adamw_step(
    master: torch.Tensor,
    weights: torch.Tensor,
    gradient: torch.Tensor,
    factor: float,
    state: MutableMapping[str, torch.Tensor],
    group: Mapping[str, Any],
) -> None:
    """Do what torch's fused AdamW does for `master`, with its `state` and `group`, and the gradient times `factor`."""
    assert master.shape == weights.shape == gradient.shape
    if not state:
        state["step"] = master.new_zeros(())
        state.update({key: torch.zeros_like(master) for key in MOMENTS})
    state["step"] = state["step"].to(master.device) + 1
    # In fp32, 1 - 0.999 ** 1 would be wrong in its fifth digit.
    corrections = torch.stack([1 - beta ** state["step"].double() for beta in group["betas"]]).float()
    tensors = master, weights, gradient, *(state[key] for key in MOMENTS), corrections
    numbers = factor, float(group["lr"]), float(group["weight_decay"]), group["eps"], *group["betas"]
    _step[(triton.cdiv(len(master), _BLOCK),)](*tensors, len(master), *numbers, _BLOCK, num_warps=8)


@triton.jit
def _step(
    master: tl.tensor,
    weights: tl.tensor,
    gradient: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    corrections: tl.tensor,
    count: tl.int64,
    factor: float,
    rate: float,
    decay: float,
    eps: tl.constexpr,
    first_beta: tl.constexpr,
    second_beta: tl.constexpr,
    block: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    mask = places < count
    scaled = tl.load(gradient + places, mask).to(tl.float32) * factor
    mean = first_beta * tl.load(means + places, mask) + (1 - first_beta) * scaled
    square = second_beta * tl.load(squares + places, mask) + (1 - second_beta) * scaled * scaled
    values = tl.load(master + places, mask)
    values -= rate * decay * values
    values -= rate / tl.load(corrections) * mean / (tl.sqrt_rn(square / tl.load(corrections + 1)) + eps)
    tl.store(means + places, mean, mask)
    tl.store(squares + places, square, mask)
    tl.store(master + places, values, mask)
    tl.store(weights + places, values.to(weights.dtype.element_ty), mask)
