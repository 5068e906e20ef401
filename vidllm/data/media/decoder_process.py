"""Decode in a process of its own, so that a decoder that crashes or never returns costs one sample."""

import ctypes
import importlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from vidllm.data.media.planning import Correction, MediaInfo
from vidllm.data.media.reader import LocalReader, Reader
from vidllm.data.media.scanning import Block, Survey
from vidllm.errors import BadSample, VidllmError
from vidllm.types import FileRef, FramePlan, Media, Pixels, TorchResize

START_SECONDS = 300
_SCAN_SECONDS = 3600
"""A call may have to read a day's recording, or to decode hours of one that cannot seek."""
_EXIT_SECONDS = 2
_PR_SET_PDEATHSIG = 1
_NO_MEDIA = Media("video", (FileRef(""),))


class DecoderProcess(Reader):
    """A `LocalReader` in a process that is started on first use, and again after each death."""

    def __init__(self, backend: str, timeout: float) -> None:
        self._backend = backend
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None
        self.may_start = True

    def estimate(self, media: Media) -> MediaInfo | None:
        return self._call("estimate", media)

    def probe(self, media: Media) -> MediaInfo:
        return self._call("probe", media)

    def decode(self, media: Media, plan: FramePlan) -> Pixels:
        if isinstance(plan.resize, TorchResize):
            self._call("get_ready", media, True, seconds=START_SECONDS)  # That does not count as decoding.
        return self._call("decode", media, plan)

    def survey(self, media: Media) -> Survey:
        return self._call("survey", media, seconds=_SCAN_SECONDS)

    def scan(self, media: Media, plans: Sequence[FramePlan], in_order: bool) -> Block:
        return self._call("scan", media, plans, in_order, seconds=_SCAN_SECONDS)

    def get_ready(self, imports_torch: bool) -> None:
        """Start the process ahead of its first medium."""
        self._call("get_ready", _NO_MEDIA, imports_torch, seconds=START_SECONDS)

    def close(self) -> str:
        """End the process, and say how it ended."""
        process = self._process
        self._process = None
        if process is None:
            return "closed"
        process.kill()
        status = process.wait()
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"

    def _call(self, method: str, media: Media, *arguments: Any, seconds: float | None = None) -> Any:
        """Return what a method of the process's reader gives."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            self._pipe.send((method, media, *arguments))
            if not self._pipe.poll(self._timeout if seconds is None else seconds):
                self.close()
                limit = f"{self._timeout:g} s (video.timeout)" if seconds is None else f"{seconds:g} s"
                raise BadSample(f"{media.files[0]}: decoding took over {limit}.")
            reply = self._pipe.recv()
            if isinstance(reply, Exception):
                raise reply
            return self._receive_frames(reply) if type(reply) is tuple else reply
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # Its socket closes before its own exit status is there.
                if process := self._process:
                    process.wait(_EXIT_SECONDS)
            raise BadSample(f"{media.files[0]}: the decoder crashed ({self.close()}).") from None

    def _start(self) -> None:
        if not self.may_start:
            raise BadSample("the workers were closed.")
        self._socket, theirs = socket.socketpair()
        code = f"from {__name__} import serve; serve({theirs.fileno()}, {self._backend!r})"
        self._process = start_python(code, theirs)
        self._pipe = Connection(os.dup(self._socket.fileno()))
        with suppress(EOFError):
            if self._pipe.poll(START_SECONDS):
                return self._pipe.recv()
        raise VidllmError(f"A decoder process did not start ({self.close()}). Try `{sys.executable} -c 'import av'`.")

    def _receive_frames(self, shape: tuple[int, ...]) -> np.ndarray:
        # One system call straight into the array, so that this thread hardly competes for the trainer's GIL.
        frames = np.empty(shape, np.uint8)
        rest = frames.reshape(-1).data
        while len(rest):
            received = self._socket.recv_into(rest[: 1 << 30], 0, socket.MSG_WAITALL)
            if not received:
                raise EOFError
            rest = rest[received:]
        return frames


class _ServedReader(LocalReader):
    def get_ready(self, _: Media, imports_torch: bool) -> None:
        if imports_torch:
            importlib.import_module("torch")


def start_python(code: str, theirs: socket.socket, **variables: str) -> subprocess.Popen[bytes]:
    """Run code in a fresh interpreter, which gets this socket. A fork would inherit readers, threads and CUDA."""
    # A scheduler signals every process of the job, and the step must still end. This thread's mask is inherited.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)} | variables
    with theirs:
        return subprocess.Popen(
            [sys.executable, "-c", code], pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=env
        )


def serve(descriptor: int, backend: str) -> None:
    """Do all that a decoder process does."""
    become_decoder()
    answer_requests(descriptor, _ServedReader(backend))


def become_decoder() -> None:
    """Make this process yield to the trainer, and end with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # Die with the parent, even when stuck inside a codec.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(5)  # A late frame can wait in the queue; a late kernel launch idles the GPU.


def answer_requests(descriptor: int, reader: object) -> None:
    """Call a reader's methods as the parent asks on this socket, until it closes. Frames follow their shape, raw."""
    os.set_inheritable(descriptor, False)  # Else a helper program would keep it open after a crash.
    pipe = Connection(os.dup(descriptor))
    raw = socket.socket(fileno=descriptor)
    pipe.send(None)
    while True:
        try:
            method, media, *arguments = pipe.recv()
        except EOFError:
            return
        try:
            result = getattr(reader, method)(media, *arguments)
        except (VidllmError, Correction) as error:
            result = error
        except Exception as error:
            result = BadSample(f"{media.files[0]}: decoding it fails with {type(error).__name__}: {error}.")
        if isinstance(result, np.ndarray):
            pipe.send(result.shape)
            raw.sendall(np.ascontiguousarray(result).reshape(-1).data)
        else:
            pipe.send(result)
        del result
