"""Gemma 4, dense and with experts: frames in their own shape, each after its time, and in some models sound.

The unified model has no towers. Its patches pass one linear layer, and its sound none.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from vidllm.audio.tower import AudioTower
from vidllm.config import SamplingConfig
from vidllm.data.media.resizing import resize_with_torch
from vidllm.data.processing.frame_counts import FrameCountFormat
from vidllm.data.processing.sound_format import SoundFormat
from vidllm.families.hearing import Hearing
from vidllm.families.pretrained import PretrainedFamily, PretrainedTower
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.fused_layers import fuse_mlp, fuse_norms, rotating_by
from vidllm.model.ops.norms import Norm, rotated
from vidllm.types import SAMPLE_RATE, FrameGroup, FramePlan, Resize, TorchResize, VisualTokenLayout
from vidllm.vision.fused import has_kernels

_RECOMMENDED_FRAMES = 32
_TOKEN_LIMITS = (70, 140, 280, 560, 1120)
"""Those that a picture may have. The models were trained on no others."""
_USUAL_SIDE = 8
"""In tokens. It only sets the scale for `video.chunk_frames` and for estimates."""
_FRAMES_PER_TOKEN = 4
"""Of a sound's spectrogram."""
_WINDOW_CHUNKS = 128
"""How many of its attention's chunks the sound encoder takes at a time: about a minute."""


class Gemma4Format(FrameCountFormat):
    """Each picture keeps its shape, at the most pixels that its limit of tokens allows."""

    states_times = True

    def configure(self, limits: SamplingConfig) -> tuple[float | None, int]:
        self.is_two_way = self.config.text_config.use_bidirectional_attention == "vision"
        return self.set_frames(limits, _RECOMMENDED_FRAMES, self.hf_videos.max_soft_tokens)

    def frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        size = _size_within(self.hf_videos, height, width, self.hf_videos.max_soft_tokens)
        return TorchResize((size,), int(self.hf_videos.resample))

    def tokens_per_group(self, height: int, width: int) -> int:
        return height * width // (self.hf_videos.patch_size * self.hf_videos.pooling_kernel_size) ** 2

    def plan_image(self, whole: FramePlan, most_tokens: int) -> FramePlan:
        most = min(most_tokens, self.hf_images.max_soft_tokens)
        limit = max((tokens for tokens in _TOKEN_LIMITS if tokens <= most), default=_TOKEN_LIMITS[0])
        return replace(whole, size=_size_within(self.hf_images, *whole.size, limit))

    def cut_image(self, pixels: np.ndarray, plan: FramePlan) -> np.ndarray:
        return resize_with_torch(pixels[0], TorchResize((plan.size,), int(self.hf_images.resample)))[None]

    def hf_inputs(self, plan: FramePlan) -> dict[str, Any]:
        return {f"num_soft_tokens_per_{plan.kind}": [self.tokens_per_group(*plan.size)]}

    def track_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"audio_kwargs": {"truncation": False}}, {}  # By itself it stops at 30 seconds.


def _size_within(hf_processor: Any, height: int, width: int, tokens: int) -> tuple[int, int]:
    from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size  # Slow to import.

    pooled = hf_processor.pooling_kernel_size
    return get_aspect_ratio_preserving_size(height, width, hf_processor.patch_size, tokens * pooled**2, pooled)


