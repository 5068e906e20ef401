"""How an answer's tokens are chosen: greedily, or by sampling that is the same in any batch and on any device."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from transformers import LogitsProcessorList, TopKLogitsWarper, TopPLogitsWarper

from vidllm.compat.torch import to_device
from vidllm.errors import VidllmError

# SplitMix64's increment and multipliers, as signed integers.
_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
_MIXES = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64)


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


class AnswerKey(NamedTuple):
    """What decides an answer's random draws, with the seed."""

    step: int
    record: int
    copy: int


class Sampler:
    """Chooses the next token of each of some answers. Nothing in a call waits for the device."""

    def __init__(self, decoding: Decoding, keys: Sequence[AnswerKey], device: torch.device) -> None:
        self._temperature = decoding.temperature
        self._filters = LogitsProcessorList()
        if decoding.top_k:
            self._filters.append(TopKLogitsWarper(decoding.top_k))
        if decoding.top_p < 1:
            self._filters.append(TopPLogitsWarper(decoding.top_p))
        seed = secrets.randbits(64) if decoding.seed is None else decoding.seed % 2**64
        seeds = [np.random.SeedSequence(seed, spawn_key=key).generate_state(1, np.uint64) for key in keys]
        self._counters = to_device(np.stack(seeds).view(np.int64), device)

    def __call__(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each answer's token, and [answers, 2] with its log-probability and the entropy.

        Those are at the temperature, but without top-k and top-p.
        """
        log_probs = (logits.float() / (self._temperature or 1)).log_softmax(-1)
        scores = self._filters(None, log_probs) + self._noise(logits.shape[1]) if self._temperature else logits
        ids = scores.argmax(-1)
        entropies = torch.special.entr(log_probs.exp()).sum(1, keepdim=True)
        return ids, torch.cat([log_probs.gather(1, ids[:, None]), entropies], 1)

    def keep(self, kept: torch.Tensor) -> None:
        """Go on with only the answers that have these indices."""
        self._counters = self._counters[kept]

    def _noise(self, vocabulary: int) -> torch.Tensor:
        """Return Gumbel noise, after which the highest score is a draw from the softmax.

        It is a hash of each answer's own counter, since torch has one stream of random numbers for a whole batch.
        """
        bits = self._counters + torch.arange(vocabulary, device=self._counters.device) * _INCREMENT
        self._counters.copy_(bits[:, -1:] + _INCREMENT)
        for shift, factor in _MIXES:
            bits ^= bits >> shift
            bits *= factor
        # The highest noise comes from the smallest numbers, where floats are finest.
        uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
        return uniform.neg_().log1p_().neg_().log_().neg_()
