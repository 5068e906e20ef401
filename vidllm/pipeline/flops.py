"""Useful floating-point work: what the maths needs, without recomputation, padding or dummy micro-batches."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from vidllm.compat.torch import full_shape
from vidllm.config import TrainableParts
from vidllm.model.llm import attention_sizes, decoder_layers, linear_attention_layers
from vidllm.model.lora import is_adapter
from vidllm.model.quantization import count_quantized
from vidllm.model.video_llm import VideoLLM
from vidllm.types import AttentionLayout, VisualInput
from vidllm.vision.tower import Tower

# The makers' dense 16-bit rates, in TFLOP/s. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


@dataclass(frozen=True)
class Flops:
    """The FLOPs of a training step, per unit of each kind of work."""

    per_frame: float
    per_token: float
    per_label_token: float
    per_squared_length: float

    @classmethod
    def of(cls, tower: Tower, model: VideoLLM, trainable: TrainableParts) -> "Flops":
        """Return the counts for a model."""
        config = model.llm.config.get_text_config()
        layers = decoder_layers(model.llm)
        experts = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None) or 1
        used = (
            getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or experts
        ) / experts
        weights = sum(
            math.prod(full_shape(parameter)) * (used if ".experts." in name else 1)
            for layer in layers
            for name, parameter in layer.named_parameters()
            if not is_adapter(name)
        )
        weights += count_quantized(model.llm)
        usual = tower.preprocessing.resize
        sliding = list(getattr(config, "layer_types", None) or ()).count("sliding_attention")
        attending = len(layers) - linear_attention_layers(config) - sliding
        query_dim = attention_sizes(config).query_dim
        in_windows = 12 * sliding * config.sliding_window * query_dim if sliding else 0
        per_weight = 6 if trainable.llm == "full" else 4
        return cls(
            per_frame=tower.frame_flops(usual.height, usual.width)
            * {"frozen": 1, "lora": 2, "full": 3}[trainable.tower],
            per_token=per_weight * weights + in_windows,
            per_label_token=per_weight * config.hidden_size * config.vocab_size,
            per_squared_length=6 * attending * query_dim,
        )

    def of_layout(self, frames: float, attention: AttentionLayout, label_tokens: int) -> float:
        """Return the FLOPs for so many frames of the usual size, for these sequences, and for so many label tokens."""
        llm = self.per_token * sum(attention.lengths) + self.per_squared_length * attention.squared_length
        return self.per_frame * frames + llm + self.per_label_token * label_tokens


def frames_of_usual_size(tower: Tower, inputs: Iterable[VisualInput]) -> float:
    """Return how many frames of its usual size would cost the tower as much as these inputs."""
    unit = tower.frames_per_feature
    usual = tower.preprocessing.resize
    plans = (visual.plan for visual in inputs if not visual.plan.sound)
    work = sum(-(-plan.num_frames // unit) * unit * tower.frame_flops(*plan.size) for plan in plans)
    return work / max(tower.frame_flops(usual.height, usual.width), 1)


def peak_rate(device: torch.device) -> float | None:
    """Return the device's FLOP/s on paper, if known."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for card, peak in _PEAKS.items() if card in name), None)
