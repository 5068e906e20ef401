"""RMS norms on a GPU, fused with the residual sum before them or with the rotary embedding after them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


class Norm(NamedTuple):
    """An RMS norm that multiplies by `weight + offset`."""

    weight: torch.Tensor | None = None
    eps: float | None = None
    """None for no norm at all."""
    offset: float = 0.0

    @classmethod
    def of(cls, module: nn.Module | None, offset: float = 0.0) -> "Norm":
        """Return what one of transformers' modules does."""
        if module is None:
            return cls()
        eps: Any = module.eps if hasattr(module, "eps") else module.variance_epsilon
        return cls(getattr(module, "weight", None), eps, offset)


def normalised(norm: Norm, hidden: torch.Tensor) -> torch.Tensor:
    """Return the norm of the last axis."""
    return _Fused.apply(hidden, None, None, None, *norm, 0)[1]


def residual_and_normalised(
    norm: Norm, hidden: torch.Tensor, added: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `hidden + added` and its norm. Backward adds up the gradients of the two in the same kernel."""
    return _Fused.apply(hidden, added, None, None, *norm, 0)


def rotated(norm: Norm, heads: torch.Tensor, angles: Sequence[torch.Tensor], axes: int = 1) -> torch.Tensor:
    """Normalise and rotate [batch, tokens, heads, width], by cosines and sines [batch or 1, tokens, up to width].

    Each of the `axes` has a run of the columns, whose first half is paired with its second.
    """
    cos, sin = (part.expand(len(heads), -1, -1).flatten(0, 1).contiguous() for part in angles)
    return _Fused.apply(heads, None, cos, sin, *norm, cos.shape[1] // (2 * axes))[1]


class _Fused(torch.autograd.Function):
    """Saves the weight itself, and no view of it, so that ZeRO-3 can release it until backward."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
        from vidllm.model.ops import norm_kernels  # Needs Triton, and so a GPU.

        hidden, added, cos, sin, weight, eps, offset, half = arguments
        ctx.constants = {"eps": eps, "offset": offset, "half": half}
        ctx.set_materialize_grads(False)
        sums, outputs = norm_kernels.forward(_spaced_rows(hidden), _rows(added), weight, cos, sin, **ctx.constants)
        sums = hidden if added is None else sums.view(hidden.shape)
        ctx.save_for_backward(None if eps is None else sums, weight, cos, sin)
        return sums, outputs.view(hidden.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from vidllm.model.ops import norm_kernels

        of_sums, gradient = gradients
        sums, weight, cos, sin = ctx.saved_tensors
        _, is_added, _, _, trains, *_ = ctx.needs_input_grad
        rows = _rows(gradient), _rows(of_sums), None if sums is None else _spaced_rows(sums)
        of_rows, of_weight = norm_kernels.backward(*rows, weight, cos, sin, trains, **ctx.constants)
        of_hidden = of_rows.view(gradient.shape)
        return of_hidden, of_hidden if is_added else None, None, None, of_weight, None, None, None


def _rows(tensor: torch.Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous().view(-1, tensor.shape[-1])


def _spaced_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return the rows, uncopied also where there is as much again between them, as between Qwen3.5's queries."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride() == (2 * rows.shape[1], 1) else _rows(rows)
