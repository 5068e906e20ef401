"""All samples of a run by number: singly, and in groups that have the same media."""

import bisect
import copy
import hashlib
import logging
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, compress
from pathlib import Path, PurePosixPath

import numpy as np

from vidllm.config import SourceConfig
from vidllm.config.objectives import PAIRS_SETTING
from vidllm.data.annotations import audit
from vidllm.data.annotations.patterns import find_sources
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.data.annotations.sources import Source
from vidllm.data.batching.sampler import SourceInfo
from vidllm.data.classes import class_numbers
from vidllm.data.identity import Identities, digest_of
from vidllm.data.index_cache import Index, Once, alone, decode, open_index
from vidllm.data.kept_index import open_kept_index
from vidllm.data.media.file_names import find_file
from vidllm.data.media.planning import evenly
from vidllm.data.storage import is_url
from vidllm.errors import VidllmError, without_secrets
from vidllm.progress import progress_bar
from vidllm.types import Sample

log = logging.getLogger(__name__)

_PROBES = 50
Group = tuple[Sample, ...]
"""Samples with the same media and bounds. The sampler and `train.batch_size` count a group as one sample."""


class Dataset:
    """The samples of some sources, by index. They stay in memory-mapped files, which a machine's ranks share."""

    def __init__(
        self,
        configs: Sequence[SourceConfig],
        seed: int,
        key: str,
        options: ReadOptions | None = None,
        once: Once = alone,
        beside: Sequence[SourceConfig] = (),
        resuming: bool = False,
        run: Path | None = None,
    ) -> None:
        """`beside` are other sources, from which these need names of their own.

        With `resuming`, unread fields that would refuse a source only give warnings. `run` may have kept their indexes.
        """
        options = options or ReadOptions()
        self.selections: list[_Selection] = []
        self.warnings: list[str] = []
        found = [find_sources(config, f"{key}.{n}", options) for n, config in enumerate(configs)]
        names = distinct_names([source.config for sources in found for source in sources] + list(beside))
        for number, config in enumerate(configs):
            unread: dict[str, object] = {}
            for unnamed in found[number]:
                source = replace(unnamed, config=unnamed.config.model_copy(update={"name": names.pop(0)}))
                index = open_kept_index(source, run, once) if run else open_index(source, once)
                findings = index.findings
                self.warnings += [f"{source.key}: {note}" for note in source.folder.notes] if source.folder else []
                refusals = audit.refusals(findings, source.mapping, source.source_options(source.files[0]).media_root)
                if refusals and len(index.table) and not resuming:
                    raise VidllmError("\n".join(f"{source.key}: {refusal}" for refusal in refusals))
                self.selections.append(_Selection(source, index, seed))
                self.warnings += [
                    f"{source.key}: {text}" for text in refusals + audit.warnings(findings, source.mapping)
                ]
                unread |= findings.unread
            if options.pairs == "unread" and config.fields.rejected:
                self.warnings.append(f"{key}.{number}: fields.rejected is read only with {PAIRS_SETTING}.")
            if unread:
                self.warnings.append(audit.unread_warning(f"{key}.{number}", list(unread)))
        self.select(self.selections)

    def select(self, selections: list["_Selection"]) -> None:
        """Make these the dataset's samples."""
        self.selections = selections
        self.parts = [selection.part for selection in self.selections]
        self._firsts = list(accumulate((part.size for part in self.parts), initial=0))
        self.fingerprint = hashlib.sha256(b"".join(selection.digest for selection in self.selections)).hexdigest()

    def only(self, is_kept: np.ndarray) -> "Dataset":
        """Return a dataset of the samples that are flagged."""
        each = zip(self.selections, np.split(is_kept, self._firsts[1:-1]), strict=True)
        other = copy.copy(self)
        other.select([selection.only(flags) for selection, flags in each if flags.any()])
        return other

    def followed_by(self, other: "Dataset") -> "Dataset":
        """Return a dataset of these samples and then another's, with that one's warnings."""
        joined = copy.copy(other)
        joined.select(self.selections + other.selections)
        return joined

    def identities(self) -> list[list[int]]:
        """Return the identities of each sample's media. The first call reads a little of each file."""
        return [identities for selection in self.selections for identities in selection.identities()]

    def contents(self) -> np.ndarray:
        """Return for each sample a number that changes when the content of its media does."""
        tracks = map(Identities().of_tracks, self)
        return np.array([digest_of(own + more) for own, more in zip(self.identities(), tracks, strict=True)], np.int64)

    def media_digests(self) -> list[np.ndarray]:
        """Return for each part's samples a number that is equal where their media are, and 0 where they have none."""
        return [selection.media_digests() for selection in self.selections]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: int) -> Sample:
        part = bisect.bisect_right(self._firsts, number) - 1
        return self.selections[part].sample(number - self._firsts[part], number)

    def source_of(self, number: int) -> SourceConfig:
        """Return the settings of a sample's source."""
        return self.selections[bisect.bisect_right(self._firsts, number) - 1].source.config

    def spread(self) -> Iterator[Sample]:
        """Yield a few samples of each source, spread evenly over it."""
        count = max(min(_PROBES, 10 * _PROBES // len(self.selections)), 2)
        return (sample for selection in self.selections for sample in selection.spread(count))

    def up_to(self, count: int) -> Iterator[Sample]:
        """Yield all the samples, or if there are more than `count`, that many, spread evenly."""
        return (self[number] for number in evenly(len(self), min(len(self), count)).tolist())

    def __iter__(self) -> Iterator[Sample]:
        return (self[number] for number in range(len(self)))


class _Selection:
    """The samples of one source that its sampling strategy keeps."""

    def __init__(self, source: Source, index: Index, seed: int) -> None:
        self.source = source
        self.index = index
        table = index.table
        self._texts = table["sample"]
        self._media = table["media"]
        self.known_identities: list[list[int]] | None = None
        numbers = select(len(table), source.config.sampling_strategy, seed)
        if not len(numbers):
            raise VidllmError(f"{source.key}: {source.config.path} gives no samples.")
        self.keep(numbers)
        self._check(source)

    def keep(self, numbers: np.ndarray) -> None:
        table = self.index.table
        weight = self.source.config.weight
        self._numbers = numbers
        self.part = SourceInfo(
            len(numbers), weight, table["file"].to_numpy()[numbers] if self.source.is_sharded else None
        )
        # These decide what is trained on too. A source without them has the digest that it had in every format.
        drawing = self.source.config.model_dump(include={"balance": True, "video": {"augment"}}, exclude_defaults=True)
        settings = repr(weight * 1.0) + "".join(repr(value) for value in drawing.values() if value)
        self.digest = hashlib.sha256(table["digest"].to_numpy()[numbers].tobytes() + settings.encode()).digest()

    def only(self, flags: np.ndarray) -> "_Selection":
        other = copy.copy(self)
        other.keep(self._numbers[flags])
        other.known_identities = self.known_identities and list(compress(self.known_identities, flags))
        return other

    def identities(self) -> list[list[int]]:
        if self.known_identities is None:
            remembered = Identities((str(Path(self.source.config.path).absolute()), self.source.config.media_root))
            found = remembered.of_samples(map(self.sample, range(self.part.size)))
            self.known_identities = list(progress_bar(found, "Identifying videos", self.part.size))
        return self.known_identities

    def sample(self, index: int, number: int = -1) -> Sample:
        return decode(self._texts[int(self._numbers[index])].as_py(), number)

    def media_digests(self) -> np.ndarray:
        return self._media.to_numpy()[self._numbers]

    def spread(self, count: int) -> list[Sample]:
        return [self.sample(int(number)) for number in np.unique(np.linspace(0, self.part.size - 1, count).astype(int))]

    def _check(self, source: Source) -> None:
        """Look at a few samples for what is wrong with all: the form of the records, or the media root."""
        probes = self.spread(_PROBES)
        if all(sample.error for sample in probes):
            others = f" None of {len(probes)} samples tried there can be used." * (len(probes) > 1)
            raise VidllmError(f"{probes[0].location}: {probes[0].error}{others}")
        paths = [m.files[0].path for sample in probes for m in sample.media if not is_url(m.files[0].path)]
        if paths and not any(find_file(path, may_be_sound=True) for path in paths):
            raise VidllmError(
                f"{source.key}: none of {len(set(paths))} media files tried exists, such as {paths[0]}. "
                "Set media_root to the folder that the annotation's paths start from. If the files' names have more "
                "than the records give, write them with `templates: {video: 'v_{{ NAME }}'}`."
            )


def select(size: int, strategy: str, seed: int) -> np.ndarray:
    """Return the indices that a `sampling_strategy` keeps, out of `size`."""
    kind, _, amount = strategy.partition(":")
    count = min(math.ceil(size * int(amount[:-1]) / 100) if amount.endswith("%") else int(amount or size), size)
    if kind == "random":
        return np.sort(np.random.RandomState(seed).permutation(size)[:count]).astype(np.int32)
    return np.arange(size - count, size, dtype=np.int32) if kind == "end" else np.arange(count, dtype=np.int32)


def distinct_names(sources: Sequence[SourceConfig]) -> list[str]:
    """Return each source's `name`, or else as much of the end of its path as tells it from the others.

    Sources that read one file in different ways are also numbered.
    """
    paths = [_parts(source.path) for source in sources]
    unnamed = {path for path, source in zip(paths, sources, strict=True) if not source.name}
    endings = Counter(path[-depth:] for path in unnamed for depth in range(1, len(path) + 1))
    readings: dict[tuple[str, ...], list[SourceConfig]] = {}
    names = []
    for path, source in zip(paths, sources, strict=True):
        if source.name:
            names.append(source.name)
            continue
        depth = next((depth for depth in range(1, len(path)) if endings[path[-depth:]] == 1), len(path))
        earlier = readings.setdefault(path, [])
        if source not in earlier:
            earlier.append(source)
        number = earlier.index(source) + 1
        names.append("/".join(path[-depth:]) + (f" ({number})" if number > 1 else ""))
    return names


def _parts(path: str) -> tuple[str, ...]:
    return PurePosixPath(without_secrets(path)).parts if is_url(path) else Path(path).expanduser().absolute().parts


class GroupedDataset:
    """A dataset's samples in groups of up to `limit`, by index. The groups follow from the data alone."""

    def __init__(self, dataset: Dataset, limit: int) -> None:
        self.dataset = dataset
        self.fingerprint = dataset.fingerprint
        self.parts: list[SourceInfo] = []
        orders = []
        sizes = []
        first = 0
        for part, media in zip(dataset.parts, dataset.media_digests(), strict=True):
            order, counts = group_equal(media, limit)
            shards = None if part.shards is None else part.shards[order[np.cumsum(counts) - counts]]
            self.parts.append(SourceInfo(len(counts), part.weight, shards))
            orders.append(first + order)
            sizes.append(counts)
            first += part.size
        self._order = np.concatenate(orders).astype(np.int32)
        self._starts = np.cumsum(np.concatenate([[0], *sizes]), dtype=np.int32)
        if limit > 1:
            described = dataset.fingerprint.encode() + self._order.tobytes() + self._starts.tobytes()
            self.fingerprint = hashlib.sha256(described).hexdigest()

    def balanced_parts(self) -> list[SourceInfo]:
        """Return `parts`, with the classes of each source that has `balance`. A group's class is its first sample's."""
        parts = []
        first = 0
        for part, selection in zip(self.parts, self.dataset.selections, strict=True):
            if selection.source.config.balance:
                leaders = (self.dataset[int(self.numbers(index)[0])] for index in range(first, first + part.size))
                classes = class_numbers(progress_bar(leaders, "Counting classes", part.size), selection.source.key)
                parts.append(replace(part, classes=classes))
                counts = np.bincount(classes[classes >= 0])
                sizes = f"from {counts.min():,} to {counts.max():,} samples each" if len(counts) else "no samples"
                log.info(f"{selection.source.key} is balanced: its classes have {sizes}, and are drawn equally often.")
            else:
                parts.append(part)
            first += part.size
        return parts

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
