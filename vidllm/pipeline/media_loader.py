"""Take samples through the three stages: probe their media, plan the frames, and load those."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from vidllm.data.media.planning import Correction, MediaInfo, Probe, with_corrections
from vidllm.data.media.reader import Reader
from vidllm.data.processing.conversations import Conversations, plan_conversations
from vidllm.data.processing.processor import Processor
from vidllm.errors import BadSample
from vidllm.types import Example, FramePlan, Media, Pixels, Sample, SequenceGroup, VisualInput

if TYPE_CHECKING:
    from vidllm.pipeline.cache import MediaCache  # It imports torch.
T = TypeVar("T")


@dataclass
class MediaLoader:
    """Loads the samples of one group, each as it would be alone. Equal plans get the same `VisualInput`, decoded once.

    They need not be equal: a sample that is too long loses frames or resolution, by the length of its own text.
    """

    processor: Processor
    reader: Reader
    cache: "MediaCache | None" = None
    ranks: SequenceGroup | None = None
    """If they split each sample, this rank loads only its part of a video."""
    decodes_all: bool = False
    """Whether it decodes the other parts too, so that it meets the same damage in a video as the other ranks."""
    _results: dict[object, Any] = field(default_factory=dict)

    def conversations(self, sample: Sample) -> Conversations:
        """Return a sample's examples, with their media loaded."""

        def plan_and_load(probe: Probe) -> Conversations:
            return tuple(map(self._loaded, plan_conversations(self.processor, sample, probe)))

        return with_corrections(plan_and_load, self._probe)

    def _loaded(self, example: Example) -> Example:
        planned = zip(example.media, example.visual_inputs, strict=True)
        inputs = (self._once(media, visual.plan, partial(self._input, media, visual.plan)) for media, visual in planned)
        return self.processor.with_positions(replace(example, visual_inputs=tuple(inputs)))

    def _probe(self, media: Media) -> MediaInfo:
        probe = partial(self.cache.probe, media, self.reader) if self.cache else partial(self.reader.probe, media)
        return self._once(media, None, probe)

    def _once(self, media: Media, plan: FramePlan | None, work: Callable[[], T]) -> T:
        """Return the result of some work on a medium, or raise its error, without ever doing it again."""
        if media.key in self._results:  # A video that hangs its decoder should do so only once.
            raise self._results[media.key]
        if (media.key, plan) not in self._results:
            try:
                self._results[media.key, plan] = work()
            except Correction as correction:
                self._results[media.key, plan] = correction
            except BadSample as error:
                self._results[media.key] = error
                raise
        result = self._results[media.key, plan]
        if isinstance(result, Correction):
            raise result
        return result

    def _input(self, media: Media, plan: FramePlan) -> VisualInput:
        if not self.ranks or plan.kind != "video":
            return self._load(media, plan)
        together = math.lcm(self.processor.format.frames_per_group, self.processor.format.window)
        shares = _shares(media, plan.num_frames, self.ranks.size, together)
        first, last = shares[self.ranks.rank]
        part = VisualInput(plan.part(first, last))
        if self.decodes_all:
            part = replace(part, pixels=self._decode(media, plan)[first:last])
        elif first < last:
            part = self._load(media, part.plan)
        elif plan.assumed_size:  # This rank must learn of a correction too.
            self._load(media, plan.part(0, 1))
        return VisualInput(plan, shares=shares, part=part)

    def _load(self, media: Media, plan: FramePlan) -> VisualInput:
        if not self.cache:
            return VisualInput(plan, self._decode(media, plan))
        return self.cache.load(media, plan, self.processor.format_of(media).packing, partial(self._decode, media, plan))

    def _decode(self, media: Media, plan: FramePlan) -> Pixels:
        pixels = self.reader.decode(media, plan)
        return self.processor.format.cut_image(np.asarray(pixels), plan) if plan.kind == "image" else pixels


def load_alone(processor: Processor, sample: Sample, reader: Reader) -> Conversations:
    """Return the examples of a sample that is in no group."""
    return MediaLoader(processor, reader).conversations(sample)


def _shares(media: Media, frames: int, ranks: int, frames_per_group: int) -> tuple[tuple[int, int], ...]:
    """Return each rank's frames. The file decides who gets the first, so that short videos do not all go to one."""
    groups = math.ceil(frames / frames_per_group)
    turn = zlib.crc32(ascii(media.key).encode()) % ranks
    parts = list(pairwise(min(groups * rank // ranks * frames_per_group, frames) for rank in range(ranks + 1)))
    return (*parts[turn:], *parts[:turn])
