"""DPO's reference is the model at step 0. Its log-probabilities are computed once for each pair.

Where it costs next to no memory, that happens in the pair's first step, on the features that the step needs anyway.
Otherwise the model itself scores all pairs before it trains.
They are stored by each pair's number in its dataset, which no number of ranks changes.
"""

import hashlib
import json
import logging
import time
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from vidllm.artifacts.atomic import atomic_file
from vidllm.artifacts.manifest import START, ModelSpec
from vidllm.artifacts.tensors import DTYPES
from vidllm.compat.torch import to_device
from vidllm.config import Config
from vidllm.config.changes import fixed_settings
from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.data.dataset import Dataset
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.errors import VidllmError, pluralize
from vidllm.families.base import Family
from vidllm.families.loading import family_of
from vidllm.inference.runner import Runner
from vidllm.model.video_llm import evaluating
from vidllm.objectives.base import Job, Step
from vidllm.objectives.first_model import FirstModel, copied_weights
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.media_loader import load_alone
from vidllm.pipeline.ordered_loader import SetActivity, batches_in_step
from vidllm.pipeline.training_loader import TrainingLoader
from vidllm.pipeline.workers import Dropped, WorkerPool
from vidllm.types import MicroBatch, Sample
from vidllm.vision.features import FeatureSource, StepFeatures

log = logging.getLogger(__name__)
FILE = "reference.safetensors"
_SAVE_SECONDS = 60
_DECIDING_SETTINGS = ("seed", "model.", "video.", "data.max_sample_tokens", "train.precision")
_COPY_SHARE = 0.05
"""How much of a device's memory a copy of the first model may take: half of what is kept free."""
_UNREADABLE = np.float32(np.inf)
"""Stands in place of the log-probabilities of a pair that was bad when they were computed."""


def fits_in_steps(config: Config, family: Family, memory: float) -> bool:
    """Say whether the first model can share each step's features, on devices of `memory` bytes."""
    if config.train.lr.tower is not None:
        return False
    usable = min(memory, (config.train.gpu_memory or memory) * 2**30)
    return copied_weights(config, family) * DTYPES[config.train.precision].itemsize <= _COPY_SHARE * usable


def _stays_at_hand(config: Config, first: ModelSpec) -> bool:
    """Say whether all that a resumed run would need of the first model is in its folder, or needed by it anyway."""
    needed = {ref.name for ref in first.towers}
    needed |= {first.llm.name} if first.lora or config.train.lr.llm is None else set()
    kept = (config.output_dir / START).absolute()
    return all(ref.name in needed or Path(ref.name).is_relative_to(kept) for ref in first.weight_refs())


