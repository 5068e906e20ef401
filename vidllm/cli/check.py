"""`vidllm check`: read every sample as training would."""

import logging
from array import array
from collections import Counter
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.data.batching.preparer import GroupPreparer
from vidllm.data.batching.sharing import Sharing
from vidllm.data.batching.workers import Dropped
from vidllm.data.dataset import Dataset
from vidllm.data.groups import Group, GroupedDataset
from vidllm.data.holdout import media_files
from vidllm.data.processing.processor import MediaReader
from vidllm.data.processing.prompt_check import prompt_warnings, removal_warning
from vidllm.data.processing.shared_media import Conversations
from vidllm.errors import format_list, pluralize, printable
from vidllm.types import count_frames

log = logging.getLogger(__name__)

_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}
_SUGGESTED_QUESTIONS = 8


class Sizes(NamedTuple):
    """How large one sample is."""

    duration: float
    frames: int
    tokens: int
    label_tokens: int


class GroupReport(NamedTuple):
    """What checking a group of samples with the same media showed."""

    sizes: list[Sizes]
    dropped: list[Dropped]
    removals: list[str]
    """A warning for each sample from which the chat template removes text."""
    shared_frames: int
    shared_tokens: int
    why_apart: str


def check(config: Config) -> int:
    """Print each bad sample, the spread of the rest, and what sharing saves. Return how many are bad."""
    datasets, preparer, all_bad = inputs.splits(config), inputs.preparer(config), 0
    for warning in prompt_warnings(preparer.processor.chat, next(iter(datasets.values())).spread()):
        log.warning(warning)
    limit = config.data.questions_per_video
    with inputs.workers(config) as workers:
        for split, dataset in datasets.items():
            groups = GroupedDataset(dataset, limit if limit > 1 else _SUGGESTED_QUESTIONS)
            reports = workers.in_order(partial(_measure, preparer, group) for group in groups)
            sizes, bad, shortened, removal = array("d"), 0, 0, ""
            shared, apart = np.zeros(2), Counter[str]()
            for report in inputs.with_progress(reports, len(groups), split):
                for dropped in report.dropped:
                    tqdm.write(printable(f"{dropped.location}: id {dropped.id}: {dropped.reason}"))
                sizes.extend(chain.from_iterable(report.sizes))
                bad, shortened = bad + len(report.dropped), shortened + len(report.removals)
                removal = removal or next(iter(report.removals), "")
                shared += report.shared_frames, report.shared_tokens
                apart.update(filter(None, [report.why_apart]))
            if shortened:
                log.warning(f"{removal} It removes text from {pluralize(shortened, 'sample')} of data.{split}.")
            print(f"\ndata.{split}: {pluralize(len(dataset), 'sample')}, {bad:,} bad ({bad / len(dataset):.1%})")
            _print_spread(table := np.array(sizes).reshape(-1, len(Sizes._fields)))
            if split == "train" and shared[0]:
                _print_sharing(limit, groups, table.sum(0)[1:3], shared)
                _print_obstacles(preparer.sharing.why_never if len(groups) < len(dataset) else "", apart)
            all_bad += bad
    if len(datasets) == 2:
        _report_overlap(datasets["train"], datasets["eval"])
    return all_bad


def _report_overlap(train: Dataset, evaluated: Dataset) -> None:
    known = {file for sample in train for file in media_files(sample)}
    if shared := [(sample, file) for sample in evaluated for file in known.intersection(media_files(sample))]:
        count = len({sample.number for sample, _ in shared})
        log.warning(
            f"Training also has the media of {count:,} of {pluralize(len(evaluated), 'evaluation sample')}, "
            "so the evaluation will flatter the model: "
            f"{format_list(dict.fromkeys(path for _, (path, _) in shared))}. data.holdout keeps them apart."
        )
    else:
        print("\nTraining and evaluation share no media file.")


def _measure(preparer: GroupPreparer, group: Group, read: MediaReader) -> GroupReport:
    results, sharing = preparer.conversations(group, read), preparer.sharing
    good = [result for result in results if not isinstance(result, Dropped)]
    removed = [next((example for example in sample if example.removed), None) for sample in good]
    return GroupReport(
        sizes=[_sizes(sample, sharing) for sample in good],
        dropped=[result for result in results if isinstance(result, Dropped)],
        removals=[removal_warning(example.sample.location, example.removed) for example in removed if example],
        shared_frames=count_frames({visual for sample in good for e in sample for visual in e.visual_inputs}),
        shared_tokens=sum(len(own.input_ids) for own in sharing.sequences(good)),
        why_apart=sharing.why_apart(good),
    )


def _sizes(sample: Conversations, sharing: Sharing) -> Sizes:
    """Return what a sample costs by itself, which for a preference pair is both answers."""
    [batch], first = sharing.sequences([sample]), sample[0]
    spans = zip(first.sample.media, (visual.duration for visual in first.visual_inputs), strict=True)
    seconds = sum(min(media.end or whole, whole) - (media.start or 0) for media, whole in spans if whole)
    return Sizes(seconds, count_frames(batch.visual_inputs), len(batch.input_ids), len(batch.target_ids))


def _print_sharing(limit: int, groups: GroupedDataset, alone: np.ndarray, shared: np.ndarray) -> None:
    if len(groups) == len(groups.dataset):
        print("No two records have the same media and bounds, so data.questions_per_video saves nothing.")
        return
    setting, make = (limit, "make") if limit > 1 else (_SUGGESTED_QUESTIONS, "would make")
    records, samples = pluralize(len(groups.dataset), "record"), pluralize(len(groups), "sample")
    print(f"With data.questions_per_video={setting}, the {records} {make} {samples}, which have")
    for name, ours, theirs in zip(("frames", "tokens"), shared, alone, strict=True):
        print(f"  {ours:,.0f} {name} in place of {theirs:,.0f}: {theirs / ours:.1f} times fewer")


def _print_obstacles(why_never: str, apart: Counter[str]) -> None:
    if why_never:
        print(f"The questions cannot share the LLM's pass: {why_never}.")
    for reason, count in apart.most_common():
        print(f"In {pluralize(count, 'sample')} not all questions can share the LLM's pass: {reason}.")


def _print_spread(sizes: np.ndarray) -> None:
    print(f"{'':16}" + "".join(f"{name:>10}" for name in _PERCENTILES) + f"{'total':>16}")
    for name, column in zip(("duration (s)", "frames", "tokens", "labelled tokens"), sizes.T, strict=True):
        if column.any():  # Text has no duration and no frames, and should not pull those figures down.
            spread = np.percentile(column[column > 0], list(_PERCENTILES.values()), method="nearest")
            digits = 1 if name.startswith("duration") else 0
            print(f"{name:16}" + "".join(f"{value:10,.{digits}f}" for value in spread) + f"{column.sum():16,.0f}")
