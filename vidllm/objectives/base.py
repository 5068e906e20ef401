"""The interface of an objective, which with its defaults is supervised fine-tuning."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vidllm.artifacts.manifest import ModelSpec
from vidllm.config import Config, TrainConfig
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.dataset import Dataset, GroupedDataset
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.families.base import Family
from vidllm.model.activations.policy import free_memory
from vidllm.model.ops.losses import Score
from vidllm.model.video_llm import ModelOutput
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.pipeline.rank_batch import RankBatch
from vidllm.pipeline.workers import WorkerPool
from vidllm.types import Lines, MicroBatch, Prediction, Sample
from vidllm.vision.features import FeatureSource, HeldFeatures, first_uses

HELD_SHARE = 0.15
"""How much of the free memory a step's features may keep. Further ones wait on the host."""
LoadModel = Callable[[], AbstractContextManager[LoadedModel]]


class StepTotals(NamedTuple):
    """What an objective divides by: its counts in one optimizer step, over every rank and micro-batch."""

    samples: int
    label_tokens: int

    @classmethod
    def sum(cls, parts: Iterable["StepTotals"]) -> "StepTotals":
        """Return the totals of these parts."""
        return cls(*map(sum, zip((0, 0), *parts, strict=True)))


class StepWork(NamedTuple):
    """What a rank trains on in a step."""

    batch: RankBatch
    totals: StepTotals
    """This rank's part, which may count more than its micro-batches have."""
    features: FeatureSource
    updates: int = 1
    """How often it goes through the micro-batches, each time with an optimizer update."""


class Step(NamedTuple):
    """What an objective may use before a step's first update."""

    number: int
    batch: RankBatch
    loaded: LoadedModel
    begin: Callable[[str, str], None]
    """Takes the phase whose seconds the metrics count from now on, and what a report of a stall should call it."""

    def encode(self) -> HeldFeatures:
        """Return the features of all of this rank's media, for the whole step."""
        loaded = self.loaded
        self.begin("tower", "encoding")
        budget = HELD_SHARE * free_memory(loaded.model.device)
        features = HeldFeatures(loaded.features, loaded.trainable.tower != "frozen", budget)
        for inputs in first_uses([batch.visual_inputs for batch in self.batch.micro_batches]):
            features.features(inputs)
        return features


class MemoryUse(NamedTuple):
    """What an objective needs on each rank, beside the model that trains."""

    other_weights: int = 0
    holds_features: bool = False
    """Whether it keeps the features of a whole step."""


class Loss(NamedTuple):
    """One micro-batch's part of a step's loss and metrics. The step's are the sums over all ranks and micro-batches."""

    value: torch.Tensor
    """What backward starts from."""
    metrics: dict[str, torch.Tensor]
    """Scalars by their keys in metrics.jsonl, which include `loss`."""


def with_router_loss(
    loss: Loss, output: ModelOutput, batch: MicroBatch, conversations: int, weight: float | None
) -> Loss:
    """Add this micro-batch's part of the mean load-balancing loss of so many conversations, if it has a weight."""
    if output.router_losses is None or weight is None:
        return loss
    balance = output.router_losses[: len(batch.samples)].sum() / conversations  # A dummy has no samples.
    return Loss(loss.value + weight * balance, loss.metrics | {"router_aux_loss": balance})


@dataclass(frozen=True, kw_only=True)
class Job:
    """What an objective may use of the job that trains with it."""

    config: Config
    groups: GroupedDataset
    sampler: GlobalBatchSampler
    eval_dataset: Dataset | None
    step: int
    """How many steps the run has taken before this job."""
    is_finished: bool
    checkpoint: Path | None
    device: torch.device
    memory: float
    """The bytes that the rank with the least has on its device."""
    start: object
    """Plain values that identify the weights and the template with which the run began."""
    processor: Processor
    workers: WorkerPool
    heartbeat: Heartbeat
    find_first_model: Callable[[], ModelSpec]
    """Collective. Gives the model of step 0, or raises a `VidllmError` if a resumed run's is gone."""
    load_to_train: Callable[[ModelSpec], AbstractContextManager[LoadedModel]]
    """Collective. Loads a model as the one that trains is loaded."""


