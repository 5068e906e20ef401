"""The Triton kernel of a frozen tower's norms, which also adds the biases of the products around them."""

from typing import Any

import torch
import triton
import triton.language as tl


def norm_and_shift(layer: Any, hidden: torch.Tensor, shift: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the norm of [patches, width], and a copy of those with `shift` added."""
    shifted = hidden.new_empty(hidden.shape)
    return _launch(layer, hidden, shift, shifted), shifted


def norm_without_shift(layer: Any, hidden: torch.Tensor, shift: torch.Tensor) -> torch.Tensor:
    """Return the norm of `hidden - shift`."""
    return _launch(layer, hidden, shift, None)


def _launch(layer: Any, hidden: torch.Tensor, shift: torch.Tensor, shifted: torch.Tensor | None) -> torch.Tensor:
    """`layer` is a layer norm, or one of transformers' RMS norms."""
    bias, eps = (layer.bias, layer.eps) if isinstance(layer, torch.nn.LayerNorm) else (None, layer.variance_epsilon)
    normed = hidden.new_empty(hidden.shape)
    padded = triton.next_power_of_2(hidden.shape[1])
    tensors = hidden.contiguous(), layer.weight, bias, shift, shifted, normed
    _norm[(len(hidden),)](*tensors, eps, hidden.shape[1], padded, num_warps=max(padded // 1024, 1))
    return normed


@triton.jit
def _norm(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    shift: tl.tensor,
    shifted: tl.tensor,
    normed: tl.tensor,
    eps: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    columns = tl.arange(0, padded)
    is_real = columns < width
    places = tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(hidden + places, is_real, 0.0).to(tl.float32)
    shifts = tl.load(shift + columns, is_real, 0.0).to(tl.float32)
    if shifted is None:
        values -= shifts
    else:
        tl.store(shifted + places, (values + shifts).to(shifted.dtype.element_ty), is_real)
    if bias is not None:
        values = tl.where(is_real, values - tl.sum(values) / width, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps) * tl.load(weight + columns, is_real, 0.0).to(tl.float32)
    if bias is not None:
        values += tl.load(bias + columns, is_real, 0.0).to(tl.float32)
    tl.store(normed + places, values.to(normed.dtype.element_ty), is_real)
