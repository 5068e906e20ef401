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
from vidllm.data.batching.packing import concatenate
from vidllm.data.batching.prefix_sharing import PrefixSharing
from vidllm.data.dataset import Group, GroupedDataset
from vidllm.data.media.reader import Reader
from vidllm.data.processing.conversations import Conversations, prompt_warnings, removal_warning
from vidllm.data.processing.processor import Processor
from vidllm.errors import pluralize, printable
from vidllm.pipeline.augmenter import Augmenter
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.pipeline.workers import Dropped
from vidllm.scoring.sensitivity import clip_time_warnings
from vidllm.scoring.tasks import find_tasks, unevaluated_classes
from vidllm.types import Example, Media, count_frames

log = logging.getLogger(__name__)

_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}
_SUGGESTED_QUESTIONS = 8


class Sizes(NamedTuple):
    """How large one sample is."""

    duration: float
    frames: int
    tokens: int
    label_tokens: int
    sound_seconds: float


class GroupReport(NamedTuple):
    """What checking a group of samples with the same media showed."""

    sizes: list[Sizes]
    dropped: list[Dropped]
    removals: list[str]
    """A warning for each sample from which the chat template removes text."""
    shrunk: int
    lowered: int
    """How many have `video` settings of their own that the limit lowers."""
    is_hdr: bool
    silent: int
    """How many have a video whose sound the model would hear, if it had any."""
    shared_frames: int
    shared_tokens: int
    why_apart: str


def check(config: Config) -> int:
    """Print each bad sample, the spread of the rest, and what sharing saves. Return how many are bad."""
    splits = inputs.splits(config)
    datasets = splits.datasets()
    preparer = inputs.preparer(config, next(iter(datasets.values())))
    print(*preparer.processor.describe(config.data), sep="\n")
    objective = inputs.objective(config, preparer)
    for line in objective.review(splits.train) if splits.train else ():
        print(printable(line))
    if splits.train:
        GroupedDataset(splits.train, config.data.questions_per_video).balanced_parts()  # It may refuse a source.
        config = config.model_copy(update={"video": config.video.over(preparer.processor.format.video)})
        for line in Augmenter(config, splits.train).describe():
            print(line)
        warnings = clip_time_warnings(config, splits.train)
        if splits.eval:
            warnings += unevaluated_classes(find_tasks(splits.train, config.eval.classes), splits.eval.dataset)
        for warning in warnings:
            log.warning(warning)
    all_bad = 0
    for warning in prompt_warnings(preparer.processor.chat):
        log.warning(warning)
    limit = config.data.questions_per_video
    with inputs.workers(config) as workers:
        for split, dataset in datasets.items():
            groups = GroupedDataset(dataset, limit if limit > 1 else _SUGGESTED_QUESTIONS)
            of_split = objective.preparer(preparer, split)
            reports = workers.in_order(partial(_measure, of_split, group) for group in groups)
            sizes = array("d")
            bad = 0
            shortened = 0
            removal = ""
            shared = np.zeros(2)
            apart = Counter[str]()
            shrunk = 0
            lowered = 0
            hdr = 0
            silent = 0
            for report in inputs.with_progress(reports, len(groups), split):
                for dropped in report.dropped:
                    tqdm.write(printable(f"{dropped.location}: id {dropped.id}: {dropped.reason}"))
                sizes.extend(chain.from_iterable(report.sizes))
                bad = bad + len(report.dropped)
                shortened = shortened + len(report.removals)
                removal = removal or next(iter(report.removals), "")
                shrunk += report.shrunk
                lowered += report.lowered
                silent += report.silent
                hdr += report.is_hdr * len(report.sizes)
                shared += report.shared_frames, report.shared_tokens
                apart.update(filter(None, [report.why_apart]))
            if shortened:
                log.warning(f"{removal} It removes text from {pluralize(shortened, 'sample')} of data.{split}.")
            print(f"\ndata.{split}: {pluralize(len(dataset), 'sample')}, {bad:,} bad ({bad / len(dataset):.1%})")
            table = np.array(sizes).reshape(-1, len(Sizes._fields))
            _print_spread(table)
            if shrunk:
                print(f"Frames or resolution are lost to data.max_sample_tokens in {pluralize(shrunk, 'sample')}.")
            if lowered:
                print(f"data.max_sample_tokens lowers the own video settings of {pluralize(lowered, 'sample')}.")
            if silent:
                print(f"A video has no sound in {pluralize(silent, 'sample')}, and is seen alone.")
            if hdr:
                print(f"HDR video, which looks pale here as it does when served, is in {pluralize(hdr, 'sample')}.")
            if split == "train" and shared[0]:
                _print_sharing(limit, groups, table.sum(0)[1:3], shared)
                _print_obstacles(preparer.sharing.why_never if len(groups) < len(dataset) else "", apart)
            all_bad += bad
    if splits.train and splits.eval and not splits.eval.is_trained_on:
        print("\nThe samples that are trained on and those that are evaluated share no media file, and no copy of one.")
    return all_bad


