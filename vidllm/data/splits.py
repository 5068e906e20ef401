"""A run's training and evaluation data, kept apart by the identities of their videos."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from vidllm.config import Config, RolloutSettings, SourceConfig
from vidllm.config.schema import HoldoutConfig
from vidllm.data import format_2_holdout
from vidllm.data.annotations.records.field_mapping import Pairs, ReadOptions
from vidllm.data.dataset import Dataset
from vidllm.data.holdout import Groups, choose_held_out, find_groups
from vidllm.data.index_cache import Once, alone
from vidllm.data.kept_index import keep_index
from vidllm.data.stretches import are_trained_on, stretch_identities, trained_moments, usual_stretch
from vidllm.errors import format_list, pluralize

NOTHING = np.empty(0, np.int64)
PACK_FILE = "pack.json"


@dataclass(frozen=True)
class History:
    """What earlier jobs and stages have settled."""

    trained: np.ndarray = field(default_factory=NOTHING.copy)
    """The identities of the media, texts and `holdout.by` values that the model has been trained on."""
    is_resuming: bool = False
    held_out: np.ndarray | None = None
    """For a run that resumes, which samples of `data.train` it holds out, as packed bits."""
    format: int | None = None
    """See `ReadOptions.format`."""
    format_1_splits: frozenset[str] = frozenset()
    """The splits that are read as the release of format 1 did."""
    run: Path | None = None
    """The folder of a run that resumes."""
    question: str | None = None
    """What the model was asked about classes."""


@dataclass(frozen=True)
class EvalData:
    """The samples to evaluate on."""

    dataset: Dataset
    groups: np.ndarray
    """For each sample, a number that is equal in those that share a video or a `holdout.by` value."""
    is_trained_on: bool = False
    """Whether the model has been trained on all of them, so that their metrics are not held out."""


@dataclass(frozen=True)
class Splits:
    """The data that a config names."""

    train: Dataset | None
    eval: EvalData | None
    trained: np.ndarray
    """The history's identities, and those of `train`."""
    held_out: np.ndarray | None
    warnings: list[str]

    def datasets(self) -> dict[str, Dataset]:
        """Return the splits that there are, by their names."""
        named = {"train": self.train, "eval": self.eval.dataset if self.eval else None}
        return {split: dataset for split, dataset in named.items() if dataset is not None}

    def keep_indexes(self, run: Path) -> None:
        """Put a copy of each source's index into a run's folder."""
        selections = (selection for dataset in self.datasets().values() for selection in dataset.selections)
        for selection in {selection.index.file: selection for selection in selections}.values():
            keep_index(selection.source, selection.index, run)


def read_split(config: Config, split: str, history: History, once: Once = alone) -> Dataset | None:
    """Return the samples of `data.train` or `data.eval`, before any are held out."""
    sources = _sources(config, split)
    if not sources:
        return None
    holdout = config.data.holdout
    kept = tuple(dict.fromkeys([*config.eval.report_by, *([holdout.by] if holdout and holdout.by else [])]))
    pairs: Pairs = "required" if split == "train" else "optional"
    options = ReadOptions(
        pairs=pairs if config.train.objective.reads_pairs else "unread",
        kept_fields=kept,
        format=1 if split in history.format_1_splits else history.format,
        question=history.question if split == "eval" and history.format != 2 else None,
        may_lack_answers=isinstance(config.train.objective, RolloutSettings),
        has_rewards=config.train.objective.has_rewards,
    )
    beside = _sources(config, "eval" if split == "train" else "train") if holdout else []
    return Dataset(sources, config.seed, f"data.{split}", options, once, beside, history.is_resuming, history.run)


def read_splits(config: Config, history: History, once: Once = alone, to_train: bool = True) -> Splits:
    """Return the training and the evaluation data. What the model has been trained on is not evaluated.

    Without `to_train` the model is trained no further, and `data.train` is read only for its holdout.
    """
    holdout = config.data.holdout
    splits_here = bool(holdout) and not _packed_holdouts(config)
    train = read_split(config, "train", history, once) if to_train or splits_here else None
    questions = {question for question, _ in class_folders(train)}
    history = replace(history, question=questions.pop()) if len(questions) == 1 else history
    evaluated = read_split(config, "eval", history, once)
    warnings = [warning for dataset in (train, evaluated) if dataset is not None for warning in dataset.warnings]
    warnings += _untrained_classes(train, evaluated)
    held_out = None
    stretch = None
    if train is not None and holdout and splits_here:
        stretch = once(partial(_stretch, train, holdout), "looking for one recording")
        held_out = once(partial(_held_out, train, holdout, stretch, history), "holding data out")
        flags = np.unpackbits(held_out, count=len(train)).astype(bool)
        evaluated = train.only(flags) if evaluated is None else train.only(flags).followed_by(evaluated)
        train = train.only(~flags)
    by = holdout.by if holdout else None
    trained = history.trained
    if train is not None and to_train:
        trained = np.union1d(trained, once(partial(_identities_in, train, by, stretch), "identifying the videos"))
    if evaluated is None:
        return Splits(train, None, trained, held_out, warnings)
    groups, is_known, has_media = once(partial(_examine, evaluated, by, stretch, trained), "comparing the splits")
    if is_known[has_media].all() if has_media.any() else is_known.all():
        warnings.append(
            "The model is trained on all of the evaluation data, so its metrics are not held out. "
            "data.holdout keeps some videos apart."
        )
        return Splits(train, EvalData(evaluated, groups, is_trained_on=True), trained, held_out, warnings)
    if is_known.any():
        warnings.append(_describe_overlap(evaluated, is_known, stretch is not None))
    return Splits(train, EvalData(evaluated.only(~is_known), groups[~is_known]), trained, held_out, warnings)


