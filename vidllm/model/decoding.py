"""How an answer's tokens are chosen: greedily, or by sampling that is the same in any batch."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from vidllm.errors import VidllmError


@dataclass(frozen=True)
class Decoding:
    """The settings for sampling. With a temperature of 0 the likeliest token is taken."""

    temperature: float = 0
    top_p: float = 1
    top_k: int | None = None
    seed: int | None = None
    """With None, each call draws anew."""

    def __post_init__(self) -> None:
        if not (
            0 <= self.temperature < float("inf") and 0 < self.top_p <= 1 and (self.top_k is None or self.top_k > 0)
        ):
            raise VidllmError(
                "Sampling needs a temperature of 0 or more, a top_p above 0 and up to 1, and a top_k above 0."
            )
        if not self.temperature and (self.top_p < 1 or self.top_k):
            raise VidllmError("top_p and top_k have no effect at a temperature of 0. Give a temperature too.")

    def options(self, numbers: Sequence[int]) -> dict[str, Any]:
        """Return the arguments with which greedy `generate` samples. Each prompt's number decides its random draws."""
        if not self.temperature:
            return {}
        seed = secrets.randbits(32) if self.seed is None else self.seed % 2**64
        generators = [np.random.default_rng([seed, number]) for number in numbers or [0]]

        def add_noise(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """The highest score after Gumbel noise is a draw from the softmax."""
            noise = np.stack([generator.gumbel(size=scores.shape[1]) for generator in generators])
            return scores + torch.from_numpy(noise).to(scores)

        steps = [TemperatureLogitsWarper(float(self.temperature))]
        steps += [TopKLogitsWarper(self.top_k)] if self.top_k else []
        return {"logits_processor": LogitsProcessorList([*steps, TopPLogitsWarper(self.top_p), add_noise])}
