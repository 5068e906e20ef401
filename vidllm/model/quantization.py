"""Hold the decoder's linear layers in 4 bits, for QLoRA, by bitsandbytes' NF4 with double quantisation.

A quantised weight is no parameter, so DeepSpeed neither shards it, nor casts or saves it.
"""

from functools import partial
from importlib.util import find_spec

import torch
from torch import nn
from transformers import PreTrainedModel

from vidllm.errors import VidllmError
from vidllm.model.llm import decoder_layers
from vidllm.model.ops.linear import quantized_forward

BYTES_PER_WEIGHT = 0.5 + 1 / 64 + 4 / (64 * 256)
"""Four bits, a byte of scale for each block of 64, and that scale's own."""


class Nf4Weight:
    """A matrix in NF4."""

    def __init__(self, weight: torch.Tensor) -> None:
        from bitsandbytes.functional import QuantState, quantize_4bit, quantize_blockwise

        self._packed, plain = quantize_4bit(weight, blocksize=64, quant_type="nf4")
        # A GPU rounds some of the scales otherwise. An export is made on the CPU, and must get the trained weights.
        scales = plain.absmax.cpu()
        offset = scales.mean()
        rounded, of_scales = quantize_blockwise(scales - offset, blocksize=256)
        self._state = QuantState(rounded, plain.shape, plain.code, 64, "nf4", plain.dtype, offset, of_scales)
        self._state.to(weight.device)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """Return the matrix that the 4 bits stand for."""
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(self._packed, self._state).to(dtype).view(self._state.shape)


def check_llm(llm: PreTrainedModel) -> None:
    """Raise a `VidllmError` if most of the LLM's weights would stay as they are. It may be on the meta device."""
    if getattr(llm.config.get_text_config(), "num_experts_per_tok", None):
        raise VidllmError("model.quantize does not cover the experts of a mixture of experts. Remove the setting.")
    if not quantizable_layers(llm):
        raise VidllmError(f"model.quantize needs linear layers, and this {llm.config.model_type} model has none.")


def require_library() -> None:
    """Raise a `VidllmError` if bitsandbytes is missing."""
    if not find_spec("bitsandbytes"):
        raise VidllmError("A model with model.quantize needs the bitsandbytes package. Run `pip install bitsandbytes`.")


def quantizable_layers(llm: PreTrainedModel) -> list[nn.Linear]:
    """Return the linear layers of the decoder layers, without any adapters."""
    modules = (item for layer in decoder_layers(llm) for item in layer.named_modules())
    return [module for name, module in modules if type(module) is nn.Linear and "lora_" not in name]


@torch.no_grad()
def quantize(llm: PreTrainedModel, device: torch.device, dtype: torch.dtype) -> None:
    """Replace those layers' weights by 4 bits on the device. Only one at a time is there in its own type."""
    require_library()
    for linear in quantizable_layers(llm):
        weight = linear.weight
        del linear.weight
        linear.register_buffer("weight", weight.new_empty(0, dtype=dtype), persistent=False)  # peft asks for its type.
        linear.quantized = Nf4Weight(weight.to(device))  # type: ignore[assignment]
        linear.forward = partial(quantized_forward, linear)  # type: ignore[method-assign]


@torch.no_grad()
def round_weights(llm: PreTrainedModel) -> None:
    """Give those layers, in their own type, the values that quantising them would."""
    require_library()
    for linear in quantizable_layers(llm):
        linear.weight.data = Nf4Weight(linear.weight).dense(linear.weight.dtype)


def count_quantized(module: nn.Module) -> int:
    """Return how many weights a module holds in 4 bits."""
    linears = (inner for inner in module.modules() if type(inner) is nn.Linear and hasattr(inner, "quantized"))
    return sum(linear.in_features * linear.out_features for linear in linears)
