"""SmolVLM2: square frames with their times in the prompt, and images in tiles."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import is_torchvision_greater_or_equal

from vidllm.artifacts.manifest import ModelSpec
from vidllm.config import SamplingConfig
from vidllm.data.processing.chat_template import Placeholders
from vidllm.data.processing.pretrained import PretrainedFormat, process_image
from vidllm.families.pretrained import PretrainedFamily, PretrainedTower
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.types import FrameGroup, FramePlan, ImageTiles, Resize, TorchResize, VisualTokenLayout
from vidllm.vision.fused import embed_patches

_RECOMMENDED_FPS = 1
_RECOMMENDED_FRAMES = 64


class SmolVlmTower(PretrainedTower):
    """SmolVLM's SigLIP, with its last norm."""

    vision_model: PreTrainedModel

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        rows, columns = (size // self.vision_model.patch_size for size in pixels.shape[2:])
        no_padding = pixels.new_ones(len(pixels), rows, columns, dtype=torch.bool)
        hidden = self.vision_model.embeddings(pixels, no_padding).contiguous()
        for block in self.blocks:
            hidden = block(hidden, None)
        return self.vision_model.post_layernorm(hidden)


class SmolVlmConnector(Connector):
    """A pixel shuffle and one linear layer."""

    def __init__(self, config: PreTrainedConfig, dims: ConnectorDims) -> None:
        from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector  # Slow to import.

        super().__init__()
        self.layout = VisualTokenLayout(dims.patches // config.scale_factor**2)
        self.connector = SmolVLMConnector(config)

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        return self.connector(features[:, 0])


class SmolVlmFormat(PretrainedFormat):
    """Frames are squashed to the tower's square. Images are cut into such squares, and also shown whole."""

    states_times = True

    def configure(self, limits: SamplingConfig) -> tuple[float, int]:
        videos = self.hf_videos
        videos.fps = limits.fps or videos.fps or _RECOMMENDED_FPS
        videos.num_frames = limits.max_frames or videos.num_frames or _RECOMMENDED_FRAMES
        if limits.max_tokens:
            videos.num_frames = min(videos.num_frames, max(limits.max_tokens // self.hf_processor.image_seq_len, 1))
        if older := getattr(videos, "video_sampling", None):  # On loading, these win over the two above.
            videos.video_sampling = older | {"fps": videos.fps, "max_frames": videos.num_frames}
        videos.do_sample_frames = True
        return videos.fps, videos.num_frames

    def frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size

        videos = self.hf_videos
        first = get_resize_output_image_size(torch.empty(0, height, width), videos.size["longest_edge"])
        edge = videos.max_image_size["longest_edge"]
        resample = int(videos.resample)
        if resample == Image.Resampling.LANCZOS and not is_torchvision_greater_or_equal("0.27"):
            resample = Image.Resampling.BICUBIC.value  # As transformers does.
        return TorchResize((first, (edge, edge)), resample)

    def tokens_per_group(self, height: int, width: int) -> int:
        return self.hf_processor.image_seq_len

    def plan_image(self, whole: FramePlan, most_tokens: int) -> FramePlan:
        edge = self.hf_images.max_image_size["longest_edge"]
        longest = self.hf_images.size["longest_edge"]
        for side in [longest, *range((longest - 1) // edge * edge, 0, -edge)]:  # Ever fewer tiles, down to one.
            rows, columns = self._grid(whole.size, side, edge)
            if 1 + rows * columns <= most_tokens // self.hf_processor.image_seq_len:
                break
        tiles = ImageTiles(rows, columns, *whole.size)
        return replace(whole, times=(0.0,) * (1 + rows * columns), size=(edge, edge), tiles=tiles, tile_limit=side)

    def cut_image(self, pixels: np.ndarray, plan: FramePlan) -> np.ndarray:
        return process_image(self.hf_images, pixels[0], size={"longest_edge": plan.tile_limit})

    def hf_inputs(self, plan: FramePlan) -> dict[str, Any]:
        if plan.tiles:
            return {"rows": [[plan.tiles.rows]], "cols": [[plan.tiles.columns]]}
        return {"pixel_values": np.empty((1, plan.num_frames, 0))}

    def _grid(self, size: tuple[int, int], side: int, edge: int) -> tuple[int, int]:
        """Return the rows and columns of tiles that the processor cuts. Its own method for counting them differs."""
        from transformers.models.smolvlm.image_processing_smolvlm import get_resize_output_image_size

        height, width = get_resize_output_image_size(torch.empty(0, *size), side) if self.hf_images.do_resize else size
        aspect = width / height
        longer = math.ceil(max(height, width) / edge)  # It fills whole tiles, and the shorter side follows.
        shorter = math.ceil(int(longer * edge / aspect if width >= height else longer * edge * aspect) / edge)
        if longer == 1 or not self.hf_images.do_image_splitting:
            return 0, 0
        return (shorter, longer) if width >= height else (longer, shorter)


class SmolVlm(PretrainedFamily):
    """SmolVLM2."""

    model_type = "smolvlm"
    title = "SmolVLM2"
    tower_name = "vision_model"
    decoder_name = "text_model"
    connector_names = ("connector",)
    format_class = SmolVlmFormat

    def new_connector(self) -> Connector:
        return SmolVlmConnector(self.config, self.dims)

    def _placeholders(self, spec: ModelSpec) -> Placeholders:
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        # The released template drops videos, so the processor swaps this one in.
        swapped = None if spec.chat_template else DEFAULT_CHAT_TEMPLATE
        return super()._placeholders(spec)._replace(video_template=swapped)

    def _describe_tower(self) -> tuple[Resize, int, int]:
        vision = self.config.vision_config
        edge = self.hf_processor.video_processor.max_image_size["longest_edge"]
        return Resize(edge, edge), (edge // vision.patch_size) ** 2, vision.hidden_size

    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        model = transformers.SmolVLMVisionTransformer(vision_config)
        convolution = model.embeddings.patch_embedding
        convolution.forward = partial(embed_patches, convolution)
        tower = SmolVlmTower(self.tower_name, model, self.preprocessing, self.dims)
        tower.blocks = list(model.encoder.layers)
        return tower
