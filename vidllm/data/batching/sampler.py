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
    classes: np.ndarray | None = None
    """If it is balanced, each sample's class, or -1."""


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
            if part.classes is None:
                drawn.append(first + _evenly_often(np.arange(part.size), count, random))
            else:
                drawn.append(first + _balanced(part.classes, count, random))
        order = np.concatenate(drawn)
        if self._shuffle:
            random.shuffle(order)
            for part, first in zip(self._parts, firsts, strict=False):
                if part.shards is not None:
                    _keep_local(order, first, part.shards, random)
        return order


def _evenly_often(samples: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """Return so many draws, among which no sample comes over once more than another."""
    copies, rest = divmod(count, len(samples))
    extra = [samples[np.sort(random.permutation(len(samples))[:rest])]] if rest else []
    return np.concatenate([samples[:0], *[samples] * copies, *extra])


def _balanced(classes: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """Return so many draws, equally many of each class. Samples with no class keep their share."""
    others = np.flatnonzero(classes < 0)
    drawn = [_evenly_often(others, count * len(others) // len(classes), random)] if len(others) else []
    turns = _evenly_often(np.unique(classes[classes >= 0]), count - sum(map(len, drawn)), random)
    for name, times in zip(*np.unique(turns, return_counts=True), strict=True):
        drawn.append(_evenly_often(np.flatnonzero(classes == name), times, random))
    return np.sort(np.concatenate(drawn))


def _keep_local(order: np.ndarray, first: int, shards: np.ndarray, random: np.random.RandomState) -> None:
    """Rearrange a part's samples among their own turns, so that they use up a few shards at a time."""
    turns = np.flatnonzero((order >= first) & (order < first + len(shards)))
    window = random.permutation(int(shards.max()) + 1) // SHARDS_AT_ONCE
    order[turns] = order[turns][np.argsort(window[shards[order[turns] - first]], kind="stable")]
