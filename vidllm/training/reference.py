"""DPO's reference is the model at step 0. Its log-probabilities are computed once, so no second model is ever loaded.

They are stored by each pair's number in its dataset, which no number of ranks changes.
"""

import hashlib
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from vidllm.artifacts.atomic import atomic_file
from vidllm.config import Config
from vidllm.config.changes import fixed_settings
from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.batching.workers import Dropped, WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.groups import GroupedDataset
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.shared_media import prepare_alone
from vidllm.data.splits import EvalData
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.errors import pluralize
from vidllm.model.ops.preference import UNREADABLE, pair_log_probs
from vidllm.model.video_llm import evaluating
from vidllm.training.checkpoint.state import TrainState
from vidllm.training.loader import RankBatch
from vidllm.training.pipeline import Pipeline
from vidllm.vision.features import StepFeatures

log = logging.getLogger(__name__)

FILE = "reference.safetensors"
_SAVE_SECONDS = 60
_DECIDING_SETTINGS = ("seed", "model.", "video.", "data.max_sample_tokens", "train.precision")

Repaired = list[tuple[np.ndarray, list[int]]]
"""A dataset's values, with the numbers of some of its pairs."""


class ReferenceLogProbs:
    """The reference's log-probabilities [pairs, 2] of the chosen and rejected answers. NaN is one not yet computed.

    Every checkpoint has them. Until there is one, a file in the run's folder lets the next job go on with them.
    """

    def __init__(
        self,
        config: Config,
        state: TrainState,
        groups: GroupedDataset,
        sampler: GlobalBatchSampler,
        eval_data: EvalData | None,
        checkpoint: Path | None,
    ) -> None:
        """Collective. Take up what a checkpoint and an earlier job have computed."""
        self._state, self._groups, self._sampler, self._eval_data = state, groups, sampler, eval_data
        self._eval_dataset = eval_dataset = eval_data.dataset if eval_data else None
        settings = {key: value for key, value in fixed_settings(config) if key.startswith(_DECIDING_SETTINGS)}
        identity = hashlib.sha256(json.dumps([settings, state.start, state.chat_template], sort_keys=True).encode())
        self._unsaved = config.output_dir / f"reference-{identity.hexdigest()[:16]}.safetensors"
        self._stored = collectives.run_on_rank0(lambda: self._read(checkpoint), "the reference's log-probabilities")
        self.train = self._values("train", groups.dataset)
        self.eval = self._values("eval", eval_dataset) if eval_dataset else None
        self.seconds = 0.0
        """How long this job has spent on computing them."""

    @property
    def is_complete(self) -> bool:
        """Whether all that the rest of the run needs has been computed."""
        return not len(self._missing()) and not self._eval_is_missing()

    def find_repaired(self, processor: Processor, workers: WorkerPool, heartbeat: Heartbeat) -> Repaired:
        """Collective. Read the pairs again that were bad, and return those that are good now."""
        repaired: Repaired = []
        for dataset, values in [(self._groups.dataset, self.train), (self._eval_dataset, self.eval)]:
            if dataset is None or values is None:
                continue
            heartbeat.set_activity("reading the pairs that were bad")
            own = np.flatnonzero(values[:, 0] == UNREADABLE)[collectives.rank() :: collectives.world_size()].tolist()
            good = []
            for result in workers.map(partial(prepare_alone, processor), (dataset[number] for number in own)):
                heartbeat.set_activity("reading the pairs that were bad", shared=False)
                good += [] if isinstance(result, Dropped) else [result[0].sample.number]
            repaired += [(values, own) for own in collectives.all_gather_object(good, "the repaired pairs") if own]
        return repaired

    def forget(self, repaired: Repaired) -> None:
        """Not collective. Have these pairs computed again."""
        for values, numbers in repaired:
            values[numbers] = np.nan

    def compute(self, pipeline: Pipeline, reason_to_pause: Callable[[], str | None] = lambda: None) -> str | None:
        """Collective. Compute what is missing, with the pipeline's model. Return the reason if that ends early.

        The pairs come in the batches of their first epoch, so that the first step's rewards are 0 in any precision.
        """
        missing, size, began = self._missing().tolist(), self._sampler.batch_size, time.monotonic()
        batches, saved, pause = [missing[n : n + size] for n in range(0, len(missing), size)], began, None
        if batches:
            pairs = sum(len(self._groups.numbers(index)) for index in missing)
            log.info(f"Computing the reference's log-probabilities for {pluralize(pairs, 'pair')}")
        loader = pipeline.loader(self._groups, batches)
        for number, indices in enumerate(batches, 1):
            title = f"the reference's batch {number} of {len(batches)}"
            self._fill(indices, _log_probs(pipeline, loader.next_batch(title), title))
            if pause := reason_to_pause():
                break
            if time.monotonic() - saved > _SAVE_SECONDS:
                saved = time.monotonic()
                self._save_for_next_job()
                log.info(f"The reference has taken {number:,} of {len(batches):,} batches, in {saved - began:,.0f} s")
        if not pause and self._eval_data and self.eval is not None and self._eval_is_missing():
            log.info("Computing the reference's log-probabilities for data.eval")
            evaluator = pipeline.evaluator(self._eval_data)
            self.eval[:] = evaluator.pair_log_probs(pipeline.workers, pipeline.heartbeat.set_activity)
        self._save_for_next_job()
        self.seconds += time.monotonic() - began
        return pause

    def write(self, checkpoint: Path) -> None:
        """Not collective. Put the values into a checkpoint."""
        (checkpoint / FILE).write_bytes(save(self._stored))

    def note_saved(self) -> None:
        """Not collective. Remove the run folder's own copies, now that a checkpoint has the values."""
        if collectives.rank() == 0:
            for file in self._unsaved.parent.glob(f"reference-{'[0-9a-f]' * 16}.safetensors"):
                file.unlink(missing_ok=True)

    def _read(self, checkpoint: Path | None) -> dict[str, np.ndarray]:
        stored = load_file(checkpoint / FILE) if checkpoint else {}
        with suppress(OSError, SafetensorError):
            stored |= load_file(self._unsaved)
        return stored

    def _values(self, split: str, dataset: Dataset) -> np.ndarray:
        """Collective. Return the values of a dataset's pairs, without those whose media have been replaced since."""
        key = f"{split}/{dataset.fingerprint}"
        values = np.array(self._stored.get(key, np.full((len(dataset), 2), np.nan, np.float32)))
        contents = collectives.run_on_rank0(dataset.contents, "identifying the pairs' videos")
        is_replaced = self._stored.get(f"{key}/media", contents) != contents
        values[is_replaced & np.isfinite(values[:, 0])] = np.nan
        self._stored |= {key: values, f"{key}/media": contents}
        return values

    def _missing(self) -> np.ndarray:
        """Return the groups that the steps to come will draw, and that have a pair without values."""
        return self._sampler.first_draws(self._state.step + 1, self._groups.any_of(np.isnan(self.train[:, 0])))

    def _eval_is_missing(self) -> bool:
        return self.eval is not None and bool(np.isnan(self.eval).any())

    def _fill(self, indices: list[int], own: dict[int, list[float]]) -> None:
        """Collective. Record a batch's values. Those that its groups had already stay as they are."""
        found = {n: v for of_rank in collectives.all_gather_object(own, "the reference") for n, v in of_rank.items()}
        for number in (number for index in indices for number in self._groups.numbers(index).tolist()):
            if np.isnan(self.train[number, 0]):
                values = found.get(number, UNREADABLE)
                self.train[number] = values if np.isfinite(values).all() else UNREADABLE

    def _save_for_next_job(self) -> None:
        if collectives.rank() == 0:
            with suppress(OSError), atomic_file(self._unsaved) as file:  # Without it, only time is lost.
                file.write_bytes(save(self._stored))


@torch.no_grad()
def _log_probs(pipeline: Pipeline, batch: RankBatch, title: str) -> dict[int, list[float]]:
    """Collective. Return the log-probabilities of this rank's pairs, by their numbers."""
    loaded, results = pipeline.loaded, []
    micro_batches = list(collectives.pad_to_longest_rank(batch.micro_batches, dummy_micro_batch()))
    features = StepFeatures(loaded.feature_source, [own.visual_inputs for own in micro_batches])
    with evaluating(loaded.model):
        for number, own in enumerate(micro_batches):
            pipeline.heartbeat.set_activity(f"{title}: forward", own.samples)
            results.append(pair_log_probs(loaded.model(own, features.of(number), loaded.choose_policy).log_probs, own))
            features.release(number)
    return {n: pair for numbers, values in results for n, pair in zip(numbers, values.tolist(), strict=True)}
