"""Bring chunks of frames to the tower's device as bytes, while the tower works on the chunk before."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

_THREADS = 4
"""On a busy host, one thread takes half as long to stack a chunk as the GPU takes to encode it."""


class _Stacking(NamedTuple):
    frames: torch.Tensor
    copies: Sequence[Future[Any]]
    """They fill `frames`."""


class Uploads:
    """Stacks frames in pinned memory on threads of its own, and copies them on a stream of its own."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None

    def __call__(self, chunks: Iterable[list[Any]], device: torch.device) -> Iterator[torch.Tensor]:
        """Yield each list of frames as one tensor on the device. Either all are arrays, or all are tensors."""
        with ThreadPoolExecutor(_THREADS, "vidllm-frames") as threads:
            waiting = None
            for chunk in chunks:
                if isinstance(chunk[0], torch.Tensor):
                    yield torch.stack(chunk).to(device)
                    continue
                before, waiting = waiting, _start_stacking(chunk, device, threads)
                if before:
                    yield self._send(before, device)
            if waiting:
                yield self._send(waiting, device)

    def _send(self, stacking: _Stacking, device: torch.device) -> torch.Tensor:
        for copy in stacking.copies:
            copy.result()
        if device.type != "cuda":
            return stacking.frames.to(device)
        self._stream = self._stream or torch.cuda.Stream(device)
        with torch.cuda.stream(self._stream):
            frames = stacking.frames.to(device, non_blocking=True)
        torch.cuda.current_stream(device).wait_stream(self._stream)
        frames.record_stream(torch.cuda.current_stream(device))
        return frames


def _start_stacking(chunk: list[np.ndarray], device: torch.device, threads: Executor) -> _Stacking:
    # Pinning on another thread would open a context on the first GPU.
    frames = torch.empty(len(chunk), *chunk[0].shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
    bounds = pairwise(sorted({len(chunk) * part // _THREADS for part in range(_THREADS + 1)}))
    target = frames.numpy()
    return _Stacking(frames, [threads.submit(np.stack, chunk[a:b], out=target[a:b]) for a, b in bounds])
