"""Record GPU work once as a CUDA graph, which one call then replays. Small kernels cost more to launch than to run."""

import gc
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch

_memory = WeakKeyDictionary[torch.cuda.CUDAGraph, int]()


@contextmanager
def rehearsing() -> Iterator[None]:
    """Run the block's work where it will be recorded. Libraries set themselves up on first use, for each stream."""
    stream = _stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


@contextmanager
def recording(pool: Any = None, most_bytes: float = math.inf) -> Iterator[torch.cuda.CUDAGraph]:
    """Yield a graph that gets the block's work, which does not run. Graphs of one `pool` share their memory.

    The block must not wait for the GPU or copy from the host, and the tensors that it reads must stay in place.
    `most_bytes` is a generous bound on the memory that it takes.
    """
    graph = torch.cuda.CUDAGraph()
    # A graph has memory of its own, and none can be given back while it is recorded. Emptying the cache is the last
    # resort, since the next large pass must then get all its memory from the driver again.
    if _unreserved_bytes() < most_bytes:
        torch.cuda.empty_cache()
    reserved = torch.cuda.memory_reserved()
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
    _memory[graph] = max(torch.cuda.memory_reserved() - reserved, 0)


def graph_memory() -> int:
    """Return about how many bytes the graphs keep for themselves. torch counts them as cached, and so as free."""
    return sum(_memory.values())


def _unreserved_bytes() -> float:
    """Return how much more memory torch can get from the driver, within `train.gpu_memory`."""
    free, total = torch.cuda.mem_get_info()
    return min(free, torch.cuda.get_per_process_memory_fraction() * total - torch.cuda.memory_reserved())


@cache
def _stream(device: int) -> torch.cuda.Stream:
    """Return the stream for recording. torch hands out the same few in turn, and no other here has this priority."""
    return torch.cuda.Stream(device, priority=-1)
