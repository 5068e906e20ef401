"""GLM-4.1V to 4.6V: Qwen's pairs of frames and three axes, with each pair as an image that its time follows."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, Glm4vVideoProcessor, PreTrainedConfig, PreTrainedModel
from transformers.models.glm4v.image_processing_glm4v import smart_resize

from vidllm.compat.torch import to_device
from vidllm.config import SamplingConfig
from vidllm.data.processing.media_format import MediaFormat
from vidllm.families.models.qwen2_vl import LAST_RESORT_TOKENS, Qwen2Vl
from vidllm.families.models.qwen3_vl import Qwen3VlFormat
from vidllm.families.pretrained import PretrainedTower
from vidllm.families.qwen_vision import QwenTower
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.traits import LlmTraits
from vidllm.types import FrameGroup, FramePlan, VisualTokenLayout
from vidllm.vision.tower import Preprocessing

_MOST_FRAMES_OF_46V = 640


class GlmFormat(Qwen3VlFormat):
    """GLM-4.6V's video processor has fixed rates. Under other settings GLM-4.1V's picks the frames, also in exports."""

    def configure(self, limits: SamplingConfig) -> tuple[float | None, int]:  # type: ignore[override]
        has_fixed_rates = not isinstance(self.hf_videos, Glm4vVideoProcessor)
        most_pairs = (limits.max_tokens or 10**9) // LAST_RESORT_TOKENS
        if limits.max_tokens:
            self._limit_tokens(self.hf_videos, limits.max_tokens)
        if has_fixed_rates:
            if not limits.fps and min(limits.max_frames or 10**9, 2 * most_pairs) >= _MOST_FRAMES_OF_46V:
                return None, _MOST_FRAMES_OF_46V
            settings = self.hf_videos.to_dict()
            del settings["video_processor_type"]
            self.hf_videos = self.hf_processor.video_processor = Glm4vVideoProcessor(**settings)
        videos = self.hf_videos
        most = limits.max_frames or int(videos.max_duration * videos.fps)
        most = 2 * max(min(most // 2, most_pairs), 1)
        videos.fps = limits.fps or videos.fps
        if most != int(videos.max_duration * videos.fps):
            videos.max_duration = (most + 0.5) / videos.fps  # It takes the whole part of the product.
        return videos.fps, most

    def describe(self) -> str:
        if self.fps:
            return super().describe()
        return (
            f"Videos are sampled at 6, 2 or 1 fps by their length, up to {_MOST_FRAMES_OF_46V} frames. "
            "The frames are picked by the model's own processor."
        )

    def plan_image(self, whole: FramePlan, most_tokens: int) -> FramePlan:
        limits = self.hf_images.size
        size = smart_resize(2, *whole.size, 2, self._token_side, limits["shortest_edge"], limits["longest_edge"])
        return replace(whole, size=self._within(*whole.size, size, max(most_tokens, LAST_RESORT_TOKENS)))

    def server_options(self, has_own_processor: bool) -> dict[str, dict[str, Any]]:
        return MediaFormat.server_options(self, has_own_processor)


class GlmTower(QwenTower):
    """GLM's vision model up to its last norm. A feature is the four patches of one token, channel by channel."""

    def __init__(self, model: PreTrainedModel, preprocessing: Preprocessing, dims: ConnectorDims) -> None:
        super().__init__(model, preprocessing, dims)
        model.config.out_hidden_size = dims.vision_dim
        model.downsample = nn.Flatten()
        model.merger = nn.Identity()

    def geometry(self, pairs: int, rows: int, columns: int, device: torch.device) -> dict[str, Any]:
        each_pair = to_device(torch.tensor([[1, rows, columns]] * pairs).numpy(), device)
        return super().geometry(pairs, rows, columns, device) | {"grid_thw": each_pair}

    def compile_kernels(self) -> None:
        """Do nothing: the fused blocks are Qwen's."""


class GlmConnector(Connector):
    """A convolution over each token's patches, and a gated MLP."""

    def __init__(self, vision: PreTrainedConfig, dims: ConnectorDims) -> None:
        from transformers.models.glm4v.modeling_glm4v import Glm4vVisionPatchMerger  # Slow to import.

        super().__init__()
        self.layout = VisualTokenLayout(dims.patches)
        merge = vision.spatial_merge_size
        self.downsample = nn.Conv2d(vision.hidden_size, vision.out_hidden_size, merge, merge)
        self.merger = Glm4vVisionPatchMerger(vision.out_hidden_size, vision.intermediate_size, vision.hidden_act)

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        return self.merger(F.linear(features[:, 0], self.downsample.weight.flatten(1), self.downsample.bias))


class Glm4v(Qwen2Vl):
    """GLM-4.xV, in whichever of transformers' classes. Its LLM rotates neighbouring channels, so it is not fused."""

    model_type = "glm4v"
    title = "GLM-4.xV"
    connector_names: ClassVar[tuple[str, ...]] = ("downsample", "merger")
    format_class = GlmFormat

    def new_connector(self) -> Connector:
        return GlmConnector(self.config.vision_config, self.dims)

    def _llm_traits(self, config: PreTrainedConfig) -> LlmTraits:
        return LlmTraits(config, "glm4_moe" if "moe" in config.model_type else "glm4")

    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        return GlmTower(AutoModel.from_config(vision_config), self.preprocessing, self.dims)


class Glm4vMoe(Glm4v):
    """GLM-4.5V and GLM-4.6V, with a mixture of experts."""

    model_type = "glm4v_moe"


class Glm46v(Glm4v):
    """The class that joins either's parts."""

    model_type = "glm46v"
