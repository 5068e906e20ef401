"""The model of step 0 beside the one that trains, as the reference of DPO and of GRPO's KL term."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config
from vidllm.data.batching.packing import dummy_micro_batch
from vidllm.families.base import Family
from vidllm.families.building import count_all_weights
from vidllm.model import lora
from vidllm.model.ops.losses import Score
from vidllm.model.video_llm import evaluating
from vidllm.objectives.base import Job
from vidllm.pipeline.loaded_model import LoadedModel, load_on_every_rank
from vidllm.types import MicroBatch
from vidllm.vision.features import FeatureSource

log = logging.getLogger(__name__)


def needs_a_copy(config: Config, first: ModelSpec) -> bool:
    """Say whether more trains than new adapters on the LLM, which could be switched off to give the first model."""
    rates = config.train.lr
    has_new_adapters = first.lora and not first.adapter and not first.added_tokens
    return not (has_new_adapters and rates.connector is None and rates.tower is None)


def copied_weights(config: Config, family: Family) -> int:
    """Return how many weights each rank holds of the first model."""
    if not needs_a_copy(config, family.spec):
        return 0
    return count_all_weights(family, with_tower=config.train.lr.tower is not None)


class FirstModel:
    """Gives the first model's log-probabilities. It takes the step's own features, unless the tower trains."""

    def __init__(self, job: Job, first: ModelSpec) -> None:
        """Collective."""
        config = job.config
        self._has_own_tower = config.train.lr.tower is not None
        self._copy: LoadedModel | None = None
        if needs_a_copy(config, first):
            log.info("Loading a copy of the model of step 0, as the reference")
            manifest = Manifest(kind="checkpoint", model=first, video=config.video.kept(), precision="fp32")
            uncached = config.model_copy(update={"data": config.data.model_copy(update={"cache": None})})
            self._copy = load_on_every_rank(manifest, job.device, uncached, True, DTYPES[config.train.precision])
            self._copy.model.fuse_linear_attention()
            if not self._has_own_tower:
                self._copy.encoder.tower.to("meta")

    @torch.no_grad()
    def log_probs(
        self,
        loaded: LoadedModel,
        batches: Sequence[MicroBatch],
        features: FeatureSource,
        score: Score | None,
        note_progress: Callable[[], None],
    ) -> list[torch.Tensor]:
        """Collective. Return those of each micro-batch's label tokens."""
        found = []
        with self._first_model(loaded) as first:
            source = first.features if self._has_own_tower else features
            for batch in first.peers.in_step(batches, dummy_micro_batch()):
                note_progress()
                output = first.model(batch, source.features(batch.visual_inputs), first.choose_policy, score=score)
                found.append(output.log_probs)
        return found[: len(batches)]

    @contextmanager
    def _first_model(self, loaded: LoadedModel) -> Iterator[LoadedModel]:
        if self._copy:
            yield self._copy
            return
        with evaluating(loaded.model), loaded.gathered(), lora.switched_off(loaded.model.llm):
            yield loaded
