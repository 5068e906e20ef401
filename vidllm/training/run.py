"""One run on one rank: its data, model and state, and what happens in and around each step."""

import gc
import logging
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.constants import HF_HUB_CACHE

from vidllm.config import Config
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.processing.processor import Processor
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero.config import with_user_file
from vidllm.distributed.zero.optimizer_state import check_loadable
from vidllm.distributed.zero.setup import build_ops, check_machine
from vidllm.errors import VidllmError, pluralize
from vidllm.evaluation.figures import Evaluation
from vidllm.evaluation.results import first_predictions
from vidllm.evaluation.workers import start_workers
from vidllm.families.loading import family_of
from vidllm.model.llm import context_length
from vidllm.training.build import describe_weights, training_model
from vidllm.training.checkpoint.resume import find_saved_run, first_model, history_of, starting_point
from vidllm.training.checkpoint.save import save_checkpoint
from vidllm.training.evaluations import Evaluations
from vidllm.training.inputs import check_prompts, describe_sharing, index_data
from vidllm.training.metrics.data_wait import DataWaitAdvisor
from vidllm.training.metrics.logger import MetricsLogger, recorded_metrics
from vidllm.training.metrics.step_metrics import StepMetrics
from vidllm.training.metrics.trackers import Trackers
from vidllm.training.objectives import build_objective
from vidllm.training.optim import LRSchedule
from vidllm.training.pipeline import Pipeline
from vidllm.training.reference import ReferenceLogProbs
from vidllm.training.step import StepResult, TrainStep
from vidllm.training.strategy import Strategy
from vidllm.types import Sample

log = logging.getLogger(__name__)

STOP_FILE = "STOP"
_TERMINATING = "as the job is being terminated"


