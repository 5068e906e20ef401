"""MiniCPM-V 4.6 and 4.7: Qwen3.5's LLM, which sees each picture as an overview and, if it is large, in slices."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.image_utils import SizeDict

from vidllm.compat.transformers import set_attention_implementation
from vidllm.config import SamplingConfig
from vidllm.data.media.planning import MediaInfo
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.media_format import UNLIMITED, WrittenMedium
from vidllm.data.processing.pretrained import PretrainedFormat
from vidllm.errors import VidllmError
from vidllm.families.pretrained import PretrainedFamily, PretrainedTower
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.model.ops.frame_attention import FRAME_ATTENTION
from vidllm.types import FrameGroup, FramePlan, Media, Resize, TorchResize, VisualTokenLayout

_ROUNDING = 1.15
"""By how much a piece's tokens can pass those of a square one, when its sides are rounded."""


class Slicing(NamedTuple):
    """The pieces of a picture, in pixels."""

    overview: tuple[int, int]
    grid: tuple[int, int] = (0, 0)
    """The rows and the columns of slices."""
    slice: tuple[int, int] = (0, 0)

    @classmethod
    def of(cls, hf_processor: Any, size: Sequence[int], limit: int | None) -> "Slicing":
        """Return how transformers' processor cuts a picture of this size, with `limit` as its `max_slice_nums`."""
        scale = hf_processor.scale_resolution, hf_processor.patch_size
        mode = {"downsample_mode": "4x"} if hf_processor.downsample_mode == "4x" else {}
        grid = hf_processor.get_sliced_grid(size, limit or 1, scale[0])
        overview = hf_processor.find_best_resize(size, *scale, allow_upscale=grid is None, **mode)
        if grid is None:
            return cls(overview)
        height, width = hf_processor.get_refine_size(size, grid, *scale, allow_upscale=True, **mode)
        return cls(overview, (grid[0], grid[1]), (height // grid[0], width // grid[1]))

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The size of each piece, in the order of the prompt."""
        return [self.overview] + [self.slice] * math.prod(self.grid)


def token_side(config: PreTrainedConfig) -> int:
    """Return how many patches a token has along each side."""
    return 2 if config.downsample_mode == "4x" else 4


class MiniCpmFormat(PretrainedFormat):
    """Pictures keep their size until the tower, which cuts them. A plan's `tile_limit` is its most slices."""

    labels_videos: ClassVar[bool] = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.picks_frames = self.fps is None  # Its processor knows no rate but one frame a second.
        self.fps = self.fps or 1

    def configure(self, limits: SamplingConfig) -> tuple[float | None, int]:
        videos = self.hf_videos
        videos.stack_frames = 1
        videos.max_num_frames = limits.max_frames or videos.max_num_frames
        if limits.max_tokens:  # It loses its slices before it loses frames.
            side = token_side(self.config) * videos.patch_size
            pieces = max(int(limits.max_tokens / _ROUNDING / (videos.scale_resolution / side) ** 2), 1)
            videos.max_num_frames = min(videos.max_num_frames, pieces)
            videos.max_slice_nums = max(min(videos.max_slice_nums, pieces // videos.max_num_frames - 1), 1)
        return limits.fps, videos.max_num_frames

    def sampling_arguments(self, count: int, rate: float) -> dict[str, Any]:
        return {}

    def sampling_code(self) -> str:
        return "stack_frames=1"

    def plan(self, media: Media, info: MediaInfo, budget: int = UNLIMITED, is_only_image: bool = True) -> FramePlan:
        plan = super().plan(media, info, budget, is_only_image)
        return replace(plan, tile_limit=_most_slices(self.hf_videos)) if plan.kind == "video" else plan

    def frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        return TorchResize(((height, width),), int(self.hf_videos.resample))

    def tokens_per_group(self, height: int, width: int) -> int:
        return sum(self._tokens(Slicing.of(self.hf_videos, (height, width), _most_slices(self.hf_videos))))

    def plan_image(self, whole: FramePlan, most_tokens: int) -> FramePlan:
        limits = range(_most_slices(self.hf_images), 1, -1)
        fitting = (n for n in limits if sum(self._tokens(Slicing.of(self.hf_videos, whole.size, n))) <= most_tokens)
        return replace(whole, tile_limit=next(fitting, 1))

    def noise_video(self) -> tuple[np.ndarray, Any]:
        frames, video = super().noise_video()
        return frames, replace(video, plan=replace(video.plan, tile_limit=_most_slices(self.hf_videos)))

    def hf_inputs(self, plan: FramePlan) -> dict[str, Any]:
        sizes = torch.tensor(self._slicing(plan).sizes * plan.num_frames) // self.hf_videos.patch_size
        return {"target_sizes" + "_videos" * (plan.kind == "video"): sizes}

    def label(self, plan: FramePlan, number: int) -> str:
        marks = self.hf_processor
        is_labelled = self.hf_images.use_image_id and (plan.kind == "image" or self.labels_videos)
        return f"{marks.image_id_start_token}{number}{marks.image_id_end_token}" if is_labelled else ""

    def write(self, plan: FramePlan, index: int, question: str) -> WrittenMedium:
        marks = self.hf_processor
        slicing = self._slicing(plan)
        rows, columns = slicing.grid
        slices = "\n".join([(marks.slice_start_token + SPAN + marks.slice_end_token) * columns] * rows)
        text = marks.image_start_token + SPAN + marks.image_end_token + slices
        lengths = self._tokens(slicing) * plan.num_frames
        groups = [FrameGroup(index, (frame,)) for frame in range(plan.num_frames)]
        return WrittenMedium(text * plan.num_frames, lengths, groups, np.arange(sum(lengths)))

    def _slicing(self, plan: FramePlan) -> Slicing:
        return Slicing.of(self.hf_videos, plan.size, plan.tile_limit)

    def _tokens(self, slicing: Slicing) -> list[int]:
        side = token_side(self.config) * self.hf_videos.patch_size
        return [math.prod(size) // side**2 for size in slicing.sizes]


class MiniCpm47Format(MiniCpmFormat):
    """Its positions have three axes, laid out over each picture's slices."""

    labels_videos = False
    rope_index: Any
    """transformers' function for the positions, which the family provides."""

    def position_ids(self, plans: Sequence[FramePlan], owners: np.ndarray, input_ids: np.ndarray) -> np.ndarray:
        kinds = torch.tensor([*(1 if plan.kind == "image" else 2 for plan in plans), 0])[owners][None]
        sizes: dict[str, list[torch.Tensor]] = {}
        for plan in plans:
            [(key, of_plan)] = self.hf_inputs(plan).items()
            sizes.setdefault(key, []).append(of_plan)
        options = {key: torch.cat(rows) for key, rows in sizes.items()}
        return self.rope_index(torch.tensor(input_ids)[None], kinds, **options)[0][:, 0].numpy()


def _most_slices(hf_processor: Any) -> int:
    return hf_processor.max_slice_nums if hf_processor.slice_mode else 1


class MiniCpmTower(PretrainedTower):
    """The vision model, with the merger inside it. A frame's row has the tokens of all its pieces."""

    vision_tower: PreTrainedModel
    takes_any_size = True
    hf_videos: Any
    merges: bool
    """Whether the inner merger runs."""

    def pieces(self, pixels: torch.Tensor, tile_limit: int | None) -> list[torch.Tensor]:
        frames = (pixels.round() if pixels.is_floating_point() else pixels).byte().permute(0, 3, 1, 2)
        overview, (rows, columns), (height, width) = Slicing.of(self.hf_videos, frames.shape[2:], tile_limit)

        def resized(height: int, width: int) -> torch.Tensor:
            size = SizeDict(height=height, width=width)
            return self.hf_videos.resize(frames, size=size, resample=self.hf_videos.resample).permute(0, 2, 3, 1)

        if not rows:
            return [resized(*overview)]
        slices = resized(rows * height, columns * width).unflatten(2, (columns, width)).unflatten(1, (rows, height))
        return [resized(*overview), slices.transpose(2, 3).flatten(0, 2)]

    def forward(self, pixels: Any) -> torch.Tensor:
        return torch.cat([self._encode(pieces).reshape(len(pixels[0]), -1, self.width) for pieces in pixels], 1)

    def _encode(self, pieces: torch.Tensor) -> torch.Tensor:
        """Map [pieces, 3, height, width] to their features, with the four of each token side by side."""
        patch = self.vision_tower.config.patch_size
        rows, columns = (size // patch for size in pieces.shape[2:])
        strip = pieces.view(-1, 3, rows, patch, columns, patch).permute(1, 3, 0, 2, 4, 5).reshape(1, 3, patch, -1)
        sizes = torch.tensor([[rows, columns]] * len(pieces), dtype=torch.int32)
        states = self.vision_tower(strip, target_sizes=sizes, use_vit_merger=self.merges).last_hidden_state
        return states.view(-1, 2, columns // (4 if self.merges else 2), 2, states.shape[-1]).transpose(1, 2)

    def hidden_elements(self) -> float:
        return self.patches * self.width * (4 if self.merges else 1)

    def frame_flops(self, height: int, width: int) -> float:
        config = self.vision_tower.config
        side = self.hf_videos.scale_resolution
        pieces = 1 if height * width <= side**2 else 1 + min(height * width / side**2, _most_slices(self.hf_videos))
        layers = len(self.blocks)
        before = config.insert_layer_id + 1 if self.merges else layers
        patches = np.repeat([1, 1 / 4], [before, layers - before]) * (side / config.patch_size) ** 2
        return pieces * float((2 * patches * self.block_weights / layers + 4 * patches**2 * config.hidden_size).sum())


class MiniCpmConnector(Connector):
    """The outer merger, which makes one token of four features."""

    def __init__(self, merger: torch.nn.Module, dims: ConnectorDims) -> None:
        super().__init__()
        self.layout = VisualTokenLayout(dims.patches)
        self.merger = merger

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        return self.merger.get_submodule("mlp.0")(features).unflatten(0, (len(groups), -1))


class MiniCpm(PretrainedFamily):
    """MiniCPM-V 4.6."""

    model_type = "minicpmv4_6"
    title = "MiniCPM-V"
    tower_name = "vision_tower"
    connector_names = ("merger",)
    format_class: ClassVar[type[PretrainedFormat]] = MiniCpmFormat
    class_prefix = "MiniCPMV4_6"

    def new_connector(self) -> Connector:
        return MiniCpmConnector(self._modeling(f"{self.class_prefix}Merger")(self.config), self.dims)

    def _describe_tower(self) -> tuple[Resize, int, int]:
        config = self.config
        processors = self.hf_processor.video_processor, self.hf_processor.image_processor
        if config.merger_times != 1 or tuple(config.merge_kernel_size) != (2, 2):
            raise VidllmError(f"This {self.title} has other mergers than the released ones, which vidllm lacks.")
        ways = {(each.downsample_mode, each.scale_resolution, each.patch_size, each.resample) for each in processors}
        if len(ways) > 1 or processors[0].downsample_mode != config.downsample_mode:
            raise VidllmError(
                f"This {self.title}'s config and its processors for images and videos must agree in downsample_mode, "
                "scale_resolution, patch_size and resample. Change them in its folder."
            )
        edge = processors[0].scale_resolution
        tokens = (edge // (token_side(config) * config.vision_config.patch_size)) ** 2
        return Resize(edge, edge), tokens, 4 * config.vision_config.hidden_size

    def _new_tower(self, vision_config: PreTrainedConfig) -> PretrainedTower:
        model = self._modeling(f"{self.class_prefix}VisionModel")(vision_config)
        set_attention_implementation(model, FRAME_ATTENTION)
        tower = MiniCpmTower(self.tower_name, model, self.preprocessing, self.dims)
        tower.blocks = list(model.encoder.layers)
        tower.hf_videos = self.hf_processor.video_processor
        tower.merges = self.config.downsample_mode != "4x"
        return tower


class MiniCpm47(MiniCpm):
    """MiniCPM-V 4.7."""

    model_type = "minicpmv4_7"
    format_class = MiniCpm47Format
    class_prefix = "MiniCPMV4_7"

    def media_format(self, video: SamplingConfig, max_tokens: int | None) -> PretrainedFormat:
        media_format = super().media_format(video, max_tokens)
        assert isinstance(media_format, MiniCpm47Format)
        media_format.rope_index = self._on_meta.get_rope_index
        return media_format
