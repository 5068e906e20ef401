"""The Triton kernel of a frozen tower's attention in small windows, which also rotates the queries and the keys."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

_HEADS = 8
"""A program takes up to so many heads in turn, and reads their angles once."""


def attend_in_windows(
    parts: Sequence[torch.Tensor], angles: Sequence[torch.Tensor], bounds: torch.Tensor, scaling: float
) -> torch.Tensor:
    """Take queries, keys and values of [patches, heads, head width], and cosines and sines of [patches, head width].

    A window lies between two `bounds`, and has at most 64 patches.
    """
    _, heads, width = parts[0].shape
    output = parts[0].new_empty(parts[0].shape)
    own_heads = math.gcd(heads, _HEADS)
    _attend[(len(bounds) - 1, heads // own_heads)](
        *(tensor.contiguous() for tensor in (*parts, *angles)),
        output,
        bounds,
        scaling * math.log2(math.e),
        heads=heads,
        own_heads=own_heads,
        width=width,
        num_stages=2,
    )
    return output


@triton.jit
def _rotated(
    places: tl.tensor, is_real: tl.tensor, cos: tl.tensor, sin: tl.tensor, half: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Load a head's two halves, and return them rotated."""
    first = tl.load(places, is_real, 0.0)
    second = tl.load(places + half, is_real, 0.0)
    return (first * cos - second * sin).to(first.dtype), (second * cos + first * sin).to(first.dtype)


@triton.jit
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    output: tl.tensor,
    bounds: tl.tensor,
    scaling: float,
    heads: tl.constexpr,
    own_heads: tl.constexpr,
    width: tl.constexpr,
) -> None:
    start = tl.load(bounds + tl.program_id(0))
    is_real = tl.arange(0, 64) < tl.load(bounds + tl.program_id(0) + 1) - start
    rows = (start.to(tl.int64) + tl.arange(0, 64))[:, None]
    half = tl.arange(0, 64)
    in_half = is_real[:, None] & (half < width // 2)
    whole = tl.arange(0, 128)
    in_whole = is_real[:, None] & (whole < width)
    cos = tl.load(cosines + rows * width + half, in_half, 0.0).to(tl.float32)
    sin = tl.load(sines + rows * width + half, in_half, 0.0).to(tl.float32)
    for head in range(own_heads):
        places = (rows * heads + tl.program_id(1) * own_heads + head) * width
        own, own_rest = _rotated(query + places + half, in_half, cos, sin, width // 2)
        read, read_rest = _rotated(key + places + half, in_half, cos, sin, width // 2)
        scores = tl.dot(own_rest, tl.trans(read_rest), tl.dot(own, tl.trans(read)))
        scores = tl.where(is_real, scores * scaling, -float("inf"))
        weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
        result = tl.dot(weights.to(own.dtype), tl.load(value + places + whole, in_whole, 0.0))
        tl.store(output + places + whole, (result * (1 / tl.sum(weights, 1))[:, None]).to(own.dtype), in_whole)