class _Terminating(Exception):
    """Ends an evaluation on all ranks at once."""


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
        self._data = index_data(config, saved.state if saved else None, history_of(config, saved))
        self._groups = self._data.groups
        self._eval_data = self._data.splits.eval
        self._eval_dataset = self._eval_data.dataset if self._eval_data else None
        train, shuffle = config.train, config.data.shuffle
        self._sampler = GlobalBatchSampler(
            self._groups.parts, train.batch_size, config.seed, shuffle, train.steps, train.epochs
        )
        heartbeat.transferring("finding the models", Path(HF_HUB_CACHE))
        self.config, self._spec, self.state = starting_point(config, saved, self._sampler.steps, self._data)
        self.checkpoint = saved.folder if saved else None
        """The newest checkpoint."""
        read_last = partial(recorded_metrics, config.output_dir, self.state.step)
        self.metrics = collectives.run_on_rank0(read_last, "the last metrics") if saved else {}
        """The last step's line of metrics.jsonl."""
        self._reference: ReferenceLogProbs | None = None
        self.evaluations = Evaluations(self.config, self.state, self._eval_dataset)
        self.is_loaded = False

    def has_work(self) -> bool:
        """Say whether there are steps to take, or an evaluation to make up for."""
        return not self.is_finished or self.evaluations.is_due()

    @property
    def is_finished(self) -> bool:
        """Whether the run has taken its last step, or has ended early. Not collective."""
        best = self.evaluations.best
        return self.state.step >= self.state.steps or bool(best and best.has_lost_patience)

    def load(self) -> None:
        """Load the model, restore the optimizer if the run resumes, and set up the loop."""
        config, state, cleanup, rank = self.config, self.state, self._cleanup, collectives.rank()
        family, ranks = family_of(self._spec), collectives.world_size()
        strategy = Strategy.choose(config, self._user_file, family, ranks, gpu=self._device.type == "cuda")
        resumed = None if self.is_finished else self.checkpoint
        if resumed:
            check_loadable(resumed, strategy.sharding)
        if self._spec.connector_weights is None and strategy.trainable.connector == "frozen":
            _check_frozen_new_connector(config)
        processor = family.processor(config.video, config.data.max_sample_tokens)
        if self._spec.family or processor.video.max_tokens != config.video.max_tokens:
            log.info(processor.describe())
        check_prompts(family, processor, self._groups.dataset, resuming=self.checkpoint is not None)
        describe_sharing(config, self._groups, strategy.sharing)
        trackers = cleanup.enter_context(closing(Trackers()))
        collectives.run_on_rank0(partial(trackers.start, config, state.step), "starting the trackers")

        if config.zero.offload_optimizer != "none" or strategy.sharding.swap_folder:
            self._begin("preparing DeepSpeed's offload code, which takes minutes the first time", config.output_dir)
            build_ops(strategy.sharding)
        cleanup.push(partial(self._remove_swap_files, strategy.sharding.swap_folder))
        self._workers = cleanup.enter_context(start_workers(config, self._device))
        self._reference = reference = self._open_reference(strategy, processor)
        self._begin("loading the models", config.output_dir)
        loaded = cleanup.enter_context(training_model(config, family, strategy, self._device))
        self._train_step = TrainStep(
            engine=loaded.engine,
            feature_source=loaded.feature_source,
            prefetcher=loaded.prefetcher,
            objective=build_objective(config.train, reference.train if reference else None),
            choose_policy=loaded.choose_policy,
            heartbeat=self._heartbeat,
            seed=config.seed,
            device=self._device,
            sequence_parallel=config.train.sequence_parallel,
        )
        if resumed:
            self._begin(f"resuming from {resumed}", config.output_dir)
            loaded.engine.load(resumed, self._train_step.zero_gradient_step)

        self._pipeline = pipeline = Pipeline(config, strategy, processor, self._workers, self._heartbeat, loaded)
        batches = map(self._sampler.indices, range(state.step + 1, state.steps + 1))
        self._loader = pipeline.loader(self._groups, batches, reference.train if reference else None)
        self._evaluator = None
        if self._eval_data:
            self._evaluator = pipeline.evaluator(
                self._eval_data, self._data.tasks, reference.eval if reference else None
            )
        self._save = partial(save_checkpoint, pipeline, state, family, self._data, reference)
        self._rates = LRSchedule(config.train, state.steps)
        self._step_metrics = StepMetrics(pipeline.flops, self._device)
        self._data_wait = DataWaitAdvisor(config, self._workers.count, self._device.type == "cuda")
        self._logger = MetricsLogger(config, strategy.sharding.deepspeed, state.step, trackers) if rank == 0 else None
        self._context = context_length(family.llm_config)
        log.info(
            f"Training the {' and '.join(config.train.lr.model_dump(exclude_none=True))} for "
            f"{pluralize(state.steps, 'step')} on {pluralize(len(self._groups), 'sample')}: "
            f"{pluralize(ranks, 'GPU rank' if self._device.type == 'cuda' else 'CPU rank')}, "
            f"ZeRO-{config.zero.stage}, {config.train.precision}"
            + (f", each sample split over {config.train.sequence_parallel} ranks" if strategy.fast_path.splits else "")
        )
        log.info(describe_weights(loaded, strategy.trainable))
        gc.freeze()  # Else each full collection walks all that the libraries imported, while the GPU idles.
        cleanup.callback(gc.unfreeze)
        self.is_loaded = True

    def steps(self) -> Iterator[dict[str, Any]]:
        """Take the remaining steps, and yield each one's metrics once it is logged, saved and evaluated."""
        config, state = self.config, self.state
        if pause := self._complete_reference(self._agreed_reason_to_pause):
            log.info(f"Stopped before the first step, {pause}. The same command continues the run.")
            return
        if not self._evaluate_if_due():  # A job may have ended between a checkpoint and its evaluation.
            return
        while not self.is_finished:
            self._heartbeat.is_training = True
            bad_data, bad_gradients = self._take_step(state.step + 1)
            pause = self._agreed_reason_to_pause()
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
            yield dict(self.metrics)
            if pause and not self.is_finished:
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
        self._complete_reference(lambda: None)
        read_untrained = partial(first_predictions, self.config.output_dir, self._evaluator.data.dataset.fingerprint)
        untrained = collectives.run_on_rank0(read_untrained, "the first evaluation") if self.state.step else None
        return self._evaluator(self._workers, self._between_batches, untrained)

    def _between_batches(self, activity: str, samples: Sequence[Sample]) -> None:
        self._heartbeat.set_activity(activity, samples)
        if collectives.any_rank(self._heartbeat.is_terminating):
            raise _Terminating

    def _take_step(self, step: int) -> tuple[str | None, str | None]:
        """Train on one global batch, and log it. Return the data's and the gradients' reason to stop, if any."""
        began, rates = time.perf_counter(), self._rates(step)
        result = self._train_step(step, self._loader.next_batch(f"step {step}"), rates, self._loader.upcoming)
        self.metrics = self._step_metrics.measure(step, result, rates, time.perf_counter() - began)
        if self._reference and self._reference.seconds:
            self.metrics["reference_seconds"], self._reference.seconds = self._reference.seconds, 0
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
        counters, config, stats, groups = self.state.guards, self.config, result.stats, self._groups
        dropped, drawn = [own for rank in stats for own in rank.dropped], sum(rank.drawn for rank in stats)
        if self._logger:
            self._logger.skipped(step, "train", chain.from_iterable(dropped))
        for rank in stats:
            counters.note_removal(rank.removed_text_warning)
            counters.note_unshared(rank.unshared_warning)
        counters.note_shrunk(sum(rank.shrunk for rank in stats))
        counters.note_length(max(rank.attention.longest_conversation for rank in stats), self._context)
        return (
            counters.note_dropped(
                drawn, dropped, len(groups), config.data.max_skipped, len(groups.dataset) / len(groups)
            ),
            counters.note_gradient(step, result.grad_norm, config.train.max_nonfinite),
        )

    def _open_reference(self, strategy: Strategy, processor: Processor) -> ReferenceLogProbs | None:
        """For DPO, return the reference's log-probabilities. A resumed job that lacks some computes those first."""
        config, state, workers = self.config, self.state, self._workers
        if config.train.objective.type != "dpo":
            return None
        reference = ReferenceLogProbs(config, state, self._groups, self._sampler, self._eval_data, self.checkpoint)
        repaired, spec = reference.find_repaired(processor, workers, self._heartbeat), None
        if self.checkpoint and (repaired or not reference.is_complete):
            try:
                self._heartbeat.transferring("finding the model of step 0", Path(HF_HUB_CACHE))
                spec = first_model(config, state, self._spec)
            except VidllmError as error:
                if not reference.is_complete:
                    raise
                log.warning(f"{error} The run goes on without the pairs that were repaired.")
                return reference
        reference.forget(repaired)
        if spec and not reference.is_complete:
            self._begin("loading the model of step 0, for the pairs that it has not scored yet", config.output_dir)
            with training_model(config, family_of(spec), strategy, self._device) as first:
                reference.compute(Pipeline(config, strategy, processor, workers, self._heartbeat, first))
            del first
            gc.collect()
        return reference

    def _complete_reference(self, reason_to_pause: Callable[[], str | None]) -> str | None:
        """Before DPO's first step, let the model compute the reference's log-probabilities. Return why it paused."""
        if self.state.step or not self._reference or self._reference.is_complete:
            return None
        self._heartbeat.is_training = True
        return self._reference.compute(self._pipeline, reason_to_pause)

    def _agreed_reason_to_pause(self) -> str | None:
        return next(filter(None, collectives.all_gather_object(self._reason_to_pause(), "whether to go on")), None)

    def _reason_to_pause(self) -> str | None:
        stop_file, limit = self.config.output_dir / STOP_FILE, self.config.train.time_limit
        if self._heartbeat.is_terminating:
            return _TERMINATING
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

    def _evaluate_if_due(self, is_stopping: bool = False) -> bool:
        """Evaluate if this step needs it. Return False if the job is terminated first; the next one makes up for it."""
        evaluations, step = self.evaluations, self.state.step
        if not self._eval_dataset or not evaluations.is_due(is_stopping):
            return True
        try:
            evaluation = self.evaluate()
        except _Terminating:
            return False
        needs_checkpoint = evaluations.record(evaluation)
        self.metrics |= evaluation if step else {}
        if self._logger:
            self._logger.evaluation(step, evaluation, self._eval_dataset, evaluations.is_scheduled)
        if needs_checkpoint:
            self.save()
            evaluations.link_best()
        evaluations.announce(evaluation, self.is_finished)
        return True

    def _begin(self, activity: str, folder: Path) -> None:
        self._heartbeat.transferring(activity, folder, Path(HF_HUB_CACHE))
        log.info(f"{activity[0].upper()}{activity[1:]}")

    def _remove_swap_files(self, folder: Path | None, error_type: object, *_: object) -> None:
        if folder and not error_type:  # After an error the other ranks may never come here.
            collectives.all_gather_object(None, "closing the swap files")
            self._heartbeat.transferring("removing the swap files", folder)
            shutil.rmtree(folder, ignore_errors=True)


def _check_frozen_new_connector(config: Config) -> None:
    if "connector" not in config.train.lr.model_fields_set:
        raise VidllmError(
            "The connector is new and train.lr.connector is not set, so it would keep its random weights. "
            "Give it a rate, such as 1e-3, or null if that is meant."
        )
