"""The Triton kernel of `frame_attention`, for a frozen tower on a Hopper GPU.

torch's FlashAttention uses none of that GPU's own instructions, and cuDNN takes time over each new size of frame.
"""

import math

import torch
import triton
import triton.language as tl

_QUERIES = 128
_KEYS = 64


def attend_within(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, bounds: torch.Tensor, longest: int, scaling: float
) -> torch.Tensor:
    """Take and return [patches, heads, head width]. Each patch attends to all between the same two `bounds`."""
    _, heads, width = query.shape
    parts = [tensor.contiguous() for tensor in (query, key, value)]
    output = torch.empty_like(parts[0])
    queries = _QUERIES if longest > _KEYS else _KEYS
    blocks = triton.cdiv(longest, queries)
    _attend[(blocks * heads * (len(bounds) - 1),)](
        *parts,
        output,
        bounds,
        blocks,
        scaling * math.log2(math.e),
        heads=heads,
        width=width,
        queries=queries,
        keys=_KEYS,
        num_warps=queries // 16,
        num_stages=3,
        maxnreg=128,  # So that two programs fit on a multiprocessor.
    )
    return output


@triton.jit
def _columns(rows: tl.tensor, is_real: tl.tensor, width: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Load the first 64 columns, and the next 16. A block's sizes must be powers of two, and 128 would waste much."""
    first = tl.load(rows + tl.arange(0, 64), is_real, 0.0)
    rest = 64 + tl.arange(0, 16)
    return first, tl.load(rows + rest, is_real & (rest < width), 0.0)


@triton.jit(do_not_specialize=["blocks"])
def _attend(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    bounds: tl.tensor,
    blocks: int,
    scaling: float,
    heads: tl.constexpr,
    width: tl.constexpr,
    queries: tl.constexpr,
    keys: tl.constexpr,
) -> None:
    block = tl.program_id(0) % blocks
    head = tl.program_id(0) // blocks % heads
    sequence = tl.program_id(0) // (blocks * heads)
    start = tl.load(bounds + sequence)
    length = tl.load(bounds + sequence + 1) - start
    first = (start.to(tl.int64) * heads + head) * width
    rows = (block * queries + tl.arange(0, queries))[:, None]
    places = first + rows * (heads * width)
    own, own_rest = _columns(query + places, rows < length, width)
    highest = tl.full([queries], -float("inf"), tl.float32)
    total = tl.zeros([queries], tl.float32)
    result = tl.zeros([queries, 64], tl.float32)
    result_rest = tl.zeros([queries, 16], tl.float32)
    for seen in range(0, length, keys):
        others = seen + tl.arange(0, keys)
        offsets = (others * (heads * width))[:, None]
        read, read_rest = _columns(key + first + offsets, others[:, None] < length, width)
        scores = tl.dot(own, tl.trans(read))
        if width > 64:
            scores = tl.dot(own_rest, tl.trans(read_rest), scores)
        if seen + keys > length:
            scores = tl.where(others < length, scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1) * scaling)
        weights = tl.exp2(scores * scaling - higher[:, None])
        decay = tl.exp2(highest - higher)
        total = total * decay + tl.sum(weights, 1)
        highest = higher
        read, read_rest = _columns(value + first + offsets, others[:, None] < length, width)
        result = tl.dot(weights.to(read.dtype), read, result * decay[:, None])
        if width > 64:
            result_rest = tl.dot(weights.to(read.dtype), read_rest, result_rest * decay[:, None])
    tl.store(output + places + tl.arange(0, 64), (result / total[:, None]).to(own.dtype), rows < length)
    if width > 64:
        rest = 64 + tl.arange(0, 16)
        tl.store(output + places + rest, (result_rest / total[:, None]).to(own.dtype), (rows < length) & (rest < width))
