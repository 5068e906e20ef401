"""Prepare samples in worker threads, ahead of the step that needs them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from vidllm.data.media.decoder_process import DecoderProcess
from vidllm.data.processing.processor import MediaReader, Processor, SizeEstimate
from vidllm.errors import BadSample
from vidllm.types import Sample

T = TypeVar("T")


@dataclass(frozen=True)
class Dropped:
    """A sample that cannot be used, and why."""

    id: str | int
    location: str
    reason: str

    def to_json(self) -> dict[str, str | int]:
        """Return the sample as skipped.jsonl lists it."""
        return {"id": self.id, "place": self.location, "reason": self.reason}


class WorkerPool:
    """A pool of threads that each drive one decoder process. They do the light work, such as tokenising, themselves."""

    def __init__(self, count: int, backend: str, timeout: float) -> None:
        self.count = count
        self._own = threading.local()
        self._decoders: list[DecoderProcess] = []
        self._closed = False

        def start() -> None:
            self._own.decoder = DecoderProcess(backend, timeout)
            self._decoders.append(self._own.decoder)

        self._threads = ThreadPoolExecutor(max(count, 1), "vidllm-worker", start)

    def submit(self, work: Callable[[Sample, MediaReader], T], sample: Sample) -> Future[T | Dropped]:
        """Start `work` on a sample. A bad sample's result is `Dropped`."""
        return self._threads.submit(_or_dropped, work, sample, lambda *request: self._decoder().read(*request))

    def estimate_size(self, processor: Processor, sample: Sample) -> Future[SizeEstimate | Dropped]:
        """Start estimating a sample's size from its files' headers."""
        return self._threads.submit(
            _or_dropped, processor.estimate_size, sample, lambda *ask: self._decoder().header(*ask)
        )

    def map(self, work: Callable[[Sample, MediaReader], T], samples: Iterable[Sample]) -> Iterator[T | Dropped]:
        """Yield results in order, holding only a few at a time."""
        queue: deque[Future[T | Dropped]] = deque()
        for sample in samples:
            queue.append(self.submit(work, sample))
            if len(queue) > 4 * self.count:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()

    def _decoder(self) -> DecoderProcess:
        if self._closed:
            raise BadSample("the workers were closed.")
        return self._own.decoder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for decoder in self._decoders:
            decoder.close()
        self._threads.shutdown()


def _or_dropped(work: Callable[[Sample, Any], T], sample: Sample, reader: Any) -> T | Dropped:
    try:
        return work(sample, reader)
    except BadSample as error:
        return Dropped(sample.id, sample.location, str(error))
