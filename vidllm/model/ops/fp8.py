"""Matrix products in FP8, by torchao's scaling and product. Each tensor has one scale, from its largest value.

torchao's own layer saves a view of its weight, which would keep ZeRO-3 from releasing it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig

from vidllm.errors import VidllmError

VALUES = torch.float8_e4m3fn
GRADIENTS = torch.float8_e5m2
ALIGNMENT = 16
"""The kernels need widths that are multiples of this."""
LEAST_WIDTH = 1750
"""A product's work grows as inputs * outputs, and its casts' as their sum. Under this ratio FP8 gains nothing."""
LEAST_TOKENS = 4096
"""For fewer, casting the weight and launching the further kernels would take longer than FP8 saves."""
_FIRST_CAPABILITY = (8, 9)


class Scaled(NamedTuple):
    """A matrix in FP8, with the factor by which it was multiplied."""

    matrix: torch.Tensor
    scale: torch.Tensor


def quantize(matrix: torch.Tensor, dtype: torch.dtype) -> Scaled:
    """Return a matrix in FP8."""
    from torchao.float8.float8_utils import amax_to_scale

    scale = amax_to_scale(torch.linalg.vector_norm(matrix, torch.inf), dtype)
    return _cast(matrix, scale, matrix.new_empty(matrix.shape, dtype=dtype), transposed=False)


def quantize_transposed(matrix: torch.Tensor, dtype: torch.dtype, scale: torch.Tensor) -> Scaled:
    """Return the transpose of a matrix whose scale is known, in FP8 and with its width padded for the kernels."""
    rows, columns = matrix.shape
    return _cast(matrix, scale, matrix.new_empty(columns, rows + -rows % ALIGNMENT, dtype=dtype), transposed=True)


def product(left: Scaled, right: Scaled, dtype: torch.dtype, bias: torch.Tensor | None = None) -> torch.Tensor:
    """Return `left @ right.T + bias`. As in torchao's recipe, only gradients get the slower, finer summation."""
    from torchao.float8.float8_ops import addmm_float8_unwrapped

    return addmm_float8_unwrapped(
        *left, right.matrix.T, right.scale, dtype, bias=bias, use_fast_accum=left.matrix.dtype == VALUES
    )


def _cast(matrix: torch.Tensor, scale: torch.Tensor, target: torch.Tensor, transposed: bool) -> Scaled:
    if matrix.is_cuda:
        from vidllm.model.ops.fp8_cast import cast

        cast(matrix.contiguous(), scale, target, transposed)
    else:  # Only the tests run this, as the kernel's reference.
        from torchao.float8.float8_utils import to_fp8_saturated

        scaled = matrix.float() * scale
        scaled = F.pad(scaled.T, (0, -len(matrix) % ALIGNMENT)) if transposed else scaled
        target.copy_(to_fp8_saturated(scaled, target.dtype))
    return Scaled(target, scale)


def fp8_layers(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Return the linear layers that FP8 speeds up."""
    return [
        module
        for layer in layers
        for name, module in layer.named_modules()
        if type(module) is nn.Linear and "lora_" not in name and _pays(module.in_features, module.out_features)
    ]


def speeds_up(llm_config: PreTrainedConfig) -> bool:
    """Say whether FP8 pays in this LLM's widest layers. Raise a `VidllmError` if it cannot reach those."""
    text = llm_config.get_text_config()
    if getattr(text, "num_experts_per_tok", None):
        raise VidllmError("train.fp8 does not cover the experts of a mixture of experts. Remove the setting.")
    return _pays(text.hidden_size, getattr(text, "intermediate_size", None) or 4 * text.hidden_size)


def _pays(inputs: int, outputs: int) -> bool:
    return inputs * outputs >= LEAST_WIDTH * (inputs + outputs) and inputs % ALIGNMENT == outputs % ALIGNMENT == 0


def check_device(device: torch.device) -> None:
    """Raise a `VidllmError` if this device has no FP8 units."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        raise VidllmError(
            f"train.fp8 needs a GPU of compute capability 8.9 or more, such as an L40S, RTX 4090 or H100, but this run "
            f"is on {name}. Remove the setting."
        )
