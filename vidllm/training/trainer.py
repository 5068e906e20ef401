"""Wire a run together."""

import gc
import logging
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from huggingface_hub.constants import HF_HUB_CACHE

from vidllm.config import Config
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.batching.workers import WorkerPool
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.distributed.zero import optimizer_state, setup
from vidllm.distributed.zero.config import resolve, stepped_weights, swap_folder
from vidllm.distributed.zero.engine import Engine
from vidllm.errors import VidllmError, format_list, pluralize
from vidllm.evaluation.evaluator import Evaluator
from vidllm.families.composed import Assembly
from vidllm.runtime.console import Console
from vidllm.runtime.watchdog import Watchdog
from vidllm.training.build import build_encoder, build_model
from vidllm.training.checkpoint import save
from vidllm.training.checkpoint.resume import starting_point
from vidllm.training.inputs import check_prompts, index_data
from vidllm.training.loader import DistributedLoader
from vidllm.training.lookahead import Lookahead, room_ahead
from vidllm.training.loop import Loop, evaluation_owed
from vidllm.training.memory_plan import savings
from vidllm.training.metrics.flops import Flops
from vidllm.training.metrics.logger import MetricsLogger
from vidllm.training.metrics.step_metrics import StepMetrics
from vidllm.training.metrics.trackers import Trackers
from vidllm.training.optim import adam_settings, parameter_groups, tower_optimizer
from vidllm.training.step import Updater

log = logging.getLogger(__name__)

_SHARING_SECONDS = 10  # Network file systems show a new file late.


def main(config: Config, heartbeat: Heartbeat, watchdog: Watchdog, console: Console) -> None:
    zero, settings = resolve(config)
    setup.check_tools(zero)
    heartbeat.set_activity("connecting to the other ranks")
    setup.join()
    watchdog.joined(_meet(heartbeat), collectives.calls_made)
    train(config.model_copy(update={"zero": zero}), settings, heartbeat, console)
    collectives.all_gather_object(None, "parting")
    if "nvme" in (zero.offload_optimizer, zero.offload_params):
        heartbeat.transferring("removing the swap files", swap_folder(zero, config.output_dir))
        shutil.rmtree(swap_folder(zero, config.output_dir), ignore_errors=True)
    watchdog.stop()
    dist.destroy_process_group()