class Objective:
    """What training minimises: here, the mean cross-entropy over all label tokens of a step.

    Another objective overrides what it needs. Its config class says which records it reads.
    """

    def __init__(self, train: TrainConfig) -> None:
        self.router_weight = train.router_aux_loss

    def count(self, batch: MicroBatch) -> StepTotals:
        """Return what a micro-batch adds to its step's totals."""
        return StepTotals(sum(not sample.is_earlier_answer for sample in batch.samples), sum(batch.label_counts))

    def prepare_step(self, step: Step) -> StepWork:
        """Collective. Return what the step trains on, before the ranks agree on their counts."""
        return StepWork(step.batch, StepTotals.sum(map(self.count, step.batch.micro_batches)), step.loaded.features)

    def score(self, batch: MicroBatch) -> Score | None:
        """Collective in a sequence group. Return what `loss` needs of the logits, if not the log-probabilities."""
        return None

    def loss(self, output: ModelOutput, batch: MicroBatch, totals: StepTotals) -> Loss:
        """Return this micro-batch's part of the loss. For a dummy micro-batch it is 0, but depends on all outputs."""
        value = -output.log_probs.sum() / totals.label_tokens
        return with_router_loss(Loss(value, {"loss": value}), output, batch, totals.samples, self.router_weight)

    def check(self, split: str, sample: Sample) -> None:
        """Raise `BadSample` for a good sample of `train` or `eval` that it cannot use."""

    def preparer(self, plain: GroupPreparer, split: str) -> GroupPreparer:
        """Return what loads the samples of `train` or `eval` for it, given what would load them as they are."""
        return replace(plain, check=partial(self.check, split))

    # Its preparation and its state.

    def meet(self, config: Config, chat: ChatFormat) -> None:
        """Learn of the model's tokenizer and template, and raise a `VidllmError` if it cannot use them."""

    def review(self, dataset: Dataset) -> list[str]:
        """Return what `vidllm check` says of the training data. Raise a `VidllmError` if it could teach nothing."""
        return []

    def memory_use(self, config: Config, family: Family, memory: float) -> MemoryUse:
        """Return what it needs on devices of `memory` bytes."""
        return MemoryUse()

    def start(self, job: Job) -> None:
        """Collective. Take up its state, before the model is loaded."""

    def prepare(self, loaded: LoadedModel, reason_to_pause: Callable[[], str | None]) -> str | None:
        """Collective. Do what it needs of the model before the first step. Return the reason if that ends early."""
        return None

    def prepare_evaluation(
        self, dataset: Dataset, first_model: LoadModel, workers: WorkerPool, batch_size: int | None
    ) -> None:
        """Collective. Get ready to evaluate outside of training, before the model is loaded."""

    def save(self, checkpoint: Path) -> None:
        """Put its state into a checkpoint, on rank 0."""

    def note_saved(self) -> None:
        """Learn, on rank 0, that a checkpoint with its state is safe."""

    def close(self) -> None:
        """Let go of what `start` has opened."""

    # Its metrics.

    def step_metrics(self) -> dict[str, float]:
        """Return what the step's line of metrics.jsonl gets beside the metrics of `loss`."""
        return {}

    def sample_metrics(self, log_probs: torch.Tensor, batch: MicroBatch) -> dict[int, dict[str, float]]:
        """Return what the evaluated samples' lines get, by their numbers."""
        return {}

    def answer_metrics(self, prediction: Prediction) -> dict[str, float]:
        """Return what an evaluated sample's line gets for its generated answer."""
        return {}

    def eval_metrics(self, lines: Lines) -> dict[str, float]:
        """Return an evaluation's `loss`, and any other metrics of its own."""
        tokens = sum(line["labelled_tokens"] for line in lines)
        return {"loss": sum(line["loss"] * line["labelled_tokens"] for line in lines) / tokens}

    def sample_score(self, line: Mapping[str, Any]) -> float | None:
        """Return how well an evaluated sample went, if its answer's score does not say that. Higher is better."""
        return None
