"""Direct preference optimisation, against log-probabilities that the reference model gave beforehand."""

from dataclasses import dataclass

import numpy as np

from vidllm.config import DpoConfig
from vidllm.model.ops.preference import dpo_figures, pair_log_probs
from vidllm.model.ops.transfer import to_device
from vidllm.model.video_llm import ModelOutput
from vidllm.training.objectives.base import Loss, Objective, StepTotals, with_router_loss
from vidllm.types import MicroBatch


@dataclass(frozen=True)
class DirectPreferenceOptimization(Objective):
    """The mean loss over a step's pairs, and optionally the mean cross-entropy over its chosen answers' tokens."""

    settings: DpoConfig
    reference: np.ndarray
    """[pairs of the dataset, 2]: the log-probabilities of each chosen and rejected answer at step 0."""
    router_coefficient: float | None = None

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        numbers, policy = pair_log_probs(output.log_probs, batch)
        figures = dpo_figures(policy, to_device(self.reference[numbers], policy.device), self.settings.beta)
        metrics = {name: values.sum() / totals.samples for name, values in figures.items()}
        metrics["sft_loss"] = -policy[:, 0].sum() / totals.label_tokens
        value = metrics["dpo_loss"] + self.settings.sft_weight * metrics["sft_loss"]
        loss = Loss(value, {"loss": value} | metrics)
        return with_router_loss(loss, output, batch, 2 * totals.samples, self.router_coefficient)
