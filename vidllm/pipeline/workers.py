"""Prepare samples in worker threads, ahead of the step that needs them."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from vidllm.config import VideoConfig
from vidllm.data.media.decoder_process import DecoderProcess
from vidllm.data.media.reader import LocalReader, Reader
from vidllm.distributed.launchers import count_workers
from vidllm.errors import BadSample
from vidllm.types import Sample

if TYPE_CHECKING:
    from vidllm.data.media.nvdec.decoder import NvdecDecoder  # It imports torch.
log = logging.getLogger(__name__)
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

    def __init__(self, count: int, backend: str, timeout: float | None, on_gpu: "NvdecDecoder | None" = None) -> None:
        """Without a timeout the threads decode too. `on_gpu` is tried first, and is closed with the pool."""
        self.count = count
        self._on_gpu = on_gpu
        self._thread = threading.local()
        self._decoders: list[DecoderProcess] = []

        def open_reader() -> None:
            reader: Reader = LocalReader(backend)
            if timeout:
                reader = DecoderProcess(backend, timeout)
                self._decoders.append(reader)
            self._thread.reader = on_gpu.reader(reader) if on_gpu else reader

        self._threads = ThreadPoolExecutor(max(count, 1), "vidllm-worker", open_reader)

    def warm_up(self, resizes_with_torch: bool, videos: int) -> None:
        """Start the decoder processes for so many videos now, so that they import libraries while a model loads."""

        def get_ready(reader: Reader) -> None:
            if isinstance(reader, DecoderProcess):
                reader.get_ready(resizes_with_torch)

        for _ in range(min(self.count, videos)):
            self.start(get_ready)  # A process that fails here fails again on its first sample, which reports that.

    def start(self, work: Callable[[Reader], T]) -> Future[T]:
        """Start some work, which gets its thread's reader."""
        return self._threads.submit(lambda: work(self._thread.reader))

    def in_order(self, works: Iterable[Callable[[Reader], T]]) -> Iterator[T]:
        """Yield the result of each piece of work, holding only a few at a time."""
        return (future.result() for future in read_ahead(map(self.start, works), 4 * self.count))

    def map(self, work: Callable[[Sample, Reader], T], samples: Iterable[Sample]) -> Iterator[T | Dropped]:
        """Yield the result of `work` on each sample, in order, or `Dropped` for a bad one."""
        return self.in_order(partial(or_dropped, work, sample) for sample in samples)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._on_gpu:
            self._on_gpu.close()
        for decoder in self._decoders:
            decoder.may_start = False
            decoder.close()
        self._threads.shutdown()


def start_workers(video: VideoConfig, count: int | None, device: Any) -> WorkerPool:
    """Return a rank's workers, which decode on its device if `video.decoder` asks for that and it is a GPU."""
    if video.decoder == "nvdec" and device.type == "cuda":
        from vidllm.data.media.nvdec.decoder import WORKERS, NvdecDecoder

        on_gpu = NvdecDecoder(device, video.timeout)
        return WorkerPool(WORKERS if count is None else count, "pyav", video.timeout, on_gpu)
    if video.decoder == "nvdec":
        log.info("video.decoder is nvdec, but the CPU decodes all videos, since there is no GPU.")
    return WorkerPool(count_workers(count), video.decoder, video.timeout)


def or_dropped(work: Callable[..., T], sample: Sample, *arguments: Any) -> T | Dropped:
    """Return what `work` gives for a sample, or why that sample is bad."""
    try:
        return work(sample, *arguments)
    except BadSample as error:
        return Dropped(sample.id, sample.location, str(error))


def read_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield the items, each only once `count` more have been drawn."""
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    while queue:
        yield queue.popleft()
