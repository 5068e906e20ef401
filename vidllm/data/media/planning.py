"""Choose a medium's frames from what a probe has found, before anything is decoded."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
from PIL import Image

from vidllm.data.media.resizing import resize_image
from vidllm.errors import BadSample
from vidllm.types import FramePlan, Media, PictureSize, Resize, TorchResize

# A moment that falls exactly on a frame's start belongs to that frame, whatever floats make of it.
_TIE = 1e-6
_CLOCK_TICK = 1.5e-3  # Matroska rounds times to milliseconds, which must not make 29.99 of 30 frames a second.
T = TypeVar("T")
USUAL_SIZE = PictureSize(1080, 1920)
"""Stands for a size that is not known."""
_USUAL_RATE = 30
_MOST_GUESSED_FRAMES = 1_000_000


class Timeline(NamedTuple):
    """The times of a video's frames, and its duration in seconds."""

    starts: np.ndarray
    """When each shown frame appears, ascending, in seconds from the first."""
    duration: float
    first: int = 0
    """The index in the file of the first of `starts`, which may cover only a clip."""

    @classmethod
    def even(cls, frames: int, rate: float) -> "Timeline":
        """Return the timeline of so many frames at a constant rate."""
        return cls(np.arange(frames) / rate, frames / rate)

    def bounds(self, start: float | None, end: float | None) -> tuple[float, float]:
        """Return when a clip begins and ends."""
        begin = start or 0.0
        stop = self.duration if end is None else min(end, self.duration)
        if begin >= stop:
            raise BadSample(f"start is {begin:g} s, but the video ends at {stop:g} s.")
        return begin, stop

    def on_screen(self, moments: np.ndarray) -> np.ndarray:
        """Return the index in `starts` of the frame that is shown at each moment."""
        return (np.searchsorted(self.starts, moments + _TIE, side="right") - 1).clip(0)

    def frames_of(self, start: float | None, end: float | None) -> range:
        """Return the indices in `starts` of a clip's frames."""
        begin, stop = self.bounds(start, end)
        first = int(self.on_screen(np.array(begin)))
        return range(first, max(int(np.searchsorted(self.starts, stop - _TIE)), first + 1))

    def around(self, start: float | None, end: float | None) -> "Timeline":
        """Return the part that a clip needs, so that its size does not depend on the rest of the video."""
        frames = self.frames_of(start, end)
        return Timeline(self.starts[frames.start : frames.stop + 1], self.duration, frames.start)


@dataclass(frozen=True)
class Sampling:
    """The rule for which frames to take: about `fps` a second, at most `max_frames`, in clips of `clip_frames`."""

    fps: float = 1.0
    max_frames: int = 32
    clip_frames: int = 1
    is_fixed: bool = False
    """Whether every video gives `max_frames`, however short."""

    def choose(self, timeline: Timeline, start: float | None = None, end: float | None = None) -> np.ndarray:
        """Return indices into `timeline.starts`. One repeats if it stays on screen long, or if clips overlap."""
        begin, stop = timeline.bounds(start, end)
        return timeline.on_screen(begin + self.moments(stop - begin))

    def moments(self, duration: float) -> np.ndarray:
        """Return the times to look at, in seconds."""
        if self.clip_frames == 1:
            count = min(max(round(round(duration * self.fps, 6)), 1), self.max_frames)
            count = self.max_frames if self.is_fixed else count
            return (np.arange(count) + 0.5) * duration / count
        # Clips keep their rate: each is centred in an equal part of the video, and shifted to lie inside it.
        length = self.clip_frames / self.fps
        most = max(self.max_frames // self.clip_frames, 1)
        count = most if self.is_fixed else max(min(math.ceil(duration / length - _TIE), most), 1)
        starts = np.clip((np.arange(count) + 0.5) * duration / count - length / 2, 0, max(duration - length, 0))
        moments = starts[:, None] + (np.arange(self.clip_frames) + 0.5) / self.fps
        return np.minimum(moments.ravel(), duration - 2 * _TIE)


def evenly(total: int, count: int) -> np.ndarray:
    """Return the middle index of each of `count` equal parts of `total` items."""
    return ((np.arange(count) + 0.5) * total / count).astype(int)


def stated_rate(frames: int, seconds: float, format_2: bool, last_start: float = 0) -> float:
    """Return the rate that a file's header would state. Formats 1 and 2 rounded only to whole numbers.

    The time of the last frame tells 29.97 from 30 in a clip that is too short for its length to do so.
    """
    rate = frames / seconds
    usual: list[float] = [max(round(rate), 1)]
    if not format_2:
        usual += [max(round(rate * 1.001), 1) * 1000 / 1001, max(round(rate, 2), 0.01)]
    near = [candidate for candidate in usual if abs(frames / candidate - seconds) < _CLOCK_TICK]
    exact = [candidate for candidate in near if abs(candidate - rate) < _TIE]
    fitting = [candidate for candidate in near if abs((frames - 1) / candidate - last_start) < _CLOCK_TICK / 2]
    return next(iter(exact + fitting + near), rate)


@dataclass(frozen=True)
class MediaInfo:
    """A medium's frames and their size, as far as its headers tell."""

    kind: Literal["image", "video", "frames", "archive", "sound"]
    size: PictureSize
    timeline: Timeline = field(default_factory=lambda: Timeline(np.zeros(1), 0))
    packing: Mapping[str, Any] = field(default_factory=dict)
    """What a frame archive says of itself."""
    is_hdr: bool = False
    is_size_decoded: bool = False
    is_timeline_decoded: bool = False
    has_sound: bool = False

    @classmethod
    def guess(
        cls, duration: float, start: float | None = None, rate: float | None = None, size: PictureSize = USUAL_SIZE
    ) -> "MediaInfo":
        """Return the info of a video with a constant rate, from `start` on."""
        seconds = duration - (start or 0)
        count = min(max(round(seconds * (rate or _USUAL_RATE)), 1), _MOST_GUESSED_FRAMES)
        return cls("video", size, Timeline((start or 0) + np.arange(count) * seconds / count, duration))

    @classmethod
    def of_sound(cls, duration: float) -> "MediaInfo":
        """Return the info of a sound file."""
        return cls("sound", PictureSize(0, 0), Timeline(np.zeros(1), duration), has_sound=True)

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

    def augmented(self, plan: FramePlan, media: Media, fps: float) -> FramePlan:
        """Return a plan with its medium's augmentation: with its frames shifted, and the rest left for the tower."""
        drawn = media.augmentation
        if not drawn:
            return plan
        if plan.kind == "image" and plan.num_frames > 1:  # Its tiles would no longer fit together.
            drawn = drawn._replace(side=1, flip=False)
        if plan.kind == "image" or self.kind == "archive" or not drawn.shift:
            return replace(plan, augmentation=drawn._replace(shift=0))
        timeline = self.timeline_at(media, fps)
        frames = timeline.frames_of(media.start, media.end)
        before = np.array(plan.indices) - timeline.first
        after = (before + round(drawn.shift * len(frames) / plan.num_frames)).clip(frames.start, frames.stop - 1)
        times = (np.array(plan.times) + timeline.starts[after] - timeline.starts[before]).clip(0)
        indices = tuple((timeline.first + after).tolist())
        return replace(plan, times=tuple(times.tolist()), indices=indices, augmentation=drawn)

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
