"""Qwen2-VL and Qwen2.5-VL: frames of any size in pairs, and positions on three axes. Later Qwens build on this."""

import math
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, cached_property, lru_cache, partial
from importlib.util import find_spec
from typing import Any, ClassVar

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers import AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, vision_utils
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from vidllm.artifacts.manifest import ModelSpec
from vidllm.compat import patched
from vidllm.compat.transformers import set_attention_implementation, vision_rotary_function
from vidllm.config import SamplingConfig
from vidllm.data.media.read import read_header
from vidllm.data.media.resizing import TorchResize, resize_with_torch
from vidllm.data.processing.chat_template import Placeholders
from vidllm.data.processing.released import ReleasedProcessor
from vidllm.errors import BadSample
from vidllm.families.released import ReleasedTower, TransformersFamily
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.ops.frame_attention import FRAME_ATTENTION, frame_attention
from vidllm.model.ops.transfer import to_device
from vidllm.types import Example, FrameGroup, Resize, VisualInput, VisualTokenLayout
from vidllm.vision.fused_qwen import fused_block
from vidllm.vision.tower import Preprocessing

_RECOMMENDED_FPS = 2
_HIGHEST_SERVED_FPS = 30
_COORDINATES = re.compile(r"bbox_2d|point_2d|<\|box_start\|>|<points? ")
_USUAL_SIDE = 16
"""In tokens. It only sets the scale for `video.chunk_frames` and for estimates."""
# In a sample that is too long, frames shrink to the first number of tokens before any is left out, and then the second.
_FEWEST_TOKENS, _LAST_RESORT_TOKENS = 64, 4


class QwenTower(ReleasedTower):
    """Qwen's vision model without its mergers. A feature is the four patches of one token, side by side."""

    visual: PreTrainedModel
    takes_any_size = True

    def __init__(self, model: PreTrainedModel, preprocessing: Preprocessing, dims: ConnectorDims) -> None:
        super().__init__("visual", model, preprocessing, dims)
        config, self._is_compiled = model.config, False
        self.blocks, self.frames_per_feature = list(model.blocks), config.temporal_patch_size
        self._hidden, self._merged = model.patch_embed.embed_dim, config.spatial_merge_size**2
        # Qwen2.5-VL undoes its windows' order after the merger, so the stand-in must give one row for each token.
        model.merger = _SideBySide(self._merged)
        for index in range(len(getattr(model, "deepstack_merger_list", ()))):
            model.deepstack_merger_list[index] = _SideBySide(self._merged)
        model.patch_embed.forward = partial(_embed_patches, model.patch_embed.proj)
        set_attention_implementation(model, FRAME_ATTENTION)
        self._geometry = lru_cache(maxsize=32)(partial(_geometry, model))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map [frames, 3, height, width] to [frames / 2, tokens, width], with DeepStack's features after the last."""
        patch, merge = self.visual.config.patch_size, self.visual.config.spatial_merge_size
        pairs, (rows, columns) = len(pixels) // self.frames_per_feature, (size // patch for size in pixels.shape[2:])
        cut = pixels.view(pairs, -1, 3, rows // merge, merge, patch, columns // merge, merge, patch)
        patches = cut.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(pairs * rows * columns, -1)
        with self._kernels(pixels.device):
            output = self.visual(patches, **self._geometry(pairs, rows, columns, pixels.device))
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], -1).unflatten(0, (pairs, -1))

    def compile_kernels(self) -> None:
        """Fuse the blocks if they are frozen. Otherwise compile the rotary embedding, once for all sizes."""
        self._is_compiled = True

    def _kernels(self, device: torch.device) -> ExitStack:
        stack = ExitStack()
        if self._is_compiled and device.type == "cuda" and self._is_frozen and find_spec("liger_kernel"):
            for block in self.blocks:
                stack.enter_context(patched(block, "forward", partial(fused_block, block, frame_attention)))
        elif self._is_compiled:
            stack.enter_context(vision_rotary_function(self.visual, _compiled))
        return stack

    @property
    def _is_frozen(self) -> bool:
        has_adapters = any(isinstance(module, BaseTunerLayer) for module in self.blocks[0].modules())
        return not has_adapters and not any(weight.requires_grad for weight in self.parameters())

    def hidden_elements(self) -> float:
        return self.patches * self._merged * self._hidden / self.frames_per_feature

    def frame_flops(self, height: int, width: int) -> float:
        config, layers = self.visual.config, len(self.blocks)
        patches = height * width / config.patch_size**2
        full = len(getattr(config, "fullatt_block_indexes", self.blocks))
        window = min((getattr(config, "window_size", 0) / config.patch_size) ** 2, patches)
        attention = 4 * self._hidden * (full * patches + (layers - full) * window)
        return patches * (2 * self.block_weights + attention) / self.frames_per_feature


