"""Connect a run's data with a model that is loaded."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from vidllm.artifacts.manifest import Task
from vidllm.config import Config, DpoConfig
from vidllm.data.batching.preparer import GroupPreparer
from vidllm.data.batching.workers import WorkerPool
from vidllm.data.groups import GroupedDataset
from vidllm.data.processing.processor import Processor
from vidllm.data.splits import EvalData
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.evaluation.batches import BatchRunner
from vidllm.evaluation.evaluator import Evaluator
from vidllm.evaluation.workers import preparer_for
from vidllm.training.build import TrainingModel
from vidllm.training.loader import DistributedLoader
from vidllm.training.metrics.flops import Flops, frames_of_usual_size
from vidllm.training.strategy import Strategy


@dataclass(frozen=True)
class Pipeline:
    """Makes the loaders and the evaluator for a model."""

    config: Config
    strategy: Strategy
    processor: Processor
    workers: WorkerPool
    heartbeat: Heartbeat
    loaded: TrainingModel

    @cached_property
    def flops(self) -> Flops:
        """The model's FLOPs for each kind of work."""
        return Flops.of(self.loaded.encoder.tower, self.loaded.model, self.strategy.trainable)

    def loader(
        self, groups: GroupedDataset, batches: Iterable[list[int]], reference: np.ndarray | None = None
    ) -> DistributedLoader:
        """Collective. Return a loader of these global batches. It drops the pairs that `reference` lacks."""
        return DistributedLoader(
            batches,
            batch_size=self.config.train.batch_size,
            groups=groups,
            preparer=self._preparer(reference),
            workers=self.workers,
            flops=self.flops,
            tower_work=partial(frames_of_usual_size, self.loaded.encoder.tower),
            heartbeat=self.heartbeat,
        )

    def evaluator(self, data: EvalData, tasks: Sequence[Task] = (), reference: np.ndarray | None = None) -> Evaluator:
        """Return the evaluator on a dataset. For DPO, `reference` has the log-probabilities of its pairs at step 0."""
        config, loaded = self.config, self.loaded
        runner = BatchRunner(
            loaded.model, self._preparer(reference), loaded.feature_source, loaded.choose_policy, config.zero.stage == 3
        )
        return Evaluator(
            data=data,
            tasks=tasks,
            max_skipped=config.data.max_skipped,
            settings=config.eval,
            runner=runner,
            dpo=config.train.objective if isinstance(config.train.objective, DpoConfig) else None,
            reference_log_probs=reference,
        )

    def _preparer(self, reference: np.ndarray | None) -> GroupPreparer:
        loaded = self.loaded
        return preparer_for(loaded.model, self.processor, loaded.cache, self.strategy.sharing, reference)
