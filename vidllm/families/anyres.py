"""AnyRes: LLaVA-OneVision's way to cut an image into tiles, at the tower's full resolution."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers
from transformers.image_processing_utils import select_best_resolution

from vidllm.artifacts.manifest import AnyRes
from vidllm.config import SamplingConfig
from vidllm.data.media import frame_archive
from vidllm.data.media.read import Video, blank_frames
from vidllm.data.media.resizing import ResizeRule
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.composed import ComposedProcessor, Span
from vidllm.data.processing.processor import HeaderReader
from vidllm.data.processing.stock_pixels import as_frames
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.model.connectors.base import ConnectorDims
from vidllm.model.connectors.mlp import join_tiles
from vidllm.types import FrameGroup, ImageTiles, Media, VisualInput, VisualTokenLayout
from vidllm.vision.tower import Preprocessing
from vidllm.vision.transformers_tower import processor_settings


def stored_anyres(config: Mapping[str, Any]) -> AnyRes:
    """Return the settings in a LlavaOnevision model's config.json, or for any other model the published ones."""
    if not (pinpoints := config.get("image_grid_pinpoints")):
        return AnyRes()
    edge, kept = config["vision_config"].get("image_size", 224), config.get("vision_aspect_ratio", "anyres_max_9")
    grids = [(height // edge, width // edge) for height, width in pinpoints]
    return AnyRes(grids=grids, most_kept=int(kept.removeprefix("anyres_max_")))


def image_processor(preprocessing: Preprocessing, anyres: AnyRes) -> Any:
    """Return transformers' image processor for a tower."""
    settings, edge = processor_settings(preprocessing), preprocessing.resize.height
    return transformers.LlavaOnevisionImageProcessor(
        **settings | {"size": settings["crop_size"], "do_center_crop": False},
        image_grid_pinpoints=[[edge * rows, edge * columns] for rows, columns in anyres.grids],
    )


class AnyResProcessor(ComposedProcessor):
    """Cuts a conversation's only image into tiles. Several images are each padded to a square, as in transformers."""

    def __init__(
        self,
        chat: ChatFormat,
        layout: VisualTokenLayout,
        preprocessing: Preprocessing,
        anyres: AnyRes,
        dims: ConnectorDims,
        video: SamplingConfig,
        max_tokens: int | None,
    ) -> None:
        super().__init__(chat, layout, preprocessing.resize, video, max_tokens)
        self._stock, self._anyres, self._patches = image_processor(preprocessing, anyres), anyres, dims.patches
        settings = frame_archive.settings_to_json(self.sampling, preprocessing.resize)
        self.resize = ResizeRule(lambda *_: preprocessing.resize, f"AnyRes with {settings} and {max_tokens} tokens")

    def _shorter(self, inputs: Sequence[VisualInput], videos: Sequence[Video]) -> tuple[VisualInput, ...] | None:
        has_tiles = any(visual.tiles and visual.tiles.rows for visual in inputs)
        return self._visual_inputs(videos, may_cut=False) if has_tiles else None

    def _visual_inputs(self, videos: Sequence[Video], may_cut: bool = True) -> tuple[VisualInput, ...]:
        cuts = may_cut and sum(not video.duration for video in videos) == 1
        return tuple(own if own.kind == "video" else self._image(own, cuts) for own in map(Video.as_input, videos))

    def _image(self, image: VisualInput, cuts: bool) -> VisualInput:
        pixels = torch.tensor(image.pixels[0]).permute(2, 0, 1)
        # Told that a conversation has two images, transformers keeps each whole.
        raw = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_first"}
        frames = as_frames(self._stock([[pixels] * (1 if cuts else 2)], **raw, return_tensors="pt").pixel_values[0])
        height, width = image.pixels.shape[1:3]
        return replace(image, pixels=frames, times=np.zeros(len(frames)), tiles=self._tiles(height, width, cuts))

    def _tiles(self, height: int, width: int, cuts: bool) -> ImageTiles:
        canvas = select_best_resolution((height, width), self._stock.image_grid_pinpoints) if cuts else (0, 0)
        return ImageTiles(canvas[0] // self._size[0], canvas[1] // self._size[1], height, width, self._anyres.most_kept)

    def _estimated_image(self, media: Media, read_header: HeaderReader, images: int) -> VisualInput:
        height, width = read_header(media, self.sampling.fps, True).size or self._size
        tiles = self._tiles(height, width, cuts=images == 1)
        count = 1 + tiles.rows * tiles.columns
        return VisualInput("image", blank_frames(count), np.zeros(count), 0, tiles=tiles)

    def _spans(self, visual: VisualInput, index: int, question: str) -> tuple[str, list[Span]]:
        if not visual.tiles:
            return super()._spans(visual, index, question)
        tokens = join_tiles(torch.zeros(len(visual.pixels), self._patches, 1), torch.zeros(1), visual.tiles)
        group = FrameGroup(index, tuple(range(len(visual.pixels))), question, visual.tiles)
        return SPAN, [Span([group], np.arange(len(tokens)))]