class _SideBySide(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return patches.reshape(-1, self.count * patches.shape[-1])


def _embed_patches(convolution: nn.Conv3d, patches: torch.Tensor) -> torch.Tensor:
    """The patches do not overlap, so their convolution is a matrix product. As a Conv3d it is very slow in bf16."""
    embedded = patches @ convolution.weight.flatten(1).T
    return embedded if convolution.bias is None else embedded + convolution.bias


def _geometry(model: PreTrainedModel, pairs: int, rows: int, columns: int, device: torch.device) -> dict[str, Any]:
    """Return the vision model's arguments for a chunk. Its own way to find them makes the host wait for the GPU."""
    config, grid = model.config, torch.tensor([[pairs, rows, columns]])
    merge = config.spatial_merge_size
    tensors = {"position_ids": vision_utils.get_vision_position_ids(grid, merge)}
    tensors["cu_seqlens"], others = vision_utils.get_vision_cu_seqlens(grid), {"max_seqlen": rows * columns}
    if hasattr(model, "pos_embed"):
        tensors["interp_indices"], tensors["interp_weights"] = (
            vision_utils.get_vision_interpolation_indices_and_weights(
                grid, model.num_grid_per_side, model.interpolation_mode, model.interpolation_align_corners, merge
            )
        )
    if hasattr(model, "window_size"):
        tensors["window_index"], tensors["cu_window_seqlens"] = vision_utils.get_vision_window_index(
            grid, merge, model.window_size, model.patch_size
        )
        others["max_window_seqlen"] = int(tensors["cu_window_seqlens"].diff().max())
    return {name: to_device(tensor.numpy(), device) for name, tensor in tensors.items()} | others | {"grid_thw": grid}


@cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=True)


class Mergers(Connector):
    """Qwen's merger, and DeepStack's if it has any. Their outputs stand side by side."""

    def __init__(self, merger: nn.Module, deepstack: Sequence[nn.Module], hidden: int, dims: ConnectorDims) -> None:
        super().__init__()
        self.layout, self._hidden = VisualTokenLayout(dims.patches), hidden
        self.merger, self.deepstack_merger_list = merger, nn.ModuleList(deepstack)

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        mergers = [self.merger, *self.deepstack_merger_list]
        inputs = (own.reshape(-1, self._hidden) for own in features.chunk(len(mergers), dim=-1))
        tokens = torch.cat([merger(own) for merger, own in zip(mergers, inputs, strict=True)], dim=-1)
        return tokens.unflatten(0, (len(groups), -1))


