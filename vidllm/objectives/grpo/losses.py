"""GRPO's formulas: the advantages within a group, and the loss of an answer's tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.config import GrpoConfig
from vidllm.objectives.base import StepTotals

_CLIPS = {"dapo": (0.2, 0.28), "grpo": (0.2, 0.2), "dr_grpo": (0.2, 0.2), "gspo": (3e-4, 4e-4)}
"""As in each loss's paper."""
_LARGEST_LOG_RATIO = 20
"""A token that the reference finds so much likelier would overflow the KL term."""


class Tokens(NamedTuple):
    """The tokens of some answers, end to end."""

    lengths: Sequence[int]
    advantages: Sequence[float]
    """One for each answer."""
    log_probs: torch.Tensor
    old: torch.Tensor
    """Those of the model that sampled them."""
    reference: torch.Tensor | None


def advantages_of(rewards: Sequence[float], settings: GrpoConfig) -> list[float]:
    """Return how far each answer of a group is above its mean: in deviations, but for Dr. GRPO."""
    values = np.array(rewards, np.float64)
    if values.min() == values.max():
        return [0.0] * len(values)
    scale = 1 if settings.loss == "dr_grpo" else values.std(ddof=1) + 1e-4
    return ((values - values.mean()) / scale).tolist()


def policy_loss(tokens: Tokens, totals: StepTotals, settings: GrpoConfig) -> dict[str, torch.Tensor]:
    """Return these tokens' part of the step's `loss`, and of the metrics that are means over its tokens."""
    lengths = np.array(tokens.lengths, np.int64)
    divisors = {
        "dapo": np.full(len(lengths), totals.label_tokens),
        "dr_grpo": np.full(len(lengths), totals.samples * settings.max_new_tokens),
    }.get(settings.loss, totals.samples * lengths)
    by_answer = np.array([tokens.advantages, 1 / divisors], np.float32)
    advantages, weights = to_device(by_answer.repeat(lengths, 1), tokens.log_probs.device)

    log_ratios = tokens.log_probs - tokens.old
    if settings.loss == "gspo" and len(lengths):
        log_ratios = torch.cat([answer.mean().expand_as(answer) for answer in log_ratios.split(list(tokens.lengths))])
    low, high = settings.clip or _CLIPS[settings.loss]
    ratios = log_ratios.exp()
    gains = ratios * advantages
    clipped = ratios.clamp(1 - low, 1 + high) * advantages
    losses = -torch.minimum(gains, clipped)
    sums = {"clipped": (clipped < gains).sum()} if settings.updates > 1 else {}
    if tokens.reference is not None:
        gaps = (tokens.reference - tokens.log_probs).clamp(max=_LARGEST_LOG_RATIO)
        divergences = gaps.expm1() - gaps
        losses = losses + settings.beta * divergences
        sums["kl"] = divergences.sum()
    return {"loss": (losses * weights).sum()} | {name: value / totals.label_tokens for name, value in sums.items()}
