"""The arithmetic of direct preference optimisation, which training and evaluation share."""

import numpy as np
import torch
import torch.nn.functional as F

from vidllm.errors import BadSample
from vidllm.model.ops.transfer import to_device
from vidllm.types import MicroBatch, Sample

UNREADABLE = np.float32(np.inf)
"""Stands in place of the reference's log-probabilities for a pair that was bad when they were computed."""


def pair_log_probs(log_probs: torch.Tensor, batch: MicroBatch) -> tuple[list[int], torch.Tensor]:
    """Return the number of each pair in a micro-batch, and the sums [pairs, 2] over its chosen and rejected answer.

    `log_probs` has one for each label token. A sample that is no pair is left out.
    """
    samples: list[Sample] = []
    counts: list[int] = []
    for sample, count in zip(batch.samples, batch.label_counts, strict=False):
        if sample.is_earlier_answer and (sample.rejected or sample.is_rejected):
            counts[-1] += count
        else:
            samples.append(sample)
            counts.append(count)
    chosen = [index for index, sample in enumerate(samples) if sample.rejected]
    rejected = [index for index, sample in enumerate(samples) if sample.is_rejected]
    sums = torch.stack([own.sum() for own in log_probs.split(counts or batch.label_counts)])
    indices = np.array([chosen, rejected], np.int64).T.copy()
    return [samples[index].number for index in chosen], sums[to_device(indices, sums.device)]


def dpo_figures(policy: torch.Tensor, reference: torch.Tensor, beta: float) -> dict[str, torch.Tensor]:
    """Return each pair's loss, rewards, margin and accuracy, from both models' log-probabilities [pairs, 2]."""
    chosen, rejected = (beta * (policy - reference)).unbind(1)
    return {
        "dpo_loss": -F.logsigmoid(chosen - rejected),
        "reward_chosen": chosen,
        "reward_rejected": rejected,
        "reward_margin": chosen - rejected,
        "reward_accuracy": (chosen > rejected).float(),
    }


def require_reference(reference: np.ndarray, sample: Sample) -> None:
    """Raise `BadSample` unless the reference has given log-probabilities for this pair."""
    if sample.rejected and not np.isfinite(reference[sample.number]).all():
        raise BadSample("it could not be used when DPO's reference was computed. The next job tries that again.")
