"""Attention for all the branches of a micro-batch in one call, with no mask in memory, on a Hopper GPU.

A masked call has a program for every 128 queries, and each walks over the whole prefix. A few short branches then
leave most of the GPU idle. Here that walk is cut into parts, which run side by side.
"""

from importlib.util import find_spec
from typing import Any

import torch

from vidllm.model.ops.branch_tiles import tiles_of
from vidllm.types import AttentionLayout

_WIDEST_HEAD = 128
_HAS_TRITON = find_spec("triton") is not None


def has_branch_kernel(query: torch.Tensor) -> bool:
    """Say whether queries that FlashAttention takes suit `branch_attention` too."""
    return _HAS_TRITON and query.shape[-1] <= _WIDEST_HEAD and torch.cuda.get_device_capability(query.device)[0] == 9


def branch_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: AttentionLayout, scaling: float | None
) -> torch.Tensor:
    """Take and return [tokens, heads, head width]. All sequences have branches, and only those have queries."""
    tiles = tiles_of(layout, query.shape[1] // key.shape[1], query.device)
    parts = (tensor.contiguous() for tensor in (query, key, value))
    return _Attend.apply(*parts, tiles, scaling or query.shape[-1] ** -0.5)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        from vidllm.model.ops import branch_kernels  # Needs Triton.

        query, key, value, ctx.tiles, ctx.scaling = arguments
        output, sums = branch_kernels.forward(query, key, value, ctx.tiles, ctx.scaling)
        ctx.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        from vidllm.model.ops import branch_kernels

        found = branch_kernels.backward(gradients[0].contiguous(), *ctx.saved_tensors, ctx.tiles, ctx.scaling)
        return *found, None, None
