"""One run on one rank: its data, model and state, and what happens in and around each step."""

import gc
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from vidllm.config import Config
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero.config import with_user_file
from vidllm.distributed.zero.optimizer_state import check_loadable
from vidllm.distributed.zero.setup import build_ops, check_machine
from vidllm.errors import VidllmError, pluralize
from vidllm.evaluation.evaluator import Evaluation, Evaluator
from vidllm.evaluation.workers import start_workers
from vidllm.families.loading import family_of
from vidllm.training.build import training_model
from vidllm.training.checkpoint.resume import find_saved_run, starting_point
from vidllm.training.checkpoint.save import save_checkpoint
from vidllm.training.inputs import check_prompts, index_data
from vidllm.training.loader import DistributedLoader
from vidllm.training.metrics.data_wait import DataWaitAdvisor
from vidllm.training.metrics.flops import Flops, frames_of_usual_size
from vidllm.training.metrics.logger import MetricsLogger, recorded_metrics, was_evaluated
from vidllm.training.metrics.step_metrics import StepMetrics
from vidllm.training.metrics.trackers import Trackers
from vidllm.training.objectives import build_objective
from vidllm.training.optim import LRSchedule
from vidllm.training.step import StepResult, TrainStep
from vidllm.training.strategy import Strategy

log = logging.getLogger(__name__)

STOP_FILE = "STOP"


