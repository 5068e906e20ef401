"""The sizes of a run's steps, from its videos' headers, and the fullest micro-batch that they would make."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from vidllm.config import Config, RolloutSettings
from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.packing import pack_lengths
from vidllm.data.batching.prefix_sharing import GroupSize
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.dataset import Dataset, GroupedDataset
from vidllm.data.media.reader import Reader
from vidllm.data.processing.size_estimates import SizeEstimate
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.pipeline.workers import WorkerPool
from vidllm.progress import progress_bar

MOST_SAMPLES = 2000
"""No further step is looked at once the headers of so many samples are to be read."""
MOST_STEPS = 1000


class Size(NamedTuple):
    """How large a micro-batch is, or a part of one."""

    tokens: int
    label_tokens: int
    has_branches: bool
    longest: int
    """The tokens of its longest sequence."""

    @classmethod
    def joined(cls, parts: Iterable["Size"]) -> "Size":
        """Return the size of these parts together."""
        tokens, label_tokens, have_branches, longest = zip(*parts, strict=True)
        return cls(sum(tokens), sum(label_tokens), any(have_branches), max(longest))


@dataclass(frozen=True)
class StepSizes:
    """The samples of a run's first steps."""

    steps: Sequence[Sequence[GroupSize]]
    has_all_samples: bool
    """Whether no later step has other samples."""

    @classmethod
    def read(cls, config: Config, dataset: Dataset, preparer: GroupPreparer, workers: WorkerPool) -> "StepSizes":
        """Return the sizes, as the objective's `preparer` forms the samples. Nothing is decoded."""
        train = config.train
        groups = GroupedDataset(dataset, config.data.questions_per_video)
        order = config.seed, config.data.shuffle, train.steps, train.epochs
        sampler = GlobalBatchSampler(groups.balanced_parts(), train.batch_size, *order)
        steps: list[list[int]] = []
        drawn: dict[int, None] = {}
        while len(steps) < min(sampler.steps, MOST_STEPS) and len(drawn) < MOST_SAMPLES:
            steps.append(sampler.indices(len(steps) + 1))
            drawn |= dict.fromkeys(steps[-1])

        def measure(index: int, reader: Reader) -> GroupSize:
            return preparer.estimate_size(
                [preparer.form(sample) for sample in samples[index] if not sample.error], reader
            )

        samples = {index: groups[index] for index in drawn}
        found = workers.in_order(partial(measure, index) for index in drawn)
        sizes = dict(zip(drawn, progress_bar(found, "headers", len(drawn), unit=" samples"), strict=True))
        has_all = len(steps) == sampler.steps or len(drawn) == len(groups)
        return cls([[sizes[index] for index in step] for step in steps], has_all)

    @property
    def are_known(self) -> bool:
        """Whether there are good samples, and every video's header was read."""
        sizes = [size for step in self.steps for size in step]
        return all(size.known for size in sizes) and any(size.attention.lengths for size in sizes)

    @property
    def largest(self) -> SizeEstimate:
        """The sample whose media have the most tokens."""
        samples = (size.largest for step in self.steps for size in step if size.largest)
        return max(samples, key=lambda sample: sample.media_end)

    def only(self, steps: slice) -> "StepSizes":
        """Return the sizes of a run that has just these of the steps."""
        return replace(self, steps=self.steps[steps], has_all_samples=True)

    def fullest(self, config: Config, max_tokens: int | None, replicas: int, shares: bool) -> Size:
        """Return the micro-batch with the most tokens. `shares` says whether a prompt's answers can be its branches."""
        batches: list[Size] = []
        for step in self.steps:
            groups = [_parts(size, config, max_tokens, shares) for size in step]
            # Ranks are balanced by FLOPs, which lie between these two.
            by_tokens = [float(sum(size.attention.lengths)) for size in step]
            by_frames = [size.frames + 1e-6 * tokens for size, tokens in zip(step, by_tokens, strict=True)]
            for costs in (by_tokens, by_frames)[:replicas]:
                batches += _micro_batches(groups, costs, max_tokens, replicas)
        return max(batches)


def _parts(size: GroupSize, config: Config, max_tokens: int | None, shares: bool) -> list[Size]:
    """Return a group's sequences. Sampled answers count as being of the longest length allowed."""
    objective = config.train.objective
    total = sum(size.attention.lengths)
    parts = []
    for length, branches in size.attention.sequences():
        prefix = length - sum(branches)
        labels = size.label_tokens * length // total
        room = config.data.max_sample_tokens - prefix
        if isinstance(objective, RolloutSettings):
            branches = tuple(branch + objective.max_new_tokens for branch in branches or [0]) * objective.answers_each
            labels = sum(branches)
            if len(branches) == objective.answers_each:
                room = max(max_tokens or 0, prefix)
        for run in _runs(branches, room if shares else 0):
            share = sum(run) / sum(branches) if branches else 1
            parts.append(Size(prefix + sum(run), round(labels * share), len(run) > 1, prefix + sum(run)))
    is_one_pair = objective.answers_each > 1 and config.data.questions_per_video == 1
    if parts and is_one_pair and not isinstance(objective, RolloutSettings):  # It is never parted.
        return [Size.joined(parts)]
    return parts


def _runs(branches: Sequence[int], room: int) -> list[list[int]]:
    """Return the branches in order, as many together as there is room for."""
    runs: list[list[int]] = [[]]
    for branch in branches:
        if runs[-1] and sum(runs[-1]) + branch > room:
            runs.append([])
        runs[-1].append(branch)
    return runs


def _micro_batches(
    groups: Sequence[Sequence[Size]], costs: Sequence[float], max_tokens: int | None, replicas: int
) -> Iterator[Size]:
    """Balance and pack a step as training does."""
    turns = [dict.fromkeys(range(len(groups)), 0)]
    if replicas > 1 and groups:
        lengths = [sum(part.tokens for part in group) for group in groups]
        micro_steps = balance_across_ranks(costs, lengths, replicas, max_tokens)
        turns = [
            {number: turn for turn, batches in enumerate(micro_steps) for number in batches[replica]}
            for replica in range(replicas)
        ]
    for own in turns:
        parts = [(part, turn) for number, turn in own.items() for part in groups[number]]
        for batch in pack_lengths([part.tokens for part, _ in parts], max_tokens, [turn for _, turn in parts]):
            if batch:
                yield Size.joined(parts[index][0] for index in batch)
