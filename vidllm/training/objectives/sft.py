"""Supervised fine-tuning."""

from dataclasses import dataclass

from vidllm.model.video_llm import ModelOutput
from vidllm.training.objectives.base import Loss, Objective, StepTotals, with_router_loss
from vidllm.types import MicroBatch


@dataclass(frozen=True)
class SupervisedFineTuning(Objective):
    """The mean cross-entropy over all label tokens of a step."""

    router_coefficient: float | None = None
    """If set, the mean load-balancing loss of the step's samples is added, times this."""

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        cross_entropy = -output.log_probs.sum() / totals.label_tokens
        loss = Loss(cross_entropy, {"loss": cross_entropy})
        return with_router_loss(loss, output, batch, totals.samples, self.router_coefficient)
