"""Choose the samples of each step, as a pure function of the seed, the step and the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

SHARDS_AT_ONCE = 32


@dataclass(frozen=True)
class SourceInfo:
    """What the sampler needs to know of one source. Its samples are numbered on from the source before it."""

    size: int
    weight: float = 1
    shards: np.ndarray | None = None
    """Which shard holds each sample."""


class GlobalBatchSampler:
    """The order of the samples, cut into global batches. It has no state, so any step can be asked for.

    Epochs follow one another without a gap, so every step has `batch_size` samples, but perhaps the last.
    """

    def __init__(
        self,
        parts: Sequence[SourceInfo],
        batch_size: int,
        seed: int,
        shuffle: bool,
        steps: int | None,
        epochs: float | None,
    ) -> None:
        self._parts = parts
        self.batch_size = batch_size
        self._seed = seed
        self._shuffle = shuffle
        self._counts = [max(round(part.size * part.weight), 1) for part in parts]
        self.epoch_size = sum(self._counts)
        self._draws = steps * batch_size if steps else max(round((epochs or 1) * self.epoch_size), 1)
        self.steps = -(-self._draws // batch_size)
        self._epoch = lru_cache(maxsize=1)(self._order)

    def indices(self, step: int) -> list[int]:
        """Return the indices of the samples in a step, which counts from 1."""
        draws = range((step - 1) * self.batch_size, min(step * self.batch_size, self._draws))
        return [int(self._epoch(draw // self.epoch_size)[draw % self.epoch_size]) for draw in draws]

    def first_draws(self, step: int, wanted: np.ndarray) -> np.ndarray:
        """Return the indices of the `wanted` samples that this step or a later one draws, in the order that they do."""
        first = (step - 1) * self.batch_size
        wanted = wanted.copy()
        found = [np.empty(0, np.int64)]
        for start in range(first - first % self.epoch_size, self._draws, self.epoch_size):
            if not wanted.any():
                break
            drawn = self._epoch(start // self.epoch_size)[max(first - start, 0) : self._draws - start]
            drawn = drawn[np.sort(np.unique(drawn, return_index=True)[1])]
            found.append(drawn[wanted[drawn]])
            wanted[drawn] = False
        return np.concatenate(found)

    def _order(self, epoch: int) -> np.ndarray:
        # NumPy promises never to change RandomState's stream, so a run resumes in the same order after an upgrade.
        random = np.random.RandomState([self._seed, epoch])
        firsts = np.cumsum([0, *(part.size for part in self._parts)])
        drawn = []
        for part, count, first in zip(self._parts, self._counts, firsts, strict=False):
            copies, rest = divmod(count, part.size)
            drawn += [first + np.arange(part.size)] * copies
            if rest:
                drawn.append(first + np.sort(random.permutation(part.size)[:rest]))
        order = np.concatenate(drawn)
        if self._shuffle:
            random.shuffle(order)
            for part, first in zip(self._parts, firsts, strict=False):
                if part.shards is not None:
                    _keep_local(order, first, part.shards, random)
        return order


def _keep_local(order: np.ndarray, first: int, shards: np.ndarray, random: np.random.RandomState) -> None:
    """Rearrange a part's samples among their own turns, so that they use up a few shards at a time."""
    turns = np.flatnonzero((order >= first) & (order < first + len(shards)))
    window = random.permutation(int(shards.max()) + 1) // SHARDS_AT_ONCE
    order[turns] = order[turns][np.argsort(window[shards[order[turns] - first]], kind="stable")]
