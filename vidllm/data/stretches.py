"""Identities for parts of a recording, so that some stretches of it are trained on and others held out."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from vidllm.data.dataset import Dataset
from vidllm.data.identity import digest_of, media_of
from vidllm.types import Media, Sample

_MOMENTS_A_SECOND = 4
_LONGEST_SECONDS = 1e7
_LONGEST_CLIP_SECONDS = 86_400
_STRETCHES = 20
Identities = Iterable[Sequence[int]]
"""Those of each sample's media, as whole files."""


def usual_stretch(samples: Iterable[Sample]) -> float | None:
    """Return a length that cuts the samples' time into some stretches, if all their media are clips."""
    clips = [media for sample in samples for media in media_of(sample)]
    if not clips or not all(map(_is_clip, clips)):
        return None
    covered = max(clip.end or 0 for clip in clips) - min(clip.start or 0 for clip in clips)
    return max(covered / _STRETCHES, 3 * float(np.median([(clip.end or 0) - (clip.start or 0) for clip in clips])))


def stretch_identities(samples: Iterable[Sample], identities: Identities, seconds: float) -> list[list[int]]:
    """Return the identities with that of each clip's stretch in place of its file's. With 0 s, each clip is its own."""

    def of_stretch(media: Media, file: int) -> int:
        if not _is_clip(media):
            return file
        middle = ((media.start or 0) + (media.end or 0)) / 2
        return digest_of((file, math.floor(middle / seconds) if seconds else middle))

    each = zip(samples, identities, strict=True)
    return [list(map(of_stretch, media_of(sample), files)) or list(files) for sample, files in each]


def trained_moments(samples: Iterable[Sample], identities: Identities) -> np.ndarray:
    """Return what a checkpoint records of these samples: of a clip each quarter of a second, and not its whole file.

    Checkpoints hold these numbers, so the rule must never change.
    """
    found = [np.empty(0, np.int64)]
    for sample, files in zip(samples, identities, strict=True):
        found += [np.array(files, np.int64)] if not media_of(sample) else []
        for media, file in zip(media_of(sample), files, strict=False):
            found.append(np.append(_moments(media, file), _in_part(file)) if _is_clip(media) else np.array([file]))
    return np.unique(np.concatenate(found))


def are_trained_on(samples: Dataset, identities: Sequence[Sequence[int]], trained: np.ndarray) -> np.ndarray:
    """Say for each sample whether the sorted identities `trained` have one of its files, or a moment that it shows."""
    files = np.array([file for of_sample in identities for file in of_sample], np.int64)
    starts = np.cumsum([0, *map(len, identities)])[:-1]
    is_known = np.logical_or.reduceat(np.isin(files, trained), starts)
    in_part = np.logical_or.reduceat(np.isin(_in_part(files), trained), starts)

    def has(values: np.ndarray) -> bool:
        return bool((trained[np.searchsorted(trained, values).clip(max=len(trained) - 1)] == values).any())

    for number in np.flatnonzero(in_part & ~is_known).tolist():
        each = zip(media_of(samples[number]), identities[number], strict=False)
        is_known[number] = any(has(_moments(m, file) if _is_clip(m) else _in_part(file)) for m, file in each)
    return is_known


def _is_clip(media: Media) -> bool:
    end = media.end or math.inf
    return end < _LONGEST_SECONDS and end - (media.start or 0) < _LONGEST_CLIP_SECONDS


def _moments(media: Media, file: int) -> np.ndarray:
    first = round((media.start or 0) * _MOMENTS_A_SECOND)
    last = max(round((media.end or 0) * _MOMENTS_A_SECOND), first + 1)
    return np.arange(first + 1, last + 1) ^ np.int64(file)


def _in_part(files: np.ndarray | int) -> np.ndarray:
    """Return what stands for a file of which only some moments are trained on."""
    return ~np.asarray(files, np.int64)
