"""Attention in which each query reads one range of keys in each of several pools.

Queries that continue the same prefix name the same range, so its keys are stored once and read once for all of them.
Each pool is attended to apart, and the parts are joined by their log-sum-exp. There is no backward pass.
"""

from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch

_HAS_TRITON = find_spec("triton") is not None
_WIDEST_HEAD = 256
"""The kernel's blocks of wider heads would not fit into a GPU's shared memory."""
_BLOCK = 256
"""How many queries plain torch takes at a time, and from how many keys on it takes separate ranges apart."""


class Pool(NamedTuple):
    """The keys and values of one attention call, for some sequences end to end."""

    keys: torch.Tensor  # [tokens, key heads, head width], contiguous
    values: torch.Tensor


def range_attention(
    query: torch.Tensor,  # [queries, heads, head width]
    pools: Sequence[Pool],
    ranges: torch.Tensor,  # [pools, start and end, queries], in int32
    scaling: float | None,
    softcap: float | None,
    window: int | None,
) -> torch.Tensor:
    """Return [queries, heads, head width]. The pools are in the order of the text, and the last has the query's key."""
    scaling = scaling or query.shape[-1] ** -0.5
    ranges = _within(ranges, window) if window else ranges
    if has_range_kernel(query) and query.shape[-1] <= _WIDEST_HEAD:
        from vidllm.model.ops.range_kernel import attend_in_parts  # Needs Triton.

        outputs, sums = attend_in_parts(query, pools, ranges, scaling, softcap)
    else:
        each = [_attend(query, pool, bounds, scaling, softcap) for pool, bounds in zip(pools, ranges, strict=True)]
        outputs, sums = (torch.stack(parts, 2) for parts in zip(*each, strict=True))
    return (sums.softmax(-1)[:, :, None] @ outputs).squeeze(2).to(query.dtype)


def has_range_kernel(like: torch.Tensor) -> bool:
    """Say whether tensors of this type and device get the Triton kernel, for which the host never waits."""
    return _HAS_TRITON and like.is_cuda and like.itemsize == 2 and torch.cuda.get_device_capability(like.device)[0] >= 8


def _within(ranges: torch.Tensor, window: int) -> torch.Tensor:
    """Return the ranges cut to each query's last `window` keys."""
    starts, ends = ranges.unbind(1)
    lengths = ends - starts
    later = lengths.sum(0) - lengths.cumsum(0)
    return torch.stack([ends - lengths.minimum((window - later).clamp(min=0)), ends], 1).int()


def _attend(
    query: torch.Tensor, pool: Pool, bounds: torch.Tensor, scaling: float, softcap: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output from one pool alone and its log-sum-exp, in fp32."""
    starts, ends = bounds
    key_heads = pool.keys.shape[1]
    grouped = (
        query.unflatten(1, (key_heads, -1)).transpose(0, 1).float() * scaling
    )  # [key heads, queries, group, width]
    outputs = grouped.new_zeros(*grouped.shape[:3], pool.values.shape[2])
    sums = grouped.new_full(grouped.shape[:3], -torch.inf)
    for queries, first, last in _blocks(starts.tolist(), ends.tolist()):
        keys, values = (tensor[first:last].transpose(0, 1).float() for tensor in pool)
        scores = grouped[:, queries].flatten(1, 2) @ keys.mT
        scores = (scores / softcap).tanh() * softcap if softcap else scores
        places = torch.arange(first, last, device=query.device)
        is_outside = (places < starts[queries, None, None]) | (places >= ends[queries, None, None])
        by_query = scores.view(key_heads, -1, grouped.shape[2], last - first)
        by_query.masked_fill_(is_outside, torch.finfo(torch.float32).min)
        sums[:, queries] = by_query.logsumexp(-1)
        outputs[:, queries] = (scores.softmax(-1) @ values).view_as(outputs[:, queries])
    return outputs.transpose(0, 1).flatten(1, 2), sums.transpose(0, 1).flatten(1, 2)


def _blocks(starts: Sequence[int], ends: Sequence[int]) -> Iterator[tuple[slice, int, int]]:
    """Yield runs of queries, each with the span of keys that they read. Queries that read none may be left out."""
    begin = None
    first = 0
    last = 0
    for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
        if start == end:
            continue
        is_apart = (start >= last or end <= first) and max(last, end) - min(first, start) > _BLOCK
        if begin is not None and (is_apart or index - begin >= _BLOCK):
            yield slice(begin, index), first, last
            begin = None
        first = start if begin is None else min(first, start)
        last = end if begin is None else max(last, end)
        begin = index if begin is None else begin
    if begin is not None:
        yield slice(begin, min(len(starts), begin + _BLOCK)), first, last
