"""Follow a metric over a run's evaluations: which checkpoint is best, and when to stop.

It all follows from the figures in the run's folder, so it survives a resume. Only the evaluations that `eval.every`
schedules count, so that stopping a job does not change the run.
"""

import logging
import math
from collections.abc import Mapping, Set
from pathlib import Path

from vidllm.artifacts.checkpoints import BEST
from vidllm.config import EvalConfig
from vidllm.errors import VidllmError, did_you_mean, format_list
from vidllm.evaluation.results import read_results

log = logging.getLogger(__name__)


class BestTracker:
    """The history of the metric that `eval.best` names. No method is collective."""

    def __init__(
        self, settings: EvalConfig, history: dict[int, Mapping[str, float]], pruned: Set[int] = frozenset()
    ) -> None:
        """`history` has the figures of the scheduled evaluations so far. The `pruned` steps have no checkpoint."""
        self._pruned = pruned
        self.metric = f"eval_{(settings.best or '').removeprefix('eval_')}"
        is_loss = "loss" in self.metric.partition("/")[0]
        self._sign = 1 if settings.best_is == "lowest" or (is_loss and not settings.best_is) else -1
        self._patience, self._history = settings.patience, {s: own for s, own in history.items() if self.metric in own}

    def check(self, figures: Mapping[str, float]) -> None:
        """Raise a `VidllmError` if the evaluation does not give the metric."""
        if self.metric not in figures:
            name, names = self.metric.removeprefix("eval_"), [key.removeprefix("eval_") for key in figures]
            raise VidllmError(
                f"eval.best is {name}, which the evaluation does not give.{did_you_mean(name, names)} "
                f"It gives {format_list(names, 12)}."
            )

    def add(self, step: int, figures: Mapping[str, float]) -> None:
        """Record a scheduled evaluation."""
        self._history[step] = figures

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
            (new := run / f".{BEST}.partial").unlink(missing_ok=True)
            new.symlink_to(name)
            new.replace(run / BEST)
        except OSError as error:
            log.warning(f"The best checkpoint is {run / name}, but {run / BEST} cannot link to it ({error.strerror}).")

    def _cost(self, step: int) -> float:
        value = self._history[step][self.metric]
        return math.inf if math.isnan(value) else self._sign * value


def scheduled_evaluations(run: Path, until: int, fingerprint: str) -> dict[int, Mapping[str, float]]:
    """Return the figures of a run's scheduled evaluations on this data, up to a step."""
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
