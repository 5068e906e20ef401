"""When a run is evaluated, which of its checkpoints is best, and when it ends early.

It all follows from the metrics in the run's folder, so it survives a resume. Only the evaluations that `eval.every`
schedules count, so that stopping a job does not change the run.
"""

import logging
import math
from collections.abc import Mapping, Set
from functools import partial
from pathlib import Path

from vidllm.artifacts.checkpoints import BEST
from vidllm.config import Config, EvalConfig
from vidllm.data.dataset import Dataset
from vidllm.distributed import collectives
from vidllm.errors import VidllmError, did_you_mean, format_list
from vidllm.evaluation.metrics import Evaluation, summary
from vidllm.evaluation.results import read_results, step_file
from vidllm.scoring.task_metrics import ERRORS
from vidllm.training.checkpoint.state import TrainState

log = logging.getLogger(__name__)


class BestTracker:
    """The history of the metric that `eval.best` names. No method is collective."""

    def __init__(
        self, settings: EvalConfig, history: dict[int, Mapping[str, float]], pruned: Set[int] = frozenset()
    ) -> None:
        """`history` has the metrics of the scheduled evaluations so far. The `pruned` steps have no checkpoint."""
        self._pruned = pruned
        self.metric = f"eval_{(settings.best or '').removeprefix('eval_')}"
        name = self.metric.removeprefix("eval_").partition("/")[0]
        is_error = "loss" in name or name in ERRORS
        self._sign = 1 if settings.best_is == "lowest" or (is_error and not settings.best_is) else -1
        self._patience = settings.patience
        self._history = {s: metrics for s, metrics in history.items() if self.metric in metrics}

    def check(self, metrics: Mapping[str, float]) -> None:
        """Raise a `VidllmError` if the evaluation does not give the metric."""
        if self.metric not in metrics:
            name = self.metric.removeprefix("eval_")
            names = [key.removeprefix("eval_") for key in metrics]
            raise VidllmError(
                f"eval.best is {name}, which the evaluation does not give.{did_you_mean(name, names)} "
                f"It gives {format_list(names, 12)}. A plug-in's own must be listed in eval.scorers or eval.metrics."
            )

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        """Record a scheduled evaluation."""
        self._history[step] = metrics

    @property
    def step(self) -> int | None:
        """The best step that has a checkpoint. Of those with the same value, it is the one with the lowest loss."""
        return min(
            self._history.keys() - self._pruned,
            key=lambda s: (self._cost(s), self._history[s]["eval_loss"], s),
            default=None,
        )

    @property
    def value(self) -> float:
        """The metric at the best step."""
        return self._history[self.step or 0][self.metric]

    @property
    def has_lost_patience(self) -> bool:
        """Whether `eval.patience` evaluations have followed the first that had the best value."""
        first = min(self._history, key=lambda step: (self._cost(step), step), default=0)
        return self._patience is not None and sum(step > first for step in self._history) >= self._patience

    def link(self, run: Path) -> None:
        """Point the run's `best` at the best checkpoint."""
        name = f"checkpoint-{self.step}"
        if not (run / name).is_dir():
            return
        try:
            new = run / f".{BEST}.partial"
            new.unlink(missing_ok=True)
            new.symlink_to(name)
            new.replace(run / BEST)
        except OSError as error:
            log.warning(f"The best checkpoint is {run / name}, but {run / BEST} cannot link to it ({error.strerror}).")

    def _cost(self, step: int) -> float:
        value = self._history[step][self.metric]
        return math.inf if math.isnan(value) else self._sign * value


class EvaluationSchedule:
    """A run's evaluations, as of the step that its state has reached."""

    def __init__(self, config: Config, state: TrainState, dataset: Dataset | None) -> None:
        """Collective. Read the evaluations of earlier jobs."""
        self._config = config
        self._state = state
        self._dataset = dataset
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
        """Log this step's metrics and what they mean."""
        step = self._state.step
        best = self.best
        log.info(f"Evaluation at step {step}: {summary(evaluation, self._config.eval)}")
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


def scheduled_evaluations(run: Path, until: int, fingerprint: str) -> dict[int, Mapping[str, float]]:
    """Return the metrics of a run's scheduled evaluations on this data, up to a step."""
    return {
        step: about["figures"]
        for step, about in read_results(run).items()
        if step <= until and about["scheduled"] and about["data"]["fingerprint"] == fingerprint
    }


def remove_stale_link(run: Path, step: int) -> None:
    """Remove a `best` that points to a checkpoint that is gone, or to one after the step at which the job starts."""
    link = run / BEST
    number = link.readlink().name.removeprefix("checkpoint-") if link.is_symlink() else ""
    if number.isdecimal() and (int(number) > step or not link.exists()):
        link.unlink()
