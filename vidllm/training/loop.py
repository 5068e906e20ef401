"""The training loop: update, record, save, evaluate."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from vidllm.config import Config
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Status
from vidllm.errors import VidllmError
from vidllm.evaluation.evaluator import Evaluator
from vidllm.runtime.console import Console
from vidllm.training.checkpoint.save import Progress
from vidllm.training.loader import Feed
from vidllm.training.metrics.logger import Records, was_evaluated
from vidllm.training.metrics.step_metrics import Meter
from vidllm.training.optim import Rates
from vidllm.training.step import Outcome, Updater

log = logging.getLogger(__name__)

STOP_FILE = "STOP"


def evaluation_owed(config: Config, progress: Progress) -> bool:
    """Collective. It may be left from a job that ended between a checkpoint and its evaluation."""
    step = progress.step
    due = bool(config.data.eval) and step > 0 and (step % config.eval.every == 0 or step == progress.steps)
    return due and not collectives.on_first(lambda: was_evaluated(config.output_dir, step), "whether to evaluate")


@dataclass(frozen=True)
class Loop:
    config: Config
    progress: Progress
    feed: Feed
    update: Updater
    evaluator: Evaluator | None
    save: Callable[[], Path]
    meter: Meter
    records: Records | None
    """None on all ranks but the first."""
    status: Status
    console: Console

    def run(self) -> None:
        """Collective."""
        config, steps = self.config, self.progress.steps
        rates_at, remaining = Rates(config.train, steps), range(self.progress.step + 1, steps + 1)
        batches = self.feed.batches(remaining)
        if self.evaluator and evaluation_owed(config, self.progress):
            self._evaluate(self.progress.step, self.evaluator)
        for step in remaining:
            began, rates = time.perf_counter(), rates_at(step)
            outcome = self.update(step, next(batches), rates)
            values = self.meter.measure(step, outcome, rates, time.perf_counter() - began)
            self.progress.step = step
            self.status.timeout = config.train.timeout  # Until now, it had to allow for compiling.
            self.console.progress(step, steps, self.meter.summary(values, steps))
            bad_data, bad_gradients = self._judge(step, outcome)
            if self.records:
                self.records.metrics(values | {"nonfinite_updates": self.progress.guards.nonfinite})
            pause = next(filter(None, collectives.exchange(self._reason_to_pause(), "whether to go on")), None)
            if bad_gradients:
                raise VidllmError(bad_gradients)
            if step % config.checkpoint.every == 0 or step == steps or pause or bad_data:
                self.status.transferring(f"saving checkpoint-{step}", config.output_dir)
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
        if self.status.stop_requested:  # A scheduler may signal only some of the ranks.
            return "as SIGUSR1 asked"
        if collectives.rank() > 0:
            return None
        with suppress(OSError):
            stop_file.unlink()
            return f"as {stop_file} asked"
        if limit and time.monotonic() - self.status.started > limit:
            return "at train.time_limit"
        return None

    def _judge(self, step: int, outcome: Outcome) -> tuple[str | None, str | None]:
        """Count what went wrong in an update. Return the data's and the gradients' reason to stop, if any."""
        config, guards = self.config, self.progress.guards
        dropped = [sample for share in outcome.shares for sample in share.dropped]
        lengths = [length for share in outcome.shares for length in share.lengths]
        if self.records and dropped:
            self.records.skipped({"step": step, "split": "train"} | asdict(sample) for sample in dropped)
        guards.note_removal(next((share.removal for share in outcome.shares if share.removal), ""))
        guards.note_length(max(lengths, default=0), self.update.model.context)
        data = guards.note_dropped(len(lengths) + len(dropped), dropped, len(self.feed.index), config.data.max_skipped)
        return data, guards.note_gradient(step, outcome.grad_norm, config.train.max_nonfinite)

    def _evaluate(self, step: int, evaluator: Evaluator) -> None:
        evaluation = evaluator(self.feed.workers, self.status.doing)
        values = evaluation.metrics()
        if self.records:
            self.records.evaluation(step, values, evaluation.predictions)
            self.records.skipped({"step": step, "split": "eval"} | asdict(sample) for sample in evaluation.dropped)
        accuracy = f"  accuracy {values['eval_accuracy']:.1%}" if "eval_accuracy" in values else ""
        log.info(f"Evaluation at step {step}: loss {values['eval_loss']:.4f}{accuracy}")
