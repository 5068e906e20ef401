"""Find the class of each sample in a source that is to be balanced."""

from collections.abc import Iterable

import numpy as np

from vidllm.errors import VidllmError, pluralize
from vidllm.types import Sample

MOST_CLASSES = 1000


def class_numbers(samples: Iterable[Sample], key: str) -> np.ndarray:
    """Return a number for each sample's last answer, whatever its case. A bad sample has -1."""
    numbers: dict[str, int] = {}
    found = []
    for sample in samples:
        answer = sample.answer.rpartition("</think>")[2].strip().rstrip(".").casefold()
        found.append(numbers.setdefault(answer, len(numbers)) if answer else -1)
        if len(numbers) > MOST_CLASSES:
            raise VidllmError(
                f"{key}.balance is for up to {MOST_CLASSES:,} classes, and it has more answers. Remove it."
            )
    if not 1 < len(numbers) <= len(found) / 2:
        raise VidllmError(
            f"{key}.balance is for answers that are classes, but it has {pluralize(len(numbers), 'different answer')} "
            f"in {pluralize(len(found), 'sample')}. Remove the setting. Across sources, use `weight`."
        )
    return np.array(found, np.int32)
