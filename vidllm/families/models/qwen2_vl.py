"""Qwen2-VL and Qwen2.5-VL: frames of any size in pairs, and positions on three axes. Later Qwens build on this."""

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from transformers import PreTrainedConfig
from transformers.image_utils import SizeDict
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from vidllm.config import SamplingConfig
from vidllm.data.media.planning import Probe
from vidllm.data.media.resizing import resize_with_torch
from vidllm.data.processing.pretrained import PretrainedFormat
from vidllm.errors import BadSample
from vidllm.families.pretrained import PretrainedFamily, PretrainedTower
from vidllm.families.qwen_vision import Mergers, QwenTower
from vidllm.model.connectors.base import Connector
from vidllm.types import Example, FramePlan, Resize, TorchResize

_RECOMMENDED_FPS = 2
_HIGHEST_SERVED_FPS = 30
_COORDINATES = re.compile(r"bbox_2d|point_2d|<\|box_start\|>|<points? ")
_USUAL_SIDE = 16
"""In tokens. It only sets the scale for `video.chunk_frames` and for estimates."""
# In a sample that is too long, frames shrink to the first number of tokens before any is left out, and then the second.
_FEWEST_TOKENS = 64
LAST_RESORT_TOKENS = 4


class Qwen2VlFormat(PretrainedFormat):
    """Each video and image keeps about its own size, within the processor's limits."""

    frames_per_group = frames_per_feature = 2

    rope_index: Callable[..., Any]
    """transformers' function for the positions, which the family provides."""

    @cached_property
    def _token_side(self) -> int:
        """In pixels."""
        return self.config.vision_config.patch_size * self.config.vision_config.spatial_merge_size

    def configure(self, limits: SamplingConfig) -> tuple[float, int]:
        videos = self.hf_videos
        # By itself the processor takes every frame. The defaults here are those of Qwen's own qwen-vl-utils.
        # Its do_sample_frames stays as it is: vLLM and SGLang rely on that, and pass frames that they have sampled.
        videos.fps = limits.fps or videos.fps or _RECOMMENDED_FPS
        videos.max_frames = limits.max_frames or videos.max_frames
        videos.num_frames = None
        if not self.format_2:
            most_pairs = (limits.max_tokens or sys.maxsize) // LAST_RESORT_TOKENS
            videos.max_frames = max(min(videos.max_frames, 2 * most_pairs), 2)
        if limits.num_frames and not self.format_2:  # vLLM takes no rate above 30.
            videos.fps = _HIGHEST_SERVED_FPS
            videos.min_frames = videos.max_frames
        elif limits.fps:  # An earlier stage's num_frames may have raised it.
            videos.min_frames = min(videos.min_frames, type(videos).min_frames)
        videos.min_frames = min(videos.min_frames, videos.max_frames)
        if limits.max_tokens:
            self._limit_tokens(videos, limits.max_tokens)
        return videos.fps, videos.max_frames

    def _limit_tokens(self, videos: Any, tokens: int) -> None:
        videos.cap_pixels_per_frame = True
        videos.max_video_tokens = math.floor(tokens / 0.9)  # It fills 90% of that.
        if not self.format_2:  # No frame goes below 105% of the least size, whatever the limit.
            least = int(tokens // self.count_groups(videos.max_frames) * self._token_side**2 / 1.05)
            size = dict(videos.size)
            videos.size = SizeDict(**size | {"shortest_edge": max(min(size["shortest_edge"], least), 1)})

    def frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        videos = self.hf_videos
        side = self._token_side
        no_videos = torch.empty(0, max(frames, self.frames_per_group), 3, height, width, dtype=torch.uint8)
        is_capped = getattr(videos, "cap_pixels_per_frame", False)
        options = {"temporal_factor": self.frames_per_group, "cap_pixels_per_frame": is_capped}
        size = videos.resize(no_videos, SizeDict(**dict(videos.size)), videos.resample, side, **options).shape[-2:]
        most_tokens = max(most_tokens, _FEWEST_TOKENS if frames > self.frames_per_group else LAST_RESORT_TOKENS)
        return TorchResize((self._within(height, width, tuple(size), most_tokens),), int(videos.resample))

    def _within(self, height: int, width: int, size: Any, most_tokens: int) -> tuple[int, int]:
        if self.tokens_per_group(*size) <= most_tokens:
            return size
        pixels = most_tokens * self._token_side**2
        scale = math.sqrt(pixels / (height * width))
        rows, columns = (max(int(side * scale / self._token_side), 1) for side in (height, width))
        return rows * self._token_side, columns * self._token_side

    def tokens_per_group(self, height: int, width: int) -> int:
        return height * width // self._token_side**2

    def plan_image(self, whole: FramePlan, most_tokens: int) -> FramePlan:
        limits = self.hf_images.size
        size = smart_resize(*whole.size, self._token_side, limits["shortest_edge"], limits["longest_edge"])
        return replace(whole, size=self._within(*whole.size, size, max(most_tokens, LAST_RESORT_TOKENS)))

    def cut_image(self, pixels: np.ndarray, plan: FramePlan) -> np.ndarray:
        return resize_with_torch(pixels[0], TorchResize((plan.size,), int(self.hf_images.resample)))[None]

    def hf_inputs(self, plan: FramePlan) -> dict[str, Any]:
        rows, columns = (side // self.config.vision_config.patch_size for side in plan.size)
        return {f"{plan.kind}_grid_thw": torch.tensor([[self.count_groups(plan.num_frames), rows, columns]])}

    def position_ids(self, plans: Sequence[FramePlan], owners: np.ndarray, input_ids: np.ndarray) -> np.ndarray:
        """Return [3, tokens], for time, height and width. Given flat positions, Qwen would train wrongly."""
        kinds = torch.tensor([*(1 if plan.kind == "image" else 2 for plan in plans), 0])[owners][None]
        grids: dict[str, list[torch.Tensor]] = {}
        for plan in plans:
            [(key, grid)] = self.hf_inputs(plan).items()
            grids.setdefault(key, []).append(grid)
        options = {key: torch.cat(rows) for key, rows in grids.items()}
        seconds = [self.frames_per_group * plan.clip_seconds / plan.num_frames for plan in plans if plan.duration]
        options["second_per_grid_ts"] = torch.tensor(seconds)
        return self.rope_index(kinds, mm_token_type_ids=kinds, **options)[0][:, 0].numpy()

    def server_options(self, has_own_processor: bool) -> dict[str, dict[str, Any]]:
        videos = self.hf_videos
        frames = {"fps": min(videos.fps, _HIGHEST_SERVED_FPS)}
        frames |= {"min_frames": videos.min_frames, "max_frames": videos.max_frames}
        vllm: dict[str, Any] = {"--media-io-kwargs": {"video": frames}}
        if not has_own_processor:
            capped = {"cap_pixels_per_frame": True, "max_video_tokens": videos.max_video_tokens}
            sizes = {"size": dict(videos.size)} | (capped if videos.cap_pixels_per_frame else {})
            vllm["--mm-processor-kwargs"] = {"videos_kwargs": sizes}
        count = {"nframes": videos.max_frames} if self.sampling.is_fixed else frames
        # SGLang resizes before the processor does, so its own limits must not bind.
        pixels = {"min_pixels": 1, "max_pixels": 2**26, "total_pixels": 2**40}
        return {"vLLM": vllm, "SGLang": {"--mm-process-config": {"video": count | pixels}}}


class Qwen25VlFormat(Qwen2VlFormat):
    """Its boxes and points are in pixels of the resized frames, where the other Qwens' are in thousandths."""

    def check_example(self, example: Example, probe: Probe) -> None:
        if not any(_COORDINATES.search(message.content) for message in example.sample.messages):
            return
        for media, visual in zip(example.media, example.visual_inputs, strict=True):
            if visual.plan.sound:
                continue
            shown = visual.plan.size
            # Sizes are rounded to whole tokens.
            change = max(abs(ours - stored) for ours, stored in zip(shown, probe(media).size[:2], strict=True))
            if example.is_shrunk or change >= self._token_side:
                raise BadSample(
                    f"it has boxes or points, which Qwen2.5-VL counts in pixels, but {media.files[0]} is resized to "
                    f"{shown[1]}x{shown[0]}. Raise video.max_tokens and data.max_sample_tokens, or give the file and "
                    "its coordinates that size."
                )


class Qwen2Vl(PretrainedFamily):
    """Qwen2-VL."""

    model_type = "qwen2_vl"
    title = "Qwen2-VL"
    llm_like: ClassVar[str | None] = "qwen2"  # The three axes are mixed into the cosines before the first layer.
    tower_name = "visual"
    connector_parent = "visual."
    connector_names: ClassVar[tuple[str, ...]] = ("merger", "deepstack_merger_list")
    format_class: ClassVar[type[PretrainedFormat]] = Qwen2VlFormat
    vision_class_name = "Qwen2VisionTransformerPretrainedModel"
    merger_class_name = "PatchMerger"

    def new_connector(self) -> Connector:
        merge = self.config.vision_config.spatial_merge_size
        merger = self._modeling(self.merger_class_name)(self.dims.llm_dim, self._tower_width, merge)
        return Mergers(merger, [], self._tower_width, self.dims)

    def media_format(self, video: SamplingConfig, max_tokens: int | None) -> PretrainedFormat:
        media_format = super().media_format(video, max_tokens)
        assert isinstance(media_format, Qwen2VlFormat)
        media_format.rope_index = self._on_meta.get_rope_index
        return media_format

    @property
    def _tower_width(self) -> int:
        return getattr(self.config.vision_config, "embed_dim", self.config.vision_config.hidden_size)

    def _describe_tower(self) -> tuple[Resize, int, int]:
        merge = self.config.vision_config.spatial_merge_size
        edge = _USUAL_SIDE * merge * self.config.vision_config.patch_size
        return Resize(edge, edge), _USUAL_SIDE**2, (1 + self.llm_traits.extra_inputs) * merge**2 * self._tower_width

    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        return QwenTower(self._modeling(self.vision_class_name)(vision_config), self.preprocessing, self.dims)


class Qwen25Vl(Qwen2Vl):
    """Qwen2.5-VL: its tower attends within windows, and its positions in time follow the video's seconds."""

    model_type = "qwen2_5_vl"
    title = "Qwen2.5-VL"
    format_class = Qwen25VlFormat
    vision_class_name = "Qwen2_5_VisionTransformerPretrainedModel"
    merger_class_name = "Qwen2_5_VLPatchMerger"
