"""SmolVLM2: square frames with their times in the prompt, and images in tiles."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import is_torchvision_greater_or_equal

from vidllm.artifacts.manifest import ModelSpec
from vidllm.config import SamplingConfig
from vidllm.data.media.read import blank_frames
from vidllm.data.media.resizing import TorchResize
from vidllm.data.processing.chat_template import Placeholders
from vidllm.data.processing.released import ReleasedProcessor
from vidllm.data.processing.stock_pixels import as_frames, process_image
from vidllm.families.released import ReleasedTower, TransformersFamily
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.types import FrameGroup, ImageTiles, Resize, VisualInput, VisualTokenLayout

_RECOMMENDED_FPS, _RECOMMENDED_FRAMES = 1, 64


class SmolVlmTower(ReleasedTower):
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
        self.layout, self.connector = (
            VisualTokenLayout(dims.patches // config.scale_factor**2),
            SmolVLMConnector(config),
        )

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        return self.connector(features[:, 0])


class SmolVlmProcessor(ReleasedProcessor):
    """Frames are squashed to the tower's square. Images are cut into such squares, and also shown whole."""

    states_times = True

    def _configure(self, videos: Any, limits: SamplingConfig) -> tuple[float, int]:
        videos.fps = limits.fps or videos.fps or _RECOMMENDED_FPS
        videos.num_frames = limits.max_frames or videos.num_frames or _RECOMMENDED_FRAMES
        if limits.max_tokens:
            videos.num_frames = min(videos.num_frames, max(limits.max_tokens // self.stock.image_seq_len, 1))
        if older := getattr(videos, "video_sampling", None):  # On loading, these win over the two above.
            videos.video_sampling = older | {"fps": videos.fps, "max_frames": videos.num_frames}
        videos.do_sample_frames = True
        return videos.fps, videos.num_frames

    def _frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size

        videos = self.stock.video_processor
        first = get_resize_output_image_size(torch.empty(0, height, width), videos.size["longest_edge"])
        edge, resample = videos.max_image_size["longest_edge"], int(videos.resample)
        if resample == Image.Resampling.LANCZOS and not is_torchvision_greater_or_equal("0.27"):
            resample = Image.Resampling.BICUBIC.value  # As transformers does.
        return TorchResize((first, (edge, edge)), resample)

    def _tokens_per_group(self, height: int, width: int) -> int:
        return self.stock.image_seq_len

    def _image_shape(self, height: int, width: int) -> tuple[int, int, int]:
        images = self.stock.image_processor
        edge = images.max_image_size["longest_edge"]
        return max(images.get_number_of_image_patches(height, width, {})[0], 1), edge, edge

    def _image(self, pixels: np.ndarray, most_tokens: int) -> VisualInput:
        images = self.stock.image_processor
        edge, most = images.max_image_size["longest_edge"], most_tokens // self.stock.image_seq_len
        longest = images.size["longest_edge"]
        for side in [longest, *range((longest - 1) // edge * edge, 0, -edge)]:  # Ever fewer tiles, down to one.
            made = process_image(images, pixels, size={"longest_edge": side}, return_row_col_info=True)
            if len(tiles := as_frames(made["pixel_values"])) <= most:
                break
        grid = ImageTiles(int(made["rows"][0][0]), int(made["cols"][0][0]), *pixels.shape[:2])
        return VisualInput("image", tiles, np.zeros(len(tiles)), 0, tiles=grid)

    def _stock_inputs(self, visual: VisualInput) -> dict[str, Any]:
        if visual.tiles:
            return {"rows": [[visual.tiles.rows]], "cols": [[visual.tiles.columns]]}
        return {"pixel_values": blank_frames(len(visual.pixels))[None]}


class SmolVlm(TransformersFamily):
    """SmolVLM2."""

    title = "SmolVLM2"
    tower_name, decoder_name, connector_names = "vision_model", "text_model", ("connector",)
    processor_class = SmolVlmProcessor

    def new_connector(self) -> Connector:
        return SmolVlmConnector(self.config, self.dims)

    def _placeholders(self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> Placeholders:
        from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE

        # The released template drops videos, so the processor swaps this one in.
        swapped = None if spec.chat_template else DEFAULT_CHAT_TEMPLATE
        return Placeholders(self.stock_processor.video_token, self.stock_processor.image_token, video_template=swapped)

    def _describe_tower(self) -> tuple[Resize, int, int]:
        vision, edge = self.config.vision_config, self.stock_processor.video_processor.max_image_size["longest_edge"]
        return Resize(edge, edge), (edge // vision.patch_size) ** 2, vision.hidden_size

    def _new_tower(self, vision_config: PreTrainedConfig) -> ReleasedTower:
        model = transformers.SmolVLMVisionTransformer(vision_config)
        tower = SmolVlmTower(self.tower_name, model, self.preprocessing, self.dims)
        tower.blocks = list(model.encoder.layers)
        return tower
