"""Attention for all the branches of a micro-batch in one call, with no mask in memory, on a Hopper GPU.

A masked call has a program for every 128 queries, and each walks over the whole prefix. A few short branches then
leave most of the GPU idle. Here that walk is cut into parts, which run side by side.
"""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.types import AttentionLayout

TILE = 128
"""How many rows, or how many keys, a program takes. A row is one query head of one token."""
_WIDEST_HEAD = 128
_HAS_TRITON = find_spec("triton") is not None


class Tiles(NamedTuple):
    """The work of the kernels' programs.

    A tile is its own start and end, the start and end of what it meets in the branches, the start and end of its
    sequence's prefix, and how far each of that sequence's queries lies before its own key.
    """

    of_rows: torch.Tensor  # [tiles, 7]; these meet keys
    of_keys: torch.Tensor  # [tiles, 7]; these meet rows
    branch_starts: torch.Tensor  # [queries]; the first key of each one's branch


def has_branch_kernel(query: torch.Tensor) -> bool:
    """Say whether queries that FlashAttention takes suit `branch_attention` too."""
    return _HAS_TRITON and query.shape[-1] <= _WIDEST_HEAD and torch.cuda.get_device_capability(query.device)[0] == 9


def branch_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, layout: AttentionLayout, scaling: float | None
) -> torch.Tensor:
    """Take and return [tokens, heads, head width]. All sequences have branches, and only those have queries."""
    tiles = _tiles(layout, query.shape[1] // key.shape[1], query.device)
    parts = (tensor.contiguous() for tensor in (query, key, value))
    return _Attend.apply(*parts, tiles, scaling or query.shape[-1] ** -0.5)


@lru_cache(maxsize=2)  # All layers use the same.
def _tiles(layout: AttentionLayout, group: int, device: torch.device) -> Tiles:
    of_rows = []
    of_keys = []
    branch_starts = []
    start = 0
    queries = 0
    for length, branches in layout.sequences():
        end = start + length
        prefix_end = end - sum(branches)
        shift = prefix_end - queries
        bounds = prefix_end + np.cumsum([0, *branches])
        starts = np.repeat(bounds[:-1], branches)
        ends = np.repeat(bounds[1:], branches)
        rows = _cut(group * queries, group * (end - shift))
        met_keys = starts[rows[0] // group - queries], (rows[1] - 1) // group + shift + 1
        keys = _cut(start, end)
        last_reader = np.where(keys[0] < prefix_end, end, ends[np.maximum(keys[1] - 1 - prefix_end, 0)])
        met_rows = group * (np.maximum(keys[0], prefix_end) - shift), group * (last_reader - shift)
        of_rows.append(np.stack(np.broadcast_arrays(*rows, *met_keys, start, prefix_end, shift), 1))
        of_keys.append(np.stack(np.broadcast_arrays(*keys, *met_rows, start, prefix_end, shift), 1))
        branch_starts.append(starts)
        start = end
        queries = end - shift
    tables = (np.concatenate(parts).astype(np.int32) for parts in (of_rows, of_keys, branch_starts))
    return Tiles(*(to_device(table, device) for table in tables))


def _cut(start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    starts = np.arange(start, end, TILE)
    return starts, np.minimum(starts + TILE, end)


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
