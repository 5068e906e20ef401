"""What the data commands share."""

import logging
import os
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from vidllm.config import Config
from vidllm.data.batching.workers import Workers
from vidllm.data.dataset import Index
from vidllm.data.processing.processor import ExampleMaker
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)

T = TypeVar("T")


def splits(config: Config) -> dict[str, Index]:
    named = {"train": config.data.train, "eval": config.data.eval}
    if not any(named.values()):
        raise VidllmError("The config names no data. Add a source to data.train.")
    indexes = {split: Index(sources, config.seed, f"data.{split}") for split, sources in named.items() if sources}
    for warning in (warning for index in indexes.values() for warning in index.warnings):
        log.warning(warning)
    return indexes


def example_maker(config: Config) -> ExampleMaker:
    from vidllm.families.composed import Assembly  # Imports torch, which packing whole videos can do without.
    from vidllm.families.resolve import plan_model

    assembly = Assembly(plan_model(config.model, train_llm=False))
    assembly.check_vocabulary()
    return assembly.example_maker(config.video, config.data.max_sample_tokens)


def workers(config: Config) -> Workers:
    """Use every core, since no trainer needs any."""
    return Workers(len(os.sched_getaffinity(0)), config.video.decoder, config.video.timeout)


def with_progress(items: Iterable[T], total: int, title: str) -> Iterable[T]:
    return tqdm(items, title, total, unit=" samples", disable=None)
