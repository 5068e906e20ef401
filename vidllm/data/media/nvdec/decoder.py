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
import weakref
from contextlib import nullcontext, suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from vidllm.data.media.decoder_process import START_SECONDS, AskParent, DecoderProcess, start_python
from vidllm.data.media.file_names import with_suffixes
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.nvdec import reader
from vidllm.data.media.read import Video, blank_frames, is_video_file
from vidllm.data.media.resizing import ResizeRule
from vidllm.errors import BadSample
from vidllm.types import Media, Resize

log = logging.getLogger(__name__)

WORKERS = 8
"""The default number of videos at a time. They need few cores, and an H100 has seven decoders."""
MOST_FRAME_BYTES = 1 << 30
"""How much GPU memory the decoded frames of a rank may take. Further videos wait on the host."""
PROCESS_BYTES, WORKER_BYTES = 1200 << 20, 200 << 20
"""About what the decoder's process takes on the GPU by itself, and for each video of 1080p that it reads at once.

With eight videos of 720p it took 1.7 to 1.9 GiB on an H200.
"""
_MOST_REASONS = 10


class NvdecDecoder:
    """Reads videos on one GPU, for any number of threads."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        on_gpu = device.type == "cuda"
        self._device = torch.device("cuda", torch.cuda.current_device()) if on_gpu and device.index is None else device
        self._timeout, self._stream = timeout, torch.cuda.Stream(self._device) if on_gpu else None
        self._own, self._starting, self._counting = threading.local(), threading.Lock(), threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_usable, self._frame_bytes, self._reasons = True, 0, set[str]()

    def read(self, media: Media, sampling: Sampling, resize: Resize | ResizeRule) -> Video | None:
        """Return a video whose frames are on the GPU, or None if the CPU must read this medium."""
        if not self._is_usable or not is_video_file(media := with_suffixes(media)):
            return None
        if not hasattr(self._own, "channel"):
            self._own.channel = _Channel(self, self._timeout)
        try:
            reply, frames = self._own.channel.read_on_gpu(media, sampling, resize)
        except BadSample as error:  # Perhaps a bad file, and perhaps another thread's.
            reply = reader.Declined(str(error).removeprefix(f"{media.files[0]}: ").rstrip("."))
        if isinstance(reply, reader.Declined):
            self._own.reason = reply.reason
            return None
        if frames.device != self._device:
            return Video(frames.numpy(), *reply)
        return Video(blank_frames(*frames.shape[:3]), reply.times, reply.duration, frames)

    def start_thread(self) -> None:
        """Give the calling thread this rank's GPU. A new thread has the first GPU, and would open a context there."""
        if self._stream:
            with suppress(RuntimeError, AssertionError):  # The decoder's own process then fails, and says why.
                torch.cuda.set_device(self._device)

    def note_read_on_cpu(self, media: Media) -> None:
        """Say why the CPU had to read the medium that `read` last declined in this thread, once for each reason."""
        reason = vars(self._own).pop("reason", None)
        with self._counting:
            if reason and self._is_usable and reason not in self._reasons and len(self._reasons) < _MOST_REASONS:
                self._reasons.add(reason)
                log.warning(f"video.decoder is nvdec, but the CPU decodes {media.files[0]} and any like it: {reason}.")

    def close(self) -> None:
        """End the process. Reads that are under way return None."""
        self._is_usable = False
        if process := self._process:
            process.kill()
            process.wait()

    def connect(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """Return the process, which is started unless it runs, and a new socket that it answers."""
        with self._starting:
            if self._is_usable and (self._process is None or self._process.poll() is not None):
                self._start()
            if not self._is_usable or self._process is None:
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
                frames = torch.empty(shape, dtype=torch.uint8, device=self._device)
                self._count(size)
                weakref.finalize(frames, self._count, -size)
                return frames
        return torch.empty(shape, dtype=torch.uint8)

    def _count(self, size: int) -> None:
        with self._counting:
            self._frame_bytes += size

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        code = f"import torch, {reader.__name__} as r; r.serve({theirs.fileno()}, torch.device('{self._device}'))"
        if not self._stream:
            code = f"import torch; torch.multiprocessing.set_sharing_strategy('file_system'); {code}"
        # Memory that grows in segments cannot be shared with another process on every system.
        self._process = start_python(code, theirs, PYTORCH_ALLOC_CONF="", PYTORCH_CUDA_ALLOC_CONF="")
        self._control.settimeout(START_SECONDS)
        answer = ""
        with suppress(OSError):
            answer = self._control.recv(1 << 12).decode(errors="replace")
        if answer != "ready" and self._is_usable:
            self._is_usable = False
            log.warning(f"video.decoder is nvdec, but the CPU decodes all videos: {answer or 'NVDEC did not start'}.")


class _Channel(DecoderProcess):
    """One thread's connection to the process. If it closes that, the other threads' present videos go to the CPU."""

    def __init__(self, decoder: NvdecDecoder, timeout: float) -> None:
        super().__init__("nvdec", timeout)
        self._decoder, self._import_seconds = decoder, timeout  # It has imported all that it needs.

    def read_on_gpu(self, media: Media, sampling: Sampling, resize: Resize | ResizeRule) -> tuple[Any, Any]:
        frames, filled = None, 0

        def deliver(shape: tuple[int, ...], count: int, handle: Any) -> None:
            nonlocal frames, filled
            try:
                if handle:
                    rebuild, arguments = handle
                    self._shared = rebuild(*arguments)
            except RuntimeError as error:
                raise BadSample(f"GPU memory cannot be shared here ({str(error).splitlines()[0]}).") from None
            new = self._shared[: count * math.prod(shape[1:])].view(count, *shape[1:])
            frames, filled = self._decoder.receive(frames, shape, filled, new), filled + count

        reply = self._call_with_rules(reader.read, media, sampling, resize, AskParent("deliver"), deliver=deliver)
        return reply, frames

    def _start(self) -> None:
        try:
            self._process, self._socket = self._decoder.connect()
            self._pipe = Connection(os.dup(self._socket.fileno()))
            self._pipe.recv()
        except (EOFError, OSError):
            raise BadSample(f"the decoder crashed ({self.close()}).") from None