class Qwen2VlProcessor(ReleasedProcessor):
    """Each video and image keeps about its own size, within the processor's limits."""

    frames_per_group = frames_per_feature = 2

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        with torch.device("meta"):
            self._rope_index = AutoModel.from_config(self.config).get_rope_index

    @cached_property
    def _token_side(self) -> int:
        """In pixels."""
        return self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size

    def _configure(self, videos: Any, limits: SamplingConfig) -> tuple[float, int]:
        # By itself the processor takes every frame. The defaults here are those of Qwen's own qwen-vl-utils.
        # Its do_sample_frames stays as it is: vLLM and SGLang rely on that, and pass frames that they have sampled.
        videos.fps = limits.fps or videos.fps or _RECOMMENDED_FPS
        videos.max_frames = limits.max_frames or videos.max_frames
        videos.num_frames = None
        if not self.format_2:
            most_pairs = (limits.max_tokens or sys.maxsize) // _LAST_RESORT_TOKENS
            videos.max_frames = max(min(videos.max_frames, 2 * most_pairs), 2)
        if limits.num_frames and not self.format_2:  # vLLM takes no rate above 30.
            videos.fps, videos.min_frames = _HIGHEST_SERVED_FPS, videos.max_frames
        elif limits.fps:  # An earlier stage's num_frames may have raised it.
            videos.min_frames = min(videos.min_frames, type(videos).min_frames)
        videos.min_frames = min(videos.min_frames, videos.max_frames)
        if limits.max_tokens:
            self._limit_tokens(videos, limits.max_tokens)
        return videos.fps, videos.max_frames

    def _limit_tokens(self, videos: Any, tokens: int) -> None:
        videos.cap_pixels_per_frame, videos.max_video_tokens = True, math.floor(tokens / 0.9)  # It fills 90% of that.
        if not self.format_2:  # No frame goes below 105% of the least size, whatever the limit.
            least = int(tokens // self._groups(videos.max_frames) * self._token_side**2 / 1.05)
            size = dict(videos.size)
            videos.size = SizeDict(**size | {"shortest_edge": max(min(size["shortest_edge"], least), 1)})

    def _frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        videos, side = self.stock.video_processor, self._token_side
        no_videos = torch.empty(0, max(frames, self.frames_per_group), 3, height, width, dtype=torch.uint8)
        options = {"temporal_factor": self.frames_per_group, "cap_pixels_per_frame": videos.cap_pixels_per_frame}
        size = videos.resize(no_videos, SizeDict(**dict(videos.size)), videos.resample, side, **options).shape[-2:]
        most_tokens = max(most_tokens, _FEWEST_TOKENS if frames > self.frames_per_group else _LAST_RESORT_TOKENS)
        return TorchResize((self._within(height, width, tuple(size), most_tokens),), int(videos.resample))

    def _within(self, height: int, width: int, size: Any, most_tokens: int) -> tuple[int, int]:
        if self._tokens_per_group(*size) <= most_tokens:
            return size
        pixels = most_tokens * self._token_side**2
        scale = math.sqrt(pixels / (height * width))
        rows, columns = (max(int(own * scale / self._token_side), 1) for own in (height, width))
        return rows * self._token_side, columns * self._token_side

    def _tokens_per_group(self, height: int, width: int) -> int:
        return height * width // self._token_side**2

    def _image_shape(self, height: int, width: int) -> tuple[int, int, int]:
        limits = self.stock.image_processor.size
        height, width = smart_resize(height, width, self._token_side, limits["shortest_edge"], limits["longest_edge"])
        return 1, height, width

    def _image(self, pixels: np.ndarray, most_tokens: int) -> VisualInput:
        height, width = pixels.shape[:2]
        size = self._within(height, width, self._image_shape(height, width)[1:], max(most_tokens, _LAST_RESORT_TOKENS))
        resize = TorchResize((size,), int(self.stock.image_processor.resample))
        return VisualInput("image", resize_with_torch(pixels, resize)[None], np.zeros(1), 0)

    def _stock_inputs(self, visual: VisualInput) -> dict[str, Any]:
        patch, (frames, height, width) = self.config.vision_config.patch_size, visual.pixels.shape[:3]
        return {f"{visual.kind}_grid_thw": torch.tensor([[self._groups(frames), height // patch, width // patch]])}

    def _position_ids(self, inputs: Sequence[VisualInput], owners: np.ndarray) -> np.ndarray:
        """Return [3, tokens], for time, height and width. Given flat positions, Qwen would train wrongly."""
        kinds = torch.tensor([*(1 if visual.kind == "image" else 2 for visual in inputs), 0])[owners][None]
        grids: dict[str, list[torch.Tensor]] = {}
        for visual in inputs:
            [(key, grid)] = self._stock_inputs(visual).items()
            grids.setdefault(key, []).append(grid)
        seconds = [self.frames_per_group * v.clip_seconds / len(v.times) for v in inputs if v.kind == "video"]
        options = {key: torch.cat(own) for key, own in grids.items()} | {"second_per_grid_ts": torch.tensor(seconds)}
        return self._rope_index(kinds, mm_token_type_ids=kinds, **options)[0][:, 0].numpy()


class Qwen25VlProcessor(Qwen2VlProcessor):
    """Its boxes and points are in pixels of the resized frames, where the other Qwens' are in thousandths."""

    def _check_coordinates(self, example: Example) -> None:
        if not any(_COORDINATES.search(message.content) for message in example.sample.messages):
            return
        for media, visual in zip(example.sample.media, example.visual_inputs, strict=True):
            shown = visual.pixels.shape[1:3]
            stored = read_header(media, self.sampling.fps, with_size=True).size
            # Sizes are rounded to whole tokens, and a header's size is that before any rotation.
            change = max(abs(a - b) for a, b in zip(sorted(shown), sorted(stored or shown), strict=True))
            if example.is_shrunk or change >= self._token_side:
                raise BadSample(
                    f"it has boxes or points, which Qwen2.5-VL counts in pixels, but {media.files[0]} is resized to "
                    f"{shown[1]}x{shown[0]}. Raise video.max_tokens and data.max_sample_tokens, or give the file and "
                    "its coordinates that size."
                )


class Qwen2Vl(TransformersFamily):
    """Qwen2-VL."""

    title = "Qwen2-VL"
    tower_name, connector_parent, connector_names = "visual", "visual.", ("merger", "deepstack_merger_list")
    processor_class: ClassVar[type[ReleasedProcessor]] = Qwen2VlProcessor
    frames_per_feature = 2
    vision_class_name, merger_class_name = "Qwen2VisionTransformerPretrainedModel", "PatchMerger"

    def new_connector(self) -> Connector:
        merge = self.config.vision_config.spatial_merge_size
        merger = self._modeling(self.merger_class_name)(self.dims.llm_dim, self._tower_width, merge)
        return Mergers(merger, [], self._tower_width, self.dims)

    @property
    def _tower_width(self) -> int:
        return getattr(self.config.vision_config, "embed_dim", self.config.vision_config.hidden_size)

    def _modeling(self, name: str) -> Any:
        """Return one of transformers' classes for this model."""
        return getattr(sys.modules[self.model_class.__module__], name)

    def _placeholders(self, spec: ModelSpec, tokenizer: PreTrainedTokenizerBase) -> Placeholders:
        return Placeholders(self.stock_processor.video_token, self.stock_processor.image_token)

    def _describe_tower(self) -> tuple[Resize, int, int]:
        merge = self.config.vision_config.spatial_merge_size
        edge = _USUAL_SIDE * merge * self.config.vision_config.patch_size
        return Resize(edge, edge), _USUAL_SIDE**2, (1 + self.deepstack_layers) * merge**2 * self._tower_width

    def _new_tower(self, vision_config: PreTrainedConfig) -> ReleasedTower:
        return QwenTower(self._modeling(self.vision_class_name)(vision_config), self.preprocessing, self.dims)


class Qwen25Vl(Qwen2Vl):
    """Qwen2.5-VL: its tower attends within windows, and its positions in time follow the video's seconds."""

    title = "Qwen2.5-VL"
    processor_class = Qwen25VlProcessor
    vision_class_name, merger_class_name = "Qwen2_5_VisionTransformerPretrainedModel", "Qwen2_5_VLPatchMerger"
