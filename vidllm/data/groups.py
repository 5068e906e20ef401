"""Group the records of a source that have the same media, wherever they stand in it."""

import hashlib
from collections.abc import Iterator

import numpy as np

from vidllm.data.batching.sampler import SourceInfo
from vidllm.data.dataset import Dataset
from vidllm.types import Sample

Group = tuple[Sample, ...]
"""Samples with the same media and bounds. The sampler and `train.batch_size` count a group as one sample."""


class GroupedDataset:
    """A dataset's samples in groups of up to `limit`, by index. The groups follow from the data alone."""

    def __init__(self, dataset: Dataset, limit: int) -> None:
        self.dataset, self.fingerprint = dataset, dataset.fingerprint
        self.parts: list[SourceInfo] = []
        orders, sizes, first = [], [], 0
        for part, media in zip(dataset.parts, dataset.media_digests(), strict=True):
            order, own = group_equal(media, limit)
            shards = None if part.shards is None else part.shards[order[np.cumsum(own) - own]]
            self.parts.append(SourceInfo(len(own), part.weight, shards))
            orders.append(first + order)
            sizes.append(own)
            first += part.size
        self._order = np.concatenate(orders).astype(np.int32)
        self._starts = np.cumsum(np.concatenate([[0], *sizes]), dtype=np.int32)
        if limit > 1:
            described = dataset.fingerprint.encode() + self._order.tobytes() + self._starts.tobytes()
            self.fingerprint = hashlib.sha256(described).hexdigest()

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, index: int) -> Group:
        return tuple(self.dataset[number] for number in self.numbers(index).tolist())

    def __iter__(self) -> Iterator[Group]:
        return (self[index] for index in range(len(self)))

    def numbers(self, index: int) -> np.ndarray:
        """Return the numbers of a group's samples in the dataset."""
        return self._order[self._starts[index] : self._starts[index + 1]]

    def any_of(self, flags: np.ndarray) -> np.ndarray:
        """Say for each group whether the flag of one of its samples is set."""
        return np.logical_or.reduceat(flags[self._order], self._starts[:-1])


def group_equal(keys: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return all indices, group after group, and each group's size. A key of 0 equals no other.

    Equal keys fill groups in their order, and the groups are in the order of their first indices.
    """
    indices = np.arange(len(keys))
    if limit == 1:
        return indices, np.ones_like(indices)
    by_key = np.argsort(keys, kind="stable")
    is_new = np.r_[True, keys[by_key][1:] != keys[by_key][:-1]] | (keys[by_key] == 0)
    place_in_group = (indices - np.maximum.accumulate(indices * is_new)) % limit
    leaders = by_key[indices - place_in_group]
    return by_key[np.argsort(leaders, kind="stable")], np.unique(leaders, return_counts=True)[1]
