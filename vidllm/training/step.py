"""One optimizer step. Its collectives are the calls of `collectives` and of the engine."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero.engine import Engine
from vidllm.model.video_llm import ChoosePolicy
from vidllm.training.loader import RankBatch, RankBatchStats
from vidllm.training.metrics.stopwatch import PHASES, Stopwatch
from vidllm.training.objectives.base import Objective, StepTotals
from vidllm.types import MicroBatch
from vidllm.vision.features import FeaturePrefetcher, FeatureSource, StepFeatures, first_uses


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

    engine: Engine
    feature_source: FeatureSource
    prefetcher: FeaturePrefetcher | None
    """The same object as `feature_source`, if features are encoded ahead."""
    objective: Objective
    choose_policy: ChoosePolicy
    heartbeat: Heartbeat
    seed: int
    device: torch.device
    sequence_parallel: int
    """How many ranks compute each loss, all with the same value."""

    def __call__(
        self, step: int, batch: RankBatch, rates: Mapping[str, float], upcoming: Callable[[], Sequence[MicroBatch]]
    ) -> StepResult:
        """Collective. Train on this rank's batch. `upcoming` gives the next step's micro-batches, if they are ready."""
        self.heartbeat.set_activity(f"step {step}: agreeing on its micro-batches", batch.samples)
        stats = collectives.all_gather_object(batch.stats, f"the micro-batches of step {step}")
        count = max(rank.micro_batches for rank in stats)
        chosen_tokens = sum(rank.label_tokens - rank.rejected_label_tokens for rank in stats)
        totals = StepTotals(sum(rank.records for rank in stats), chosen_tokens)
        if not totals.label_tokens:
            return StepResult({}, None, stats, dict.fromkeys(PHASES, 0.0))

        # Dropout then depends on no history, so a resumed run draws what the unbroken one would have.
        _seed_this_rank(hash((self.seed, step, collectives.rank())))
        self.engine.begin(rates)
        stopwatch = Stopwatch(self.device)
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        micro_batches = [*batch.micro_batches, *[dummy_micro_batch()] * (count - len(batch.micro_batches))]
        step_features = StepFeatures(self.feature_source, [own.visual_inputs for own in micro_batches])
        for number, micro_batch in enumerate(micro_batches, 1):
            where = f"micro-batch {number} of {count}, {len(micro_batch.input_ids):,} tokens"
            self.heartbeat.set_activity(f"step {step}: forward, {where}", micro_batch.samples)
            stopwatch.begin("tower")
            features = step_features.of(number - 1)
            stopwatch.begin("llm")
            loss = self.objective.loss(self.engine(micro_batch, features, self.choose_policy), micro_batch, totals)
            for name in loss.metrics:
                parts[name].append(loss.metrics[name].detach())
            self.heartbeat.set_activity(f"step {step}: backward, {where}", micro_batch.samples)
            self.engine.backward(loss.value, last=number == count)
            stopwatch.begin("tower")
            step_features.release(number - 1)
            del features, loss  # Else they would stay through the next micro-batch's tower and the optimizer's step.

        self.heartbeat.set_activity(f"step {step}: optimizer", batch.samples)
        stopwatch.begin("optimizer")
        with self._prefetching(upcoming):
            grad_norm = self.engine.step()
            own = {name: torch.stack(values).sum().item() for name, values in parts.items()}
            stopwatch.begin("tower")  # What is left of encoding ahead.
        by_rank = collectives.all_gather_object((own, stopwatch.stop()), f"the loss of step {step}")
        losses = {name: sum(rank[name] for rank, _ in by_rank) / self.sequence_parallel for name in own}
        return StepResult(
            losses, grad_norm, stats, {p: sum(rank[p] for _, rank in by_rank) / len(stats) for p in PHASES}
        )

    def _prefetching(self, upcoming: Callable[[], Sequence[MicroBatch]]) -> AbstractContextManager[None]:
        if not self.prefetcher:
            return nullcontext()
        return self.prefetcher.prefetching(first_uses([batch.visual_inputs for batch in upcoming()]))

    def zero_gradient_step(self) -> None:
        """Collective. Run a backward pass that gives every parameter a gradient of zero."""
        dummy = dummy_micro_batch()
        loss = self.objective.loss(self.engine(dummy, []), dummy, StepTotals(samples=1, label_tokens=1))
        self.engine.backward(loss.value, last=True)


def _seed_this_rank(seed: int) -> None:
    """`torch.manual_seed` would also seed the process's other GPUs, which are the caller's."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
