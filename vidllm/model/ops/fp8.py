"""Matrix products in FP8, by torchao's scaling, casts and product. Each tensor has one scale, from its largest value.

torchao's own layer saves a view of its weight, which would keep ZeRO-3 from releasing it.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
ALIGNMENT = 16
"""The kernels need widths that are multiples of this."""


class Scaled(NamedTuple):
    """A matrix in FP8, with the factor by which it was multiplied."""

    matrix: torch.Tensor
    scale: torch.Tensor


def quantize(matrix: torch.Tensor, dtype: torch.dtype) -> Scaled:
    """Return a matrix in FP8."""
    flat, scale = _kernel(_quantize, matrix.is_cuda)(matrix.detach().reshape(-1).detach(), dtype)
    return Scaled(flat.view(matrix.shape), scale)


def quantize_transposed(matrix: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor) -> Scaled:
    """Return the transpose of a matrix whose scale is known, in FP8 and with its width padded for the kernels."""
    if extra := -len(matrix) % ALIGNMENT:
        matrix = F.pad(matrix, (0, 0, 0, extra))
    return Scaled(_kernel(_quantize_transposed, matrix.is_cuda)(matrix.detach().contiguous(), dtype, scale), scale)


def product(left: Scaled, right: Scaled, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `left @ right.T + bias`. As in torchao's recipe, only gradients get the slower, finer summation."""
    from torchao.float8.float8_ops import addmm_float8_unwrapped

    return addmm_float8_unwrapped(
        *left, right.matrix.T, right.scale, dtype, bias=bias, use_fast_accum=left.matrix.dtype == VALUES
    )


def compile_kernels(dtype: torch.dtype, device: torch.device) -> None:
    """Compile the casts on a large matrix. They are tuned for the first size that they see, which might be tiny."""
    matrix = torch.ones(8192, 3584, dtype=dtype, device=device)
    with torch.no_grad():
        for target in (VALUES, GRADIENTS):
            quantize_transposed(matrix, target, quantize(matrix, target).scale)


@cache
def _kernel(function: Callable, on_gpu: bool) -> Callable:
    return torch.compile(function, dynamic=True) if on_gpu else function


def _quantize(values: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

    scale = tensor_to_scale(values, dtype)
    return to_fp8_saturated(values.float() * scale, dtype), scale


def _quantize_transposed(matrix: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor) -> torch.Tensor:
    from torchao.float8.float8_utils import to_fp8_saturated

    return to_fp8_saturated(matrix.float() * scale, dtype).T.contiguous()
