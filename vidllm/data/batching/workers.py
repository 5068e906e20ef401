"""Prepare samples in worker threads, ahead of the step that needs them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from vidllm.data.media.decoder_process import DecoderProcess
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Video
from vidllm.data.media.resizing import ResizeRule
from vidllm.data.processing.processor import HeaderReader, MediaReader
from vidllm.errors import BadSample
from vidllm.types import Media, Resize, Sample

if TYPE_CHECKING:
    from vidllm.data.media.nvdec.decoder import NvdecDecoder  # It imports torch.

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

    def __init__(self, count: int, backend: str, timeout: float, on_gpu: "NvdecDecoder | None" = None) -> None:
        """`on_gpu` is tried first for each video, and is closed with the pool."""
        self.count, self._on_gpu = count, on_gpu
        self._own = threading.local()
        self._decoders: list[DecoderProcess] = []
        self._closed = False

        def start() -> None:
            if on_gpu:
                on_gpu.start_thread()
            self._own.decoder = DecoderProcess(backend, timeout)
            self._decoders.append(self._own.decoder)

        self._threads = ThreadPoolExecutor(max(count, 1), "vidllm-worker", start)

    def start(self, work: Callable[[MediaReader], T]) -> Future[T]:
        """Start some work, which gets a function that reads media."""
        return self._threads.submit(work, self._read)

    def submit(self, work: Callable[[Sample, MediaReader], T], sample: Sample) -> Future[T | Dropped]:
        """Start `work` on a sample. A bad sample's result is `Dropped`."""
        return self.start(partial(or_dropped, work, sample))

    def start_with_headers(self, work: Callable[[HeaderReader], T]) -> Future[T]:
        """Start some work, which gets a function that reads what media say of themselves."""
        return self._threads.submit(work, lambda *ask: self._decoder().header(*ask))

    def map(self, work: Callable[[Sample, MediaReader], T], samples: Iterable[Sample]) -> Iterator[T | Dropped]:
        """Yield the result of `submit` for each sample, in order."""
        return self.in_order(partial(or_dropped, work, sample) for sample in samples)

    def in_order(self, works: Iterable[Callable[[MediaReader], T]]) -> Iterator[T]:
        """Yield the result of `start` for each piece of work, holding only a few at a time."""
        queue: deque[Future[T]] = deque()
        for work in works:
            queue.append(self.start(work))
            if len(queue) > 4 * self.count:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()

    def _read(self, media: Media, sampling: Sampling, resize: Resize | ResizeRule) -> Video:
        if self._on_gpu and (video := self._on_gpu.read(media, sampling, resize)):
            return video
        video = self._decoder().read(media, sampling, resize)
        if self._on_gpu:
            self._on_gpu.note_read_on_cpu(media)
        return video

    def _decoder(self) -> DecoderProcess:
        if self._closed:
            raise BadSample("the workers were closed.")
        return self._own.decoder

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._on_gpu:
            self._on_gpu.close()
        for decoder in self._decoders:
            decoder.close()
        self._threads.shutdown()


def or_dropped(work: Callable[[Sample, Any], T], sample: Sample, reader: Any) -> T | Dropped:
    """Return what `work` gives for a sample, or why that sample is bad."""
    try:
        return work(sample, reader)
    except BadSample as error:
        return Dropped(sample.id, sample.location, str(error))
