"""Sliding-window attention for the tokens of a frame that see each other both ways, as in Gemma 4."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from vidllm.compat.torch import to_device
from vidllm.types import AttentionLayout

_MASKED = -30000.0
_ALIGNMENT = 16
"""The kernels copy a mask whose rows are not a multiple of this."""


class _Blocks(NamedTuple):
    """Blocks of queries, each with the band of keys that its windows and frames cover."""

    queries: torch.Tensor  # [blocks, rows]
    keys: torch.Tensor  # [blocks, columns]
    mask: torch.Tensor  # [blocks, 1, rows, columns]
    tokens: torch.Tensor  # those that are in a frame
    places: torch.Tensor  # where each of them is among all the blocks' rows


def with_two_way_rows(
    causal: torch.Tensor,
    parts: Sequence[torch.Tensor],
    layout: AttentionLayout,
    window: int,
    scaling: float | None,
    dropout: float,
) -> torch.Tensor:
    """Return causal attention's output with the rows of `layout.two_way` replaced.

    It, and the query, key and value in `parts`, are [tokens, heads, head width].
    """
    query, key, value = parts
    blocks = _blocks(layout, window, query.device, query.dtype)
    group = query.shape[1] // key.shape[1]
    key, value = (_gathered(tensor, blocks.keys).repeat_interleave(group, 1) for tensor in (key, value))
    query = _gathered(query, blocks.queries)
    output = F.scaled_dot_product_attention(query, key, value, blocks.mask, dropout, scale=scaling)
    return causal.index_copy(0, blocks.tokens, output.transpose(1, 2).flatten(0, 1).index_select(0, blocks.places))


def _gathered(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Map [tokens, heads, width] to [blocks, heads, indices, width]."""
    return tensor.index_select(0, indices.flatten()).unflatten(0, indices.shape).transpose(1, 2)


@lru_cache(maxsize=1)  # All layers use the same.
def _blocks(layout: AttentionLayout, window: int, device: torch.device, dtype: torch.dtype) -> _Blocks:
    count = sum(layout.lengths)
    starts = np.repeat(np.cumsum([0, *layout.lengths[:-1]]), layout.lengths)
    firsts = np.maximum(np.arange(count) - window + 1, starts)
    ends = np.arange(count) + 1
    for start, end in layout.two_way:
        ends[start:end] = end
    tokens = np.concatenate([np.arange(*span) for span in layout.two_way])
    rows = min(-(-window // 2), count)
    used, of_token = np.unique(tokens // rows, return_inverse=True)
    queries = np.minimum(used[:, None] * rows + np.arange(rows), count - 1)
    lowest = firsts[queries].min(1, keepdims=True)
    columns = -(-int((ends[queries] - lowest).max()) // _ALIGNMENT) * _ALIGNMENT
    keys = to_device(lowest + np.arange(columns), device)
    first, end = to_device(np.stack([firsts[queries], ends[queries]]), device)[..., None]
    is_hidden = (keys[:, None] < first) | (keys[:, None] >= end)
    return _Blocks(
        queries=to_device(queries, device),
        keys=keys.clamp(max=count - 1),
        mask=is_hidden[:, None].to(dtype) * _MASKED,
        tokens=to_device(tokens, device),
        places=to_device(of_token * rows + tokens % rows, device),
    )
