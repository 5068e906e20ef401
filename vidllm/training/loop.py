"""The training loop: update, record, save, evaluate."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vidllm.config import Config
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.errors import VidllmError
from vidllm.evaluation.evaluator import Evaluator
from vidllm.runtime.console import Console
from vidllm.training.checkpoint.save import TrainState
from vidllm.training.loader import DistributedLoader
from vidllm.training.metrics.logger import MetricsLogger, was_evaluated
from vidllm.training.metrics.step_metrics import StepMetrics
from vidllm.training.optim import LRSchedule
from vidllm.training.step import StepResult, Updater

log = logging.getLogger(__name__)

STOP_FILE = "STOP"


def evaluation_owed(config: Config, progress: TrainState) -> bool:
    """Collective. It may be left from a job that ended between a checkpoint and its evaluation."""
    step = progress.step
    due = bool(config.data.eval) and step > 0 and (step % config.eval.every == 0 or step == progress.steps)
    return due and not collectives.run_on_rank0(lambda: was_evaluated(config.output_dir, step), "whether to evaluate")


@dataclass(frozen=True)
class Loop:
    config: Config
    progress: TrainState
    feed: DistributedLoader
    update: Updater
    evaluator: Evaluator | None
    save: Callable[[], Path]
    meter: StepMetrics
    records: MetricsLogger | None
    """None on all ranks but the first."""
    heartbeat: Heartbeat
    console: Console

    def run(self) -> None:
        """Collective."""
        config, steps = self.config, self.progress.steps
        rates_at, remaining = LRSchedule(config.train, steps), range(self.progress.step + 1, steps + 1)
        batches = self.feed.batches(remaining)
        if self.evaluator and evaluation_owed(config, self.progress):
            self._evaluate(self.progress.step, self.evaluator)
        for step in remaining:
            began, rates = time.perf_counter(), rates_at(step)
            outcome = self.update(step, next(batches), rates)
            values = self.meter.measure(step, outcome, rates, time.perf_counter() - began)
            self.progress.step = step
            self.heartbeat.timeout = config.train.timeout  # Until now, it had to allow for compiling.
            self.console.progress(step, steps, self.meter.summary(values, steps))
            bad_data, bad_gradients = self._judge(step, outcome)
            if self.records:
                self.records.metrics(values | {"nonfinite_updates": self.progress.guards.nonfinite})
            pause = next(filter(None, collectives.all_gather_object(self._reason_to_pause(), "whether to go on")), None)
            if bad_gradients:
                raise VidllmError(bad_gradients)
            if step % config.checkpoint.every == 0 or step == steps or pause or bad_data:
                self.heartbeat.transferring(f"saving checkpoint-{step}", config.output_dir)
                log.info(f"Saved {self.save()}")
            if bad_data:
                raise VidllmError(bad_data)
            # After the checkpoint, so that an evaluation that fails costs no training.
            if self.evaluator and evaluation_owed(config, self.progress):
                self._evaluate(step, self.evaluator)
            if pause and step < steps:
                log.info(f"Stopped at step {step}, {pause}. The same command continues the run.")
                return

    def _reason_to_pause(self) -> str | None:
        stop_file, limit = self.config.output_dir / STOP_FILE, self.config.train.time_limit
        if self.heartbeat.stop_requested:  # A scheduler may signal only some of the ranks.
            return "as SIGUSR1 asked"
        if collectives.rank() > 0:
            return None
        with suppress(OSError):
            stop_file.unlink()
            return f"as {stop_file} asked"
        if limit and time.monotonic() - self.heartbeat.started > limit:
            return "at train.time_limit"
        return None

    def _judge(self, step: int, outcome: StepResult) -> tuple[str | None, str | None]:
        """Count what went wrong in an update. Return the data's and the gradients' reason to stop, if any."""
        config, guards = self.config, self.progress.guards
        dropped = [sample for share in outcome.shares for sample in share.dropped]
        lengths = [length for share in outcome.shares for length in share.lengths]
        if self.records and dropped:
            self.records.skipped({"step": step, "split": "train"} | sample.to_json() for sample in dropped)
        guards.note_removal(next((share.removal for share in outcome.shares if share.removal), ""))
        guards.note_length(max(lengths, default=0), self.update.model.context)
        data = guards.note_dropped(
            len(lengths) + len(dropped), dropped, len(self.feed.dataset), config.data.max_skipped
        )
        return data, guards.note_gradient(step, outcome.grad_norm, config.train.max_nonfinite)

    def _evaluate(self, step: int, evaluator: Evaluator) -> None:
        evaluation = evaluator(self.feed.workers, self.heartbeat.set_activity)
        values = evaluation.metrics()
        if self.records:
            self.records.evaluation(step, values, evaluation.predictions)
            self.records.skipped({"step": step, "split": "eval"} | sample.to_json() for sample in evaluation.dropped)
        accuracy = f"  accuracy {values['eval_accuracy']:.1%}" if "eval_accuracy" in values else ""
        log.info(f"Evaluation at step {step}: loss {values['eval_loss']:.4f}{accuracy}")
