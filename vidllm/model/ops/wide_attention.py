"""Causal attention for heads wider than FlashAttention takes, as in Gemma 4.

With such heads the scores are a small part of the work, so plain matrix products beat torch's memory-efficient kernel.
They take a block of queries at a time, and backward computes each block's scores again.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

_SCORES = 1 << 26
"""How many scores a block has at most."""
_ALIGNMENT = 16
_MOST_QUERIES = 768
"""In a block. The fewer it has, the fewer of its scores are masked."""


def wide_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scaling: float) -> torch.Tensor:
    """Take and return [tokens, heads, head width], for one sequence."""
    padding = (0, 0, 0, 0, 0, -len(query) % _ALIGNMENT)
    grouped = F.pad(query, padding).unflatten(1, (key.shape[1], -1)).transpose(0, 1).contiguous()
    keys, values = (F.pad(tensor, padding).transpose(0, 1) for tensor in (key, value))
    return _InBlocks.apply(grouped, keys, values, scaling).transpose(0, 1).flatten(1, 2)[: len(query)]


class _InBlocks(torch.autograd.Function):
    """Takes queries [key heads, tokens, group, width], and keys and values [key heads, tokens, width]."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        query, key, value, ctx.scaling = arguments
        output = query.new_empty(*query.shape[:3], value.shape[2])
        for block, weights in _weights(query, key, ctx.scaling):
            _rows(output, block).copy_(weights.to(value.dtype) @ value[:, : block.stop])
        ctx.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output = ctx.saved_tensors
        gradient = gradients[0].contiguous()
        of_query = torch.empty_like(query)
        of_key, of_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for block, weights in _weights(query, key, ctx.scaling):
            seen = slice(block.stop)
            own = _rows(gradient, block)
            of_value[:, seen] += _product(weights.to(own.dtype).mT, own)
            means = (own.float() * _rows(output, block)).sum(2, keepdim=True)
            of_scores = _product(own, value[:, seen].mT).sub_(means).mul_(weights).to(own.dtype)
            _rows(of_query, block).copy_(of_scores @ key[:, seen])
            of_key[:, seen] += _product(of_scores.mT, _rows(query, block))
        return of_query.mul_(ctx.scaling), of_key.mul_(ctx.scaling).to(key.dtype), of_value.to(value.dtype), None


def _weights(query: torch.Tensor, key: torch.Tensor, scaling: float) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield each block of queries, with its weights [key heads, queries * group, keys up to its end] in fp32."""
    key_heads, tokens, group, _ = query.shape
    size = min(max(_SCORES // (key_heads * group * tokens * _ALIGNMENT), 1) * _ALIGNMENT, _MOST_QUERIES)
    is_ahead = torch.ones(size, size, dtype=torch.bool, device=query.device).triu(1)
    for start in range(0, tokens, size):
        count = min(size, tokens - start)
        block = slice(start, start + count)
        scores = _product(_rows(query, block), key[:, : block.stop].mT)
        scores = scores if scaling == 1 else scores.mul_(scaling)
        scores.unflatten(1, (count, group))[..., start:].masked_fill_(is_ahead[:count, None, :count], -torch.inf)
        yield block, scores.softmax(2)


def _rows(tensor: torch.Tensor, block: slice) -> torch.Tensor:
    return tensor[:, block].flatten(1, 2)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return the product in fp32."""
    return left @ right if left.dtype == torch.float32 else torch.bmm(left, right, out_dtype=torch.float32)
