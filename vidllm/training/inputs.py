"""Index a run's data, and say what is wrong with it or with its prompts before any weight is loaded."""

import logging
from contextlib import suppress

from vidllm.config import Config
from vidllm.data.batching.sharing import Sharing
from vidllm.data.dataset import Dataset
from vidllm.data.groups import GroupedDataset
from vidllm.data.processing.prompt_check import prompt_warnings
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, pluralize
from vidllm.families.base import ModelFamily
from vidllm.families.building import check_vocabulary
from vidllm.training.checkpoint.state import TrainState

log = logging.getLogger(__name__)

_SINCE_FORMAT_1 = {"fields", "templates", "answer_is", "exclude", "for_each", "records", "join"}


def index_data(config: Config, saved: TrainState | None) -> tuple[GroupedDataset, Dataset | None]:
    """Collective. Return the training and the evaluation data. `saved` is from the checkpoint to resume, if any."""
    limit = config.data.questions_per_video
    dataset = _index(config, "train", saved, saved.data if saved else None)
    groups, eval_dataset = (
        GroupedDataset(dataset, limit),
        _index(config, "eval", saved, None) if config.data.has_eval else None,
    )
    fingerprints = groups.fingerprint, eval_dataset and eval_dataset.fingerprint
    if len(set(collectives.all_gather_object(fingerprints, "the data"))) > 1:
        raise VidllmError("The ranks read different samples from the same paths. Give every machine the same files.")
    for warning in dataset.warnings + (eval_dataset.warnings if eval_dataset else []):
        log.warning(warning)
    return groups, eval_dataset


def describe_sharing(config: Config, groups: GroupedDataset, sharing: Sharing) -> None:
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
    elif config.train.objective.type == "dpo" and sharing.obstacle:
        log.warning(
            f"The answers of a pair share the decoding and the tower, but not the LLM's pass: {sharing.obstacle}."
        )


def check_prompts(family: ModelFamily, dataset: Dataset, resuming: bool) -> None:
    """Refuse a tokenizer that the LLM cannot embed, and warn where training and inference would have other prompts."""
    try:
        check_vocabulary(family)
    except VidllmError as error:
        if not resuming:
            raise
        log.warning(f"{error} This run goes on, and drops the samples that have such a token.")
    for warning in prompt_warnings(family.chat, dataset.spread()) if collectives.rank() == 0 else ():
        log.warning(warning)


def _index(config: Config, split: str, saved: TrainState | None, fingerprint: str | None) -> Dataset:
    """A run that an earlier release began goes on with that release's samples, if they differ from today's."""
    dataset, refusal, sources, key = None, None, getattr(config.data, split), f"data.{split}"
    try:
        dataset = Dataset.of(config, split, resuming=saved is not None)
    except VidllmError as error:
        refusal = error
    is_old = saved and saved.index_version == 1
    is_old = is_old and not any(source.model_dump(include=_SINCE_FORMAT_1, exclude_defaults=True) for source in sources)
    if is_old and (dataset is None or fingerprint not in (None, dataset.fingerprint)):
        with suppress(VidllmError):
            old = Dataset.of(config, split, resuming=True, format_1=True)
            if dataset is None or old.fingerprint == fingerprint:
                old.warnings = [*(dataset.warnings if dataset else []), _as_it_began(key, old, dataset, refusal)]
                return old
    if dataset is None:
        raise refusal or AssertionError
    return dataset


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
