"""How a model that hears takes sound: which samples, and how they stand in the prompt."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from vidllm.data.media import frame_archive
from vidllm.data.media.planning import MediaInfo
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.media_format import WrittenMedium
from vidllm.errors import BadSample
from vidllm.types import SAMPLE_RATE, FrameGroup, FramePlan, Media, SoundSpan

MOST_SECONDS = 2 * 3600
_FEWEST_SAMPLES = SAMPLE_RATE // 10
"""A shorter sound is filled up with silence, so that it has a token."""
_GROUP_TOKENS = 256
"""Ranks that split a sample share its sound in pieces of so many tokens."""


@dataclass(frozen=True)
class SoundFormat:
    """Writes a sound as one run of tokens, and a video's sound after its frames."""

    count_tokens: Callable[[int], int]
    """Gives the tokens for so many samples."""
    opening: str = ""
    closing: str = ""

    def plan(self, media: Media, info: MediaInfo) -> FramePlan:
        """Return the plan for a sound file."""
        start = media.start or 0.0
        stop = min(info.timeline.duration, media.end or np.inf)
        if start >= stop:
            raise BadSample(f"start is {start:g} s, but the sound ends at {stop:g} s.")
        return _plan(start, stop - start, is_track=False)

    def plan_track(self, media: Media, info: MediaInfo, frames: FramePlan) -> FramePlan | None:
        """Return the plan for the sound of a clip, which lasts as long as that does. A silent video has none."""
        if frames.kind != "video":
            return None
        if not media.track:
            frame_archive.require_sound(info)
        return _plan(media.start or 0.0, frames.clip_seconds, is_track=True) if media.track or info.has_sound else None

    def tokens_of(self, plan: FramePlan) -> int:
        """Return how many tokens a plan's sound has."""
        return self.count_tokens(plan.sound.samples) if plan.sound else 0

    def write(self, plan: FramePlan, index: int) -> WrittenMedium:
        """Return what stands for the sound that is an example's input with this index."""
        tokens = self.tokens_of(plan)
        rows = [range(tokens)[first : first + _GROUP_TOKENS] for first in range(0, tokens, _GROUP_TOKENS)]
        groups = [FrameGroup(index, tuple(part)) for part in rows]
        text = self.opening + SPAN + self.closing
        return WrittenMedium(text, [tokens], groups, np.arange(tokens), list(map(len, rows)))

    def joined(self, video: WrittenMedium, frames: FramePlan, track: WrittenMedium) -> WrittenMedium:
        """Return what stands for a video with its sound."""
        return WrittenMedium(
            video.text + track.text,
            [*video.run_lengths, *track.run_lengths],
            [*video.groups, *track.groups],
            np.concatenate([video.offsets, sum(video.run_lengths) + track.offsets]),
            [*video.group_sizes, *track.group_sizes],
        )


def _plan(start: float, seconds: float, is_track: bool) -> FramePlan:
    if seconds > MOST_SECONDS:
        way_out = "Give it a start and an end" + ", or set video.sound=false" * is_track
        raise BadSample(f"its sound lasts {seconds:,.0f} s, and the limit is {MOST_SECONDS:,} s. {way_out}.")
    return FramePlan.of_sound(SoundSpan(start, max(round(seconds * SAMPLE_RATE), _FEWEST_SAMPLES), is_track))
