"""The Triton kernel of `range_attention`.

A block of queries walks once over all the keys that any of them reads. Decoding has too few queries to fill a GPU, so
that walk is cut into parts, which run side by side.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from vidllm.compat.torch import multiprocessors

_LEAST_KEYS = 256
"""A pool is cut into no smaller parts than this."""


def attend_in_parts(
    query: torch.Tensor,
    pools: Sequence[tuple[torch.Tensor, torch.Tensor]],
    ranges: torch.Tensor,
    scaling: float,
    softcap: float | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each part's output [queries, heads, parts, head width] and log-sum-exp [queries, heads, parts]."""
    queries, heads, width = query.shape
    _, key_heads, value_width = pools[0][1].shape
    block = 64 if max(width, value_width) <= 128 else 32  # So that it fits into a small card's shared memory.
    blocks = triton.cdiv(queries * heads // key_heads, block)
    most = max(2 * multiprocessors(query.device) // (blocks * key_heads), 1)
    counts = [min(triton.cdiv(len(keys), _LEAST_KEYS), most) for keys, _ in pools]
    outputs = query.new_empty(queries, heads, sum(counts), value_width, dtype=torch.float32)
    sums = query.new_empty(queries, heads, sum(counts), dtype=torch.float32)
    query = query.contiguous()
    ranges = ranges.contiguous()
    for number, (keys, values) in enumerate(pools):
        _attend[blocks, key_heads, counts[number]](
            query,
            keys,
            values,
            ranges,
            outputs,
            sums,
            number,
            queries,
            sum(counts[:number]),
            sum(counts),
            scaling,
            softcap=softcap or 0.0,
            group=heads // key_heads,
            key_heads=key_heads,
            width=width,
            value_width=value_width,
            padded_width=max(triton.next_power_of_2(width), 16),
            padded_value_width=max(triton.next_power_of_2(value_width), 16),
            block=block,
            num_stages=2,
        )
    return outputs, sums


@triton.jit(do_not_specialize=["pool", "queries", "first_part", "parts"])
def _attend(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    ranges: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    pool: int,
    queries: int,
    first_part: int,
    parts: int,
    scaling: float,
    softcap: tl.constexpr,
    group: tl.constexpr,
    key_heads: tl.constexpr,
    width: tl.constexpr,
    value_width: tl.constexpr,
    padded_width: tl.constexpr,
    padded_value_width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    # A row is one query head of one token. All the heads of a group read the same keys.
    key_head = tl.program_id(1)
    part = tl.program_id(2)
    rows = tl.program_id(0) * block + tl.arange(0, block)
    tokens = rows // group
    exists = tokens < queries
    slots = (tokens.to(tl.int64) * key_heads + key_head) * group + rows % group
    starts = tl.load(ranges + 2 * pool * queries + tokens, exists, 0)
    ends = tl.load(ranges + (2 * pool + 1) * queries + tokens, exists, 0)
    last = tl.max(tl.where(starts < ends, ends, 0))
    first = tl.min(tl.where(starts < ends, starts, last))
    share = tl.cdiv(tl.cdiv(last - first, tl.num_programs(2)), block) * block
    first += part * share
    last = tl.minimum(first + share, last)

    columns = tl.arange(0, padded_width)[None, :]
    value_columns = tl.arange(0, padded_value_width)[None, :]
    q = tl.load(query + slots[:, None] * width + columns, exists[:, None] & (columns < width), 0.0)
    highest = tl.full([block], -1e30, tl.float32)
    total = tl.zeros([block], tl.float32)
    output = tl.zeros([block, padded_value_width], tl.float32)
    for start in range(first, last, block):
        places = start + tl.arange(0, block)
        stored = (places.to(tl.int64) * key_heads + key_head)[:, None]
        is_read = (places < last)[:, None]
        k = tl.load(keys + stored * width + columns, is_read & (columns < width), 0.0)
        v = tl.load(values + stored * value_width + value_columns, is_read & (value_columns < value_width), 0.0)
        scores = tl.dot(q, tl.trans(k)) * scaling
        if softcap > 0:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # That is tanh.
        is_seen = (places[None, :] >= starts[:, None]) & (places[None, :] < ends[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fading = tl.exp(highest - higher)
        total = total * fading + tl.sum(weights, 1)
        output = tl.dot(weights.to(v.dtype), v, output * fading[:, None])
        highest = higher

    slots = slots * parts + first_part + part
    total = tl.maximum(total, 1e-30)
    is_written = exists[:, None] & (value_columns < value_width)
    tl.store(outputs + slots[:, None] * value_width + value_columns, output / total[:, None], is_written)
    tl.store(sums + slots, highest + tl.log(total), exists)
