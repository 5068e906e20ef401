"""The Triton kernels of `norms`. Each makes one pass over memory, and computes in fp32.

A row is one token's state, or one head of it. In this order it may be added to another, normalised, weighted and
rotated. An input that is None is left out when the kernel is compiled.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from vidllm.compat.torch import multiprocessors

_BLOCK = 2048
"""How many values a program holds at a time, unless a row has more."""
_PROGRAMS_A_PROCESSOR = 8
"""In backward. Each leaves a row of sums for the weight's gradient, so they must be few."""


def forward(
    rows: torch.Tensor, added: Any, weight: Any, cos: Any, sin: Any, **constants: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the rows with `added`, and the outputs."""
    sizes = _sizes(rows, cos)
    outputs = rows.new_empty(rows.shape)
    sums = None if added is None else torch.empty_like(outputs)
    grid = (triton.cdiv(len(rows), sizes["block"]),)
    _forward[grid](rows, added, weight, cos, sin, sums, outputs, len(rows), **sizes, **constants)
    return rows if sums is None else sums, outputs


def backward(
    gradient: torch.Tensor, of_sums: Any, sums: Any, weight: Any, cos: Any, sin: Any, trains: bool, **constants: Any
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the gradient of the rows, and of a weight that trains. Only a norm needs the rows' `sums`."""
    sizes = _sizes(gradient if sums is None else sums, cos)
    programs = min(triton.cdiv(len(gradient), sizes["block"]), _PROGRAMS_A_PROCESSOR * multiprocessors(gradient.device))
    of_rows = torch.empty_like(gradient)
    of_weight = gradient.new_empty(programs, gradient.shape[1], dtype=torch.float32) if trains else None
    tensors = gradient, of_sums, sums, weight, cos, sin, of_rows, of_weight
    _backward[(programs,)](*tensors, len(gradient), **sizes, **constants)
    return of_rows, None if of_weight is None else of_weight.sum(0).to(weight.dtype)


def _sizes(rows: torch.Tensor, cos: torch.Tensor | None) -> dict[str, int]:
    padded = triton.next_power_of_2(rows.shape[1])
    return {
        "stride": rows.stride(0),
        "width": rows.shape[1],
        "padded": padded,
        "block": max(_BLOCK // padded, 1),
        "heads": 1 if cos is None else len(rows) // len(cos),
        "turned": 0 if cos is None else cos.shape[1],
        "num_warps": min(max(padded, _BLOCK) // 512, 32),
    }


@triton.jit
def _partners(columns: tl.tensor, half: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the column that each is rotated with, and the sign of its sine."""
    is_first = columns % (2 * half) < half
    partners = tl.where(is_first, columns + half, columns - half)
    run: tl.constexpr = half & -half  # Told that so many lie side by side, the compiler loads them at once.
    return tl.max_contiguous(tl.multiple_of(partners, run), run), tl.where(is_first, -1.0, 1.0)


@triton.jit
def _tokens(rows: tl.tensor, heads: int) -> tl.tensor:
    return (rows.to(tl.uint32) // tl.cast(heads, tl.uint32)).to(tl.int64)  # In 64 bits a division is slow.


@triton.jit
def _floats(places: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(places, mask, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["count", "heads"])
def _forward(
    inputs: tl.tensor,
    added: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    sums: tl.tensor,
    outputs: tl.tensor,
    count: int,
    stride: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
    heads: int,
    turned: tl.constexpr,
    eps: tl.constexpr,
    offset: tl.constexpr,
    half: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * block + tl.arange(0, block))[:, None]
    columns = tl.arange(0, padded)
    is_real = (rows < count) & (columns < width)
    places = rows * width + columns
    values = _floats(inputs + rows * stride + columns, is_real)
    if added is not None:
        rounded = (values + _floats(added + places, is_real)).to(sums.dtype.element_ty)
        tl.store(sums + places, rounded, is_real)
        values = rounded.to(tl.float32)
    if eps is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    if weight is not None:
        values *= _floats(weight + columns, columns < width) + offset
    if cos is not None:
        partners, signs = _partners(columns, half)
        is_turned = (rows < count) & (columns < turned)
        others = _floats(inputs + rows * stride + partners, is_turned)
        if weight is not None:
            others *= _floats(weight + partners, columns < turned) + offset
        angles = _tokens(rows, heads) * turned + columns
        values *= tl.load(cos + angles, is_turned, 1.0).to(tl.float32)
        values += signs * others * _floats(sin + angles, is_turned)
    if eps is not None:
        values *= scale
    tl.store(outputs + places, values.to(outputs.dtype.element_ty), is_real)


@triton.jit(do_not_specialize=["count", "heads"])
def _backward(
    gradient: tl.tensor,
    of_sums: tl.tensor,
    sums: tl.tensor,
    weight: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    of_rows: tl.tensor,
    of_weight: tl.tensor,
    count: int,
    stride: tl.constexpr,
    width: tl.constexpr,
    padded: tl.constexpr,
    block: tl.constexpr,
    heads: int,
    turned: tl.constexpr,
    eps: tl.constexpr,
    offset: tl.constexpr,
    half: tl.constexpr,
) -> None:
    columns = tl.arange(0, padded)
    if weight is not None:
        factors = _floats(weight + columns, columns < width) + offset
    totals = tl.zeros([block, padded], tl.float32)
    first = tl.program_id(0).to(tl.int64) * block
    while first < count:
        rows = (first + tl.arange(0, block))[:, None]
        is_real = (rows < count) & (columns < width)
        places = rows * width + columns
        result = _floats(gradient + places, is_real)
        if of_sums is not None:
            bypassing = _floats(of_sums + places, is_real)
        if eps is not None:
            values = _floats(sums + rows * stride + columns, is_real)
        if cos is not None:
            partners, signs = _partners(columns, half)
            is_turned = (rows < count) & (columns < turned)
            token = _tokens(rows, heads) * turned
            others = _floats(gradient + rows * width + partners, is_turned)
            result *= tl.load(cos + token + columns, is_turned, 1.0).to(tl.float32)
            result -= signs * others * _floats(sin + token + partners, is_turned)
        if eps is not None:
            scale = tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
            values *= scale
            if of_weight is not None:
                totals += result * values
            if weight is not None:
                result *= factors
            result = (result - values * (tl.sum(result * values, 1) / width)[:, None]) * scale
        if of_sums is not None:
            result += bypassing
        tl.store(of_rows + places, result.to(of_rows.dtype.element_ty), is_real)
        first += tl.num_programs(0) * block
    if of_weight is not None:
        tl.store(of_weight + tl.program_id(0) * width + columns, tl.sum(totals, 0), columns < width)
