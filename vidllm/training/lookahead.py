"""Give the GPU the next update's frames while the optimizer steps, which is mostly work for the host."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import torch

from vidllm.config import TrainConfig
from vidllm.model.activations.free_memory import free_memory
from vidllm.types import MicroBatch
from vidllm.vision.streaming import LAYER_WORK, StreamingEncoder

_FEATURE_BYTES = 1 << 29


def room_ahead(train: TrainConfig) -> int:
    """Return how many bytes of features a GPU may hold ahead. A trained tower's would be out of date."""
    return _FEATURE_BYTES if train.lr.tower is None and train.kernels == "fast" else 0


class Lookahead:
    """Makes no collective call, and a row's features are the same whenever they are made."""

    def __init__(self, encoder: StreamingEncoder, room: int, stepped: int) -> None:
        """`room` is bytes of features, and `stepped` the weights that the optimizer steps at a time."""
        tower, weight = encoder.tower, next(encoder.tower.parameters())
        frame = tower.patches * tower.width * weight.itemsize
        self._encoder, self._device, self._most_frames = encoder, weight.device, room // frame
        # The features, two layers' work on a chunk, and the step's gradients in fp32.
        self._needed = room + 2 * LAYER_WORK * encoder.chunk_frames * frame + 4 * stepped
        # The step waits for its own stream several times, and must not wait for the tower.
        self._stream = torch.cuda.Stream() if weight.is_cuda else None
        self._thread = ThreadPoolExecutor(1, "vidllm-tower")
        self._ready: list[tuple[MicroBatch, torch.Tensor]] = []

    def features(self, row: MicroBatch) -> torch.Tensor:
        """Return the row's features, which are made now unless they were made ahead."""
        if self._ready and list(map(id, self._ready[0][0].frames)) == list(map(id, row.frames)):
            return self._ready.pop(0)[1]
        return self._encoder(*row.frames)

    @contextmanager
    def encoding(self, rows: Sequence[MicroBatch]) -> Iterator[None]:
        """While the body runs, encode as many of the rows, from the first on, as there is room for."""
        self._ready = []
        rows = list(rows) if free_memory(self._device) >= self._needed else []
        while rows and sum(len(frames) for row in rows for frames in row.frames) > self._most_frames:
            rows.pop()
        if self._stream:  # Earlier features may still be in use, and their memory will be this stream's again.
            self._stream.wait_stream(torch.cuda.current_stream())
        encoded = self._thread.submit(self._encode, rows)
        yield
        self._ready = encoded.result()
        if self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)

    def close(self) -> None:
        self._thread.shutdown()

    def _encode(self, rows: Sequence[MicroBatch]) -> list[tuple[MicroBatch, torch.Tensor]]:
        if self._stream:
            torch.cuda.set_stream(self._stream)  # For this thread alone.
        ready = []
        with suppress(torch.OutOfMemoryError):  # The rest are left to their own update, so that this one is not lost.
            for row in rows:
                ready.append((row, self._encoder(*row.frames)))
        return ready
