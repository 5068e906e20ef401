"""Choose the records that are held out for evaluation, so that no video or `holdout.by` value is on both sides."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from vidllm.config.schema import HoldoutConfig
from vidllm.data.identity import digest_of, media_of
from vidllm.errors import VidllmError
from vidllm.types import Sample

_MOST_STRATA = 100
_real_path = lru_cache(maxsize=1 << 12)(os.path.realpath)


class Groups(NamedTuple):
    """Samples that must stay on one side, since they share a video or a value, directly or through others."""

    names: np.ndarray
    """For each sample, its group's name: the least of the group's identities."""
    answers: list[str | None]
    """For each sample, its last answer, or None if it is bad."""
    values: np.ndarray
    """For each sample, the identity of its `holdout.by` value, or 0."""


def find_groups(samples: Iterable[Sample], identities: Iterable[Sequence[int]], by: str | None) -> Groups:
    """Return the groups of some samples, given the identities of each one's media."""
    leaders: dict[int, int] = {}
    firsts = []
    answers = []
    values = []
    by_folder: dict[tuple[str, str], int] = {}

    def leader(key: int) -> int:
        while leaders.setdefault(key, key) != key:
            leaders[key] = leaders[leaders[key]]
            key = leaders[key]
        return key

    for sample, keys in zip(samples, identities, strict=True):
        value = next((digest_of(field) for field in sample.fields if field[0] == by), 0)
        relatives = [by_folder.setdefault(series, keys[0]) for series in _frame_series(sample)]
        for key in [*keys[1:], *relatives, *filter(None, [value])]:
            least, other = sorted((leader(keys[0]), leader(key)))
            leaders[other] = least
        firsts.append(keys[0])
        answers.append(sample.messages[-1].content if sample.messages else None)
        values.append(value)
    return Groups(np.array(list(map(leader, firsts)), np.int64), answers, np.array(values, np.int64))


def choose_held_out(groups: Groups, is_trained_on: np.ndarray, settings: HoldoutConfig) -> np.ndarray:
    """Say for each sample whether it is held out. A group with a sample that `is_trained_on` never is.

    If the answers are a few classes, each gives its share.
    """
    if settings.by and settings.by != "video" and not groups.values.any():
        raise VidllmError(f"data.holdout.by is {settings.by}, but no record of data.train has such a field.")
    is_free = ~np.isin(groups.names, groups.names[is_trained_on])
    strata = _strata(groups, settings.seed)
    if settings.folds:
        held = is_free & (_fold_numbers(strata, len(groups.names), settings.folds) == (settings.fold or 1))
    else:
        held = _share_of(strata, is_free, settings.fraction)
    if not held.any() and is_trained_on.any():
        raise VidllmError(
            "data.holdout finds nothing to hold out: the model, or an earlier stage of it, was trained on all of "
            "these videos. Name others under data.eval, and set data.holdout to null."
        )
    if not held.any():
        raise VidllmError(
            "data.holdout cannot split data.train: all its records share one video, stretch or value. Use data.eval, "
            "or for one recording a shorter data.holdout.stretch."
        )
    return held


def _share_of(strata: list[list[list[int]]], is_free: np.ndarray, fraction: float) -> np.ndarray:
    """Flag about this share of each class's samples, in whole groups, and leave it at least one group."""
    candidates = [[group for group in stratum if is_free[group[0]]][: len(stratum) - 1] for stratum in strata]
    held = np.zeros(len(is_free), bool)
    owed = 0.0  # What rounding has left over goes to the next class.
    for stratum, free in zip(strata, candidates, strict=True):
        owed += fraction * sum(map(len, stratum))
        counts = np.cumsum([0, *map(len, free)])
        taken = int(np.abs(counts - owed + 1e-9).argmin())
        for group in free[:taken]:
            held[group] = True
        owed = float(np.clip(owed - counts[taken], -max(map(len, stratum)), max(map(len, stratum))))
    if not held.any():
        held[next((free[0] for free in candidates if free), [])] = True
    return held


def _fold_numbers(strata: list[list[list[int]]], samples: int, folds: int) -> np.ndarray:
    """Return each sample's fold, or 0. A group goes to the fold that has the fewest of its class, the largest first."""
    count = sum(map(len, strata))
    if count < folds:
        raise VidllmError(
            f"data.holdout.folds is {folds}, but data.train's videos or groups are only {count}. Lower it."
        )
    numbers = np.zeros(samples, int)
    totals = np.zeros(folds, int)
    for stratum in strata:
        sizes = np.zeros(folds, int)
        for group in sorted(stratum, key=len, reverse=True):
            fold = np.lexsort((totals, sizes))[0]
            numbers[group] = fold + 1
            sizes[fold] += len(group)
            totals[fold] += len(group)
    return numbers


def _strata(groups: Groups, seed: int) -> list[list[list[int]]]:
    """Return each class's groups, as lists of sample numbers, in an order that the seed and their content decide."""
    members: dict[int, list[int]] = {}
    for number, name in enumerate(groups.names.tolist()):
        if groups.answers[number] is not None:
            members.setdefault(name, []).append(number)
    has_classes = len({*groups.answers}) <= min(_MOST_STRATA, len(members) / 2)
    strata: dict[str | None, list[list[int]]] = {}
    for name in sorted(members, key=lambda name: digest_of((seed, name))):
        answers = {groups.answers[number] for number in members[name]}
        strata.setdefault(answers.pop() if has_classes and len(answers) == 1 else None, []).append(members[name])
    return list(strata.values())


def _frame_series(sample: Sample) -> list[tuple[str, str]]:
    """Return the folder and the name, without its number, of each list of frames. Such lists are parts of one video."""
    firsts = [media.files[0] for media in media_of(sample) if media.kind == "frames" and not media.files[0].offset]
    places = (os.path.split(ref.path) for ref in firsts)
    return [(_real_path(folder), re.sub(r"[\d.]*\.\w+$", "", name)) for folder, name in places]
