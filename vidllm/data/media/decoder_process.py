"""Decode in a process of its own, so that a decoder that crashes or never returns costs one sample."""

import ctypes
import importlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from vidllm.data.media.frame_sampling import DelegatedSampling, Sampling, SamplingRule
from vidllm.data.media.read import Header, Video, read_header, read_media
from vidllm.data.media.resizing import AnyResize, ResizeRule, TorchResize
from vidllm.errors import BadSample, VidllmError
from vidllm.types import Media

START_SECONDS, _EXIT_SECONDS = 300, 2
_PR_SET_PDEATHSIG = 1


class _Question(NamedTuple):
    rule: str
    arguments: tuple[Any, ...]


_serving = threading.local()


@dataclass
class AskParent:
    """Stands for one of the parent's functions in the decoder's process."""

    rule: str

    def __call__(self, *arguments: Any) -> Any:
        """Return what the function does."""
        _serving.pipe.send(_Question(self.rule, arguments))
        if isinstance(answer := _serving.pipe.recv(), TorchResize):
            importlib.import_module("torch")
        _serving.pipe.send(None)
        return answer


class DecoderProcess:
    """One decoder process, started on first use and again after each death. For use by one thread."""

    def __init__(self, backend: str, timeout: float) -> None:
        self._backend, self._timeout, self._import_seconds = backend, timeout, float(START_SECONDS)
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, media: Media, sampling: Sampling, resize: AnyResize) -> Video:
        """Return the frames that `read_media` gives in the decoder's process."""
        reply = self._call_with_rules(read_media, media, sampling, resize, self._backend)
        assert isinstance(reply, Video)
        return reply

    def header(self, media: Media, fps: float, with_size: bool) -> Header:
        """Return what `read_header` gives in the decoder's process."""
        return self._call(read_header, media, fps, with_size, rules={})

    def _call_with_rules(
        self, function: Callable[..., Any], media: Media, sampling: Sampling, resize: AnyResize, last: Any, **rules: Any
    ) -> Any:
        """A model's own rules need transformers, so they stay in this process, and the decoder asks for results."""
        if isinstance(sampling, SamplingRule):
            rules["sampling"], sampling = sampling.rule, replace(sampling, rule=AskParent("sampling"))
        elif isinstance(sampling, DelegatedSampling):
            rules["sampling"], sampling = sampling.chooser, replace(sampling, chooser=AskParent("sampling"))
        if isinstance(resize, ResizeRule):
            rules["resize"], resize = resize.rule, replace(resize, rule=AskParent("resize"))
        return self._call(function, media, sampling, resize, last, rules=rules)

    def _call(
        self, function: Callable[..., Any], media: Media, *arguments: Any, rules: Mapping[str, Callable[..., Any]]
    ) -> Any:
        if self._process is None or self._process.poll() is not None:
            self._start()
        try:
            self._pipe.send((function, media, *arguments))
            reply = self._reply(media, rules)
            if isinstance(reply, VidllmError):
                raise reply
            return Video(self._receive_frames(reply[0]), *reply[1:]) if type(reply) is tuple else reply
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

    def _reply(self, media: Media, rules: Mapping[str, Callable[..., Any]]) -> Any:
        """Answer the decoder's questions until its result comes."""
        deadline = time.monotonic() + self._timeout
        try:
            while self._pipe.poll(max(deadline - time.monotonic(), 0)):
                if not isinstance(message := self._pipe.recv(), _Question):
                    return message
                answer, began = rules[message.rule](*message.arguments), time.monotonic()
                self._pipe.send(answer)
                if not self._pipe.poll(self._import_seconds):
                    break
                self._pipe.recv()  # The decoder has imported what the answer needs, which is not decoding.
                deadline += time.monotonic() - began
        except (EOFError, OSError):
            raise
        except BaseException:  # A rule failed, and the decoder still waits for it.
            self.close()
            raise
        self.close()
        raise BadSample(f"{media.files[0]}: decoding took over {self._timeout:g} s (video.timeout).")

    def _start(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._process = start_python(f"from {__name__} import serve; serve({theirs.fileno()})", theirs)
        self._pipe = Connection(os.dup(self._socket.fileno()))
        try:
            if self._pipe.poll(START_SECONDS):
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


def start_python(code: str, theirs: socket.socket, **variables: str) -> subprocess.Popen[bytes]:
    """Run code in a fresh interpreter, which gets this socket. A fork would inherit readers, threads and CUDA."""
    # A scheduler signals every process of the job, and the step must still end. This thread's mask is inherited.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
    env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)} | variables
    with theirs:
        return subprocess.Popen(
            [sys.executable, "-c", code], pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=env
        )


def serve(descriptor: int) -> None:
    """Do all that a decoder process does."""
    become_decoder()
    answer_requests(descriptor)


def become_decoder() -> None:
    """Make this process yield to the trainer, and end with it."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # Die with the parent, even when stuck inside a codec.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(5)  # A late frame can wait in the queue; a late kernel launch idles the GPU.


def answer_requests(descriptor: int) -> None:
    """Answer the parent's requests on this socket, until it closes."""
    os.set_inheritable(descriptor, False)  # Else a helper program would keep it open after a crash.
    pipe, raw = Connection(os.dup(descriptor)), socket.socket(fileno=descriptor)
    _serving.pipe = pipe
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