def class_folders(dataset: Dataset | None) -> Iterator[tuple[str | None, set[str]]]:
    """Yield the question and the classes of each source that is a folder of classes."""
    for source in (selection.source for selection in dataset.selections) if dataset is not None else ():
        if source.folder and (records := source.folder.records) and "label" in records[0]:
            yield records[0].get("question", source.config.question), {record["label"] for record in records}


def _untrained_classes(train: Dataset | None, evaluated: Dataset | None) -> Iterator[str]:
    trained, scored = (
        {name for _, names in class_folders(dataset) for name in names} for dataset in (train, evaluated)
    )
    if trained and (others := sorted(scored - trained)):
        yield (
            f"data.eval has the classes {format_list(others)}, which data.train lacks: it has "
            f"{format_list(sorted(trained))}. If they mean the same, give the folders the same names."
        )


def _stretch(whole: Dataset, holdout: HoldoutConfig) -> float | None:
    """Return the seconds of a stretch if recordings are split, or 0 if `holdout.by` alone splits them."""
    probes = (media for sample in whole.spread() for media in sample.media)
    if holdout.stretch or not any(media.end for media in probes):
        return holdout.stretch
    groups = find_groups(whole, whole.identities(), holdout.by)
    if len({name for name, answer in zip(groups.names, groups.answers, strict=True) if answer is not None}) > 1:
        return None
    usual = usual_stretch(whole)
    return 0 if usual and groups.values.any() else usual


def _groups(dataset: Dataset, by: str | None, stretch: float | None) -> Groups:
    files = dataset.identities()
    return find_groups(dataset, files if stretch is None else stretch_identities(dataset, files, stretch), by)


def _held_out(whole: Dataset, holdout: HoldoutConfig, stretch: float | None, history: History) -> np.ndarray:
    if history.held_out is not None and np.unpackbits(history.held_out, count=len(whole)).any():
        return history.held_out
    if history.format == 2:
        return np.packbits(format_2_holdout.choose_held_out(whole, holdout))
    groups = _groups(whole, holdout.by, stretch)
    is_known = are_trained_on(whole, whole.identities(), history.trained)
    if stretch is not None:  # A stretch's outer clips may overlap trained ones. Evaluation leaves those out.
        is_known &= ~np.isin(groups.names, groups.names[~is_known])
    is_known |= np.isin(groups.values, history.trained)
    return np.packbits(choose_held_out(groups, is_known, holdout))


def _identities_in(dataset: Dataset, by: str | None, stretch: float | None) -> np.ndarray:
    values = find_groups(dataset, dataset.identities(), by).values if by else NOTHING
    media = _flat(dataset.identities()) if stretch is None else trained_moments(dataset, dataset.identities())
    return np.union1d(media, values[values != 0])


def _examine(
    dataset: Dataset, by: str | None, stretch: float | None, trained: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each sample its group, whether it has been trained on, and whether it has media."""
    is_known = are_trained_on(dataset, dataset.identities(), trained)
    return _groups(dataset, by, stretch).names, is_known, np.concatenate(dataset.media_digests()) != 0


def _flat(identities: Iterable[Sequence[int]]) -> np.ndarray:
    return np.array([identity for of_sample in identities for identity in of_sample], np.int64)


def _describe_overlap(evaluated: Dataset, is_known: np.ndarray, is_by_time: bool) -> str:
    left_out = f"The evaluation leaves out {int(is_known.sum()):,} of {pluralize(len(evaluated), 'sample')}"
    if is_by_time:
        return f"{left_out}, since they overlap clips that the model is trained on, as those at a stretch's edge do."
    samples = evaluated.only(is_known).up_to(5)
    examples = dict.fromkeys(str(sample.media[0].files[0]) if sample.media else sample.location for sample in samples)
    return (
        f"{left_out}, since the model is trained on their videos or on copies of them, such as {format_list(examples)}."
    )


def _sources(config: Config, split: str) -> list[SourceConfig]:
    sources = getattr(config.data, split)
    return _packed_holdouts(config) + sources if split == "eval" else sources


def _packed_holdouts(config: Config) -> list[SourceConfig]:
    """If all of `data.train` is shards that `pack` has held data out of already, return where it put that."""
    folders = [Path(source.path).expanduser() for source in config.data.train]
    if not config.data.holdout or not all((folder / PACK_FILE).is_file() for folder in folders):
        return []
    if not all(json.loads((folder / PACK_FILE).read_bytes()).get("eval_is_holdout") for folder in folders):
        return []
    return [SourceConfig(path=str(folder / "eval")) for folder in folders]
