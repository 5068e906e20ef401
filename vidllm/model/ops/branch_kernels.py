"""The Triton kernels of `branch_attention`. Scores are in base 2, and backward computes them again."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from vidllm.compat.torch import multiprocessors
from vidllm.model.ops.branch_tiles import TILE, Tiles

_STEP = 64
"""How many keys, or how many rows, a program meets at a time."""
_PROGRAMS_A_PROCESSOR = 4
"""So many that the longest prefix does not hold the others up."""
_MOST_PARTS = 8
_LOG2_E = tl.constexpr(math.log2(math.e))


def forward(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tiles: Tiles, scaling: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output, and the logarithm [queries, heads] of each row's sum of weights."""
    grid = _grid_of_rows(key, tiles)
    outputs = _for_each_part(query, grid[2])
    sums = query.new_empty(*query.shape[:2], grid[2], dtype=torch.float32)
    _forward[grid](query, key, value, outputs, sums, tiles.of_rows, tiles.branch_starts, scaling, **_sizes(query, key))
    if grid[2] == 1:
        return outputs.squeeze(2), sums.squeeze(2)
    output = torch.empty_like(query)
    total = query.new_empty(query.shape[:2], dtype=torch.float32)
    _join[(total.numel(),)](
        outputs, sums, output, total, grid[2], query.shape[2], _padded(query), _MOST_PARTS, num_warps=1
    )
    return output, total


