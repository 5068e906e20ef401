"""Set a job up: check the run against its model, load that, and restore its optimizer."""

import gc
import logging
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack, closing
from functools import partial
from pathlib import Path

import psutil
import torch
from huggingface_hub.constants import HF_HUB_CACHE

from vidllm.artifacts.manifest import ModelSpec
from vidllm.config import Config
from vidllm.data.batching.prefix_sharing import PrefixSharing
from vidllm.data.dataset import GroupedDataset
from vidllm.data.processing.conversations import prompt_warnings, require_trainable
from vidllm.data.processing.processor import Processor
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero.optimizer_state import check_loadable
from vidllm.distributed.zero.setup import build_ops
from vidllm.errors import VidllmError, pluralize
from vidllm.families.base import Family
from vidllm.families.building import check_vocabulary
from vidllm.families.loading import family_of
from vidllm.objectives.base import Job, Objective
from vidllm.objectives.choice import build_objective
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.pipeline.workers import start_workers
from vidllm.scoring.sensitivity import clip_time_warnings
from vidllm.training.build import TrainingModel, describe_weights, load_sharded
from vidllm.training.checkpoint.resume import first_model
from vidllm.training.loop import TrainLoop
from vidllm.training.memory_plan import MemoryPlanner
from vidllm.training.metrics.logger import MetricsLogger, Trackers
from vidllm.training.run import Run, announce
from vidllm.training.step import TrainStep
from vidllm.training.strategy import Strategy
from vidllm.types import Sample

log = logging.getLogger(__name__)


def set_up(run: Run, device: torch.device, heartbeat: Heartbeat, cleanup: ExitStack) -> TrainLoop:
    """Collective. Return the loop that takes the run's remaining steps. `cleanup` gets what must be closed."""
    config = run.config
    family = family_of(run.spec)
    memory = _least_memory(device)
    strategy = _strategy(run, family, device, memory)
    resumed = None if run.is_finished else run.checkpoint
    if resumed:
        check_loadable(resumed, strategy.zero)
    objective = build_objective(config.train)
    heartbeat.transferring("reading the models' settings", Path(HF_HUB_CACHE))
    objective.meet(config, family.chat)
    processor = _checked_processor(run, family, strategy, objective)
    heartbeat.transferring("keeping a copy of the data's index", config.output_dir)
    collectives.run_on_rank0(partial(run.data.splits.keep_indexes, config.output_dir), "keeping the index")
    trackers = cleanup.enter_context(closing(Trackers()))
    collectives.run_on_rank0(partial(trackers.start, config, run.state.step), "starting the trackers")
    if config.zero.offload_optimizer != "none" or strategy.zero.swap_folder:
        announce(heartbeat, "preparing DeepSpeed's offload code, which takes minutes the first time", config.output_dir)
        build_ops(strategy.zero)
    cleanup.push(partial(_remove_swap_files, strategy.zero.swap_folder, heartbeat))
    workers = cleanup.enter_context(start_workers(config.video, config.data.workers, device))
    workers.warm_up(family.has_own_processor, len(run.data.groups))

    def load(family: Family, what: str) -> AbstractContextManager[TrainingModel]:
        announce(heartbeat, f"loading {what}", config.output_dir)
        return load_sharded(config, family, processor, strategy, device)

    def find_first_model() -> ModelSpec:
        heartbeat.transferring("finding the model of step 0", Path(HF_HUB_CACHE))
        return first_model(config, run.state, run.spec) if run.checkpoint else run.spec

    heartbeat.transferring("preparing the objective", Path(HF_HUB_CACHE))
    cleanup.callback(objective.close)
    objective.start(
        Job(
            config=config,
            groups=run.data.groups,
            sampler=run.sampler,
            eval_dataset=run.eval_dataset,
            step=run.state.step,
            is_finished=run.is_finished,
            checkpoint=run.checkpoint,
            device=device,
            memory=memory,
            start=[run.state.start, run.state.chat_template],
            processor=processor,
            workers=workers,
            heartbeat=heartbeat,
            find_first_model=find_first_model,
            load_to_train=lambda spec: load(family_of(spec), "the model of step 0"),
        )
    )
    if run.checkpoint:
        gc.collect()  # The objective may have loaded another model.
    loaded = cleanup.enter_context(load(family, "the models"))
    train_step = TrainStep(loaded=loaded, objective=objective, heartbeat=heartbeat, seed=config.seed, device=device)
    if resumed:
        announce(heartbeat, f"resuming from {resumed}", config.output_dir)
        loaded.engine.load(resumed, train_step.zero_gradient_step)
    is_first = collectives.rank() == 0
    logger = MetricsLogger(config, strategy.zero.deepspeed, run.state.step, trackers) if is_first else None
    loop = TrainLoop(run, train_step, workers, logger)
    log.info(_describe(run, strategy, device))
    log.info(describe_weights(loaded))
    gc.freeze()  # Else each full collection walks all that the libraries imported, while the GPU idles.
    cleanup.callback(gc.unfreeze)
    return loop


