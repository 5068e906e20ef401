"""One optimizer step. Its collectives are the calls of `collectives` and of the engine."""

import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch

from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.objectives.base import Objective, StepTotals
from vidllm.pipeline.training_loader import RankBatchStats, TrainingLoader
from vidllm.training.build import TrainingModel
from vidllm.vision.features import StepFeatures, first_uses

PHASES = ("tower", "llm", "optimizer")


@dataclass(frozen=True)
class StepResult:
    """What a step gave. It is the same on every rank."""

    losses: dict[str, float]
    """The objective's metrics, such as `loss`. Empty if no sample could be used."""
    grad_norm: float | None
    stats: list[RankBatchStats]
    """For each rank."""
    seconds: dict[str, float]
    """The mean over ranks of each phase's time."""


@dataclass(frozen=True, kw_only=True)
class TrainStep:
    """Runs forward and backward on each micro-batch of a step, and then the optimizer."""

    loaded: TrainingModel
    objective: Objective
    heartbeat: Heartbeat
    seed: int
    device: torch.device

    def __call__(self, step: int, loader: TrainingLoader, rates: Mapping[str, float]) -> StepResult:
        """Collective. Train on this rank's next batch."""
        batch = loader.next_batch(f"step {step}")
        self.heartbeat.set_activity(f"step {step}: agreeing on its micro-batches", batch.samples)
        counts = list(map(self.objective.count, batch.micro_batches))
        gathered = collectives.all_gather_object((batch.stats, counts), f"the micro-batches of step {step}")
        stats = [rank for rank, _ in gathered]
        count = max(rank.micro_batches for rank in stats)
        split = self.loaded.dims.split  # So many ranks have each micro-batch, and compute the same loss for it.
        counted = [StepTotals(0, 0), *(part for _, of_rank in gathered[::split] for part in of_rank)]
        totals = StepTotals(*map(sum, zip(*counted, strict=True)))
        if not totals.label_tokens:
            return StepResult({}, None, stats, dict.fromkeys(PHASES, 0.0))

        # Dropout then depends on no history, so a resumed run draws what the unbroken one would have.
        _seed_this_rank(hash((self.seed, step, collectives.rank())))
        self.loaded.engine.begin(rates)
        stopwatch = Stopwatch(self.device)
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        micro_batches = [*batch.micro_batches, *[dummy_micro_batch()] * (count - len(batch.micro_batches))]
        step_features = StepFeatures(self.loaded.features, [micro_batch.visual_inputs for micro_batch in micro_batches])
        for number, micro_batch in enumerate(micro_batches, 1):
            where = f"micro-batch {number} of {count}, {len(micro_batch.input_ids):,} tokens"
            self.heartbeat.set_activity(f"step {step}: forward, {where}", micro_batch.samples)
            stopwatch.begin("tower")
            features = step_features.of(number - 1)
            stopwatch.begin("llm")
            output = self.loaded.engine(micro_batch, features, self.loaded.choose_policy)
            loader.start_reading()
            loss = self.objective.loss(output, micro_batch, totals)
            for name in loss.metrics:
                parts[name].append(loss.metrics[name].detach())
            self.heartbeat.set_activity(f"step {step}: backward, {where}", micro_batch.samples)
            self.loaded.engine.backward(loss.value, last=number == count)
            stopwatch.begin("tower")
            step_features.release(number - 1)
            del features, output, loss  # Else they would stay through the next tower and the optimizer's step.

        self.heartbeat.set_activity(f"step {step}: optimizer", batch.samples)
        stopwatch.begin("optimizer")
        with self._prefetching(loader):
            grad_norm = self.loaded.engine.step()
            sums = {name: torch.stack(values).sum().item() for name, values in parts.items()}
            stopwatch.begin("tower")  # What is left of encoding ahead.
        by_rank = collectives.all_gather_object((sums, stopwatch.stop()), f"the loss of step {step}")
        losses = {name: sum(rank[name] for rank, _ in by_rank) / split for name in sums}
        return StepResult(
            losses, grad_norm, stats, {p: sum(rank[p] for _, rank in by_rank) / len(stats) for p in PHASES}
        )

    def _prefetching(self, loader: TrainingLoader) -> AbstractContextManager[None]:
        if not self.loaded.prefetcher:
            return nullcontext()
        return self.loaded.prefetcher.prefetching(first_uses([batch.visual_inputs for batch in loader.upcoming()]))

    def zero_gradient_step(self) -> None:
        """Collective. Run a backward pass that gives every parameter a gradient of zero."""
        dummy = dummy_micro_batch()
        loss = self.objective.loss(self.loaded.engine(dummy, []), dummy, StepTotals(samples=1, label_tokens=1))
        self.loaded.engine.backward(loss.value, last=True)


def _seed_this_rank(seed: int) -> None:
    """Seed the CPU and this rank's GPU. `torch.manual_seed` would also seed the other GPUs, which are the caller's."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


class Stopwatch:
    """Times phases that follow one another. On a GPU, it notes when the GPU's queue reaches each."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._starts: list[tuple[str, Any]] = []

    def begin(self, phase: str) -> None:
        """End the present phase, and begin this one."""
        mark: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            mark.record()
        self._starts.append((phase, mark))

    def stop(self) -> dict[str, float]:
        """Return the seconds of each phase. This waits for the GPU."""
        self.begin("")
        if self._on_gpu:
            self._starts[-1][1].synchronize()
        seconds = dict.fromkeys(PHASES, 0.0)
        for (phase, start), (_, end) in pairwise(self._starts):
            seconds[phase] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return seconds
