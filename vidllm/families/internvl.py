"""InternVL, in transformers' format: frames of one size, and images in tiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.image_utils import SizeDict

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.config import SamplingConfig
from vidllm.data.media.read import blank_frames
from vidllm.data.media.resizing import TorchResize
from vidllm.data.processing.chat_template import Placeholders
from vidllm.data.processing.released import ReleasedProcessor
from vidllm.data.processing.stock_pixels import as_frames, process_image
from vidllm.errors import VidllmError
from vidllm.families.released import ReleasedTower, TransformersFamily
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.types import FrameGroup, Resize, VisualInput, VisualTokenLayout

_RECOMMENDED_FRAMES = 8  # As in the example on its model cards.


class InternVlTower(ReleasedTower):
    """InternViT, without its class token."""

    vision_tower: PreTrainedModel

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.vision_tower(pixel_values=pixels).last_hidden_state[:, 1:]


class InternVlConnector(Connector):
    """A pixel shuffle, and then InternVL's projector."""

    def __init__(self, config: PreTrainedConfig, dims: ConnectorDims) -> None:
        from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector  # Slow to import.

        super().__init__()
        self._side, self._ratio = dims.side, config.downsample_ratio
        self.layout = VisualTokenLayout(round(dims.patches * self._ratio**2))
        self.multi_modal_projector = InternVLMultiModalProjector(config)

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        grid = features[:, 0].unflatten(1, (self._side, self._side))
        return self.multi_modal_projector(
            transformers.InternVLModel.pixel_shuffle(None, grid, self._ratio).flatten(1, 2)
        )


class InternVlProcessor(ReleasedProcessor):
    """A video gives a number of frames whatever its length, unless the run sets a rate."""

    def _configure(self, videos: Any, limits: SamplingConfig) -> tuple[float | None, int]:
        height, width = self.config.vision_config.image_size
        videos.size = SizeDict(height=height, width=width)  # Some models store a size that their tower cannot take.
        most = limits.max_frames or videos.num_frames or _RECOMMENDED_FRAMES
        fps = limits.fps or (None if videos.num_frames or limits.max_frames else videos.fps)
        if limits.max_tokens:
            most = min(most, max(limits.max_tokens // self.stock.image_seq_length, 1))
        # It takes either a rate or a number. Its do_sample_frames stays as it is, since vLLM passes sampled frames.
        has_rate = fps and not (limits.max_frames or limits.fps)
        videos.fps, videos.num_frames = (fps, None) if has_rate else (None, most)
        return fps, most

    def sampling_arguments(self, count: int, rate: float) -> dict[str, Any]:
        if self.format_2 and self.fps:
            return {"fps": self.fps}
        wanted = max(int(count / rate * self.fps), 1) if self.fps else count
        return {"num_frames": min(wanted, self.sampling.max_frames, count)}

    def _frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        videos = self.stock.video_processor
        return TorchResize(((videos.size.height, videos.size.width),), int(videos.resample))

    def _tokens_per_group(self, height: int, width: int) -> int:
        return self.stock.image_seq_length

    def _image_shape(self, height: int, width: int) -> tuple[int, int, int]:
        images = self.stock.image_processor
        tiles = images.get_number_of_image_patches(height, width, {"crop_to_patches": True})
        return tiles, images.size.height, images.size.width

    def _image(self, pixels: np.ndarray, most_tokens: int) -> VisualInput:
        images, most = self.stock.image_processor, max(most_tokens // self.stock.image_seq_length, 1)
        limits = {}
        if self._image_shape(*pixels.shape[:2])[0] > most:  # One of the tiles shows the whole image.
            limits = {"min_patches": 1, "max_patches": max(most - 1, 1)}
        tiles = as_frames(process_image(images, pixels, crop_to_patches=True, **limits)["pixel_values"])
        return VisualInput("image", tiles, np.zeros(len(tiles)), 0)

    def _stock_inputs(self, visual: VisualInput) -> dict[str, Any]:
        return {"num_patches": [len(visual.pixels)], "pixel_values_videos": blank_frames(len(visual.pixels))[None]}


class InternVl(TransformersFamily):
    """InternVL 2.5, 3 and 3.5."""

    title = "InternVL"
    tower_name, connector_names = "vision_tower", ("multi_modal_projector",)
    processor_class = InternVlProcessor

    @classmethod
    def describe_pretrained(cls, weights: WeightsRef, config: Mapping[str, Any]) -> Manifest:
        layer, strategy = (
            config.get("vision_feature_layer", -1),
            config.get("vision_feature_select_strategy", "default"),
        )
        if (layer, strategy) != (-1, "default"):
            raise VidllmError(f"{weights.name} takes other features than the last layer's patches, which vidllm lacks.")
        return super().describe_pretrained(weights, config)

    def new_connector(self) -> Connector:
        return InternVlConnector(self.config, self.dims)

    def _placeholders(self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> Placeholders:
        return Placeholders(self.stock_processor.video_token, self.stock_processor.image_token)

    def _describe_tower(self) -> tuple[Resize, int, int]:
        vision = self.config.vision_config
        return Resize(*vision.image_size), (vision.image_size[0] // vision.patch_size[0]) ** 2, vision.hidden_size

    def _new_tower(self, vision_config: PreTrainedConfig) -> ReleasedTower:
        model = transformers.InternVLVisionModel(vision_config)
        tower = InternVlTower(self.tower_name, model, self.preprocessing, self.dims)
        tower.blocks = list(model.encoder.layer)
        return tower