def backward(gradient: torch.Tensor, *saved: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Take `forward`'s three tensors, its results and its other arguments. Return the gradients of those three."""
    query, key, value, output, sums, tiles, scaling = saved
    grid = _grid_of_rows(key, tiles)
    sizes = _sizes(query, key)
    of_query = _for_each_part(query, grid[2])
    of_key = torch.empty_like(key)
    of_value = torch.empty_like(value)
    means = torch.empty_like(sums)
    shared = query, key, value, gradient, sums, means, tiles.branch_starts, scaling
    _backward_of_rows[grid](*shared, tiles.of_rows, output, of_query, **sizes)
    sizes["num_stages"] = 2
    _backward_of_keys[len(tiles.of_keys), key.shape[1]](*shared, tiles.of_keys, of_key, of_value, **sizes)
    return of_query.squeeze(2) if grid[2] == 1 else of_query.sum(2).to(query.dtype), of_key, of_value


def _grid_of_rows(key: torch.Tensor, tiles: Tiles) -> tuple[int, int, int]:
    """Return the tiles, the key heads, and the parts into which each walk is cut."""
    programs = len(tiles.of_rows) * key.shape[1]
    parts = min(triton.cdiv(_PROGRAMS_A_PROCESSOR * multiprocessors(key.device), programs), _MOST_PARTS)
    return len(tiles.of_rows), key.shape[1], parts


def _for_each_part(query: torch.Tensor, parts: int) -> torch.Tensor:
    """Return room for the parts' results. Only a sum of several needs fp32, and then the rows are few."""
    return query.new_empty(*query.shape[:2], parts, query.shape[2], dtype=torch.float32 if parts > 1 else query.dtype)


def _padded(query: torch.Tensor) -> int:
    return max(triton.next_power_of_2(query.shape[2]), 16)


def _sizes(query: torch.Tensor, key: torch.Tensor) -> dict[str, int]:
    return {
        "group": query.shape[1] // key.shape[1],
        "key_heads": key.shape[1],
        "width": query.shape[2],
        "padded": _padded(query),
        "tile": TILE,
        "step": _STEP,
        "num_warps": 8,
        "num_stages": 3,
    }


@triton.jit
def _own_tile(tiles: tl.tensor) -> tuple[tl.tensor, ...]:
    own = tiles + 7 * tl.program_id(0)
    start, end, met_start, met_end = tl.load(own), tl.load(own + 1), tl.load(own + 2), tl.load(own + 3)
    return start, end, met_start, met_end, tl.load(own + 4), tl.load(own + 5), tl.load(own + 6)


@triton.jit
def _slots(rows: tl.tensor, group: tl.constexpr, key_heads: tl.constexpr) -> tl.tensor:
    """Return where the rows of this program's key head lie among those of all heads."""
    return ((rows // group).to(tl.int64) * key_heads + tl.program_id(1)) * group + rows % group


@triton.jit
def _read(
    tensor: tl.tensor, slots: tl.tensor, is_real: tl.tensor, width: tl.constexpr, padded: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, padded)[None, :]
    return tl.load(tensor + slots[:, None] * width + columns, is_real[:, None] & (columns < width), 0.0)


@triton.jit
def _write(tensor: tl.tensor, slots: tl.tensor, is_real: tl.tensor, values: tl.tensor, width: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[1])[None, :]
    is_written = is_real[:, None] & (columns < width)
    tl.store(tensor + slots[:, None] * width + columns, values.to(tensor.dtype.element_ty), is_written)


@triton.jit
def _own_steps(in_prefix: tl.tensor, in_branches: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this program's part of a walk with so many steps in the prefix and in the branches."""
    share = tl.cdiv(in_prefix + in_branches, tl.num_programs(2))
    first = tl.program_id(2) * share
    return first, tl.minimum(first + share, in_prefix + in_branches)


@triton.jit
def _forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    outputs: tl.tensor,
    sums: tl.tensor,
    tiles: tl.tensor,
    branch_starts: tl.tensor,
    scaling: float,
    group: tl.constexpr,
    key_heads: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    start, end, met_start, met_end, prefix_start, prefix_end, shift = _own_tile(tiles)
    rows = start + tl.arange(0, tile)
    slots = _slots(rows, group, key_heads)
    q = _read(query, slots, rows < end, width, padded)
    own_starts = tl.load(branch_starts + rows // group, rows < end, 0)
    in_prefix = tl.cdiv(prefix_end - prefix_start, step)
    first, last = _own_steps(in_prefix, tl.cdiv(met_end - met_start, step))
    highest = tl.full([tile], -1e30, tl.float32)
    total = tl.zeros([tile], tl.float32)
    output = tl.zeros([tile, padded], tl.float32)
    for number in range(first, last):
        is_prefix = number < in_prefix
        keys = tl.where(is_prefix, prefix_start, met_start - in_prefix * step) + number * step + tl.arange(0, step)
        key_slots = _slots(keys, 1, key_heads)
        scores = tl.dot(q, tl.trans(_read(key, key_slots, keys < met_end, width, padded))) * (scaling * _LOG2_E)
        if number >= in_prefix - 1:
            lowest = tl.where(is_prefix, 0, own_starts)[:, None]
            beyond = tl.where(is_prefix, prefix_end, rows // group + shift + 1)[:, None]
            scores = tl.where((keys >= lowest) & (keys < beyond), scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp2(scores - higher[:, None])
        decay = tl.exp2(highest - higher)
        total = total * decay + tl.sum(weights, 1)
        highest = higher
        v = _read(value, key_slots, keys < met_end, width, padded)
        output = tl.dot(weights.to(v.dtype), v, output * decay[:, None])
    total = tl.maximum(total, 1e-30)  # A part may have no key that a row sees.
    slots = slots * tl.num_programs(2) + tl.program_id(2)
    _write(outputs, slots, rows < end, output / total[:, None], width)
    tl.store(sums + slots, highest + tl.log2(total), rows < end)


@triton.jit(do_not_specialize=["parts"])
def _join(
    outputs: tl.tensor,
    sums: tl.tensor,
    output: tl.tensor,
    total: tl.tensor,
    parts: int,
    width: tl.constexpr,
    padded: tl.constexpr,
    most_parts: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, most_parts)
    own = tl.load(sums + row * parts + numbers, numbers < parts, -float("inf"))
    weights = tl.exp2(own - tl.max(own))
    each = _read(outputs, row * parts + numbers, numbers < parts, width, padded)
    joined = tl.sum(each * weights[:, None], 0) / tl.sum(weights)
    columns = tl.arange(0, padded)
    tl.store(output + row * width + columns, joined.to(output.dtype.element_ty), columns < width)
    tl.store(total + row, tl.max(own) + tl.log2(tl.sum(weights)))


@triton.jit
def _backward_of_rows(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    means: tl.tensor,
    branch_starts: tl.tensor,
    scaling: float,
    tiles: tl.tensor,
    output: tl.tensor,
    of_query: tl.tensor,
    group: tl.constexpr,
    key_heads: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """Also write `means`: for each row, the mean of its weights' gradients, which the softmax takes off."""
    start, end, met_start, met_end, prefix_start, prefix_end, shift = _own_tile(tiles)
    rows = start + tl.arange(0, tile)
    slots = _slots(rows, group, key_heads)
    q = _read(query, slots, rows < end, width, padded)
    of_output = _read(gradient, slots, rows < end, width, padded)
    mean = tl.sum(of_output.to(tl.float32) * _read(output, slots, rows < end, width, padded).to(tl.float32), 1)
    tl.store(means + slots, mean, (rows < end) & (tl.program_id(2) == 0))
    logarithm = tl.load(sums + slots, rows < end, 0.0)
    own_starts = tl.load(branch_starts + rows // group, rows < end, 0)
    in_prefix = tl.cdiv(prefix_end - prefix_start, step)
    first, last = _own_steps(in_prefix, tl.cdiv(met_end - met_start, step))
    result = tl.zeros([tile, padded], tl.float32)
    for number in range(first, last):
        is_prefix = number < in_prefix
        keys = tl.where(is_prefix, prefix_start, met_start - in_prefix * step) + number * step + tl.arange(0, step)
        key_slots = _slots(keys, 1, key_heads)
        k = _read(key, key_slots, keys < met_end, width, padded)
        weights = tl.exp2(tl.dot(q, tl.trans(k)) * (scaling * _LOG2_E) - logarithm[:, None])
        if number >= in_prefix - 1:
            lowest = tl.where(is_prefix, 0, own_starts)[:, None]
            beyond = tl.where(is_prefix, prefix_end, rows // group + shift + 1)[:, None]
            weights = tl.where((keys >= lowest) & (keys < beyond), weights, 0.0)
        of_weights = tl.dot(of_output, tl.trans(_read(value, key_slots, keys < met_end, width, padded)))
        result = tl.dot((weights * (of_weights - mean[:, None])).to(k.dtype), k, result)
    _write(of_query, slots * tl.num_programs(2) + tl.program_id(2), rows < end, result * scaling, width)


@triton.jit
def _backward_of_keys(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    gradient: tl.tensor,
    sums: tl.tensor,
    means: tl.tensor,
    branch_starts: tl.tensor,
    scaling: float,
    tiles: tl.tensor,
    of_key: tl.tensor,
    of_value: tl.tensor,
    group: tl.constexpr,
    key_heads: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
    step: tl.constexpr,
) -> None:
    start, end, met_start, met_end, _, prefix_end, shift = _own_tile(tiles)
    keys = start + tl.arange(0, tile)
    key_slots = _slots(keys, 1, key_heads)
    k = _read(key, key_slots, keys < end, width, padded)
    v = _read(value, key_slots, keys < end, width, padded)
    of_k = tl.zeros([tile, padded], tl.float32)
    of_v = tl.zeros([tile, padded], tl.float32)
    for first in range(met_start, met_end, step):
        rows = first + tl.arange(0, step)
        slots = _slots(rows, group, key_heads)
        q = _read(query, slots, rows < met_end, width, padded)
        of_output = _read(gradient, slots, rows < met_end, width, padded)
        logarithm = tl.load(sums + slots, rows < met_end, 0.0)
        weights = tl.exp2(tl.dot(k, tl.trans(q)) * (scaling * _LOG2_E) - logarithm)  # [keys, rows]
        if end > prefix_end:
            own_starts = tl.load(branch_starts + rows // group, rows < met_end, 0)
            is_own = (keys[:, None] >= own_starts) & (keys[:, None] <= rows // group + shift)
            weights = tl.where((keys[:, None] < prefix_end) | is_own, weights, 0.0)
        of_v = tl.dot(weights.to(q.dtype), of_output, of_v)
        of_weights = tl.dot(v, tl.trans(of_output)) - tl.load(means + slots, rows < met_end, 0.0)
        of_k = tl.dot((weights * of_weights).to(q.dtype), q, of_k)
    _write(of_key, key_slots, keys < end, of_k * scaling, width)
    _write(of_value, key_slots, keys < end, of_v, width)
