"""Cut the records' videos into windows of one length, which are then numbered and answered as records are."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from vidllm.artifacts.manifest import Task
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import Reader
from vidllm.errors import BadSample, VidllmError
from vidllm.pipeline.workers import Dropped, WorkerPool
from vidllm.progress import progress_bar
from vidllm.scoring.tasks import task_of
from vidllm.types import Sample

MOST_WINDOWS = 5_000_000
_SHORTEST_SECONDS = 0.01
_UNSEEN_SECONDS = 0.1
"""So much of a video's end gets no window of its own."""


def check_window(window: float | None, stride: float | None) -> None:
    """Raise a `VidllmError` unless these are seconds that a video can be cut by."""
    if stride is not None and window is None:
        raise VidllmError("A stride is the step from one window to the next. Give the window's seconds too.")
    if not all(_SHORTEST_SECONDS <= seconds < math.inf for seconds in (window, stride) if seconds is not None):
        raise VidllmError(f"A window and its stride are in seconds, and at least {_SHORTEST_SECONDS}.")


def span_of(record: Sample, reader: Reader) -> tuple[float, float]:
    """Return when a record's video begins and ends."""
    if record.error:
        raise BadSample(record.error)
    if len(record.media) != 1:
        raise BadSample("windows need a record with exactly one video.")
    [media] = record.media
    return reader.survey(media).info.timeline_at(media, 1).bounds(media.start, media.end)


class Windows:
    """The windows of some records, as samples by their numbers. A bad record counts as one.

    They begin `stride` seconds apart, and the last is moved back so that it ends with the video.
    """

    def __init__(
        self,
        records: Dataset,
        spans: Sequence[tuple[float, float] | Dropped],
        window: float,
        stride: float,
        tasks: Sequence[Task],
    ) -> None:
        self.records = records
        self._spans = spans
        self._window = window
        self._stride = stride
        self._tasks = tasks
        self._firsts = list(accumulate(map(self._count, spans), initial=0))
        if len(self) > MOST_WINDOWS:
            raise VidllmError(f"That makes {len(self):,} windows, and the limit is {MOST_WINDOWS:,}. Raise the stride.")

    def numbers_of(self, record: int) -> range:
        """Return the numbers of a record's windows."""
        return range(self._firsts[record], self._firsts[record + 1])

    def identities(self) -> Iterator[list[int]]:
        """Yield the identities of each window's media."""
        return (files for record, files in enumerate(self.records.identities()) for _ in self.numbers_of(record))

    def __len__(self) -> int:
        return self._firsts[-1]

    def __iter__(self) -> Iterator[Sample]:
        return (self[number] for number in range(len(self)))

    def __getitem__(self, number: int) -> Sample:
        index = bisect.bisect_right(self._firsts, number) - 1
        record = replace(self.records[index], number=number)
        span = self._spans[index]
        if isinstance(span, Dropped):
            return replace(record, error=span.reason)
        begin, stop = span
        start = max(min(begin + (number - self._firsts[index]) * self._stride, stop - self._window), begin)
        media = record.media[0]._replace(start=round(start, 6), end=round(min(start + self._window, stop), 6))
        task = task_of(record.question, self._tasks)
        if not task or not task.has_clips:  # The model knows only videos that begin at 0 s.
            media = media._replace(overrides=tuple((dict(media.overrides or ()) | {"times_from": "clip"}).items()))
        return replace(record, media=(media,))

    def _count(self, span: tuple[float, float] | Dropped) -> int:
        if isinstance(span, Dropped):
            return 1
        rest = span[1] - span[0] - self._window
        if self._stride > self._window:  # Gaps are meant.
            return 1 + max(math.floor((rest + _UNSEEN_SECONDS) / self._stride), 0)
        return 1 + max(math.ceil((rest - min(_UNSEEN_SECONDS, self._stride / 2)) / self._stride), 0)


def measure(records: Dataset, workers: WorkerPool) -> list[tuple[float, float] | Dropped]:
    """Return each record's span, or why it has none."""
    return list(progress_bar(workers.map(span_of, records), "Measuring the videos", len(records), unit=" videos"))
