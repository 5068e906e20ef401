"""One run of bench.py. It imports first and then reads its task, so that it can start while another run has the GPU."""

import json
import sys
from pathlib import Path
from typing import Any

from vidllm.distributed.launchers import prepare_environment

prepare_environment()

import peer
import torch
import workloads

from vidllm import cli
from vidllm.config.loading import load_config
from vidllm.families.composed import Assembly
from vidllm.families.resolve import resolve_model_spec
from vidllm.training import trainer  # noqa: F401
from vidllm.training.memory_plan import MemoryPlanner
from vidllm.training.step import Updater


def write_plan(folder: Path, overrides: list[str], updates: list[list[int]]) -> None:
    """Record what `vidllm plan` expects of each update."""
    memory = torch.cuda.get_device_properties().total_memory if torch.cuda.is_available() else 80 * 2**30
    limits = [update[0] if len(update) == 1 else workloads.MOST_FRAMES for update in updates]
    configs = [load_config(folder / "run.yaml", [*overrides, f"video.max_frames={limit}"]) for limit in limits]
    planner = MemoryPlanner(Assembly(resolve_model_spec(configs[0].model, train_llm=True)))
    planned = [sum(planner.estimate(config, 1, memory).gpu.values()) / 2**30 for config in configs]
    (folder / "planned.json").write_text(json.dumps(planned))


def profile(folder: Path, step: int) -> None:
    """Write the kernels of one update, by their time on the GPU."""
    real = Updater.__call__

    def update(self: Updater, number: int, *arguments: Any) -> Any:
        if number != step:
            return real(self, number, *arguments)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            outcome = real(self, number, *arguments)
        on_gpu = [
            event for event in profiler.events() if event.device_type.name == "CUDA" and not event.is_user_annotation
        ]
        spans = [(event.time_range.start, event.time_range.end, event.name[:160]) for event in on_gpu]
        (folder / "profile.json").write_text(json.dumps(sorted(spans)))
        return outcome

    Updater.__call__ = update


task = json.loads(sys.stdin.readline() or sys.exit())
place = Path(task["folder"])
if task["peer"]:
    peer.train(place, task["llm"], task["updates"], task["options"])
else:
    write_plan(place, task["options"], task["updates"])
    profile(place, task["profile"])
    cli.main(["train", "--config", str(place / "run.yaml"), *task["options"]])
