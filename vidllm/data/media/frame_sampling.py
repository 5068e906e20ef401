"""Which moments of a video to look at, and which frames are on screen then."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from vidllm.errors import BadSample

# A moment that falls exactly on a frame's start belongs to that frame, whatever floats make of it.
_TIE = 1e-6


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

    def choose(self, timeline: Timeline, start: float | None = None, end: float | None = None) -> np.ndarray:
        """Return indices into `timeline.starts`. One repeats if it stays on screen long, or if clips overlap."""
        begin = start or 0.0
        stop = timeline.duration if end is None else min(end, timeline.duration)
        if begin >= stop:
            raise BadSample(f"start is {begin:g} s, but the video ends at {stop:g} s.")
        moments = begin + self.moments(stop - begin)
        return np.searchsorted(timeline.starts, moments + _TIE, side="right") - 1

    def moments(self, duration: float) -> np.ndarray:
        """Return the times to look at, in seconds."""
        if self.clip_frames == 1:
            count = min(max(round(round(duration * self.fps, 6)), 1), self.max_frames)
            return (np.arange(count) + 0.5) * duration / count
        # Clips keep their rate: each is centred in an equal part of the video, and shifted to lie inside it.
        length = self.clip_frames / self.fps
        count = max(min(math.ceil(duration / length - _TIE), self.max_frames // self.clip_frames), 1)
        starts = np.clip((np.arange(count) + 0.5) * duration / count - length / 2, 0, max(duration - length, 0))
        moments = starts[:, None] + (np.arange(self.clip_frames) + 0.5) / self.fps
        return np.minimum(moments.ravel(), duration - 2 * _TIE)
