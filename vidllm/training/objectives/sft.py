"""Supervised fine-tuning."""

from dataclasses import dataclass

from vidllm.model.video_llm import ModelOutput
from vidllm.training.objectives.base import Loss, Objective, StepTotals
from vidllm.types import MicroBatch


@dataclass(frozen=True)
class SupervisedFineTuning(Objective):
    """The mean cross-entropy over all label tokens of a step."""

    router_coefficient: float | None = None
    """If set, the mean load-balancing loss of the step's samples is added, times this."""

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        cross_entropy = -output.log_probs.sum() / totals.label_tokens
        if output.router_losses is None or self.router_coefficient is None:
            return Loss(cross_entropy, {"loss": cross_entropy})
        balance = output.router_losses[: len(batch.samples)].sum() / totals.samples  # A dummy has no samples.
        return Loss(
            cross_entropy + self.router_coefficient * balance, {"loss": cross_entropy, "router_aux_loss": balance}
        )
