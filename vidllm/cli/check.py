"""`vidllm check`: read every sample as training would."""

import logging
from array import array
from functools import partial
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.data.batching.workers import Dropped
from vidllm.data.processing.processor import MediaReader, Processor
from vidllm.data.processing.prompt_check import prompt_warnings, removal_warning
from vidllm.errors import pluralize, printable
from vidllm.types import Sample

log = logging.getLogger(__name__)

_PERCENTILES = {"min": 0, "median": 50, "90%": 90, "99%": 99, "max": 100}


class Sizes(NamedTuple):
    """How large one sample is."""

    duration: float
    frames: int
    tokens: int
    label_tokens: int


def check(config: Config) -> int:
    """Print each bad sample and the spread of the rest. Return how many are bad."""
    datasets, processor, all_bad = inputs.splits(config), inputs.processor(config), 0
    for warning in prompt_warnings(processor.chat, next(iter(datasets.values())).spread()):
        log.warning(warning)
    with inputs.workers(config) as workers:
        for split, dataset in datasets.items():
            sizes, bad, shortened, removal = array("d"), 0, 0, ""
            for result in inputs.with_progress(workers.map(partial(_measure, processor), dataset), len(dataset), split):
                if isinstance(result, Dropped):
                    tqdm.write(printable(f"{result.location}: id {result.id}: {result.reason}"))
                    bad += 1
                else:
                    sizes.extend(result[0])
                    shortened, removal = shortened + (1 if result[1] else 0), removal or result[1]
            if shortened:
                log.warning(f"{removal} It removes text from {pluralize(shortened, 'sample')} of data.{split}.")
            print(f"\ndata.{split}: {pluralize(len(dataset), 'sample')}, {bad:,} bad ({bad / len(dataset):.1%})")
            _print_spread(np.array(sizes).reshape(-1, len(Sizes._fields)))
            all_bad += bad
    return all_bad


def _measure(processor: Processor, sample: Sample, read: MediaReader) -> tuple[Sizes, str]:
    """Return the sample's sizes, and a warning if the chat template removes some of its text."""
    example = processor(sample, read)
    spans = zip(sample.media, (visual.duration for visual in example.visual_inputs), strict=True)
    seconds = sum(min(media.end or whole, whole) - (media.start or 0) for media, whole in spans if whole)
    sizes = Sizes(seconds, example.num_frames, len(example.input_ids), example.num_label_tokens)
    return sizes, example.removed and removal_warning(sample.location, example.removed)


def _print_spread(sizes: np.ndarray) -> None:
    print(f"{'':16}" + "".join(f"{name:>10}" for name in _PERCENTILES) + f"{'total':>16}")
    for name, column in zip(("duration (s)", "frames", "tokens", "labelled tokens"), sizes.T, strict=True):
        if column.any():  # Text has no duration and no frames, and should not pull those figures down.
            spread = np.percentile(column[column > 0], list(_PERCENTILES.values()), method="nearest")
            digits = 1 if name.startswith("duration") else 0
            print(f"{name:16}" + "".join(f"{value:10,.{digits}f}" for value in spread) + f"{column.sum():16,.0f}")
