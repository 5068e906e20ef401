"""The decoding loop: one token for every open answer in each pass, after their prompts have been prefilled."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.model.generation.completions import Completion, Stopping
from vidllm.model.generation.sampling import Sampler
from vidllm.model.graphs import recording, rehearsing
from vidllm.model.ops.kv_cache import AnswerCache, KVCache

NextLogits = Callable[[torch.Tensor, torch.Tensor, AnswerCache], torch.Tensor]
"""Takes a token and its position for each answer, and returns the logits after those."""
_FIRST_CAPACITY = 256
_PLAIN_PASSES = 3
"""How many passes run before a graph is recorded. An answer of a few words would not repay one."""
_FREE_ROWS = 64
"""Up to so many answers, a pass takes the time of reading the weights, so dropping some would not repay a new graph."""


class Prompts(NamedTuple):
    """Where each answer starts from."""

    cache: KVCache
    sequences: Sequence[int]
    """The sequence of the cache that holds its prompt."""
    logits: torch.Tensor  # [answers, vocabulary]; those of its first token
    positions: np.ndarray  # [answers] or [axes, answers]; those of its prompt's last token


class DecodingLoop:
    """Generates a batch's answers. A pass changes tensors in place, so that it can be replayed as a CUDA graph."""

    def __init__(
        self, next_logits: NextLogits, prompts: Prompts, sampler: Sampler, stopping: Stopping, replays: bool
    ) -> None:
        self._next_logits = next_logits
        self._sampler = sampler
        self._stopping = stopping
        self._replays = replays
        self._graph: torch.cuda.CUDAGraph | None = None
        self._graph_bytes = (4 << 30) + 128 * prompts.logits.numel()  # The sampler has several copies of the logits.
        self._plain_passes = 0
        self._ids, self._odds = sampler(prompts.logits)
        self._positions = to_device(prompts.positions.copy(), self._ids.device)
        self._cache = AnswerCache(prompts.cache, prompts.sequences, min(stopping.limit - 1, _FIRST_CAPACITY))

    def run(self, answers: Sequence[Completion], any_open: Callable[[bool], bool]) -> None:
        """Extend the answers until all have ended or are at the limit.

        `any_open` learns whether some have not, and says whether to make another pass. Ranks that must call the model
        equally often agree there.
        """
        skipped = 0
        for length in range(1, self._stopping.limit + 1):
            self._stopping.extend(answers, self._ids.tolist(), self._odds.tolist())
            has_ended = np.array([answer.has_ended for answer in answers])
            if length == self._stopping.limit or not any_open(not has_ended.all()):
                return
            kept = np.flatnonzero(~has_ended) if not has_ended.all() else np.zeros(1, np.int64)
            is_sparse = 2 * len(kept) <= len(answers) and (len(answers) > _FREE_ROWS or not self._replays)
            if is_sparse or length > self._cache.capacity:
                self._keep(kept, length)
                answers = [answers[index] for index in kept.tolist()]
                skipped = 0
            elif has_ended.sum() > skipped:
                self._cache.skip(to_device(has_ended, self._ids.device))
                skipped = has_ended.sum()
            self._advance()

    def _keep(self, kept: np.ndarray, length: int) -> None:
        """Go on with only these answers, with room for so many tokens."""
        capacity = self._cache.capacity
        index = to_device(kept, self._ids.device)
        self._graph = None
        self._plain_passes = min(self._plain_passes, _PLAIN_PASSES - 1)
        self._cache.resize(index, capacity if length <= capacity else min(2 * capacity, self._stopping.limit - 1))
        self._sampler.keep(index)
        self._ids = self._ids[index]
        self._odds = self._odds[index]
        self._positions = self._positions[..., index]

    def _advance(self) -> None:
        if self._replays and not self._graph and self._plain_passes >= _PLAIN_PASSES:
            with recording(None, self._graph_bytes) as self._graph:
                self._pass()
        if self._graph:
            self._graph.replay()
            return
        self._plain_passes += 1
        with rehearsing() if self._replays else nullcontext():
            self._pass()

    def _pass(self) -> None:
        self._cache.begin_pass()
        self._positions += 1
        ids, odds = self._sampler(self._next_logits(self._ids, self._positions, self._cache))
        self._ids.copy_(ids)
        self._odds.copy_(odds)
