"""Patches that make something happen inside a run. Each is a context manager that every rank enters."""

import concurrent.futures
import contextlib
import math
import os
import re
import signal
import time
from unittest import mock

import torch
import torch.distributed as dist

from support import tiny
from vidllm.data.batching.workers import PendingBatch
from vidllm.training.lookahead import Lookahead


@contextlib.contextmanager
def stopping_after(step):
    """Put the stop file there as that update begins."""
    from vidllm.training.step import Updater

    real = Updater.__call__

    def update(self, number, *rest):
        if number == step:
            (self.config.output_dir / "STOP").touch()
        return real(self, number, *rest)

    with mock.patch.object(Updater, "__call__", update):
        yield


@contextlib.contextmanager
def poisoned(calls):
    """On rank 1 alone, these backward passes get a NaN."""
    from vidllm.distributed import collectives
    from vidllm.distributed.zero.engine import Engine

    real, made = Engine.backward, []

    def backward(self, loss, last):
        made.append(None)
        real(self, loss * math.nan if collectives.rank() == 1 and len(made) in calls else loss, last)

    with mock.patch.object(Engine, "backward", backward):
        yield


TROUBLES = {
    "sleeps": lambda: time.sleep(600),
    "keeps the GIL": lambda: re.match("(a+)+b", "a" * 60),
    "makes another collective call": lambda: dist.all_reduce(torch.zeros(1), group=dist.new_group([0, 1])),
    "dies": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "raises": lambda: 1 / 0,
}


@contextlib.contextmanager
def in_update_four(trouble):
    """Rank 1 gets into trouble in the forward pass of its sample `turns`."""
    from vidllm.model.video_llm import VideoLLM

    real, calls = VideoLLM.forward, []

    def forward(*args):
        calls.append(None)
        if len(calls) == 4 and os.environ["RANK"] == "1":
            TROUBLES[trouble]()
        return real(*args)

    with mock.patch.object(VideoLLM, "forward", forward):
        yield


@contextlib.contextmanager
def before_each_update(action):
    from vidllm.training.step import Updater

    real = Updater.__call__
    with mock.patch.object(Updater, "__call__", lambda self, step, *rest: action(step) or real(self, step, *rest)):
        yield


FRAME_BYTES = (tiny.EDGE // 8) ** 2 * tiny.VISION["hidden_size"] * 4


@contextlib.contextmanager
def looking_ahead(frames, log):
    """Decoding is never late here. `log` gets a line for each update, with the frames that were encoded for it."""
    real = Lookahead._encode

    def encode(self, rows):
        with log.open("a") as stream:
            print(sum(len(video) for row in rows for video in row.frames), file=stream)
        return real(self, rows)

    with (
        mock.patch(
            "vidllm.training.trainer.Lookahead", lambda encoder, *_: Lookahead(encoder, frames * FRAME_BYTES, 0)
        ),
        mock.patch.object(PendingBatch, "is_ready", lambda self: bool(concurrent.futures.wait(self.futures))),
        mock.patch.object(Lookahead, "_encode", encode),
    ):
        yield