def train(config: Config, settings: dict[str, Any], heartbeat: Heartbeat, console: Console) -> None:
    """Collective. Run or continue the training, in a process group that exists already."""

    def begin(activity: str) -> None:
        heartbeat.transferring(activity, config.output_dir, Path(HF_HUB_CACHE))
        log.info(f"{activity[0].upper()}{activity[1:]}")

    heartbeat.transferring("looking for a checkpoint")
    found = save.newest_intact(config.output_dir)
    begin("indexing the data")
    index, eval_index = index_data(config, found[2] if found else None)
    train = config.train
    schedule = GlobalBatchSampler(
        index.parts, train.batch_size, config.seed, config.data.shuffle, train.steps, train.epochs
    )

    heartbeat.transferring("finding the models", Path(HF_HUB_CACHE))
    config, spec, progress, saved = starting_point(config, found, schedule.steps, index.fingerprint)
    if saved and progress.step >= progress.steps and not evaluation_owed(config, progress):
        log.info(f"Nothing to do: {saved} ends the run.")
        return
    if saved:
        optimizer_state.check_loadable(saved, settings)
    if spec.connector_weights is None and train.lr.connector is None:
        log.warning("The connector is new and train.lr.connector is not set, so it keeps its random weights.")
    if spec.lora:  # The overlapped optimizer repays its threads only for a whole LLM.
        settings["zero_optimization"].pop("reflow", None)
    assembly = Assembly(spec)
    processor = assembly.processor(config.video, config.data.max_sample_tokens)
    check_prompts(assembly, index, resuming=saved is not None)

    with _explaining_memory(config, heartbeat), ExitStack() as cleanup:
        trackers = cleanup.enter_context(closing(Trackers()))
        collectives.run_on_rank0(partial(trackers.start, config, progress.step), "starting the trackers")
        if config.zero.offload_optimizer != "none" or config.zero.offload_params == "nvme":
            begin("preparing DeepSpeed's offload code, which takes minutes the first time")
            setup.build_ops(config.zero, settings)
        begin("loading the models")
        setup.limit_memory(train.gpu_memory)
        device = setup.device()
        encoder = build_encoder(assembly, config, device)
        tower = tower_optimizer(encoder, train)
        model = build_model(assembly, config, settings, device)
        groups = parameter_groups(model, train, lora=spec.lora is not None)
        parts = {"connector": model.connector, "llm": model.llm}
        engine = Engine(model, parts, model.leaves(), groups, adam_settings(train), settings, tower)
        cleanup.callback(engine.close)
        cleanup.callback(console.end_progress)
        room, stepped = room_ahead(train) * (device.type == "cuda"), stepped_weights(settings["zero_optimization"])
        lookahead = cleanup.enter_context(closing(Lookahead(encoder, room, stepped)))
        update = Updater(config, encoder, lookahead, model, engine, heartbeat)
        if saved:
            begin(f"resuming from {saved}")
            engine.load(saved, update.idle)

        log.info(
            f"Training the {' and '.join(train.lr.model_dump(exclude_none=True))} for "
            f"{pluralize(schedule.steps, 'update')} on {pluralize(len(index), 'sample')}: "
            f"{pluralize(collectives.world_size(), device.type.replace('cuda', 'gpu').upper() + ' rank')}, "
            f"ZeRO-{config.zero.stage}, {train.precision}"
        )
        flops = Flops.of(encoder.tower, model, train.lr.llm is not None and not spec.lora, tower is not None)
        workers = cleanup.enter_context(WorkerPool(config.data.workers, config.video.decoder, config.video.timeout))
        evaluator = None
        if eval_index:
            evaluator = Evaluator(
                config, eval_index, processor, encoder, model, assembly.stop_ids, config.zero.stage == 3
            )
        records = MetricsLogger(config, settings, progress.step, trackers) if collectives.rank() == 0 else None
        gc.freeze()  # Else each full collection walks all that the libraries imported, while the GPU idles.
        cleanup.callback(gc.unfreeze)
        Loop(
            config=config,
            progress=progress,
            feed=DistributedLoader(index, schedule, processor, workers, flops, model.max_tokens, heartbeat),
            update=update,
            evaluator=evaluator,
            save=partial(save.save, config, progress, assembly, encoder.tower, model, engine),
            meter=StepMetrics(flops, device),
            records=records,
            heartbeat=heartbeat,
            console=console,
        ).run()


def _meet(heartbeat: Heartbeat) -> str:
    """Collective. Check that every rank sees the run's folder, and whose locks. Return a name for this job."""
    heartbeat.publish(flush=True)
    statuses = collectives.all_gather_object(
        (heartbeat.status.host, heartbeat.status.pid, uuid.uuid4().hex[:8]), "meeting"
    )
    deadline = time.monotonic() + _SHARING_SECONDS
    while (
        not (shared := (heartbeat.read(0).host, heartbeat.read(0).pid) == statuses[0][:2])
        and time.monotonic() < deadline
    ):
        time.sleep(0.2)
    # Every rank is alive now, so a lock that does not show as held will never tell of a death.
    following = (collectives.rank() + 1) % len(statuses)
    nearby = [rank for rank, (host, *_) in enumerate(statuses) if host == heartbeat.status.host or rank == following]
    held = {rank for rank in nearby if heartbeat.is_locked(rank)}
    seen = collectives.all_gather_object((shared, following in held), "sharing a folder")
    if apart := [rank for rank, (sees, _) in enumerate(seen) if not sees]:
        raise VidllmError(
            f"Rank {format_list(apart)} does not see what rank 0 writes to output_dir. "
            "Put it on a file system that all machines share."
        )
    heartbeat.lock_shows_life = range(len(statuses)) if all(sees_lock for _, sees_lock in seen) else held
    return statuses[0][2]


@contextmanager
def _explaining_memory(config: Config, heartbeat: Heartbeat) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        log.debug(error)
        ways = "".join(f"\n  {key}={value}" for key, value in savings(config).items())
        raise VidllmError(
            f"Out of GPU memory on {heartbeat.status}.\nTo make room, cheapest first:{ways}\n"
            "  a lower video.max_frames or data.max_sample_tokens, which changes the run\n"
            "`vidllm plan` works out which of them is enough."
        ) from None
