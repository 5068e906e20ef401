"""Estimate the size of a sample's example from its media's headers, without decoding them."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from vidllm.data.media.planning import USUAL_SIZE, MediaInfo
from vidllm.data.processing.processor import Processor
from vidllm.types import Media, Sample, count_frames


class SizeEstimate(NamedTuple):
    """About how large a sample's example will be."""

    frames: float
    """The tower's work, in frames of its usual size."""
    tokens: int
    known: bool
    """Whether every video's duration is known. If not, that video counts as a long one."""
    media_end: int
    label_tokens: int
    frame_count: int


def estimate_size(processor: Processor, sample: Sample, estimate: Callable[[Media], MediaInfo | None]) -> SizeEstimate:
    """Return the size of the example that is planned from headers alone."""
    infos = {media: _estimated_info(processor, media, estimate) for media in sample.media}
    example = processor.attempts(sample, lambda media: infos[media] or _largest_info(processor, media))[-1]
    pixels = sum(visual.plan.num_frames * math.prod(visual.plan.size) for visual in example.visual_inputs)
    frames = pixels / (processor.format.usual_size.height * processor.format.usual_size.width)
    return SizeEstimate(
        frames,
        len(example.input_ids),
        all(infos.values()),
        example.media_end,
        example.num_label_tokens,
        count_frames(example.visual_inputs),
    )


def _estimated_info(
    processor: Processor, media: Media, estimate: Callable[[Media], MediaInfo | None]
) -> MediaInfo | None:
    """Return what the annotation says of a medium if that is enough, and else what its header does."""
    if not processor.format.needs_size and media.kind == "image":
        return MediaInfo("image", USUAL_SIZE)
    duration = media.end or media.duration
    stated = MediaInfo.guess(duration, media.start) if duration else None
    if stated and not processor.format.needs_size and not processor.hears(media):
        return stated
    return estimate(media) or (stated and replace(stated, has_sound=True))


def _largest_info(processor: Processor, media: Media) -> MediaInfo:
    if media.kind == "image":
        return MediaInfo("image", USUAL_SIZE)
    sampling = processor.format_of(media).sampling
    longest = MediaInfo.guess((media.start or 0) + sampling.max_frames / sampling.fps, media.start)
    return replace(longest, has_sound=True)
