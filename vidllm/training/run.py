"""Where a run stands: its data, its model's spec and its progress. No weight is read here."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE

from vidllm.config import Config
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.dataset import Dataset, GroupedDataset
from vidllm.data.splits import History, read_split, read_splits
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero.config import with_user_file
from vidllm.distributed.zero.setup import check_machine
from vidllm.errors import VidllmError
from vidllm.scoring.tasks import find_tasks, unevaluated_classes
from vidllm.training.checkpoint.resume import find_saved_run, history_of, starting_point
from vidllm.training.checkpoint.state import RunData, TrainState
from vidllm.training.evaluation_schedule import EvaluationSchedule
from vidllm.training.metrics.logger import recorded_metrics

log = logging.getLogger(__name__)
_SINCE_FORMAT_1 = {"fields", "templates", "answer_is", "exclude", "for_each", "records", "join"}


class Run:
    """One run, as a job finds it and moves it on. Making one, and every method, is collective."""

    def __init__(self, config: Config, heartbeat: Heartbeat) -> None:
        """Index the data, and find the checkpoint to resume from."""
        config, self.user_file = with_user_file(config)
        check_machine(config)
        heartbeat.transferring("looking for a checkpoint")
        saved = find_saved_run(config.output_dir)
        announce(heartbeat, "indexing the data", config.output_dir)
        self.data = index_data(config, saved.state if saved else None, history_of(config, saved))
        self.eval_dataset = self.data.splits.eval.dataset if self.data.splits.eval else None
        train = config.train
        self.sampler = GlobalBatchSampler(
            self.data.groups.balanced_parts(),
            train.batch_size,
            config.seed,
            config.data.shuffle,
            train.steps,
            train.epochs,
        )
        heartbeat.transferring("finding the models", Path(HF_HUB_CACHE))
        self.config, self.spec, self.state = starting_point(config, saved, self.sampler.steps, self.data)
        self.checkpoint = saved.folder if saved else None
        """The newest checkpoint."""
        read_last = partial(recorded_metrics, config.output_dir, self.state.step)
        self.metrics = collectives.run_on_rank0(read_last, "the last metrics") if saved else {}
        """The last step's line of metrics.jsonl."""
        self.evaluations = EvaluationSchedule(self.config, self.state, self.eval_dataset)

    def has_work(self) -> bool:
        """Say whether there are steps to take, or an evaluation to make up for."""
        return not self.is_finished or self.evaluations.is_due()

    @property
    def is_finished(self) -> bool:
        """Whether the run has taken its last step, or has ended early. Not collective."""
        best = self.evaluations.best
        return self.state.step >= self.state.steps or bool(best and best.has_lost_patience)


def announce(heartbeat: Heartbeat, activity: str, folder: Path) -> None:
    """Log a long activity, which counts as progress for as long as the folder or the Hub's cache grows."""
    heartbeat.transferring(activity, folder, Path(HF_HUB_CACHE))
    log.info(f"{activity[0].upper()}{activity[1:]}")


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
    tasks = collectives.run_on_rank0(partial(find_tasks, train, config.eval.classes), "the run's questions")
    if splits.eval:
        notes += collectives.run_on_rank0(partial(unevaluated_classes, tasks, splits.eval.dataset), "the classes")
    for warning in splits.warnings + notes:
        log.warning(warning)
    return RunData(groups, splits, tasks)


def _splits_of_format_1(config: Config, saved: TrainState, history: History, notes: list[str]) -> Iterator[str]:
    """Yield the splits whose samples the first release read otherwise. A run that it began goes on with those."""
    for split, fingerprint in [("train", saved.data), ("eval", None)]:
        sources = getattr(config.data, split)
        if not sources or any(source.model_dump(include=_SINCE_FORMAT_1, exclude_defaults=True) for source in sources):
            continue
        dataset = None
        refusal = None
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
