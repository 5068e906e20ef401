"""Which moments of a video to look at, and which frames are on screen then."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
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
        begin, stop = _bounds(timeline, start, end)
        return _on_screen(timeline, begin + self.moments(stop - begin))

    def times(self, timeline: Timeline, chosen: np.ndarray, start: float | None, end: float | None) -> np.ndarray:
        """Return the times of the chosen frames, in seconds."""
        return timeline.starts[chosen]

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


@dataclass(frozen=True, kw_only=True)
class SamplingRule(Sampling):
    """A model's own choice of frames, by their numbers. Past `max_frames`, that many are taken evenly."""

    rule: Callable[[int, float], np.ndarray]
    """Takes a video's number of frames and its frame rate, and returns indices."""
    format_2: bool = False
    """Whether frames have their real times and a rate that is rounded less, as in formats 1 and 2."""

    def choose(self, timeline: Timeline, start: float | None = None, end: float | None = None) -> np.ndarray:
        begin, stop = _bounds(timeline, start, end)
        first = int(_on_screen(timeline, np.array(begin)))
        count = max(int(np.searchsorted(timeline.starts, stop - _TIE)) - first, 1)
        chosen = self.rule(count, self._rate(count, stop - begin))
        return first + (chosen if len(chosen) <= self.max_frames else evenly(count, self.max_frames))

    def times(self, timeline: Timeline, chosen: np.ndarray, start: float | None, end: float | None) -> np.ndarray:
        """Return the times that transformers and the servers give a whole file's frames: by its average rate."""
        if self.format_2 or start or end is not None:
            return timeline.starts[chosen]
        return chosen / self._rate(len(timeline.starts), timeline.duration)

    def _rate(self, count: int, seconds: float) -> float:
        """Return the rate that the file's header would state."""
        rate = count / seconds
        usual: list[float] = [max(round(rate), 1)]
        if not self.format_2:
            usual += [max(round(rate * 1.001), 1) * 1000 / 1001, max(round(rate, 2), 0.01)]
        near = [own for own in usual if abs(count / own - seconds) < _CLOCK_TICK]
        exact = [own for own in near if abs(own - rate) < _TIE]
        return next(iter(exact + near), rate)


@dataclass(frozen=True, kw_only=True)
class DelegatedSampling(Sampling):
    """Leaves the choice to a function, which stays in the process that asks for the video."""

    chooser: Callable[[Timeline, float | None, float | None], np.ndarray] = field(repr=False)

    def choose(self, timeline: Timeline, start: float | None = None, end: float | None = None) -> np.ndarray:
        return self.chooser(timeline, start, end)


def evenly(total: int, count: int) -> np.ndarray:
    """Return the middle index of each of `count` equal parts of `total` items."""
    return ((np.arange(count) + 0.5) * total / count).astype(int)


def _bounds(timeline: Timeline, start: float | None, end: float | None) -> tuple[float, float]:
    begin, stop = start or 0.0, timeline.duration if end is None else min(end, timeline.duration)
    if begin >= stop:
        raise BadSample(f"start is {begin:g} s, but the video ends at {stop:g} s.")
    return begin, stop


def _on_screen(timeline: Timeline, moments: np.ndarray) -> np.ndarray:
    return np.searchsorted(timeline.starts, moments + _TIE, side="right") - 1
