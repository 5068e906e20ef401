"""The datasets, processor and workers for the commands that read data."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from vidllm.config import Config
from vidllm.data.batching.workers import WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.processing.processor import Processor
from vidllm.distributed.cores import machine_cores
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)

T = TypeVar("T")


def splits(config: Config) -> dict[str, Dataset]:
    """Return the training and the evaluation data, as far as the config has them."""
    named = {"train": config.data.train, "eval": config.data.eval}
    if not any(named.values()):
        raise VidllmError("The config names no data. Add a source to data.train.")
    datasets = {split: Dataset(sources, config.seed, f"data.{split}") for split, sources in named.items() if sources}
    for warning in (warning for dataset in datasets.values() for warning in dataset.warnings):
        log.warning(warning)
    return datasets


def processor(config: Config) -> Processor:
    """Return the processor that training would use."""
    from vidllm.families.building import check_vocabulary  # Imports torch, which packing videos can do without.
    from vidllm.families.loading import family_of
    from vidllm.families.resolve import resolve_model_spec

    family = family_of(resolve_model_spec(config.model, train_llm=False))
    check_vocabulary(family)
    return family.processor(config.video, config.data.max_sample_tokens)


def workers(config: Config) -> WorkerPool:
    """Return `data.workers` workers, or by default one for every core, since no trainer needs any."""
    count = machine_cores() if config.data.workers is None else config.data.workers
    return WorkerPool(count, config.video.decoder, config.video.timeout)


def with_progress(items: Iterable[T], total: int, title: str) -> Iterable[T]:
    """Return the items, with a progress bar on a terminal."""
    return tqdm(items, title, total, unit=" samples", disable=None)
