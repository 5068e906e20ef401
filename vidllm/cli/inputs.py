"""The datasets, processor and workers for the commands that read data."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

from vidllm.config import Config
from vidllm.data.dataset import Dataset
from vidllm.data.history import has_format_2_frames, local_history
from vidllm.data.splits import Splits, read_splits
from vidllm.distributed.launchers import machine_cores
from vidllm.errors import VidllmError
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.pipeline.workers import WorkerPool
from vidllm.progress import progress_bar

if TYPE_CHECKING:
    from vidllm.objectives.base import Objective

log = logging.getLogger(__name__)

T = TypeVar("T")


def splits(config: Config) -> Splits:
    """Return the training and the evaluation data, as far as the config has them."""
    if not config.data.train and not config.data.eval:
        raise VidllmError("The config names no data. Add a source to data.train.")
    found = read_splits(config, local_history(config))
    for warning in found.warnings:
        log.warning(warning)
    return found


def preparer(config: Config, dataset: Dataset | None = None) -> GroupPreparer:
    """Return what prepares samples as training on this dataset would, with its processor."""
    # These import torch, which packing videos can do without.
    from vidllm.families.building import check_vocabulary, sharing_of
    from vidllm.families.defaults import resolve_run
    from vidllm.model.fast_path import FastPath

    config, family = resolve_run(config, dataset is not None and has_format_2_frames(dataset))
    check_vocabulary(family)
    limit = config.data.max_sample_tokens
    processor = family.processor(config.video, limit)
    fast_path = FastPath.choose(family.llm_traits, config.train, False, limit)
    return GroupPreparer(processor, sharing_of(family, fast_path, limit), fast_path.max_tokens)


def objective(config: Config, preparer: GroupPreparer) -> "Objective":
    """Return the run's objective, which has met the model that `preparer` is for."""
    from vidllm.objectives.choice import build_objective  # It imports torch.

    found = build_objective(config.train)
    found.meet(config, preparer.processor.chat)
    return found


def workers(config: Config) -> WorkerPool:
    """Return `data.workers` workers, or by default one for every core, since no trainer needs any."""
    count = machine_cores() if config.data.workers is None else config.data.workers
    return WorkerPool(count, config.video.decoder, config.video.timeout)


def with_progress(items: Iterable[T], total: int, title: str) -> Iterable[T]:
    """Return the items, with a progress bar."""
    return progress_bar(items, title, total, unit=" samples")
