"""Attention for all the branches of a micro-batch in one call, with no mask in memory, on a Hopper GPU.

A masked call has a program for every 128 queries, and each walks over the whole prefix. A few short branches then
leave most of the GPU idle. Here that walk is cut into parts, which run side by side.
"""

from typing import Any

import torch

from vidllm.compat.torch import suits_hopper_kernels
from vidllm.model.ops.branch_tiles import Tiles

_WIDEST_HEAD = 128


def has_branch_kernel(query: torch.Tensor) -> bool:
    """Say whether queries that FlashAttention takes suit `branch_attention` too."""
    return query.shape[-1] <= _WIDEST_HEAD and suits_hopper_kernels(query)


def branch_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: Tiles, scaling: float | None
) -> torch.Tensor:
    """Take and return [tokens, heads, head width]. All sequences have branches, and only those have queries."""
    parts = (tensor.contiguous() for tensor in (query, key, value))
    return _Attend.apply(*parts, tiles, scaling or query.shape[-1] ** -0.5)


@torch.library.custom_op("vidllm::branch_attention", mutates_args=())
def _forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: list[torch.Tensor], scaling: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run the forward kernels as one operator, whose results a checkpointed layer can keep."""
    from vidllm.model.ops import branch_kernels  # Needs Triton.

    return branch_kernels.forward(query, key, value, Tiles(*tiles), scaling)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        query, key, value, ctx.tiles, ctx.scaling = arguments
        output, sums = _forward(query, key, value, list(ctx.tiles), ctx.scaling)
        ctx.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from vidllm.model.ops import branch_kernels

        found = branch_kernels.backward(gradients[0].contiguous(), *ctx.saved_tensors, ctx.tiles, ctx.scaling)
        return *found, None, None