def _patches(pixels: torch.Tensor, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return [frames, patches, side * side * 3], and each patch's column and row."""
    rows, columns = (size // side for size in pixels.shape[2:])
    patches = pixels.view(-1, 3, rows, side, columns, side).permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
    numbers = torch.arange(rows * columns, device=pixels.device)
    return patches, torch.stack([numbers % columns, numbers // columns], -1).expand(len(pixels), -1, -1)


def _rotated(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return rotated(Norm(), heads, (cos, sin), axes=places.shape[-1])


def _clipped(layer: Any, limits: Sequence[float], hidden: torch.Tensor) -> torch.Tensor:
    """Apply a linear layer within its limits. As tensors, those would get a slower kernel."""
    return layer.linear(hidden.clamp(*limits[:2])).clamp(*limits[2:])


class Gemma4Tower(PretrainedTower):
    """The vision model with its pooling. The frames of a call have one size, so it gets no padding."""

    vision_tower: PreTrainedModel
    takes_any_size = True

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        patches, places = _patches(pixels, self.vision_tower.config.patch_size)
        return self.vision_tower(patches, places).last_hidden_state.unflatten(0, (len(pixels), -1))

    def compile_kernels(self) -> None:
        """Fuse the norms, rotations and activations, which take most of the plain layers' time."""
        if not has_kernels(self.vision_tower.device):
            return
        fuse_norms(self.vision_tower)
        for block in self.blocks:
            fuse_mlp(block.mlp, self.vision_tower.config)
            rotating_by(block.get_submodule("self_attn"), "apply_multidimensional_rope", _rotated)
        for layer in self.modules():
            if getattr(layer, "use_clipped_linears", False):
                limits = [
                    float(getattr(layer, f"{end}_{side}")) for end in ("input", "output") for side in ("min", "max")
                ]
                layer.forward = partial(_clipped, layer, limits)

    def hidden_elements(self) -> float:
        return self.patches * self.vision_tower.config.pooling_kernel_size**2 * self.width

    def frame_flops(self, height: int, width: int) -> float:
        patches = height * width / self.vision_tower.config.patch_size**2
        return patches * (2 * self.block_weights + 4 * len(self.blocks) * patches * self.width)


class PatchEmbedding(PretrainedTower):
    """What the unified model has for a tower: a linear layer, with norms and positions."""

    embed_vision: nn.Module
    takes_any_size = True

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        side = self.preprocessing.resize.height // _USUAL_SIDE
        return self.embed_vision(*_patches(pixels, side), return_dict=True).last_hidden_state

    def frame_flops(self, height: int, width: int) -> float:
        return 2 * 3 * height * width * self.width


class RawSound(AudioTower):
    """What the unified model has for a sound encoder: a token's feature is its samples."""

    like: torch.Tensor

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples = samples
        self.register_buffer("like", torch.empty(0), persistent=False)

    def forward(self, waveforms: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        padded = (nn.functional.pad(waveform, (0, -len(waveform) % self._samples)) for waveform in waveforms)
        return [waveform.view(-1, self._samples).to(self.like.dtype) for waveform in padded]


class Gemma4AudioTower(AudioTower):
    """The conformer. It only looks back, so windows that overlap by as far as it does give what one pass would."""

    def __init__(self, model: PreTrainedModel, extractor: Any) -> None:
        super().__init__()
        self.audio_tower = model
        self._extractor = extractor
        config = model.config
        chunk = config.attention_chunk_size
        before = config.num_hidden_layers * (config.attention_context_left + config.conv_kernel_size) + 2
        self._before = -(-before // chunk) * chunk
        self._after = config.num_hidden_layers * config.attention_context_right + 2
        self._window = _WINDOW_CHUNKS * chunk

    def forward(self, waveforms: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [torch.cat(self._windows(waveform)) for waveform in waveforms]

    def _windows(self, waveform: torch.Tensor) -> list[torch.Tensor]:
        step = _FRAMES_PER_TOKEN * self._extractor.hop_length
        features = []
        for first in range(0, count_sound_tokens(self._extractor, len(waveform)), self._window):
            start = max(first - self._before, 0)
            samples = waveform[start * step : (first + self._window + self._after) * step].cpu().numpy()
            inputs = self._extractor([samples], sampling_rate=SAMPLE_RATE, truncation=False, return_tensors="pt")
            spectra = inputs.input_features.to(waveform.device, self.audio_tower.dtype)
            output = self.audio_tower(spectra, inputs.input_features_mask.to(waveform.device))
            count = count_sound_tokens(self._extractor, len(samples))
            features.append(output.last_hidden_state[0, :count][first - start :][: self._window])
        return features


def count_sound_tokens(extractor: Any, samples: int) -> int:
    """Return how many tokens so many samples have. Only whole frames count, and the first begins half a frame early."""
    frames = (samples + extractor.frame_length // 2 - extractor.frame_length - 1) // extractor.hop_length + 1
    return -(-frames // _FRAMES_PER_TOKEN)


class Gemma4Connector(Connector):
    """A norm and a linear layer, and the same again for sound."""

    def __init__(self, embedder: type[nn.Module], name: str, config: PreTrainedConfig, dims: ConnectorDims) -> None:
        """`embedder` is transformers' class for both, and `name` what it calls the one for pictures."""
        super().__init__()
        self.layout = VisualTokenLayout(dims.patches)
        self._name = name
        self.add_module(name, embedder(config.vision_config, config.text_config))
        if config.audio_config:
            self.sound = nn.Sequential()
            self.sound.add_module("embed_audio", embedder(config.audio_config, config.text_config))

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        return self.get_submodule(self._name)(features[:, 0])


class Gemma4(PretrainedFamily):
    """Gemma 4. What its LLM needs, such as per-layer embeddings, follows from that one's own config."""

    model_type = "gemma4"
    title = "Gemma 4"
    tower_name = "vision_tower"
    connector_names: ClassVar[tuple[str, ...]] = ("embed_vision",)
    class_prefix = "Gemma4"
    sound_connector_names = ("embed_audio",)
    format_class = Gemma4Format

    @property
    def hearing(self) -> Hearing | None:
        config = self.config.audio_config
        if not config:
            return self.added_hearing
        processor = self.hf_processor
        count_tokens, new_tower = self._sound_encoder(processor.feature_extractor)
        sound = SoundFormat(count_tokens, processor.boa_token, processor.eoa_token)
        return self._own_hearing(sound, config.output_proj_dims, new_tower)

    def new_connector(self) -> Connector:
        embedder = self._modeling(f"{self.class_prefix}MultimodalEmbedder")
        return Gemma4Connector(embedder, self.connector_names[0], self.config, self.dims)

    def _sound_encoder(self, extractor: Any) -> tuple[Callable[[int], int], Callable[[], AudioTower]]:
        """Return what counts the tokens of so many samples, and what builds the encoder."""

        def new_tower() -> AudioTower:
            return Gemma4AudioTower(AutoModel.from_config(copy.deepcopy(self.config.audio_config)), extractor)

        return partial(count_sound_tokens, extractor), new_tower

    def _describe_tower(self) -> tuple[Resize, int, int]:
        config = self.config.vision_config
        edge = _USUAL_SIDE * config.pooling_kernel_size * config.patch_size
        return Resize(edge, edge), _USUAL_SIDE**2, getattr(config, "mm_embed_dim", None) or config.hidden_size

    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        tower = Gemma4Tower(self.tower_name, AutoModel.from_config(vision_config), self.preprocessing, self.dims)
        tower.blocks = list(tower.vision_tower.encoder.layers)
        return tower


class Gemma4Unified(Gemma4):
    """Gemma 4 without towers."""

    model_type = "gemma4_unified"
    tower_name = "embed_vision"
    connector_parent = "embed_vision."
    connector_names = ("multimodal_embedder",)
    class_prefix = "Gemma4Unified"
    # With a cache that grows, a frame would see itself both ways in the full layers too.
    generate_arguments = 'cache_implementation="static", disable_compile=True'

    def _sound_encoder(self, extractor: Any) -> tuple[Callable[[int], int], Callable[[], AudioTower]]:
        each = extractor.audio_samples_per_token
        return lambda samples: -(-samples // each), partial(RawSound, each)

    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        embedding = self._modeling("Gemma4UnifiedVisionEmbedder")(vision_config, self.config.text_config)
        embedding.multimodal_embedder = nn.Identity()
        tower = PatchEmbedding(self.tower_name, embedding, self.preprocessing, self.dims)
        tower.blocks = [embedding]
        return tower
