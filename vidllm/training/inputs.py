"""Index a run's data, and say what is wrong with it or with its prompts before any weight is loaded."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from vidllm.config import Config
from vidllm.data.batching.prefix_sharing import PrefixSharing
from vidllm.data.dataset import Dataset
from vidllm.data.groups import GroupedDataset
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.prompt_check import prompt_warnings, require_trainable
from vidllm.data.splits import History, read_split, read_splits
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, pluralize
from vidllm.families.base import Family
from vidllm.families.building import check_vocabulary
from vidllm.scoring.tasks import find_tasks
from vidllm.training.checkpoint.state import RunData, TrainState

log = logging.getLogger(__name__)

_SINCE_FORMAT_1 = {"fields", "templates", "answer_is", "exclude", "for_each", "records", "join"}


def index_data(config: Config, saved: TrainState | None, history: History) -> RunData:
    """Collective. Return the training and the evaluation data. `saved` is from the checkpoint to resume, if any."""
    notes: list[str] = []
    if saved and saved.index_version == 1:
        history = replace(history, format_1_splits=frozenset(_splits_of_format_1(config, saved, history, notes)))
    splits = read_splits(config, history, collectives.run_on_rank0)
    train = splits.train
    assert train is not None
    groups = GroupedDataset(train, config.data.questions_per_video)
    fingerprints = groups.fingerprint, splits.eval and splits.eval.dataset.fingerprint
    if len(set(collectives.all_gather_object(fingerprints, "the data"))) > 1:
        raise VidllmError("The ranks read different samples from the same paths. Give every machine the same files.")
    for warning in splits.warnings + notes:
        log.warning(warning)
    return RunData(groups, splits, collectives.run_on_rank0(lambda: find_tasks(train), "the run's questions"))


def describe_sharing(config: Config, groups: GroupedDataset, sharing: PrefixSharing) -> None:
    """Say what the questions on one video, or the answers of a pair, share in this run."""
    if (limit := config.data.questions_per_video) > 1 and len(groups) == len(groups.dataset):
        log.warning(
            f"data.questions_per_video is {limit}, but no two records of a source have the same media and bounds, so "
            "nothing is shared. In shards, each sample has its own copy of its video."
        )
    elif limit > 1:
        log.info(f"{pluralize(len(groups.dataset), 'record')} make {pluralize(len(groups), 'sample')} by their media.")
    if limit > 1 and sharing.why_never:
        log.warning(
            f"The questions on a video share its decoding and the tower, but not the LLM's pass: {sharing.why_never}."
        )
    elif config.train.objective.reads_pairs and sharing.obstacle:
        log.warning(
            f"The answers of a pair share the decoding and the tower, but not the LLM's pass: {sharing.obstacle}."
        )


def check_prompts(family: Family, processor: Processor, dataset: Dataset, resuming: bool) -> None:
    """Refuse a tokenizer that the LLM cannot embed, and data that the model's prompt cannot express."""
    try:
        check_vocabulary(family)
    except VidllmError as error:
        if not resuming:
            raise
        log.warning(f"{error} This run goes on, and drops the samples that have such a token.")
    if not resuming:
        require_trainable(processor, dataset.spread())
    for warning in prompt_warnings(family.chat):
        log.warning(warning)


def _splits_of_format_1(config: Config, saved: TrainState, history: History, notes: list[str]) -> Iterator[str]:
    """Yield the splits whose samples the first release read otherwise. A run that it began goes on with those."""
    for split, fingerprint in [("train", saved.data), ("eval", None)]:
        sources = getattr(config.data, split)
        if not sources or any(source.model_dump(include=_SINCE_FORMAT_1, exclude_defaults=True) for source in sources):
            continue
        dataset, refusal = None, None
        try:
            dataset = read_split(config, split, history)
        except VidllmError as error:
            refusal = error
        if dataset is None or fingerprint not in (None, dataset.fingerprint):
            with suppress(VidllmError):
                old = read_split(config, split, replace(history, format_1_splits=frozenset([split])))
                if old is not None and (dataset is None or old.fingerprint == fingerprint):
                    notes += [
                        *(dataset.warnings if dataset else []),
                        _as_it_began(f"data.{split}", old, dataset, refusal),
                    ]
                    yield split


def _as_it_began(key: str, old: Dataset, new: Dataset | None, refusal: VidllmError | None) -> str:
    pairs = zip(old, new or (), strict=False)
    changed = next(
        (a.location for a, b in pairs if (a.messages, a.media, a.tools) != (b.messages, b.media, b.tools)), None
    )
    return (
        f"The release of vidllm that began this run read some records of {key} differently"
        + (f", the first at {changed}" if changed else "")
        + ". The run goes on with the samples that it began with. A new run would correct them"
        + (f", once this is fixed: {refusal}" if refusal else ".")
    )