def _measure(preparer: GroupPreparer, group: Group, reader: Reader) -> GroupReport:
    results = preparer.conversations(group, reader)
    sharing = preparer.sharing
    is_lowered = preparer.processor.is_lowered
    good = [result for result in results if not isinstance(result, Dropped)]
    removed = [next((example for example in sample if example.removed), None) for sample in good]
    return GroupReport(
        sizes=[_sizes(sample, sharing) for sample in good],
        dropped=[result for result in results if isinstance(result, Dropped)],
        removals=[removal_warning(example.sample.location, example.removed) for example in removed if example],
        shrunk=sum(sample[0].is_shrunk for sample in good),
        lowered=sum(any(m.overrides and is_lowered(m.overrides) for m in sample[0].sample.media) for sample in good),
        is_hdr=bool(good) and any(_is_hdr(media, reader) for media in good[0][0].sample.media),
        silent=sum(_has_silent_video(preparer.processor, sample[0]) for sample in good),
        shared_frames=count_frames({visual for sample in good for e in sample for visual in e.visual_inputs}),
        shared_tokens=sum(len(sequence.input_ids) for sequence in sharing.sequences(good)),
        why_apart=sharing.why_apart(good),
    )


def _is_hdr(media: Media, reader: Reader) -> bool:
    whole = media._replace(start=None, end=None)  # The header of joined recordings states too short a length.
    info = reader.estimate(whole) if media.kind == "video" else None
    return bool(info and info.is_hdr)


def _has_silent_video(processor: Processor, example: Example) -> bool:
    plans = [visual.plan for visual in example.visual_inputs]
    videos = sum(plan.kind == "video" and processor.hears(m) for m, plan in zip(example.media, plans, strict=True))
    return videos > sum(plan.is_track for plan in plans)


def _sizes(sample: Conversations, sharing: PrefixSharing) -> Sizes:
    """Return what a sample costs by itself, which for a preference pair is both answers."""
    batch = concatenate(sharing.sequences([sample]))
    seconds = sum(visual.plan.clip_seconds for visual in sample[0].visual_inputs)
    heard = sum(visual.plan.sound.seconds for visual in sample[0].visual_inputs if visual.plan.sound)
    return Sizes(seconds, count_frames({*batch.visual_inputs}), len(batch.input_ids), len(batch.target_ids), heard)


def _print_sharing(limit: int, groups: GroupedDataset, alone: np.ndarray, shared: np.ndarray) -> None:
    if len(groups) == len(groups.dataset):
        print("No two records have the same media and bounds, so data.questions_per_video saves nothing.")
        return
    setting, make = (limit, "make") if limit > 1 else (_SUGGESTED_QUESTIONS, "would make")
    records = pluralize(len(groups.dataset), "record")
    samples = pluralize(len(groups), "sample")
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
    for name, column in zip(("duration (s)", "frames", "tokens", "labelled tokens", "sound (s)"), sizes.T, strict=True):
        if column.any():  # Text has no duration and no frames, and should not pull those metrics down.
            spread = np.percentile(column[column > 0], list(_PERCENTILES.values()), method="nearest")
            digits = 1 if name.endswith("(s)") else 0
            print(f"{name:16}" + "".join(f"{value:10,.{digits}f}" for value in spread) + f"{column.sum():16,.0f}")
