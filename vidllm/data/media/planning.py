"""What a probe finds out about a medium, and the plans that are made from that before anything is decoded."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np
from PIL import Image

from vidllm.data.media.frame_sampling import Sampling, Timeline, evenly
from vidllm.data.media.resizing import resize_image
from vidllm.errors import BadSample
from vidllm.types import FramePlan, Media, PictureSize, Resize, TorchResize

T = TypeVar("T")
USUAL_SIZE = PictureSize(1080, 1920)
"""Stands for a size that is not known."""
_USUAL_RATE = 30
_MOST_GUESSED_FRAMES = 1_000_000


@dataclass(frozen=True)
class MediaInfo:
    """A medium's frames and their size, as far as its headers tell."""

    kind: Literal["image", "video", "frames", "archive"]
    size: PictureSize
    timeline: Timeline = field(default_factory=lambda: Timeline(np.zeros(1), 0))
    packing: Mapping[str, Any] = field(default_factory=dict)
    """What a frame archive says of itself."""
    is_hdr: bool = False
    is_size_decoded: bool = False
    is_timeline_decoded: bool = False

    @classmethod
    def guess(
        cls, duration: float, start: float | None = None, rate: float | None = None, size: PictureSize = USUAL_SIZE
    ) -> "MediaInfo":
        """Return the info of a video with a constant rate, from `start` on."""
        seconds = duration - (start or 0)
        count = min(max(round(seconds * (rate or _USUAL_RATE)), 1), _MOST_GUESSED_FRAMES)
        return cls("video", size, Timeline((start or 0) + np.arange(count) * seconds / count, duration))

    def timeline_at(self, media: Media, fps: float) -> Timeline:
        """Return the timeline. Frames with no rate of their own follow one another at `fps`."""
        if self.kind == "frames":
            return Timeline.even(len(self.timeline.starts), media.frame_rate or fps)
        return self.timeline

    def plan(
        self, media: Media, timeline: Timeline, chosen: np.ndarray, resize: Resize | TorchResize | None
    ) -> FramePlan:
        """Return the plan for some of a timeline's frames."""
        size = self.size[:2]
        if resize:
            size = resize.sizes[-1] if isinstance(resize, TorchResize) else (resize.height, resize.width)
        return FramePlan(
            times=tuple(timeline.starts[chosen].tolist()),
            size=size,
            indices=tuple((timeline.first + chosen).tolist()),
            resize=resize,
            duration=timeline.duration,
            clip_seconds=max(min(timeline.duration, media.end or math.inf) - (media.start or 0), 0),
            assumed_size=None if self.is_size_decoded or isinstance(resize, Resize) else self.size,
            is_counted=self.is_timeline_decoded,
        )

    def plan_image(self, media: Media, resize: Resize | None = None) -> FramePlan:
        """Return the plan for a still image."""
        return self.plan(media, self.timeline, np.zeros(1, int), resize)

    def plan_evenly(self, media: Media, sampling: Sampling, resize: Resize | None) -> FramePlan:
        """Return the plan by vidllm's own rule."""
        if not self.timeline.duration:
            return self.plan_image(media, resize)
        timeline = self.timeline_at(media, sampling.fps)
        return self.plan(media, timeline, sampling.choose(timeline, media.start, media.end), resize)

    def plan_all(self, media: Media, most: int, resize: Resize | TorchResize | None = None) -> FramePlan:
        """Return the plan for the frames of an archive that holds just those to take, or evenly for `most` of them."""
        count = len(self.timeline.starts)
        return self.plan(media, self.timeline, evenly(count, min(count, most)), resize)


Probe = Callable[[Media], MediaInfo]


@dataclass
class Correction(Exception):
    """Decoding has shown a plan's info to be wrong, as in a video that is turned or damaged."""

    size: PictureSize | None = None
    timeline: Timeline | None = None
    media: Media | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Correction, (self.size, self.timeline, self.media)

    def applied_to(self, info: MediaInfo) -> MediaInfo:
        """Return the info that decoding has shown."""
        if self.timeline:
            return replace(info, timeline=self.timeline, is_timeline_decoded=True)
        return replace(info, size=self.size or info.size, is_size_decoded=True)


def with_corrections(plan_and_decode: Callable[[Probe], T], probe: Probe) -> T:
    """Return the result of some work, which begins again after a `Correction`.

    A medium's size and its timeline are each corrected once at most. No other work learns of that, since a plan must
    not depend on what was read before.
    """
    corrected: dict[object, MediaInfo] = {}

    def info_of(media: Media) -> MediaInfo:
        return corrected.get(media.key) or probe(media)

    while True:
        try:
            return plan_and_decode(info_of)
        except Correction as correction:
            assert correction.media is not None
            corrected[correction.media.key] = correction.applied_to(info_of(correction.media))


class FrameCollector:
    """Collects a plan's frames, resizing each as it comes, so that memory follows the result."""

    def __init__(self, plan: FramePlan) -> None:
        self._plan = plan
        self._indices = np.array(plan.indices)
        self.missing = set(plan.indices)
        self.frames = np.empty(0, np.uint8)

    def add(self, index: int, image: Image.Image, pixel_aspect: float = 1) -> None:
        """Take an upright frame."""
        if not self.frames.size:
            check_assumed_size(self._plan, PictureSize(image.height, image.width, pixel_aspect))
        pixels = resize_image(image, self._plan.resize, pixel_aspect)
        if not self.frames.size:
            self.frames = np.empty((len(self._indices), *pixels.shape), np.uint8)
        if pixels.shape != self.frames.shape[1:]:
            raise BadSample("its frames differ in size. Give a size to bring them to.")
        self.frames[self._indices == index] = pixels
        self.missing.remove(index)


def check_assumed_size(plan: FramePlan, size: PictureSize) -> None:
    """Raise a `Correction` if a plan rests on another size than its first frame has."""
    if plan.assumed_size not in (None, size):
        raise Correction(size=size)
