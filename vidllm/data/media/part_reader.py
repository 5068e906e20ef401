"""Decode only one rank's part of a video's frames, for sequence parallelism."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from vidllm.data.media.frame_sampling import DelegatedSampling, Sampling, Timeline
from vidllm.data.media.read import Video, VideoPart, blank_frames
from vidllm.data.media.resizing import ResizeRule
from vidllm.types import Media, Resize

Read = Callable[[Media, Sampling, Resize | ResizeRule], Video]


@dataclass(frozen=True)
class PartReader:
    """Gives a video with the times and the shape of all its sampled frames, and the pixels of this rank's."""

    rank: int
    ranks: int
    frames_per_group: int
    """The frames that must stay together."""
    decodes_all: bool = False
    """For a damaged video, whose timeline depends on whether decoding meets the damage."""

    def __call__(self, read: Read, media: Media, sampling: Sampling, resize: Resize | ResizeRule) -> Video:
        """Return what `read` would. A still image comes whole."""
        times: np.ndarray | None = None

        def choose(timeline: Timeline, start: float | None, end: float | None) -> np.ndarray:
            nonlocal times
            chosen = np.maximum(sampling.choose(timeline, start, end), 0)
            times = sampling.times(timeline, chosen, start, end)
            first, last = self._shares(media, len(chosen))[self.rank]
            return chosen[first:last] if first < last else chosen[:1]  # One frame tells the size.

        own = DelegatedSampling(
            sampling.fps, sampling.max_frames, sampling.clip_frames, sampling.is_fixed, chooser=choose
        )
        if isinstance(resize, ResizeRule):
            rule = resize.rule
            resize = replace(resize, rule=lambda n, *size: rule(n if times is None else len(times), *size))
        video = read(media, sampling if self.decodes_all else own, resize)
        if not video.duration:
            return video
        shares = self._shares(media, len(video.times if times is None else times))
        first, last = shares[self.rank]
        # Without a call of `choose` all frames have come, as they also do from a released model's frame archive.
        kept = slice(first, last) if times is None else slice(last - first)
        part = VideoPart(shares, video.frames[kept], None if video.gpu_frames is None else video.gpu_frames[kept])
        times = video.times if times is None else times
        return Video(blank_frames(len(times), *video.frames.shape[1:3]), times, video.duration, part=part)

    def _shares(self, media: Media, frames: int) -> tuple[tuple[int, int], ...]:
        """The first part goes to a rank that depends on the file, so that short videos do not all go to one."""
        groups, turn = -(-frames // self.frames_per_group), zlib.crc32(ascii(media.key).encode())
        ends = [min(groups * n // self.ranks * self.frames_per_group, frames) for n in range(self.ranks + 1)]
        return tuple((ends[n], ends[n + 1]) for n in ((rank + turn) % self.ranks for rank in range(self.ranks)))
