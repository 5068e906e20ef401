"""One run of bench.py. It imports first and then reads its task, so that it can start while another run has the GPU."""

import json
import sys
import time
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from vidllm.runtime.launch import prepare_environment

prepare_environment()  # The threads and the allocator that `vidllm train` has.

import os
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import fla_guard
import peer
import peft_peer
import torch

from vidllm import Trainer, load_config
from vidllm.cli.plan import step_sizes
from vidllm.distributed.zero.config import with_user_file, zero_settings
from vidllm.families.defaults import resolve_run
from vidllm.objectives.dpo.reference import ReferenceLogProbs
from vidllm.training.memory_plan import MemoryPlanner


def write_plan(folder: Path, overrides: list[str], steps: int, ranks: int) -> None:
    """Record what `vidllm plan` says of a run that has only one of the steps, for each of them."""
    memory = torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else 139.8 * 2**30
    config, user_file = with_user_file(load_config(folder / "run.yaml", [*overrides, f"train.steps={steps}"]))
    sizes = step_sizes(config)
    config, family = resolve_run(config)
    planners = (MemoryPlanner(family, config, user_file, sizes.only(slice(step, step + 1))) for step in range(steps))
    planned = [sum(planner.estimate(config, ranks, memory).gpu.values()) / 2**30 for planner in planners]
    (folder / "planned.json").write_text(json.dumps(planned))


def profile(folder: Path, steps: Iterator[dict[str, Any]]) -> None:
    """Take one more step, and write its kernels by their time on the GPU."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        next(steps)
    on_gpu = [event for event in profiler.events() if event.device_type.name == "CUDA" and not event.is_user_annotation]
    spans = [(event.time_range.start, event.time_range.end, event.name[:160]) for event in on_gpu]
    (folder / "profile.json").write_text(json.dumps(sorted(spans)))


@contextmanager
def as_on_several_gpus() -> Iterator[None]:
    """Take the code paths of several ranks on one: gather each weight through NCCL, and release it after use."""

    class NotOne(int):
        __hash__ = int.__hash__

        def __eq__(self, other: object) -> bool:
            return False

    def for_two_ranks(config: Any, user: Any, trainable: Any, _: int, gpu: bool) -> Any:
        return zero_settings(config, user, trainable, 2, gpu)

    with (
        patch("vidllm.training.strategy.zero_settings", for_two_ranks),
        patch("deepspeed.zero.Init._partition_world_size", lambda *_: NotOne(1)),
    ):
        yield


@contextmanager
def timing_the_reference(folder: Path) -> Iterator[None]:
    """Record how long each batch of DPO's first pass takes."""
    fill, ends = ReferenceLogProbs._fill, [time.perf_counter()]

    def timed(*arguments: Any) -> None:
        fill(*arguments)
        ends.append(time.perf_counter())
        (folder / "reference.json").write_text(json.dumps([end - start for start, end in pairwise(ends)]))

    with patch.object(ReferenceLogProbs, "_fill", timed):
        yield


def train(task: dict[str, Any], settings: list[str]) -> None:
    folder = Path(task["folder"])
    torch.set_num_threads(min(torch.get_num_threads(), len(os.sched_getaffinity(0))))
    with Trainer(load_config(folder / "run.yaml", settings)) as trainer, timing_the_reference(folder):
        for metrics in islice(trainer.steps(), len(task["steps"])):
            print(metrics, flush=True)
        if task["profile"]:
            profile(folder, trainer.steps())


task = json.loads(sys.stdin.readline() or sys.exit())
run_folder = Path(task["folder"])
fla_guard.lift_for(task["llm"])
if task["clips"] and task["peer"]:
    peft_peer.train(run_folder, len(task["steps"]))
elif task["clips"]:
    train(task, task["options"])
elif task["peer"]:
    peer.train(run_folder, task["llm"], task["steps"], task["options"])
else:
    settings = [option for option in task["options"] if "=" in option]
    with as_on_several_gpus() if "sharded" in task["options"] else nullcontext():
        write_plan(run_folder, settings, len(task["steps"]), task["ranks"])
        train(task, settings)
