"""Refuse `train.fp8` where it cannot work, before any weight is loaded."""

import torch
from transformers import PreTrainedModel

from vidllm.errors import VidllmError
from vidllm.model.llm import decoder_layers
from vidllm.model.ops.linear import fp8_layers

_FIRST_CAPABILITY = (8, 9)


def check_device(device: torch.device) -> None:
    """Raise a `VidllmError` if this device has no FP8 units."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < _FIRST_CAPABILITY:
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "a CPU"
        raise VidllmError(
            f"train.fp8 needs a GPU of compute capability 8.9 or more, such as an L40S, RTX 4090 or H100, but this run "
            f"is on {name}. Remove the setting."
        )


def check_llm(llm: PreTrainedModel) -> None:
    """Raise a `VidllmError` if FP8 would leave the LLM's large products as they are. It may be on the meta device."""
    text = llm.config.get_text_config()
    if getattr(text, "num_experts_per_tok", None):
        raise VidllmError("train.fp8 does not cover the experts of a mixture of experts. Remove the setting.")
    if not fp8_layers(decoder_layers(llm), text.hidden_size):
        raise VidllmError(
            f"train.fp8 needs linear layers whose widths are multiples of 16, and this {text.model_type} model has "
            "none. Remove the setting."
        )