class Run:
    """The training loop and all that it needs, in a process group that exists already. Every method is collective."""

    def __init__(self, config: Config, device: torch.device, heartbeat: Heartbeat, cleanup: ExitStack) -> None:
        """Index the data, and find where the run stands. No weight is read yet. `cleanup` gets what must be closed."""
        self._device, self._heartbeat, self._cleanup = device, heartbeat, cleanup
        config, self._user_file = with_user_file(config)
        check_machine(config)
        heartbeat.transferring("looking for a checkpoint")
        saved = find_saved_run(config.output_dir)
        self._begin("indexing the data", config.output_dir)
        self._dataset, self._eval_dataset = index_data(config, saved.state if saved else None)
        train, shuffle = config.train, config.data.shuffle
        self._sampler = GlobalBatchSampler(
            self._dataset.parts, train.batch_size, config.seed, shuffle, train.steps, train.epochs
        )
        heartbeat.transferring("finding the models", Path(HF_HUB_CACHE))
        self.config, self._spec, self.state = starting_point(
            config, saved, self._sampler.steps, self._dataset.fingerprint
        )
        self.checkpoint = saved.folder if saved else None
        """The newest checkpoint."""
        read_last = partial(recorded_metrics, config.output_dir, self.state.step)
        self.metrics = collectives.run_on_rank0(read_last, "the last metrics") if saved else {}
        """The last step's line of metrics.jsonl."""
        self.is_loaded = False

    def has_work(self) -> bool:
        """Say whether there are steps to take, or an evaluation to make up for."""
        return self.state.step < self.state.steps or self._evaluation_is_due()

    def load(self) -> None:
        """Load the model, restore the optimizer if the run resumes, and set up the loop."""
        config, state, cleanup, rank = self.config, self.state, self._cleanup, collectives.rank()
        family, ranks = family_of(self._spec), collectives.world_size()
        strategy = Strategy.choose(config, self._user_file, family, ranks, gpu=self._device.type == "cuda")
        resumed = self.checkpoint if state.step < state.steps else None
        if resumed:
            check_loadable(resumed, strategy.sharding)
        if self._spec.connector_weights is None and strategy.trainable.connector == "frozen":
            log.warning("The connector is new and train.lr.connector is not set, so it keeps its random weights.")
        processor = family.processor(config.video, config.data.max_sample_tokens)
        if self._spec.family:
            log.info(processor.describe())
        check_prompts(family, self._dataset, resuming=self.checkpoint is not None)
        trackers = cleanup.enter_context(closing(Trackers()))
        collectives.run_on_rank0(partial(trackers.start, config, state.step), "starting the trackers")

        if config.zero.offload_optimizer != "none" or strategy.sharding.swap_folder:
            self._begin("preparing DeepSpeed's offload code, which takes minutes the first time", config.output_dir)
            build_ops(strategy.sharding)
        self._begin("loading the models", config.output_dir)
        cleanup.push(partial(self._remove_swap_files, strategy.sharding.swap_folder))
        loaded = cleanup.enter_context(training_model(config, family, strategy, self._device))
        self._train_step = TrainStep(
            engine=loaded.engine,
            feature_source=loaded.feature_source,
            prefetcher=loaded.prefetcher,
            objective=build_objective(config.train),
            choose_policy=loaded.choose_policy,
            heartbeat=self._heartbeat,
            seed=config.seed,
            device=self._device,
        )
        if resumed:
            self._begin(f"resuming from {resumed}", config.output_dir)
            loaded.engine.load(resumed, self._train_step.zero_gradient_step)

        flops = Flops.of(loaded.encoder.tower, loaded.model, strategy.trainable)
        self._workers = cleanup.enter_context(start_workers(config, self._device))
        prepare = partial(loaded.cache.prepare, processor) if loaded.cache else processor
        self._loader = DistributedLoader(
            range(state.step + 1, state.steps + 1),
            dataset=self._dataset,
            sampler=self._sampler,
            processor=processor,
            prepare=prepare,
            workers=self._workers,
            flops=flops,
            tower_work=partial(frames_of_usual_size, loaded.encoder.tower),
            max_tokens=strategy.fast_path.max_tokens,
            heartbeat=self._heartbeat,
        )
        self._evaluator = None
        if self._eval_dataset:
            self._evaluator = Evaluator(
                dataset=self._eval_dataset,
                settings=config.eval,
                processor=processor,
                prepare=prepare,
                feature_source=loaded.feature_source,
                model=loaded.model,
                choose_policy=loaded.choose_policy,
                sharded=config.zero.stage == 3,
            )
        self._save = partial(save_checkpoint, config, state, family, strategy, loaded)
        self._rates, self._step_metrics = LRSchedule(config.train, state.steps), StepMetrics(flops, self._device)
        self._data_wait = DataWaitAdvisor(config, self._workers.count, self._device.type == "cuda")
        self._logger = MetricsLogger(config, strategy.sharding.deepspeed, state.step, trackers) if rank == 0 else None
        self._context = getattr(family.llm_config.get_text_config(), "max_position_embeddings", None)
        log.info(
            f"Training the {' and '.join(config.train.lr.model_dump(exclude_none=True))} for "
            f"{pluralize(state.steps, 'step')} on {pluralize(len(self._dataset), 'sample')}: "
            f"{pluralize(ranks, 'GPU rank' if self._device.type == 'cuda' else 'CPU rank')}, "
            f"ZeRO-{config.zero.stage}, {config.train.precision}"
        )
        gc.freeze()  # Else each full collection walks all that the libraries imported, while the GPU idles.
        cleanup.callback(gc.unfreeze)
        self.is_loaded = True

    def steps(self) -> Iterator[dict[str, Any]]:
        """Take the remaining steps, and yield each one's metrics once it is logged, saved and evaluated."""
        config, state = self.config, self.state
        self._evaluate_if_due()  # A job may have ended between a checkpoint and its evaluation.
        while state.step < state.steps:
            bad_data, bad_gradients = self._take_step(state.step + 1)
            reasons = collectives.all_gather_object(self._reason_to_pause(), "whether to go on")
            pause = next(filter(None, reasons), None)
            if bad_gradients:
                raise VidllmError(bad_gradients)
            if state.step % config.checkpoint.every == 0 or state.step == state.steps or pause or bad_data:
                self.save()
            if bad_data:
                raise VidllmError(bad_data)
            self._evaluate_if_due()  # After the checkpoint, so that an evaluation that fails costs no training.
            yield dict(self.metrics)
            if pause and state.step < state.steps:
                log.info(f"Stopped at step {state.step}, {pause}. The same command continues the run.")
                return

    def save(self) -> Path:
        """Return the checkpoint of the present step, which is written unless it exists."""
        if not self.checkpoint or self.checkpoint.name != f"checkpoint-{self.state.step}":
            self._heartbeat.transferring(f"saving checkpoint-{self.state.step}", self.config.output_dir)
            self.checkpoint = self._save()
            log.info(f"Saved {self.checkpoint}")
        return self.checkpoint

    def evaluate(self) -> Evaluation:
        """Return the model's figures on `data.eval`."""
        assert self._evaluator is not None
        return self._evaluator(self._workers, self._heartbeat.set_activity)

    def _take_step(self, step: int) -> tuple[str | None, str | None]:
        """Train on one global batch, and log it. Return the data's and the gradients' reason to stop, if any."""
        began, rates = time.perf_counter(), self._rates(step)
        result = self._train_step(step, self._loader.next_batch(step), rates, self._loader.upcoming)
        self.metrics = self._step_metrics.measure(step, result, rates, time.perf_counter() - began)
        self.state.step = step
        self._heartbeat.timeout = self.config.train.timeout  # The first step had longer, since it compiles.
        progress = step, self.state.steps, self._step_metrics.summary(self.metrics, self.state.steps)
        log.info("step %d/%d  %s", *progress, extra={"progress": progress})
        self._data_wait.note(self.metrics)
        reasons = self._count_failures(step, result)
        self.metrics["nonfinite_updates"] = self.state.guards.nonfinite
        if self._logger:
            self._logger.metrics(self.metrics)
        return reasons

    def _count_failures(self, step: int, result: StepResult) -> tuple[str | None, str | None]:
        counters, config = self.state.guards, self.config
        dropped = [sample for rank in result.stats for sample in rank.dropped]
        lengths = [length for rank in result.stats for length in rank.lengths]
        if self._logger:
            self._logger.skipped(step, "train", dropped)
        counters.note_removal(
            next((rank.removed_text_warning for rank in result.stats if rank.removed_text_warning), "")
        )
        counters.note_length(max(lengths, default=0), self._context)
        return (
            counters.note_dropped(len(lengths) + len(dropped), dropped, len(self._dataset), config.data.max_skipped),
            counters.note_gradient(step, result.grad_norm, config.train.max_nonfinite),
        )

    def _reason_to_pause(self) -> str | None:
        stop_file, limit = self.config.output_dir / STOP_FILE, self.config.train.time_limit
        if self._heartbeat.stop_requested:  # A scheduler may signal only some of the ranks.
            return "as SIGUSR1 asked"
        if collectives.rank() > 0:
            return None
        with suppress(OSError):
            stop_file.unlink()
            return f"as {stop_file} asked"
        if limit and time.monotonic() - self._heartbeat.started > limit:
            return "at train.time_limit"
        return None

    def _evaluation_is_due(self) -> bool:
        config, step = self.config, self.state.step
        if not config.data.eval or not step or (step % config.eval.every and step != self.state.steps):
            return False
        return not collectives.run_on_rank0(lambda: was_evaluated(config.output_dir, step), "whether to evaluate")

    def _evaluate_if_due(self) -> None:
        if not self._evaluation_is_due():
            return
        evaluation = self.evaluate()
        self.metrics |= evaluation
        if self._logger:
            self._logger.evaluation(self.state.step, evaluation)
        scores = "".join(f"  {n} {evaluation[f'eval_{n}']:.4g}" for n in self.config.eval.scorers)
        accuracy = f"  accuracy {evaluation['eval_accuracy']:.1%}" if "eval_accuracy" in evaluation else ""
        log.info(f"Evaluation at step {self.state.step}: loss {evaluation['eval_loss']:.4f}{accuracy}{scores}")

    def _begin(self, activity: str, folder: Path) -> None:
        self._heartbeat.transferring(activity, folder, Path(HF_HUB_CACHE))
        log.info(f"{activity[0].upper()}{activity[1:]}")

    def _remove_swap_files(self, folder: Path | None, error_type: object, *_: object) -> None:
        if folder and not error_type:  # After an error the other ranks may never come here.
            collectives.all_gather_object(None, "closing the swap files")
            self._heartbeat.transferring("removing the swap files", folder)
            shutil.rmtree(folder, ignore_errors=True)
