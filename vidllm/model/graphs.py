"""Record GPU work once as a CUDA graph, which one call then replays. Small kernels cost more to launch than to run."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


@contextmanager
def rehearsing() -> Iterator[None]:
    """Run the block's work where it will be recorded. Libraries set themselves up on first use, for each stream."""
    stream = _stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def recording(pool: Any = None) -> Iterator[torch.cuda.CUDAGraph]:
    """Yield a graph that gets the block's work, which does not run. Graphs of one `pool` share their memory.

    The block must not wait for the GPU or copy from the host, and the tensors that it reads must stay in place.
    """
    graph = torch.cuda.CUDAGraph()
    torch.cuda.empty_cache()  # A graph has memory of its own, and none can be given back while it is recorded.
    collects = gc.isenabled()
    gc.disable()  # Freeing another graph would end the recording.
    try:
        with rehearsing():
            graph.capture_begin(pool, capture_error_mode="thread_local")  # Other threads go on decoding and encoding.
            try:
                yield graph
            finally:
                graph.capture_end()
    finally:
        if collects:
            gc.enable()


@cache
def _stream(device: int) -> torch.cuda.Stream:
    """Return the stream for recording. torch hands out the same few in turn, and no other here has this priority."""
    return torch.cuda.Stream(device, priority=-1)