def _least_memory(device: torch.device) -> float:
    """Collective. Return the bytes that the rank with the least has on its device."""
    on_host = psutil.virtual_memory().total / collectives.world_size()
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else on_host
    return min(collectives.all_gather_object(memory, "the devices' memory"))


def _strategy(run: Run, family: Family, device: torch.device, memory: float) -> Strategy:
    """Collective. Return the strategy for these ranks."""
    ranks = collectives.world_size()
    on_gpu = device.type == "cuda"
    strategy = Strategy.choose(run.config, run.user_file, family, ranks, on_gpu)
    if not on_gpu and (ranks == 1 or not strategy.is_replicated):
        return strategy

    def choose() -> dict[str, object]:
        settled = MemoryPlanner(family, run.config, run.user_file).settled(run.config, ranks, memory)
        return {"zero": settled.zero, "train": settled.train, "video": settled.video}

    # Machines may differ in their kernels, but each rank must divide a step's samples as the others do.
    config = run.config.model_copy(update=collectives.run_on_rank0(choose, "choosing the sharding and micro-batches"))
    return Strategy.choose(config, run.user_file, family, ranks, on_gpu)


def _checked_processor(run: Run, family: Family, strategy: Strategy, objective: Objective) -> Processor:
    """Return the run's processor, once its data and its model are seen to go together."""
    config = run.config
    is_new = run.spec.connector_weights is None or (run.spec.audio_tower and run.spec.sound_connector is None)
    is_frozen_new = is_new and strategy.trainable.connector == "frozen"
    if is_frozen_new and "connector" not in config.train.lr.model_fields_set:
        whose = "The" if run.spec.connector_weights is None else "The sound's"
        raise VidllmError(
            f"{whose} connector is new and train.lr.connector is not set, so it would keep its random weights. "
            "Give it a rate, such as 1e-3, or null if that is meant."
        )
    processor = family.processor(config.video, config.data.max_sample_tokens)
    for line in processor.describe(config.data):
        log.info(line)
    for warning in clip_time_warnings(config, run.data.groups.dataset):
        log.warning(warning)
    form = objective.preparer(GroupPreparer(processor, strategy.sharing, None), "train").form
    probes = (sample if sample.error else form(sample) for sample in run.data.groups.dataset.spread())
    _check_prompts(family, processor, probes, resuming=run.checkpoint is not None)
    _describe_sharing(config, run.data.groups, strategy.sharing)
    return processor


def _describe(run: Run, strategy: Strategy, device: torch.device) -> str:
    train = run.config.train
    ranks = pluralize(collectives.world_size(), "GPU rank" if device.type == "cuda" else "CPU rank")
    split = f", each sample split over {train.sequence_parallel} ranks" if train.sequence_parallel > 1 else ""
    sharding = "no sharding" if strategy.is_replicated else f"ZeRO-{strategy.zero.stage}"
    return (
        f"Training the {' and '.join(train.lr.model_dump(exclude_none=True))} for {pluralize(run.state.steps, 'step')} "
        f"on {pluralize(len(run.data.groups), 'sample')}: {ranks}, "
        f"{sharding}, {train.precision}{split}"
    )


def _remove_swap_files(folder: Path | None, heartbeat: Heartbeat, error_type: object, *_: object) -> None:
    if folder and not error_type:  # After an error the other ranks may never come here.
        collectives.all_gather_object(None, "closing the swap files")
        heartbeat.transferring("removing the swap files", folder)
        shutil.rmtree(folder, ignore_errors=True)


def _describe_sharing(config: Config, groups: GroupedDataset, sharing: PrefixSharing) -> None:
    """Say what the questions on one video, or the answers to one prompt, share in this run."""
    limit = config.data.questions_per_video
    if limit > 1 and len(groups) == len(groups.dataset):
        log.warning(
            f"data.questions_per_video is {limit}, but no two records of a source have the same media and bounds, so "
            "nothing is shared. In shards, each sample has its own copy of its video."
        )
    elif limit > 1:
        log.info(f"{pluralize(len(groups.dataset), 'record')} make {pluralize(len(groups), 'sample')} by their media.")
    if limit > 1 and sharing.why_never:
        log.warning(
            f"The questions on a video share its decoding and the tower, but not the LLM's pass: {sharing.why_never}."
        )
    elif config.train.objective.answers_each > 1 and sharing.obstacle:
        log.warning(
            f"The answers to a prompt share the decoding and the tower, but not the LLM's pass: {sharing.obstacle}."
        )


def _check_prompts(family: Family, processor: Processor, probes: Iterable[Sample], resuming: bool) -> None:
    """Refuse a tokenizer that the LLM cannot embed, and data that the model's prompt cannot express."""
    try:
        check_vocabulary(family)
    except VidllmError as error:
        if not resuming:
            raise
        log.warning(f"{error} This run goes on, and drops the samples that have such a token.")
    if not resuming:
        require_trainable(processor, probes)
    for warning in prompt_warnings(family.chat):
        log.warning(warning)
