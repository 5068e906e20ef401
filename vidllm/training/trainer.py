"""Start here. The trainer as a library: it sets a process up for a run, and leaves the process as it was.

`run.py` finds where the run stands, `setup.py` loads its model, `loop.py` has the loop and `step.py` one step.
"""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from vidllm.config import Config
from vidllm.config.loading import as_config
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.process_group import unsupervised_timeout
from vidllm.distributed.shared_folder import check_shared_folder
from vidllm.distributed.zero.setup import deepspeed_session
from vidllm.errors import VidllmError
from vidllm.evaluation.metrics import Evaluation
from vidllm.training.folds import cross_validate
from vidllm.training.loop import TrainLoop
from vidllm.training.memory_savings import savings
from vidllm.training.preflight import check_run
from vidllm.training.result import TrainResult
from vidllm.training.run import Run
from vidllm.training.setup import set_up

log = logging.getLogger(__name__)


def train(config: Config | str | Path) -> TrainResult:
    """Train, or resume the run in the config's `output_dir`, and return the last metrics and checkpoint.

    `config` is what `load_config` returns, or the path of a YAML file. Under a launcher, every rank calls this.
    With `data.holdout.folds` it trains each fold, and the metrics are the pooled ones.
    """
    return train_to_the_end(as_config(config))


def train_to_the_end(config: Config, heartbeat: Heartbeat | None = None) -> TrainResult:
    """Collective. Train a run, or each fold of a cross-validation, until it ends or is stopped."""
    if config.folds:
        check_run(config)
        return cross_validate(config, partial(train_to_the_end, heartbeat=heartbeat))
    with Trainer(config, heartbeat=heartbeat) as trainer:
        for _ in trainer.steps():
            pass
    return trainer.result


class Trainer:
    """A context manager that trains one step at a time, or resumes the run in the config's `output_dir`.

        with vidllm.Trainer(config) as trainer:
            for metrics in trainer.steps():
                print(metrics["loss"])

    It raises exceptions, and leaves signals, output and an existing process group alone. With several ranks, entering,
    leaving and every method are collective.
    """

    def __init__(self, config: Config | str | Path, *, heartbeat: Heartbeat | None = None) -> None:
        """`config` is what `load_config` returns, or a path. `heartbeat` is for the command line's watchdog."""
        self.config = as_config(config)
        self._watched = heartbeat
        self._run: Run | None = None
        self._loop: TrainLoop | None = None
        self._result = TrainResult({}, None, 0, finished=False)

    def __enter__(self) -> Self:
        if self._run:
            raise VidllmError("This Trainer is in use already. Leave its `with` block first.")
        config = self.config
        if config.folds:
            raise VidllmError("A Trainer takes one run. Set data.holdout.fold, or call `vidllm.train` for all folds.")
        check_run(config)
        timeout = collectives.COLLECTIVE_TIMEOUT if self._watched else unsupervised_timeout(config.train.timeout)
        with ExitStack() as cleanup:
            self._device = cleanup.enter_context(deepspeed_session(timeout, config.output_dir / "ranks"))
            self._heartbeat = self._watched or self._start_heartbeat(cleanup)
            cleanup.callback(self._release)
            self._has_failed = False
            with self._working():
                self._run = Run(config, self._heartbeat)
                self._loop_cleanup = cleanup.enter_context(ExitStack())
                if self._run.has_work():
                    self._loop = set_up(self._run, self._device, self._heartbeat, self._loop_cleanup)
                else:
                    log.info(f"Nothing to do: {self._run.checkpoint} ends the run.")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._cleanup.__exit__(*error)

    @property
    def result(self) -> TrainResult:
        """Where the run stands. It can also be read after the `with` block."""
        if run := self._run:
            step = run.evaluations.best and run.evaluations.best.step
            best = run.config.output_dir / f"checkpoint-{step}" if step else None
            return TrainResult(dict(run.metrics), run.checkpoint, run.state.step, run.is_finished, best)
        return self._result

    def steps(self) -> Iterator[dict[str, Any]]:
        """Take the remaining steps, and yield each one's metrics, with the keys of metrics.jsonl.

        Checkpoints and evaluations happen as the config says. After a `break`, another call goes on from there.
        """
        self._open_run()
        steps = self._loop.steps() if self._loop else iter(())
        while True:
            self._open_run()
            with self._working():
                metrics = next(steps, None)
            if metrics is None:
                return
            yield metrics

    def save(self) -> Path:
        """Save a checkpoint of the present step, and return its folder. Leaving the `with` block does not save one."""
        run = self._open_run()
        if not run.state.step:
            raise VidllmError("There is nothing to save before the first step.")
        with self._working():
            return self._loop.save() if self._loop else Path(run.checkpoint or "")

    def evaluate(self) -> Evaluation:
        """Return the present model's metrics on `data.eval`. They are not logged, and training goes on unchanged."""
        run = self._open_run()
        if not self.config.data.has_eval:
            raise VidllmError(
                "data.eval names no source. Add one, such as `eval: [{path: test.json}]`, or set data.holdout."
            )
        with self._working():
            self._loop = self._loop or set_up(run, self._device, self._heartbeat, self._loop_cleanup)
            return self._loop.evaluate()

    def _start_heartbeat(self, cleanup: ExitStack) -> Heartbeat:
        heartbeat = cleanup.enter_context(closing(Heartbeat(self.config.output_dir / "ranks", collectives.rank())))
        check_shared_folder(heartbeat)
        return heartbeat

    def _open_run(self) -> Run:
        if not self._run:
            raise VidllmError("A Trainer works only inside its block: `with vidllm.Trainer(config) as trainer:`.")
        if self._has_failed:
            raise VidllmError("This Trainer was interrupted in mid-work. Start a new one, from the last checkpoint.")
        return self._run

    @contextmanager
    def _working(self) -> Iterator[None]:
        """Keep random numbers and gradient mode apart from the caller's, and explain running out of memory."""
        gpus = [self._device] if self._device.type == "cuda" else []
        self._has_failed = True  # An error can leave half a step behind, which must not be saved or trained on.
        try:
            with torch.random.fork_rng(gpus), torch.enable_grad():
                yield
        except torch.OutOfMemoryError as error:
            log.debug(error)
            config = self._run.config if self._run else self.config
            ways = "".join(f"\n  {key}={value}" for key, value in savings(config).items())
            raise VidllmError(
                f"Out of GPU memory on {self._heartbeat.status}.\nTo make room, cheapest first:{ways}\n"
                "  a higher train.sequence_parallel, with several GPUs\n"
                "  a lower video.max_frames, video.max_tokens or data.max_sample_tokens, which changes the run\n"
                "`vidllm plan` works out which of them is enough."
            ) from None
        self._has_failed = False

    def _release(self) -> None:
        """Drop the model, so that the process can train another."""
        self._result = self.result
        if self._loop:
            vars(self._loop).clear()  # An unfinished `steps()` or a traceback may still refer to it.
        self._run = self._loop = None
        if self._device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()
