"""The interface of an objective."""

from typing import NamedTuple, Protocol

import torch

from vidllm.model.video_llm import ModelOutput
from vidllm.types import MicroBatch


class StepTotals(NamedTuple):
    """What one optimizer step has in all, over every rank and micro-batch. An objective divides by these."""

    samples: int
    label_tokens: int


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
