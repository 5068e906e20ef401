"""Which moments of a video to look at, and which frames are on screen then."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vidllm.errors import BadSample

# A moment that falls exactly on a frame's start belongs to that frame, whatever floats make of it.
_TIE = 1e-6
_CLOCK_TICK = 1.5e-3  # Matroska rounds times to milliseconds, which must not make 29.99 of 30 frames a second.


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


def stated_rate(frames: int, seconds: float, format_2: bool) -> float:
    """Return the rate that a file's header would state. Formats 1 and 2 rounded only to whole numbers."""
    rate = frames / seconds
    usual: list[float] = [max(round(rate), 1)]
    if not format_2:
        usual += [max(round(rate * 1.001), 1) * 1000 / 1001, max(round(rate, 2), 0.01)]
    near = [candidate for candidate in usual if abs(frames / candidate - seconds) < _CLOCK_TICK]
    exact = [candidate for candidate in near if abs(candidate - rate) < _TIE]
    return next(iter(exact + near), rate)
