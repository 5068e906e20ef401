"""DPO's loss and metrics, against log-probabilities that the reference model gives once."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from vidllm.compat.torch import to_device
from vidllm.config import Config, DpoConfig, TrainConfig
from vidllm.data.dataset import Dataset
from vidllm.errors import BadSample
from vidllm.families.base import Family
from vidllm.model.video_llm import ModelOutput
from vidllm.objectives.base import (
    Job,
    LoadModel,
    Loss,
    MemoryUse,
    Objective,
    Step,
    StepTotals,
    StepWork,
    with_router_loss,
)
from vidllm.objectives.dpo.reference import ReferenceLogProbs, fits_in_steps, pair_log_probs, score_in_order
from vidllm.objectives.first_model import copied_weights
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.workers import WorkerPool
from vidllm.types import Lines, MicroBatch, Sample

log = logging.getLogger(__name__)


class Dpo(Objective):
    """The mean loss over a step's pairs, and optionally the mean cross-entropy over its chosen answers' tokens."""

    def __init__(self, train: TrainConfig, settings: DpoConfig) -> None:
        super().__init__(train)
        self._settings = settings
        self._values: dict[str, np.ndarray] = {}
        """For each split, the reference's log-probabilities [pairs, 2]."""

    def count(self, batch: MicroBatch) -> StepTotals:
        chosen = [pair for pair in zip(batch.samples, batch.label_counts, strict=True) if not pair[0].is_rejected]
        return StepTotals(sum(not sample.is_earlier_answer for sample, _ in chosen), sum(count for _, count in chosen))

    def prepare_step(self, step: Step) -> StepWork:
        return super().prepare_step(step)._replace(features=self._reference.compute_in(step))

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        numbers, policy = pair_log_probs(output.log_probs, batch)
        of_pairs = _pair_metrics(policy, to_device(self._values["train"][numbers], policy.device), self._settings.beta)
        metrics = {name: values.sum() / totals.samples for name, values in of_pairs.items()}
        metrics["sft_loss"] = -policy[:, 0].sum() / totals.label_tokens
        value = metrics["dpo_loss"] + self._settings.sft_weight * metrics["sft_loss"]
        loss = Loss(value, {"loss": value} | metrics)
        return with_router_loss(loss, output, batch, 2 * totals.samples, self.router_weight)

    def check(self, split: str, sample: Sample) -> None:
        if sample.rejected and split in self._values and np.isinf(self._values[split][sample.number]).any():
            raise BadSample("it could not be used when DPO's reference was computed. The next job tries that again.")

    def memory_use(self, config: Config, family: Family, memory: float) -> MemoryUse:
        if not fits_in_steps(config, family, memory):
            return MemoryUse()
        return MemoryUse(copied_weights(config, family), holds_features=True)

    def start(self, job: Job) -> None:
        self._reference = ReferenceLogProbs(job)
        self._reference.catch_up()
        self._values = self._reference.values

    def prepare(self, loaded: LoadedModel, reason_to_pause: Callable[[], str | None]) -> str | None:
        return None if self._reference.is_complete else self._reference.compute(loaded, reason_to_pause)

    def prepare_evaluation(
        self, dataset: Dataset, first_model: LoadModel, workers: WorkerPool, batch_size: int | None
    ) -> None:
        log.info("Computing the log-probabilities of DPO's reference, which is the config's model at step 0")
        with first_model() as loaded:
            self._values["eval"] = score_in_order(loaded, dataset, workers, batch_size, lambda *_: None)

    def save(self, checkpoint: Path) -> None:
        self._reference.write(checkpoint)

    def note_saved(self) -> None:
        self._reference.remove_copies()

    def step_metrics(self) -> dict[str, float]:
        seconds = self._reference.seconds
        self._reference.seconds = 0
        return {"reference_seconds": seconds} if seconds else {}

    def sample_metrics(self, log_probs: torch.Tensor, batch: MicroBatch) -> dict[int, dict[str, float]]:
        numbers, policy = pair_log_probs(log_probs.cpu(), batch)
        metrics = _pair_metrics(policy, torch.tensor(self._values["eval"][numbers]), self._settings.beta)
        return {number: {name: metrics[name][row].item() for name in metrics} for row, number in enumerate(numbers)}

    def eval_metrics(self, lines: Lines) -> dict[str, float]:
        pairs = [line for line in lines if "dpo_loss" in line]
        if not pairs:
            return super().eval_metrics(lines)
        metrics = {name: fmean(line[name] for line in pairs) for name in DpoConfig.metrics if name in pairs[0]}
        metrics["sft_loss"] = super().eval_metrics(pairs)["loss"]
        return {"loss": metrics["dpo_loss"] + self._settings.sft_weight * metrics["sft_loss"]} | metrics

    def sample_score(self, line: Mapping[str, Any]) -> float | None:
        return -line["dpo_loss"] if "dpo_loss" in line else None


def _pair_metrics(policy: torch.Tensor, reference: torch.Tensor, beta: float) -> dict[str, torch.Tensor]:
    """Return each pair's loss, rewards, margin and accuracy, from both models' log-probabilities [pairs, 2]."""
    chosen, rejected = (beta * (policy - reference)).unbind(1)
    return {
        "dpo_loss": -F.logsigmoid(chosen - rejected),
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": (chosen > rejected).float(),
    }
