"""The trainer's side of decoding on the GPU.

NVDEC runs in one process beside each rank, so that a file that crashes or hangs it cannot end the run. Its frames
reach the rank through shared GPU memory. What it fails on goes to the CPU's decoder, which decides if a file is bad.
"""

import logging
import math
import os
import socket
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from vidllm.data.media.decoder_process import START_SECONDS, DecoderProcess, start_python
from vidllm.data.media.file_names import is_video_file, with_suffixes
from vidllm.data.media.nvdec import reader
from vidllm.data.media.planning import MediaInfo
from vidllm.data.media.reader import Reader
from vidllm.errors import BadSample
from vidllm.types import FramePlan, Media, Pixels

log = logging.getLogger(__name__)

WORKERS = 8
"""The default number of videos at a time. They need few cores, and an H100 has seven decoders."""
MOST_FRAME_BYTES = 1 << 30
"""How much GPU memory the decoded frames of a rank may take. Further videos wait on the host."""
PROCESS_BYTES = 1200 << 20
WORKER_BYTES = 200 << 20
"""About what the decoder's process takes on the GPU by itself, and for each video of 1080p that it reads at once.

With eight videos of 720p it took 1.7 to 1.9 GiB on an H200.
"""
_MOST_REASONS = 10


class NvdecDecoder:
    """One GPU's decoder process, which all of a rank's workers use."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        on_gpu = device.type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu and device.index is None else device
        self._timeout = timeout
        self._stream = torch.cuda.Stream(self.device) if on_gpu else None
        self._starting = threading.Lock()
        self._counting = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self.is_usable = True
        self._frame_bytes = 0
        self._reasons = set[str]()

    def reader(self, on_cpu: Reader) -> Reader:
        """Return the reader for the calling thread, which leaves to `on_cpu` what NVDEC does not take."""
        if self._stream:  # A new thread has the first GPU, and would open a context there.
            with suppress(RuntimeError, AssertionError):  # The decoder's own process then fails, and says why.
                torch.cuda.set_device(self.device)
        return _Channel(self, self._timeout, on_cpu)

    def note_read_on_cpu(self, media: Media, reason: str) -> None:
        """Say why the CPU had to read a medium, once for each reason."""
        with self._counting:
            if self.is_usable and reason not in self._reasons and len(self._reasons) < _MOST_REASONS:
                self._reasons.add(reason)
                log.warning(f"video.decoder is nvdec, but the CPU decodes {media.files[0]} and any like it: {reason}.")

    def close(self) -> None:
        """End the process. Reads that are under way go to the CPU."""
        self.is_usable = False
        if process := self._process:
            process.kill()
            process.wait()

    def connect(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """Return the process, which is started unless it runs, and a new socket that it answers."""
        with self._starting:
            if self.is_usable and (self._process is None or self._process.poll() is not None):
                self._start()
            if not self.is_usable or self._process is None:
                self.close()
                raise BadSample("NVDEC is not available.")
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            return self._process, ours

    def receive(
        self, frames: torch.Tensor | None, shape: tuple[int, ...], start: int, new: torch.Tensor
    ) -> torch.Tensor:
        """Copy new frames from the shared buffer into a video's frames, which are allocated if they are None."""
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            frames = self._allocate(shape) if frames is None else frames
            frames[start : start + len(new)] = new
        if self._stream:
            self._stream.synchronize()
        return frames

    def _allocate(self, shape: tuple[int, ...]) -> torch.Tensor:
        size = math.prod(shape)
        with self._counting, suppress(torch.OutOfMemoryError):
            if self._frame_bytes + size <= MOST_FRAME_BYTES:
                frames = torch.empty(shape, dtype=torch.uint8, device=self.device)
                self._count(size)
                weakref.finalize(frames, self._count, -size)
                return frames
        return torch.empty(shape, dtype=torch.uint8)

    def _count(self, size: int) -> None:
        with self._counting:
            self._frame_bytes += size

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        code = f"import torch, {reader.__name__} as r; r.serve({theirs.fileno()}, torch.device('{self.device}'))"
        if not self._stream:
            code = f"import torch; torch.multiprocessing.set_sharing_strategy('file_system'); {code}"
        # Memory that grows in segments cannot be shared with another process on every system.
        self._process = start_python(code, theirs, PYTORCH_ALLOC_CONF="", PYTORCH_CUDA_ALLOC_CONF="")
        self._control.settimeout(START_SECONDS)
        answer = ""
        with suppress(OSError):
            answer = self._control.recv(1 << 12).decode(errors="replace")
        if answer != "ready" and self.is_usable:
            self.is_usable = False
            log.warning(f"video.decoder is nvdec, but the CPU decodes all videos: {answer or 'NVDEC did not start'}.")


class _Channel(DecoderProcess):
    """One thread's connection to the process. If it closes that, the other threads' present videos go to the CPU."""

    def __init__(self, decoder: NvdecDecoder, timeout: float, on_cpu: Reader) -> None:
        super().__init__("nvdec", timeout)
        self._decoder = decoder
        self._on_cpu = on_cpu

    def estimate(self, media: Media) -> MediaInfo | None:
        return self._on_cpu.estimate(media)

    def probe(self, media: Media) -> MediaInfo:
        if self._decoder.is_usable and is_video_file(media):
            with suppress(BadSample):  # Perhaps a bad file, and perhaps another thread's.
                return super().probe(media)
        return self._on_cpu.probe(media)

    def decode(self, media: Media, plan: FramePlan) -> Pixels:
        if not self._decoder.is_usable or not is_video_file(media) or plan.is_counted:
            return self._on_cpu.decode(media, plan)
        try:
            return self._decode_on_gpu(media, plan)
        except BadSample as error:
            reason = str(error).removeprefix(f"{with_suffixes(media).files[0]}: ").rstrip(".")
        frames = self._on_cpu.decode(media, plan)
        self._decoder.note_read_on_cpu(media, reason)
        return frames

    def _decode_on_gpu(self, media: Media, plan: FramePlan) -> Pixels:
        deadline = time.monotonic() + self._timeout
        chunk = self._call("begin", media, plan)
        frames = None
        filled = 0
        while True:
            if chunk.handle:
                self._shared = _opened(*chunk.handle)
            new = self._shared[: math.prod(chunk.shape)].view(chunk.shape)
            frames = self._decoder.receive(frames, (plan.num_frames, *chunk.shape[1:]), filled, new)
            filled += len(new)
            if filled == plan.num_frames:
                return frames if frames.device == self._decoder.device else frames.numpy()
            chunk = self._call("next_chunk", media, seconds=max(deadline - time.monotonic(), 0))

    def _start(self) -> None:
        try:
            self._process, self._socket = self._decoder.connect()
            self._pipe = Connection(os.dup(self._socket.fileno()))
            self._pipe.recv()
        except (EOFError, OSError):
            raise BadSample(f"the decoder crashed ({self.close()}).") from None


def _opened(rebuild: Callable[..., torch.Tensor], arguments: tuple[Any, ...]) -> torch.Tensor:
    """Return the buffer that a handle stands for."""
    try:
        return rebuild(*arguments)
    except RuntimeError as error:
        raise BadSample(f"GPU memory cannot be shared here ({str(error).splitlines()[0]}).") from None
