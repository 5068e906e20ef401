"""Patches that make something happen inside a run. Each is a context manager that every rank enters."""

import concurrent.futures
import contextlib
import math
import os
import pkgutil
import re
import signal
import time
from dataclasses import replace
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from support import tiny
from vidllm.types import count_frames
from vidllm.vision.features import FeaturePrefetcher


def stopping_after(last):
    """Put the stop file there as that step begins."""
    return before_each_step(lambda loop, step: (loop._run.config.output_dir / "STOP").touch() if step == last else None)


@contextlib.contextmanager
def poisoned(calls, engine="vidllm.distributed.zero.engine.Engine"):
    """On rank 1 alone, these backward passes get a NaN."""
    from vidllm.distributed import collectives

    Engine = pkgutil.resolve_name(engine)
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
def in_step_four(trouble):
    """Rank 1 gets into trouble in the forward pass of its sample `turns`."""
    from vidllm.model.video_llm import VideoLLM

    real, calls = VideoLLM.forward, []

    def forward(*args, **options):
        calls.append(None)
        if len(calls) == 4 and os.environ["RANK"] == "1":
            TROUBLES[trouble]()
        return real(*args, **options)

    with mock.patch.object(VideoLLM, "forward", forward):
        yield


@contextlib.contextmanager
def before_each_step(action):
    from vidllm.training.loop import TrainLoop

    real = TrainLoop._take_step

    def take_step(loop, step):
        action(loop, step)
        return real(loop, step)

    with mock.patch.object(TrainLoop, "_take_step", take_step):
        yield


FRAME_BYTES = (tiny.EDGE // 8) ** 2 * tiny.VISION["hidden_size"] * 4


@contextlib.contextmanager
def prefetching(frames, log):
    """Decoding is never late here. `log` gets a line for each step, with the frames that were encoded ahead in it."""
    from vidllm.pipeline.training_loader import PendingBatch
    from vidllm.training.strategy import Strategy

    encode, choose = FeaturePrefetcher._encode, Strategy.choose

    def logged(self, upcoming):
        with log.open("a") as stream:
            print(sum(map(count_frames, upcoming)), file=stream)
        return encode(self, upcoming)

    with (
        mock.patch.object(
            Strategy, "choose", lambda *a, **k: replace(choose(*a, **k), prefetch_bytes=frames * FRAME_BYTES)
        ),
        mock.patch.object(
            PendingBatch, "is_ready", lambda self: bool(concurrent.futures.wait([task() for task in self.tasks]))
        ),
        mock.patch.object(FeaturePrefetcher, "_encode", logged),
    ):
        yield


def terminate():
    """Signal this rank and its decoders, as a scheduler does, and again as a launcher that passes the signal on."""
    for process in [*psutil.Process().children(recursive=True), psutil.Process(), psutil.Process()]:
        process.terminate()
    time.sleep(0.5)


def terminated_in(activity):
    from vidllm.evaluation.evaluator import Evaluator

    if activity == "a step":
        return before_each_step(lambda _, step: terminate() if step == 3 else None)
    real = Evaluator.__call__
    return mock.patch.object(Evaluator, "__call__", lambda *args: terminate() or real(*args))


def terminated_twice():
    def twice(_, step):
        if step == 2:
            terminate()
            time.sleep(1)
            terminate()
            time.sleep(60)

    return before_each_step(twice)


def with_another_parser():
    """A later version, which has an empty cache and cannot read these records at all."""
    return mock.patch.multiple(
        "vidllm.data.index_cache", INDEX_VERSION=-1, _read_rows=mock.Mock(side_effect=AssertionError("It is parsed."))
    )


def with_no_room_to_gather():
    """The weights stay sharded in an evaluation, as those of a model that no card holds whole."""
    return mock.patch("vidllm.training.build.GATHERED_SHARE", 0)


def refusing_fetches_in_evaluation():
    from deepspeed.runtime.zero.partitioned_param_coordinator import PartitionedParameterCoordinator as Coordinator

    real = Coordinator.fetch_sub_module

    def fetch(coordinator, module, forward):
        assert module.training, "ZeRO-3 fetches a module in an evaluation."
        real(coordinator, module, forward)

    return mock.patch.object(Coordinator, "fetch_sub_module", fetch)


@contextlib.contextmanager
def replaying(log):
    """Replay small micro-batches, also on a CPU. `log` gets a `g` for each that is a graph's, and else a `p`."""
    import torch

    from support.graphs import emulated_graphs
    from vidllm.model.replayed_decoder import ReplayedDecoder
    from vidllm.training.strategy import Strategy

    real = ReplayedDecoder.__call__

    def logged(decoder, *arguments):
        hidden = real(decoder, *arguments)
        with log.open("a") as stream:
            stream.write("g" if decoder._graphs else "p")
        return hidden

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(ReplayedDecoder, "__call__", logged))
        if not torch.cuda.is_available():
            stack.enter_context(emulated_graphs())
            stack.enter_context(mock.patch.object(Strategy, "replayed_tokens", return_value=4096))
        yield


@contextlib.contextmanager
def wanting_graphs_with_no_room_to_gather():
    """The model would decode under CUDA graphs if it were whole. A graph would hold where fetched weights once were."""
    from vidllm.model.fast_path import FastPath

    real = FastPath.choose
    with (
        with_no_room_to_gather(),
        mock.patch.object(FastPath, "choose", lambda *arguments: replace(real(*arguments), replays=True)),
        mock.patch("vidllm.inference.generator.has_range_kernel"),
        mock.patch("vidllm.model.generation.loop.rehearsing", side_effect=AssertionError("A graph is prepared.")),
    ):
        yield
