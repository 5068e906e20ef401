"""The datasets, processor and workers for the commands that read data."""

import logging
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from vidllm.config import Config
from vidllm.data.batching.preparer import GroupPreparer
from vidllm.data.batching.workers import WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.distributed.cores import machine_cores
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)

T = TypeVar("T")


def splits(config: Config) -> dict[str, Dataset]:
    """Return the training and the evaluation data, as far as the config has them."""
    named = {"train": config.data.train, "eval": config.data.has_eval}
    if not any(named.values()):
        raise VidllmError("The config names no data. Add a source to data.train.")
    datasets = {split: Dataset.of(config, split) for split, sources in named.items() if sources}
    for warning in (warning for dataset in datasets.values() for warning in dataset.warnings):
        log.warning(warning)
    return datasets


def preparer(config: Config) -> GroupPreparer:
    """Return what prepares samples as training would, with its processor."""
    from vidllm.families.building import check_vocabulary  # Imports torch, which packing videos can do without.
    from vidllm.families.loading import family_of
    from vidllm.families.resolve import resolve_model_spec
    from vidllm.families.sharing import sharing_of
    from vidllm.model.fast_path import FastPath

    family, limit = family_of(resolve_model_spec(config.model, train_llm=False)), config.data.max_sample_tokens
    check_vocabulary(family)
    processor, fast_path = (
        family.processor(config.video, limit),
        FastPath.choose(family.llm_config, config.train, False),
    )
    return GroupPreparer(processor, processor, sharing_of(family, fast_path, limit), fast_path.max_tokens)


def workers(config: Config) -> WorkerPool:
    """Return `data.workers` workers, or by default one for every core, since no trainer needs any."""
    count = machine_cores() if config.data.workers is None else config.data.workers
    return WorkerPool(count, config.video.decoder, config.video.timeout)


def with_progress(items: Iterable[T], total: int, title: str) -> Iterable[T]:
    """Return the items, with a progress bar on a terminal."""
    return tqdm(items, title, total, unit=" samples", disable=None)
