"""The Triton kernel of a frozen tower's SwiGLU on a Hopper GPU. The two wide products never reach memory."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from vidllm.compat.torch import multiprocessors

_TILE = 128
_DEPTH = 64


def gated_product(layers: Sequence[Any], hidden: torch.Tensor, columns: int) -> torch.Tensor:
    """Return `silu(gate(hidden)) * up(hidden)` for these two linear layers, with zeros up to so many columns."""
    weights = torch.stack([layer.weight for layer in layers])  # One product of twice the width is 20% faster than two.
    biases = torch.stack([layer.bias for layer in layers])
    output = hidden.new_empty(len(hidden), columns)
    programs = multiprocessors(hidden.device)
    _multiply[(programs,)](
        TensorDescriptor.from_tensor(hidden, [_TILE, _DEPTH]),
        TensorDescriptor.from_tensor(weights, [2, _TILE, _DEPTH]),
        biases,
        TensorDescriptor.from_tensor(output, [_TILE, _TILE]),
        triton.cdiv(len(hidden), _TILE),
        across=triton.cdiv(columns, _TILE),
        outputs=weights.shape[1],
        inputs=weights.shape[2],
        tile=_TILE,
        depth=_DEPTH,
        programs=programs,
        num_warps=8,
        num_stages=3,
    )
    return output


@triton.jit
def _tanh(values: tl.tensor) -> tl.tensor:
    """Take the GPU's one instruction, which is good to 11 bits."""
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [values], tl.float32, True, 1)


@triton.jit(do_not_specialize=["down"])
def _multiply(
    hidden: tl.tensor_descriptor,
    weights: tl.tensor_descriptor,
    biases: tl.tensor,
    output: tl.tensor_descriptor,
    down: int,
    across: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    tile: tl.constexpr,
    depth: tl.constexpr,
    programs: tl.constexpr,
) -> None:
    """Each program takes its share of `down` by `across` tiles. A descriptor reads zeros past its tensor's edge."""
    for number in tl.range(tl.program_id(0), down * across, programs, flatten=True):
        row = number // across * tile
        column = number % across * tile
        both = tl.zeros([tile, 2 * tile], tl.float32)
        for start in range(0, inputs, depth):
            right = weights.load([0, column, start]).reshape(2 * tile, depth)
            both = tl.dot(hidden.load([row, start]), tl.trans(right), both)
        gate, up = tl.split(both.reshape(tile, 2, tile).permute(0, 2, 1))
        own = column + tl.arange(0, tile)
        half = (gate + tl.load(biases + own, own < outputs, 0.0)) * 0.5
        up += tl.load(biases + outputs + own, own < outputs, 0.0)
        output.store([row, column], ((half + half * _tanh(half)) * up).to(output.dtype))