class ReferenceLogProbs:
    """The reference's log-probabilities [pairs, 2] of the chosen and rejected answers. NaN is one not yet computed.

    Every checkpoint has them. Until there is one, a file in the run's folder lets the next job go on with them.
    """

    def __init__(self, job: Job) -> None:
        """Collective. Take up what a checkpoint and an earlier job have computed."""
        self._job = job
        settings = {key: value for key, value in fixed_settings(job.config) if key.startswith(_DECIDING_SETTINGS)}
        identity = hashlib.sha256(json.dumps([settings, job.start], sort_keys=True).encode())
        self._unsaved = job.config.output_dir / f"reference-{identity.hexdigest()[:16]}.safetensors"
        self._stored = collectives.run_on_rank0(self._read, "the reference's log-probabilities")
        self._datasets = {"train": job.groups.dataset} | ({"eval": job.eval_dataset} if job.eval_dataset else {})
        self.values = {split: self._values_of(split, dataset) for split, dataset in self._datasets.items()}
        self._in_steps: FirstModel | None = None
        self.seconds = 0.0
        """How long this job has spent on computing them ahead of its steps."""

    @property
    def is_complete(self) -> bool:
        """Whether all that the rest of the run needs beforehand has been computed."""
        return not self._missing() and not self._eval_is_missing()

    def catch_up(self) -> None:
        """Collective. Take in the pairs that were repaired, and load the first model if it is needed."""
        job = self._job
        repaired = {split: self._find_repaired(split) for split in self.values}
        first_model = None
        if any(repaired.values()) or not self.is_complete:
            try:
                first_model = job.find_first_model()
            except VidllmError as error:
                problem = f"This job has pairs that DPO's reference, the model at step 0, has not scored yet. {error}"
                if not self.is_complete:
                    raise VidllmError(problem) from None
                log.warning(f"{problem} The run goes on without the pairs that were repaired.")
                return
        for split, numbers in repaired.items():
            self.values[split][numbers] = np.nan
        if not first_model:
            return
        is_at_hand = _stays_at_hand(job.config, first_model)
        if self._missing() and is_at_hand and fits_in_steps(job.config, family_of(first_model), job.memory):
            self._in_steps = FirstModel(job, first_model)
        if job.checkpoint and not self.is_complete:
            with job.load_to_train(first_model) as loaded:
                self.compute(loaded, lambda: None)

    def compute(self, loaded: LoadedModel, reason_to_pause: Callable[[], str | None]) -> str | None:
        """Collective. Compute what is missing, with this model. Return the reason if that ends early.

        The pairs come in the batches of their first epoch, so that the first step's rewards are 0 in any precision.
        """
        job = self._job
        missing = self._missing()
        size = job.sampler.batch_size
        batches = [missing[start : start + size] for start in range(0, len(missing), size)]
        if batches:
            pairs = sum(len(job.groups.numbers(index)) for index in missing)
            log.info(f"Computing the reference's log-probabilities for {pluralize(pairs, 'pair')}")
        job.heartbeat.is_training = not job.checkpoint  # From here on, ending at once would lose work.
        began = saved = time.monotonic()
        pause = None
        loader = TrainingLoader(loaded, job.groups, batches, size, job.workers, job.heartbeat)
        for number, indices in enumerate(batches, 1):
            title = f"the reference's batch {number} of {len(batches)}"
            self._fill(indices, _score_batch(loaded, loader, job.heartbeat, title))
            if pause := reason_to_pause():
                break
            if time.monotonic() - saved > _SAVE_SECONDS:
                saved = time.monotonic()
                self._save_for_next_job()
                log.info(f"The reference has taken {number:,} of {len(batches):,} batches, in {saved - began:,.0f} s")
        if not pause and self._eval_is_missing():
            log.info("Computing the reference's log-probabilities for data.eval")
            self.values["eval"][:] = score_in_order(
                loaded, self._datasets["eval"], job.workers, job.config.eval.batch_size, job.heartbeat.set_activity
            )
        self._save_for_next_job()
        self.seconds += time.monotonic() - began
        return pause

    def compute_in(self, step: Step) -> FeatureSource:
        """Collective. Score the step's new pairs, if that is left to the steps. Return where its features come from."""
        if not self._in_steps:
            return step.loaded.features
        values = self.values["train"]
        batches = [
            batch
            for batch in step.batch.micro_batches
            if any(np.isnan(values[sample.number, 0]) for sample in batch.samples)
        ]
        if not collectives.all_reduce_max(len(batches)):
            return step.loaded.features
        features = step.encode()
        begin = partial(step.begin, "llm", "the reference's pass")
        found = self._in_steps.log_probs(step.loaded, batches, features, None, begin)
        scored = _by_number(list(map(pair_log_probs, found, batches)))
        for number, pair in ChainMap(*collectives.all_gather_object(scored, "the reference")).items():
            self._record(number, pair)
        return features

    def write(self, checkpoint: Path) -> None:
        """Put the values into a checkpoint."""
        (checkpoint / FILE).write_bytes(save(self._stored))

    def remove_copies(self) -> None:
        """Remove the run folder's own copies, now that a checkpoint has the values."""
        for file in self._unsaved.parent.glob(f"reference-{'[0-9a-f]' * 16}.safetensors"):
            file.unlink(missing_ok=True)

    def _read(self) -> dict[str, np.ndarray]:
        stored = load_file(self._job.checkpoint / FILE) if self._job.checkpoint else {}
        with suppress(OSError, SafetensorError):
            stored |= load_file(self._unsaved)
        return stored

    def _values_of(self, split: str, dataset: Dataset) -> np.ndarray:
        """Collective. Return the values of a dataset's pairs, without those whose media have been replaced since."""
        key = f"{split}/{dataset.fingerprint}"
        values = np.array(self._stored.get(key, np.full((len(dataset), 2), np.nan, np.float32)))
        contents = collectives.run_on_rank0(dataset.contents, "identifying the pairs' videos")
        is_replaced = self._stored.get(f"{key}/media", contents) != contents
        values[is_replaced & np.isfinite(values[:, 0])] = np.nan
        self._stored |= {key: values, f"{key}/media": contents}
        return values

    def _find_repaired(self, split: str) -> list[int]:
        """Collective. Read the pairs again that were bad, and return the numbers of those that are good now."""
        job = self._job
        job.heartbeat.set_activity("reading the pairs that were bad")
        bad = np.flatnonzero(self.values[split][:, 0] == _UNREADABLE).tolist()
        pairs = (self._datasets[split][number] for number in bad[collectives.rank() :: collectives.world_size()])
        good = []
        for result in job.workers.map(partial(load_alone, job.processor), pairs):
            job.heartbeat.set_activity("reading the pairs that were bad", shared=False)
            good += [] if isinstance(result, Dropped) else [result[0].sample.number]
        return list(chain.from_iterable(collectives.all_gather_object(good, "the repaired pairs")))

    def _missing(self) -> list[int]:
        """Return the groups that the steps to come will draw, and that have a pair whose values must be there."""
        if self._in_steps:
            return []
        lacking = self._job.groups.any_of(np.isnan(self.values["train"][:, 0]))
        return self._job.sampler.first_draws(self._job.step + 1, lacking).tolist()

    def _eval_is_missing(self) -> bool:
        return "eval" in self.values and bool(np.isnan(self.values["eval"]).any())

    def _fill(self, indices: list[int], scored: dict[int, list[float]]) -> None:
        """Collective. Record a batch's values. Those that its groups had already stay as they are."""
        found = ChainMap(*collectives.all_gather_object(scored, "the reference"))
        for number in (number for index in indices for number in self._job.groups.numbers(index).tolist()):
            self._record(number, found.get(number, _UNREADABLE))

    def _record(self, number: int, values: Any) -> None:
        if np.isnan(self.values["train"][number, 0]):
            self.values["train"][number] = values if np.isfinite(values).all() else _UNREADABLE

    def _save_for_next_job(self) -> None:
        if collectives.rank() == 0:
            with suppress(OSError), atomic_file(self._unsaved) as file:  # Without it, only time is lost.
                file.write_bytes(save(self._stored))


