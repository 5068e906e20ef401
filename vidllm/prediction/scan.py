"""Load windows in their order. Workers decode a video's blocks side by side, and windows take their frames from those.

So a frame is decoded once however many windows show it, and only a few blocks are in memory at a time.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from vidllm.data.media.reader import Reader
from vidllm.data.media.scanning import Block, Survey
from vidllm.data.processing.processor import Processor
from vidllm.errors import BadSample
from vidllm.pipeline.ordered_loader import Loaded, Question
from vidllm.pipeline.workers import Dropped, WorkerPool, or_dropped, read_ahead
from vidllm.prediction.windows import Windows
from vidllm.types import Example, FramePlan, Media, Pixels, Sample, VisualInput

_BLOCK_FRAMES = 16
"""A block ends at the first key frame after so many wanted frames."""


class Planned(NamedTuple):
    """A window, with its example and with its sound, which a worker decodes by itself."""

    sample: Sample
    example: Example | Dropped
    track: Future[Pixels] | None = None


class _Decoding(NamedTuple):
    """A block that a worker has, and what can be done once it is back."""

    plans: list[FramePlan]
    """One for each size, with all of the block's frames that windows want at that size."""
    frames: Future[Block] | None
    finished: list[Planned]
    """The windows whose last frames it has."""
    keep_from: float
    """The index of the first frame that a later window needs."""


def load_windows(
    windows: Windows, shares: Sequence[Sequence[int]], processor: Processor, workers: WorkerPool, in_order: WorkerPool
) -> Iterator[Loaded]:
    """Yield the windows with these numbers, which come in a list for each video.

    `in_order` has one worker, for the videos that cannot seek.
    """
    surveys = workers.map(_survey, (windows[numbers[0]] for numbers in shares))
    of_videos = (
        _decodings(map(windows.__getitem__, numbers), survey, processor, workers, in_order)
        for numbers, survey in zip(shares, surveys, strict=True)
    )
    held: dict[tuple[object, int], np.ndarray] = {}
    reason = ""
    for decoding in read_ahead(chain.from_iterable(of_videos), workers.count + 1):
        try:
            for plan, frames in zip(decoding.plans, decoding.frames.result() if decoding.frames else (), strict=True):
                held |= {(plan.resize, index): frame for index, frame in frames.items()}
        except BadSample as error:
            reason = str(error)
        for sample, example, track in decoding.finished:
            if isinstance(example, Dropped):
                yield sample, example
            else:
                yield sample, or_dropped(_question, sample, example, track, held, processor, reason)
        held = {key: frame for key, frame in held.items() if key[1] >= decoding.keep_from}
        reason = reason if decoding.keep_from < np.inf else ""


def _survey(sample: Sample, reader: Reader) -> Survey:
    if sample.error:
        raise BadSample(sample.error)
    return reader.survey(sample.media[0])


def _decodings(
    samples: Iterable[Sample], survey: Survey | Dropped, processor: Processor, workers: WorkerPool, in_order: WorkerPool
) -> Iterator[_Decoding]:
    """Plan one video's windows, and start on each block as soon as no later window can want more of it."""
    if isinstance(survey, Dropped):
        yield _Decoding([], None, [Planned(sample, survey) for sample in samples], np.inf)
        return
    pool = in_order if survey.entries is None else workers
    wanted: dict[FramePlan, set[int]] = {}
    waiting: deque[Planned] = deque()

    def start(media: Media, end: float) -> _Decoding:
        """Start on the wanted frames before this index."""
        plans = [
            replace(size, indices=tuple(sorted(i for i in indices if i < end))) for size, indices in wanted.items()
        ]
        plans = [plan for plan in plans if plan.indices]
        for indices in wanted.values():
            indices -= {index for index in indices if index < end}
        finished = []
        while waiting and max(_indices(waiting[0]), default=-1) < end:
            finished.append(waiting.popleft())
        frames = pool.start(partial(_scan, media, plans, survey.entries is None)) if plans else None
        return _Decoding(plans, frames, finished, min(chain([end], *map(_indices, waiting))))

    for sample in samples:
        [media] = sample.media
        first = survey.info.timeline_at(media, 1).frames_of(media.start, media.end).start
        end = first if survey.entries is None else survey.entries[np.searchsorted(survey.entries, first, "right") - 1]
        if sum(index < end for indices in wanted.values() for index in indices) >= _BLOCK_FRAMES:
            yield start(media, int(end))
        example = or_dropped(_planned, sample, survey, processor)
        track = None
        if not isinstance(example, Dropped):
            for visual in example.visual_inputs[1:]:
                track = workers.start(partial(_decode, media.sound, visual.plan))
            plan = example.visual_inputs[0].plan
            wanted.setdefault(FramePlan(times=(), size=plan.size, resize=plan.resize), set()).update(plan.indices)
        waiting.append(Planned(sample, example, track))
    yield start(media, np.inf)


def _planned(sample: Sample, survey: Survey, processor: Processor) -> Example:
    info = survey.info
    if info.kind == "video":
        info = replace(info, timeline=info.timeline.around(sample.media[0].start, sample.media[0].end))
    return processor.plan(sample, lambda _: info)


def _indices(window: Planned) -> Sequence[int]:
    return () if isinstance(window.example, Dropped) else window.example.visual_inputs[0].plan.indices


def _scan(media: Media, plans: Sequence[FramePlan], in_order: bool, reader: Reader) -> Block:
    return reader.scan(media, plans, in_order)


def _decode(media: Media, plan: FramePlan, reader: Reader) -> Pixels:
    return reader.decode(media, plan)


def _question(
    sample: Sample,
    example: Example,
    track: Future[Pixels] | None,
    held: dict[tuple[object, int], np.ndarray],
    processor: Processor,
    reason: str,
) -> Question:
    plan = example.visual_inputs[0].plan
    if any((plan.resize, index) not in held for index in plan.indices):
        raise BadSample(reason or f"{sample.media[0].files[0]}: the video is damaged here.")
    pixels = np.stack([held[plan.resize, index] for index in plan.indices])
    heard = [VisualInput(example.visual_inputs[1].plan, track.result())] if track else []
    prompt = processor.with_positions(replace(example, visual_inputs=(VisualInput(plan, pixels), *heard)))
    return Question(sample, (prompt,), prompt)
