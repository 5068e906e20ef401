"""The training loop: what happens around each step, and when a job stops."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

from vidllm.artifacts.checkpoints import fold_folder
from vidllm.config import Config
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.errors import StepRefused, VidllmError
from vidllm.evaluation.evaluator import Evaluator
from vidllm.evaluation.metrics import Evaluation
from vidllm.evaluation.results import first_predictions
from vidllm.model.llm import context_length
from vidllm.pipeline.augmenter import Augmenter
from vidllm.pipeline.training_loader import TrainingLoader
from vidllm.pipeline.workers import WorkerPool
from vidllm.training.checkpoint.save import save_checkpoint
from vidllm.training.metrics.logger import MetricsLogger
from vidllm.training.metrics.step_metrics import DataWaitAdvisor, StepMetrics
from vidllm.training.optim import LRSchedule
from vidllm.training.run import Run
from vidllm.training.step import StepResult, TrainStep
from vidllm.types import Sample

log = logging.getLogger(__name__)
STOP_FILE = "STOP"
_TERMINATING = "as the job is being terminated"


class _Terminating(Exception):
    """Ends an evaluation on all ranks at once."""


class TrainLoop:
    """Takes a run's steps, and logs, saves and evaluates between them. Every method is collective."""

    def __init__(self, run: Run, train_step: TrainStep, workers: WorkerPool, logger: MetricsLogger | None) -> None:
        config = run.config
        self._run = run
        self._train_step = train_step
        self._loaded = train_step.loaded
        self._objective = train_step.objective
        self._heartbeat = train_step.heartbeat
        self._workers = workers
        self._logger = logger
        steps = range(run.state.step + 1, run.state.steps + 1)
        augmenter = Augmenter(config, run.data.groups.dataset)
        for line in augmenter.describe():
            log.info(line)
        preparer = self._objective.preparer(self._loaded.preparer, "train")
        self._loader = TrainingLoader(
            self._loaded,
            run.data.groups,
            map(run.sampler.indices, steps),
            config.train.batch_size,
            workers,
            self._heartbeat,
            preparer,
            lambda index, group: augmenter(steps[index], group),
        )
        self._rates = LRSchedule(config.train, run.state.steps)
        self._step_metrics = StepMetrics(self._loaded.flops, train_step.device)
        self._data_wait = DataWaitAdvisor(config, workers.count, train_step.device.type == "cuda")

    def steps(self) -> Iterator[dict[str, Any]]:
        """Take the remaining steps, and yield each one's metrics once it is logged, saved and evaluated."""
        config = self._run.config
        state = self._run.state
        if pause := self._prepare(self._reason_to_pause):
            log.info(f"Stopped before the first step, {pause}. The same command continues the run.")
            return
        if not self._evaluate_if_due():  # A job may have ended between a checkpoint and its evaluation.
            return
        while not self._run.is_finished:
            self._heartbeat.is_training = True
            try:
                bad_data, bad_gradients = self._take_step(state.step + 1)
            except StepRefused:
                if state.step:
                    self.save()
                raise
            pause = self._reason_to_pause()
            if bad_gradients:
                raise VidllmError(bad_gradients)
            if state.step % config.checkpoint.every == 0 or state.step == state.steps or pause or bad_data:
                self.save()
            if bad_data:
                raise VidllmError(bad_data)
            # After the checkpoint, so that an evaluation that fails costs no training.
            if not self._evaluate_if_due(is_stopping=bool(pause)):
                self.save()
                pause = _TERMINATING
            yield dict(self._run.metrics)
            if pause and not self._run.is_finished:
                log.info(f"Stopped at step {state.step}, {pause}. The same command continues the run.")
                return

    def save(self) -> Path:
        """Return the checkpoint of the present step, which is written unless it exists."""
        run = self._run
        if not run.checkpoint or run.checkpoint.name != f"checkpoint-{run.state.step}":
            self._heartbeat.transferring(f"saving checkpoint-{run.state.step}", run.config.output_dir)
            run.checkpoint = save_checkpoint(run.config, self._loaded, run.state, run.data, self._objective)
            log.info(f"Saved {run.checkpoint}")
        return run.checkpoint

    def evaluate(self) -> Evaluation:
        """Return the model's metrics on `data.eval`."""
        self._prepare(lambda: None)
        read_untrained = partial(
            first_predictions, self._run.config.output_dir, self._evaluator.data.dataset.fingerprint
        )
        untrained = collectives.run_on_rank0(read_untrained, "the first evaluation") if self._run.state.step else None
        return self._evaluator(self._workers, self._between_batches, untrained)

    def _between_batches(self, activity: str, samples: Sequence[Sample]) -> None:
        self._heartbeat.set_activity(activity, samples)
        if collectives.any_rank(self._heartbeat.is_terminating):
            raise _Terminating

    @cached_property
    def _evaluator(self) -> Evaluator:
        data = self._run.data
        config = self._run.config
        assert data.splits.eval is not None
        return Evaluator(
            data.splits.eval, data.tasks, config.eval, config.data.max_skipped, self._loaded, self._objective
        )

    def _prepare(self, reason_to_pause: Callable[[], str | None]) -> str | None:
        """Let the objective use the model before the first step. Return why that paused, if it did."""
        return None if self._run.state.step else self._objective.prepare(self._loaded, reason_to_pause)

    def _take_step(self, step: int) -> tuple[str | None, str | None]:
        """Train on one global batch, and log it. Return the data's and the gradients' reason to stop, if any."""
        run = self._run
        began = time.perf_counter()
        rates = self._rates(step)
        result = self._train_step(step, self._loader, rates)
        run.metrics = self._step_metrics.measure(step, result, rates, time.perf_counter() - began)
        run.metrics |= self._objective.step_metrics()
        run.state.step = step
        self._heartbeat.timeout = run.config.train.timeout  # The first step had longer, since it compiles.
        progress = step, run.state.steps, self._step_metrics.summary(run.metrics, run.state.steps)
        log.info("step %d/%d  %s", *progress, extra={"progress": progress})
        self._data_wait.note(run.metrics)
        reasons = self._count_failures(step, result)
        run.metrics["nonfinite_updates"] = run.state.guards.nonfinite
        if self._logger:
            self._logger.metrics(run.metrics)
        return reasons

    def _count_failures(self, step: int, result: StepResult) -> tuple[str | None, str | None]:
        counters = self._run.state.guards
        config = self._run.config
        groups = self._run.data.groups
        dropped = [records for rank in result.stats for records in rank.dropped]
        if self._logger:
            self._logger.skipped(step, "train", chain.from_iterable(dropped))
        counters.warn_once(result.stats, context_length(self._loaded.family.llm_config))
        drawn = sum(rank.drawn for rank in result.stats)
        return (
            counters.note_dropped(
                drawn, dropped, len(groups), config.data.max_skipped, len(groups.dataset) / len(groups)
            ),
            counters.note_gradient(step, result.grad_norm, config.train.max_nonfinite),
        )

    def _reason_to_pause(self) -> str | None:
        reason = _reason_to_pause(self._run.config, self._heartbeat, self._run.is_finished)
        return next(filter(None, collectives.all_gather_object(reason, "whether to go on")), None)

    def _evaluate_if_due(self, is_stopping: bool = False) -> bool:
        """Evaluate if this step needs it. Return False if the job is terminated first; the next one makes up for it."""
        evaluations = self._run.evaluations
        step = self._run.state.step
        if not self._run.eval_dataset or not evaluations.is_due(is_stopping):
            return True
        try:
            evaluation = self.evaluate()
        except _Terminating:
            return False
        needs_checkpoint = evaluations.record(evaluation)
        self._run.metrics |= evaluation if step else {}
        if self._logger:
            self._logger.evaluation(step, evaluation, self._run.eval_dataset, evaluations.is_scheduled)
        if needs_checkpoint:
            self.save()
            evaluations.link_best()
        evaluations.announce(evaluation, self._run.is_finished)
        return True


def _reason_to_pause(config: Config, heartbeat: Heartbeat, is_finished: bool) -> str | None:
    """Return why this rank would have the job stop now, if it would."""
    limit = config.train.time_limit
    if heartbeat.is_terminating:
        return _TERMINATING
    if heartbeat.stop_requested:  # A scheduler may signal only some of the ranks.
        return "as SIGUSR1 asked"
    if collectives.rank() > 0:
        return None
    for folder in _stop_folders(config, is_finished):
        with suppress(OSError):
            (folder / STOP_FILE).unlink()
            return f"as {folder / STOP_FILE} asked"
    if limit and time.monotonic() - heartbeat.started > limit:
        return "at train.time_limit"
    return None


def _stop_folders(config: Config, is_finished: bool) -> list[Path]:
    """Return where a STOP file counts. A fold that has ended leaves its cross-validation's to the next one."""
    own = config.output_dir
    holdout = config.data.holdout
    if not holdout or not holdout.fold or own != fold_folder(own.parent, holdout.fold):
        return [own]
    return [own] if is_finished and holdout.fold != holdout.folds else [own, own.parent]
