"""`vidllm check`: read every sample as training would."""

from array import array
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vidllm.config import Config
from vidllm.data.examples import ExampleMaker, Reader
from vidllm.data.loader import Dropped
from vidllm.errors import counted
from vidllm.tools import setup
from vidllm.types import Sample

_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


class Sizes(NamedTuple):
    duration: float
    frames: int
    tokens: int
    labelled: int


def check(config: Config) -> int:
    """Print each bad sample and the spread of the rest. Return how many are bad."""
    indexes, maker, all_bad = setup.splits(config), setup.example_maker(config), 0
    with setup.workers(config) as workers:
        for split, index in indexes.items():
            sizes, bad = array("d"), 0
            for result in setup.with_progress(workers.map(partial(_measure, maker), index), len(index), split):
                if isinstance(result, Dropped):
                    tqdm.write(printable(f"{result.place}: id {result.id}: {result.reason}"))
                    bad += 1
                else:
                    sizes.extend(result)
            print(f"\ndata.{split}: {counted(len(index), 'sample')}, {bad:,} bad ({bad / len(index):.1%})")
            _print_spread(np.array(sizes).reshape(-1, len(Sizes._fields)))
            all_bad += bad
    return all_bad


def printable(text: str) -> str:
    """Keep an id or a path from steering the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _measure(maker: ExampleMaker, sample: Sample, read: Reader) -> Sizes:
    example = maker.make(sample, read)
    spans = zip(sample.media, example.durations, strict=True)
    seconds = sum(min(media.end or whole, whole) - (media.start or 0) for media, whole in spans if whole)
    return Sizes(seconds, sum(map(len, example.frames)), len(example.ids), example.labelled)


def _print_spread(sizes: np.ndarray) -> None:
    print(f"{'':16}" + "".join(f"{name:>10}" for name in _PERCENTILES) + f"{'total':>16}")
    for name, column in zip(("duration (s)", "frames", "tokens", "labelled tokens"), sizes.T, strict=True):
        if column.any():  # Text has no duration and no frames, and should not pull those figures down.
            spread = np.percentile(column[column > 0], list(_PERCENTILES.values()), method="nearest")
            digits = int(name.startswith("duration"))
            print(f"{name:16}" + "".join(f"{value:10,.{digits}f}" for value in spread) + f"{column.sum():16,.0f}")
