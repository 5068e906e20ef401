"""The holdout of formats 1 and 2, whose checkpoints do not record it. What it gives never changes."""

import hashlib
import os
from collections.abc import Iterable, Iterator

import numpy as np

from vidllm.config.schema import HoldoutConfig
from vidllm.types import Sample

_MOST_STRATA = 100


def _media_files(sample: Sample) -> Iterator[tuple[str, int]]:
    """Yield what identifies each file that a sample shows, whichever part of it that is."""
    for media in (*sample.media, *(sample.rejected.media if sample.rejected else ())):
        path = os.path.normpath(media.files[0].path)
        yield os.path.dirname(path) if media.kind == "frames" else path, media.files[0].offset  # noqa: PTH120


def choose_held_out(samples: Iterable[Sample], settings: HoldoutConfig) -> np.ndarray:
    """Say for each sample whether it is held out. If the answers are a few classes, each gives its share."""
    leaders: list[int] = []
    firsts: dict[object, int] = {}
    draws = []
    answers = []

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = leaders[leaders[number]]
            number = leaders[number]
        return number

    for number, sample in enumerate(samples):
        leaders.append(number)
        values = [found for found in sample.fields if found[0] == settings.by]
        keys: list[object] = [*_media_files(sample), *values]
        for key in keys or [sample.messages]:
            first, second = sorted((leader(firsts.setdefault(key, number)), leader(number)))
            leaders[second] = first
        # The draw depends on what a record says, and not on where its files are.
        names = [media.files[0].name for media in sample.media] or sample.messages
        draws.append(hashlib.sha256(ascii((settings.seed, values or names)).encode()).digest()[:8])
        answers.append(sample.messages[-1].content if sample.messages else None)

    groups: dict[int, list[int]] = {}
    for number in (number for number, answer in enumerate(answers) if answer is not None):
        groups.setdefault(leader(number), []).append(number)
    has_classes = len({*answers}) <= min(_MOST_STRATA, len(groups) / 2)
    strata: dict[object, list[list[int]]] = {}
    for first in sorted(groups, key=draws.__getitem__):
        found = {answers[number] for number in groups[first]}
        strata.setdefault(found.pop() if has_classes and len(found) == 1 else None, []).append(groups[first])
    held = np.zeros(len(answers), bool)
    for stratum in (found for found in strata.values() if len(found) > 1):
        counts = np.cumsum(list(map(len, stratum)))
        for group in stratum[: int(np.abs(counts[:-1] - settings.fraction * counts[-1]).argmin()) + 1]:
            held[group] = True
    return held
