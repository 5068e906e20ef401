"""InternVL, in transformers' format: frames of one size, and images in tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.image_utils import SizeDict

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest
from vidllm.config import SamplingConfig
from vidllm.data.processing.frame_counts import FrameCountFormat
from vidllm.data.processing.pretrained import process_image
from vidllm.errors import VidllmError
from vidllm.families.pretrained import PretrainedFamily, PretrainedTower
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.types import FrameGroup, FramePlan, Resize, TorchResize, VisualTokenLayout

_RECOMMENDED_FRAMES = 8  # As in the example on its model cards.


class InternVlTower(PretrainedTower):
    """InternViT, without its class token."""

    vision_tower: PreTrainedModel

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.vision_tower(pixel_values=pixels).last_hidden_state[:, 1:]


class InternVlConnector(Connector):
    """A pixel shuffle, and then InternVL's projector."""

    def __init__(self, config: PreTrainedConfig, dims: ConnectorDims) -> None:
        from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector  # Slow to import.

        super().__init__()
        self._side = dims.side
        self._ratio = config.downsample_ratio
        self.layout = VisualTokenLayout(round(dims.patches * self._ratio**2))
        self.multi_modal_projector = InternVLMultiModalProjector(config)

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        grid = features[:, 0].unflatten(1, (self._side, self._side))
        return self.multi_modal_projector(
            transformers.InternVLModel.pixel_shuffle(None, grid, self._ratio).flatten(1, 2)
        )


class InternVlFormat(FrameCountFormat):
    """Frames have one size, and images are cut into tiles of that size."""

    def configure(self, limits: SamplingConfig) -> tuple[float | None, int]:
        height, width = self.config.vision_config.image_size
        self.hf_videos.size = SizeDict(height=height, width=width)  # Some store a size that their tower cannot take.
        return self.set_frames(limits, _RECOMMENDED_FRAMES, self.hf_processor.image_seq_length)

    def server_options(self, has_own_processor: bool) -> dict[str, dict[str, Any]]:
        return self.vllm_with_even_frames()

    def frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        size = self.hf_videos.size
        return TorchResize(((size.height, size.width),), int(self.hf_videos.resample))

    def tokens_per_group(self, height: int, width: int) -> int:
        return self.hf_processor.image_seq_length

    def plan_image(self, whole: FramePlan, most_tokens: int) -> FramePlan:
        most = max(most_tokens // self.hf_processor.image_seq_length, 1)
        limit = None
        if self.hf_images.get_number_of_image_patches(*whole.size, _tiling(limit)) > most:
            limit = max(most - 1, 1)  # One more tile shows the whole image.
        tiles = self.hf_images.get_number_of_image_patches(*whole.size, _tiling(limit))
        size = self.hf_images.size
        return replace(whole, times=(0.0,) * tiles, size=(size.height, size.width), tile_limit=limit)

    def cut_image(self, pixels: np.ndarray, plan: FramePlan) -> np.ndarray:
        return process_image(self.hf_images, pixels[0], **_tiling(plan.tile_limit))

    def hf_inputs(self, plan: FramePlan) -> dict[str, Any]:
        return {"num_patches": [plan.num_frames], "pixel_values_videos": np.empty((1, plan.num_frames, 0))}


def _tiling(limit: int | None) -> dict[str, Any]:
    return {"crop_to_patches": True} | ({"min_patches": 1, "max_patches": limit} if limit else {})


class InternVl(PretrainedFamily):
    """InternVL 2.5, 3 and 3.5."""

    model_type = "internvl"
    title = "InternVL"
    tower_name = "vision_tower"
    connector_names = ("multi_modal_projector",)
    format_class = InternVlFormat

    @classmethod
    def describe_pretrained(cls, weights: WeightsRef, config: Mapping[str, Any]) -> Manifest:
        layer = config.get("vision_feature_layer", -1)
        if layer != -1 or config.get("vision_feature_select_strategy", "default") != "default":
            raise VidllmError(f"{weights.name} takes other features than the last layer's patches, which vidllm lacks.")
        return super().describe_pretrained(weights, config)

    def new_connector(self) -> Connector:
        return InternVlConnector(self.config, self.dims)

    def _describe_tower(self) -> tuple[Resize, int, int]:
        vision = self.config.vision_config
        return Resize(*vision.image_size), (vision.image_size[0] // vision.patch_size[0]) ** 2, vision.hidden_size

    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        model = transformers.InternVLVisionModel(vision_config)
        tower = InternVlTower(self.tower_name, model, self.preprocessing, self.dims)
        tower.blocks = list(model.encoder.layer)
        return tower
