"""The interface of an objective."""

from typing import NamedTuple, Protocol

import torch

from vidllm.model.video_llm import ModelOutput
from vidllm.types import MicroBatch


class StepTotals(NamedTuple):
    """What one optimizer step has in all, over every rank and micro-batch. An objective divides by these."""

    samples: int
    """Its conversations, or its pairs."""
    label_tokens: int
    """Without those of rejected answers."""


class Loss(NamedTuple):
    """One micro-batch's part of a step's loss and metrics. The step's are the sums over all ranks and micro-batches."""

    value: torch.Tensor
    """What backward starts from."""
    metrics: dict[str, torch.Tensor]
    """Scalars by their keys in metrics.jsonl, which include `loss`."""


class Objective(Protocol):
    """What training minimises."""

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        """Return this micro-batch's part of the loss. For a dummy micro-batch it is 0, but depends on all outputs."""


def with_router_loss(
    loss: Loss, output: ModelOutput, batch: MicroBatch, conversations: int, weight: float | None
) -> Loss:
    """Add this micro-batch's part of the mean load-balancing loss of so many conversations, if it has a weight."""
    if output.router_losses is None or weight is None:
        return loss
    balance = output.router_losses[: len(batch.samples)].sum() / conversations  # A dummy has no samples.
    return Loss(loss.value + weight * balance, loss.metrics | {"router_aux_loss": balance})
