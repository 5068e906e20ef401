"""AnyRes: LLaVA-OneVision's way to cut an image into tiles, at the tower's full resolution."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.image_processing_utils import select_best_resolution

from vidllm.artifacts.manifest import AnyRes
from vidllm.data.media import frame_archive
from vidllm.data.media.planning import MediaInfo
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.composed import ComposedFormat
from vidllm.data.processing.media_format import UNLIMITED, Drafting, WrittenMedium
from vidllm.data.processing.pretrained import as_frames
from vidllm.model.connectors.mlp import join_tiles
from vidllm.types import Example, FrameGroup, FramePlan, ImageTiles, Media
from vidllm.vision.tower import Preprocessing
from vidllm.vision.transformers_tower import processor_settings


def stored_anyres(config: Mapping[str, Any]) -> AnyRes:
    """Return the settings in a LlavaOnevision model's config.json, or for any other model the published ones."""
    if not (pinpoints := config.get("image_grid_pinpoints")):
        return AnyRes()
    edge = config["vision_config"].get("image_size", 224)
    kept = config.get("vision_aspect_ratio", "anyres_max_9")
    grids = [(height // edge, width // edge) for height, width in pinpoints]
    return AnyRes(grids=grids, most_kept=int(kept.removeprefix("anyres_max_")))


def image_processor(preprocessing: Preprocessing, anyres: AnyRes) -> Any:
    """Return transformers' image processor for a tower."""
    settings = processor_settings(preprocessing)
    edge = preprocessing.resize.height
    return transformers.LlavaOnevisionImageProcessor(
        **settings | {"size": settings["crop_size"], "do_center_crop": False},
        image_grid_pinpoints=[[edge * rows, edge * columns] for rows, columns in anyres.grids],
    )


class AnyResFormat(ComposedFormat):
    """Cuts a conversation's only image into tiles. Several images are each padded to a square, as in transformers."""

    needs_size = True

    def __init__(self, preprocessing: Preprocessing, anyres: AnyRes, patches: int, *arguments: Any) -> None:
        """`arguments` are those of `ComposedFormat`."""
        super().__init__(*arguments)
        self._hf_images = image_processor(preprocessing, anyres)
        self._most_kept = anyres.most_kept
        self._patches = patches
        self.packing = {"rule": f"AnyRes with {self.packing} and {self.max_tokens} tokens"}

    def plan(self, media: Media, info: MediaInfo, budget: int = UNLIMITED, is_only_image: bool = True) -> FramePlan:
        frame_archive.require_rule(info, self.packing["rule"])
        resize = self.usual_size
        if info.timeline.duration and info.kind == "archive":
            return info.plan_all(media, self._sampling_within(budget).max_frames, resize)
        if info.timeline.duration:
            return info.plan_evenly(media, self._sampling_within(budget), resize)
        grids = self._hf_images.image_grid_pinpoints
        height, width = select_best_resolution(info.size[:2], grids) if is_only_image and budget else (0, 0)
        tiles = ImageTiles(height // resize.height, width // resize.width, *info.size[:2], self._most_kept)
        times = (0.0,) * (1 + tiles.rows * tiles.columns)
        return replace(info.plan_image(media), times=times, size=(resize.height, resize.width), tiles=tiles)

    def attempts(self, draft: Drafting) -> Iterator[Example]:
        """An image is kept whole as the last resort."""
        yield from super().attempts(draft)
        yield draft.within(0)

    def cut_image(self, pixels: np.ndarray, plan: FramePlan) -> np.ndarray:
        image = torch.tensor(pixels[0]).permute(2, 0, 1)
        copies = 1 if plan.num_frames > 1 else 2  # Told that a conversation has two, transformers keeps each whole.
        raw = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
        return as_frames(self._hf_images([[image] * copies], **raw, return_tensors="pt").pixel_values[0])

    def write(self, plan: FramePlan, index: int, question: str) -> WrittenMedium:
        if not plan.tiles:
            return super().write(plan, index, question)
        tokens = len(join_tiles(torch.zeros(plan.num_frames, self._patches, 1), torch.zeros(1), plan.tiles))
        group = FrameGroup(index, tuple(range(plan.num_frames)), question, plan.tiles)
        return WrittenMedium(SPAN, [tokens], [group], np.arange(tokens))
