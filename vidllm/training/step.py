"""One optimizer step. Its collectives are the calls of `collectives` and of the engine."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch

from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.objectives.base import Objective, Step, StepTotals
from vidllm.pipeline.rank_batch import RankBatchStats
from vidllm.pipeline.training_loader import TrainingLoader
from vidllm.training.build import TrainingModel
from vidllm.types import MicroBatch
from vidllm.vision.features import FeatureSource, StepFeatures, first_uses

PHASES = ("tower", "llm", "optimizer")


@dataclass(frozen=True)
class StepResult:
    """What a step gave. It is the same on every rank."""

    losses: dict[str, float]
    """The objective's metrics, such as `loss`, as means over the updates. Empty if no sample could be used."""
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
        stopwatch = Stopwatch(self.device)

        def begin(phase: str, activity: str) -> None:
            if phase != "tower":  # Before that, the GPU has no work queued.
                loader.start_reading()
            stopwatch.begin(phase)
            self.heartbeat.set_activity(f"step {step}: {activity}", batch.samples, shared=False)

        work = self.objective.prepare_step(Step(step, batch, self.loaded, begin))
        self.heartbeat.set_activity(f"step {step}: agreeing on its micro-batches", batch.samples)
        gathered = collectives.all_gather_object((work.batch.stats, work.totals), f"the micro-batches of step {step}")
        stats = [rank for rank, _ in gathered]
        split = self.loaded.dims.split  # So many ranks have each micro-batch, and compute the same loss for it.
        totals = StepTotals.sum(of_rank for _, of_rank in gathered[::split])
        if not totals.label_tokens:
            return StepResult({}, None, stats, dict.fromkeys(PHASES, 0.0))

        # Dropout then depends on no history, so a resumed run draws what the unbroken one would have.
        _seed_this_rank(hash((self.seed, step, collectives.rank())))
        count = max(1, *(rank.micro_batches for rank in stats))
        own = work.batch.micro_batches
        micro_batches = [*own, *[dummy_micro_batch()] * (count - len(own))]
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        norms = []
        for update in range(1, work.updates + 1):
            self.loaded.engine.begin(rates)
            for metrics in self._passes(step, micro_batches, work.features, totals, loader, stopwatch):
                for name, value in metrics.items():
                    parts[name].append(value)
            self.heartbeat.set_activity(f"step {step}: optimizer", batch.samples)
            stopwatch.begin("optimizer")
            with self._prefetching(loader) if update == work.updates else nullcontext():
                norms.append(self.loaded.engine.step())
                sums = {name: torch.stack(values).sum().item() / update for name, values in parts.items()}
                stopwatch.begin("tower")  # What is left of encoding ahead.
        by_rank = collectives.all_gather_object((sums, stopwatch.stop()), f"the loss of step {step}")
        losses = {name: sum(rank[name] for rank, _ in by_rank) / split for name in sums}
        seconds = {phase: fmean(rank.get(phase, 0) for _, rank in by_rank) for phase in by_rank[0][1]}
        return StepResult(losses, fmean(norms), stats, seconds)

    def _passes(
        self,
        step: int,
        micro_batches: Sequence[MicroBatch],
        source: FeatureSource,
        totals: StepTotals,
        loader: TrainingLoader,
        stopwatch: "Stopwatch",
    ) -> Iterator[dict[str, torch.Tensor]]:
        """Collective. Run forward and backward on each micro-batch, and yield its part of the metrics."""
        step_features = StepFeatures(source, [micro_batch.visual_inputs for micro_batch in micro_batches])
        for number, micro_batch in enumerate(micro_batches, 1):
            where = f"micro-batch {number} of {len(micro_batches)}, {len(micro_batch.input_ids):,} tokens"
            self.heartbeat.set_activity(f"step {step}: forward, {where}", micro_batch.samples)
            stopwatch.begin("tower")
            with self.loaded.encoder.keeping_graph(self.loaded.spare_memory(micro_batch)):
                features = step_features.of(number - 1)
            stopwatch.begin("llm")
            score = self.objective.score(micro_batch)
            output = self.loaded.engine(micro_batch, features, self.loaded.choose_policy, score=score)
            loader.start_reading()
            loss = self.objective.loss(output, micro_batch, totals)
            metrics = {name: value.detach() for name, value in loss.metrics.items()}
            self.heartbeat.set_activity(f"step {step}: backward, {where}", micro_batch.samples)
            self.loaded.engine.backward(loss.value, last=number == len(micro_batches))
            stopwatch.begin("tower")
            step_features.release(number - 1)
            del features, score, output, loss  # Else they would stay through the next tower and the optimizer's step.
            yield metrics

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
            seconds[phase] = seconds.get(phase, 0) + (start.elapsed_time(end) / 1000 if self._on_gpu else end - start)
        return seconds