def score_in_order(
    loaded: LoadedModel, dataset: Dataset, workers: WorkerPool, batch_size: int | None, set_activity: SetActivity
) -> np.ndarray:
    """Collective. Return the values [samples, 2] of an evaluation's pairs. A sample that is no pair gets 0."""
    scored: dict[int, Any] = {}
    for batch in batches_in_step(loaded, dataset, workers, batch_size, set_activity):
        numbers, sums = pair_log_probs(*Runner(loaded, batch.questions).log_probs())
        scored |= dict.fromkeys(batch.dropped, _UNREADABLE) | dict(zip(numbers, sums.tolist(), strict=True))
    values = np.zeros((len(dataset), 2), np.float32)
    for number, result in ChainMap(*collectives.all_gather_object(scored, "the reference on data.eval")).items():
        values[number] = result
    return np.where(np.isfinite(values), values, _UNREADABLE)


def pair_log_probs(log_probs: torch.Tensor, batch: MicroBatch) -> tuple[list[int], torch.Tensor]:
    """Return the number of each pair in a micro-batch, and the sums [pairs, 2] over its chosen and rejected answer.

    `log_probs` has one for each label token. A sample that is no pair is left out.
    """
    samples: list[Sample] = []
    counts: list[int] = []
    for sample, count in zip(batch.samples, batch.label_counts, strict=False):
        if sample.is_earlier_answer and (sample.rejected or sample.is_rejected):
            counts[-1] += count
        else:
            samples.append(sample)
            counts.append(count)
    chosen = [index for index, sample in enumerate(samples) if sample.rejected]
    rejected = [index for index, sample in enumerate(samples) if sample.is_rejected]
    sums = torch.stack([tokens.sum() for tokens in log_probs.split(counts or batch.label_counts)])
    indices = np.array([chosen, rejected], np.int64).T.copy()
    return [samples[index].number for index in chosen], sums[to_device(indices, sums.device)]


@torch.no_grad()
def _score_batch(
    loaded: LoadedModel, loader: TrainingLoader, heartbeat: Heartbeat, title: str
) -> dict[int, list[float]]:
    """Collective. Return the log-probabilities of this rank's next pairs, by their numbers."""
    batch = loader.next_batch(title)
    micro_batches = list(collectives.pad_to_longest_rank(batch.micro_batches, dummy_micro_batch()))
    features = StepFeatures(loaded.features, [micro_batch.visual_inputs for micro_batch in micro_batches])
    results = []
    with evaluating(loaded.model):
        for number, micro_batch in enumerate(micro_batches):
            heartbeat.set_activity(f"{title}: forward", micro_batch.samples)
            output = loaded.model(micro_batch, features.of(number), loaded.choose_policy)
            loader.start_reading()
            results.append(pair_log_probs(output.log_probs, micro_batch))
            features.release(number)
    return _by_number(results)


def _by_number(results: Sequence[tuple[list[int], torch.Tensor]]) -> dict[int, list[float]]:
    return {n: pair for numbers, values in results for n, pair in zip(numbers, values.tolist(), strict=True)}
