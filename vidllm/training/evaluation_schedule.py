"""When a run is evaluated, which of its evaluations is best, and what the log says of them."""

import logging
from functools import partial

from vidllm.artifacts.checkpoints import BEST
from vidllm.config import Config
from vidllm.data.dataset import Dataset
from vidllm.distributed import collectives
from vidllm.evaluation.metrics import Evaluation, summary
from vidllm.evaluation.results import step_file
from vidllm.training.checkpoint.best import BestTracker, remove_stale_link, scheduled_evaluations
from vidllm.training.checkpoint.state import TrainState

log = logging.getLogger(__name__)


class EvaluationSchedule:
    """A run's evaluations, as of the step that its state has reached."""

    def __init__(self, config: Config, state: TrainState, dataset: Dataset | None) -> None:
        """Collective. Read the evaluations of earlier jobs."""
        self._config, self._state, self._dataset = config, state, dataset
        self.best: BestTracker | None = None
        collectives.run_on_rank0(partial(remove_stale_link, config.output_dir, state.step), "the best checkpoint")
        if config.eval.best and dataset:
            self.best = collectives.run_on_rank0(partial(self._read_best, dataset), "the earlier evaluations")
            self.link_best()

    @property
    def is_scheduled(self) -> bool:
        """Whether this step is evaluated in any case, and not because a job starts or stops at it."""
        step = self._state.step
        return step > 0 and (step % self._config.eval.every == 0 or step == self._state.steps)

    def is_due(self, is_stopping: bool = False) -> bool:
        """Collective. Say whether this step needs an evaluation that is not on record."""
        step = self._state.step
        is_wanted = self.is_scheduled or is_stopping or (not step and self._config.eval.before_training)
        if not self._dataset or not is_wanted:
            return False
        return not collectives.run_on_rank0(step_file(self._config.output_dir, step).exists, "whether to evaluate")

    def record(self, evaluation: Evaluation) -> bool:
        """Count this step's evaluation, and say whether the step needs a checkpoint: as the best, or as the last."""
        if not self.best:
            return False
        self.best.check(evaluation)
        if self.is_scheduled:
            self.best.add(self._state.step, evaluation)
        return self.is_scheduled and (self.best.step == self._state.step or self.best.has_lost_patience)

    def link_best(self) -> None:
        """Collective. Point the run's `best` at the best checkpoint."""
        if self.best:
            collectives.run_on_rank0(partial(self.best.link, self._config.output_dir), "linking the best checkpoint")

    def announce(self, evaluation: Evaluation, is_last: bool) -> None:
        """Log this step's figures and what they mean."""
        step, best = self._state.step, self.best
        log.info(f"Evaluation at step {step}: {summary(evaluation, self._config.eval.scorers)}")
        if step and evaluation.verdict:
            log.log(logging.WARNING if is_last and not evaluation.is_encouraging else logging.INFO, evaluation.verdict)
        if is_last and best and best.step:
            if step < self._state.steps:
                log.info(f"Ended early, after eval.patience evaluations without a better {best.metric}.")
            log.info(
                f"The best {best.metric} is {best.value:.4g}, at step {best.step}: {self._config.output_dir / BEST}"
            )

    def _read_best(self, dataset: Dataset) -> BestTracker:
        run = self._config.output_dir
        history = scheduled_evaluations(run, self._state.step, dataset.fingerprint)
        pruned = {step for step in history if not (run / f"checkpoint-{step}").is_dir()}
        return BestTracker(self._config.eval, history, pruned)
