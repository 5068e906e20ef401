"""Decode in a process of its own, so that a decoder that crashes or never returns costs one sample."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Video, read_duration, read_media
from vidllm.errors import BadSample, VidllmError
from vidllm.types import Media, Resize

_START_SECONDS, _EXIT_SECONDS = 300, 2
_PR_SET_PDEATHSIG = 1


class DecoderProcess:
    """One decoder process, started on first use and again after each death. For use by one thread."""

    def __init__(self, backend: str, timeout: float) -> None:
        self._backend, self._timeout = backend, timeout
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, media: Media, sampling: Sampling, resize: Resize | None) -> Video:
        """Return the frames that `read_media` gives in the decoder's process."""
        return self._call(read_media, media, sampling, resize, self._backend)

    def duration(self, media: Media, fps: float) -> float | None:
        """Return the duration that `read_duration` gives in the decoder's process."""
        return self._call(read_duration, media, fps)

    def _call(self, function: Callable[..., Any], media: Media, *arguments: Any) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            self._pipe.send((function, media, *arguments))
            if not self._pipe.poll(self._timeout):
                self.close()
                raise BadSample(f"{media.files[0]}: decoding took over {self._timeout:g} s (video.timeout).")
            reply = self._pipe.recv()
            if isinstance(reply, VidllmError):
                raise reply
            return Video(self._receive_frames(reply[0]), *reply[1:]) if isinstance(reply, tuple) else reply
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):  # Its socket closes before its own exit status is there.
                if process := self._process:
                    process.wait(_EXIT_SECONDS)
            raise BadSample(f"{media.files[0]}: the decoder crashed ({self.close()}).") from None

    def close(self) -> str:
        """End the process, and say how it ended."""
        process, self._process = self._process, None
        if process is None:
            return "closed"
        process.kill()
        status = process.wait()
        return signal.Signals(-status).name if status < 0 else f"exit status {status}"

    def _start(self) -> None:
        # A fresh interpreter, not a fork: no reader, thread or CUDA state crosses over, and torch is never imported.
        self._socket, theirs = socket.socketpair()
        # A scheduler sends its warning signal to every process of the job. The mask is this thread's, and is inherited.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        self._pipe = Connection(os.dup(self._socket.fileno()))
        try:
            if self._pipe.poll(_START_SECONDS):
                return self._pipe.recv()
        except EOFError:
            pass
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


def _serve(descriptor: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # Die with the parent, even when stuck inside a codec.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(5)  # A late frame can wait in the queue; a late kernel launch idles the GPU.
    pipe, raw = Connection(os.dup(descriptor)), socket.socket(fileno=descriptor)
    pipe.send(None)
    while True:
        try:
            function, *arguments = pipe.recv()
        except EOFError:
            return
        try:
            result = function(*arguments)
        except VidllmError as error:
            result = error
        except Exception as error:
            result = BadSample(f"{arguments[0].files[0]}: decoding it fails with {type(error).__name__}: {error}.")
        if isinstance(result, Video):
            pipe.send((result.frames.shape, result.times, result.duration))
            raw.sendall(np.ascontiguousarray(result.frames).reshape(-1).data)
        else:
            pipe.send(result)
        del result


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
