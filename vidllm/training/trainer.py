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
from vidllm.data.batching.sampler import Schedule
from vidllm.data.batching.workers import Workers
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Status
from vidllm.distributed.zero import optimizer_state, setup
from vidllm.distributed.zero.config import resolve, stepped_weights, swap_folder
from vidllm.distributed.zero.engine import Engine
from vidllm.errors import VidllmError, a_few, counted
from vidllm.evaluation.evaluator import Evaluator
from vidllm.families.composed import Assembly
from vidllm.runtime.console import Console
from vidllm.runtime.watchdog import Watchdog
from vidllm.training.build import build_encoder, build_model
from vidllm.training.checkpoint import save
from vidllm.training.checkpoint.resume import starting_point
from vidllm.training.inputs import check_prompts, index_data
from vidllm.training.loader import Feed
from vidllm.training.lookahead import Lookahead, room_ahead
from vidllm.training.loop import Loop, evaluation_owed
from vidllm.training.memory_plan import savings
from vidllm.training.metrics.flops import Flops
from vidllm.training.metrics.logger import Records
from vidllm.training.metrics.step_metrics import Meter
from vidllm.training.metrics.trackers import Trackers
from vidllm.training.optim import adam_settings, parameter_groups, tower_replica
from vidllm.training.step import Updater

log = logging.getLogger(__name__)

_SHARING_SECONDS = 10  # Network file systems show a new file late.


def main(config: Config, status: Status, watchdog: Watchdog, console: Console) -> None:
    zero, settings = resolve(config)
    setup.check_tools(zero)
    status.doing("connecting to the other ranks")
    setup.join()
    watchdog.joined(_meet(status), collectives.calls_made)
    train(config.model_copy(update={"zero": zero}), settings, status, console)
    collectives.exchange(None, "parting")
    if "nvme" in (zero.offload_optimizer, zero.offload_params):
        status.transferring("removing the swap files", swap_folder(zero, config.output_dir))
        shutil.rmtree(swap_folder(zero, config.output_dir), ignore_errors=True)
    watchdog.stop()
    dist.destroy_process_group()


def train(config: Config, settings: dict[str, Any], status: Status, console: Console) -> None:
    """Collective. Run or continue the training, in a process group that exists already."""

    def begin(activity: str) -> None:
        status.transferring(activity, config.output_dir, Path(HF_HUB_CACHE))
        log.info(f"{activity[0].upper()}{activity[1:]}")

    status.transferring("looking for a checkpoint")
    found = save.newest_intact(config.output_dir)
    begin("indexing the data")
    index, eval_index = index_data(config, found[2] if found else None)
    train = config.train
    schedule = Schedule(index.parts, train.batch_size, config.seed, config.data.shuffle, train.steps, train.epochs)

    status.transferring("finding the models", Path(HF_HUB_CACHE))
    config, blueprint, progress, saved = starting_point(config, found, schedule.steps, index.fingerprint)
    if saved and progress.step >= progress.steps and not evaluation_owed(config, progress):
        log.info(f"Nothing to do: {saved} ends the run.")
        return
    if saved:
        optimizer_state.check_loadable(saved, settings)
    if blueprint.connector_weights is None and train.lr.connector is None:
        log.warning("The connector is new and train.lr.connector is not set, so it keeps its random weights.")
    if blueprint.lora:  # The overlapped optimizer repays its threads only for a whole LLM.
        settings["zero_optimization"].pop("reflow", None)
    assembly = Assembly(blueprint)
    maker = assembly.example_maker(config.video, config.data.max_sample_tokens)
    check_prompts(assembly, index, resuming=saved is not None)

    with _explaining_memory(config, status), ExitStack() as cleanup:
        trackers = cleanup.enter_context(closing(Trackers()))
        collectives.on_first(partial(trackers.start, config, progress.step), "starting the trackers")
        if config.zero.offload_optimizer != "none" or config.zero.offload_params == "nvme":
            begin("preparing DeepSpeed's offload code, which takes minutes the first time")
            setup.build_ops(config.zero, settings)
        begin("loading the models")
        setup.limit_memory(train.gpu_memory)
        device = setup.device()
        encoder = build_encoder(assembly, config, device)
        tower = tower_replica(encoder, train)
        model = build_model(assembly, config, settings, device)
        groups = parameter_groups(model, train, lora=blueprint.lora is not None)
        parts = {"connector": model.connector, "llm": model.llm}
        engine = Engine(model, parts, model.leaves(), groups, adam_settings(train), settings, tower)
        cleanup.callback(engine.close)
        cleanup.callback(console.end_progress)
        room, stepped = room_ahead(train) * (device.type == "cuda"), stepped_weights(settings["zero_optimization"])
        lookahead = cleanup.enter_context(closing(Lookahead(encoder, room, stepped)))
        update = Updater(config, encoder, lookahead, model, engine, status)
        if saved:
            begin(f"resuming from {saved}")
            engine.load(saved, update.idle)

        log.info(
            f"Training the {' and '.join(train.lr.model_dump(exclude_none=True))} for "
            f"{counted(schedule.steps, 'update')} on {counted(len(index), 'sample')}: "
            f"{counted(collectives.ranks(), device.type.replace('cuda', 'gpu').upper() + ' rank')}, "
            f"ZeRO-{config.zero.stage}, {train.precision}"
        )
        flops = Flops.of(encoder.tower, model, train.lr.llm is not None and not blueprint.lora, tower is not None)
        workers = cleanup.enter_context(Workers(config.data.workers, config.video.decoder, config.video.timeout))
        evaluator = None
        if eval_index:
            evaluator = Evaluator(config, eval_index, maker, encoder, model, assembly.stop_ids, config.zero.stage == 3)
        records = Records(config, settings, progress.step, trackers) if collectives.rank() == 0 else None
        gc.freeze()  # Else each full collection walks all that the libraries imported, while the GPU idles.
        cleanup.callback(gc.unfreeze)
        Loop(
            config=config,
            progress=progress,
            feed=Feed(index, schedule, maker, workers, flops, model.max_tokens, status),
            update=update,
            evaluator=evaluator,
            save=partial(save.save, config, progress, assembly, encoder.tower, model, engine),
            meter=Meter(flops, device),
            records=records,
            status=status,
            console=console,
        ).run()


def _meet(status: Status) -> str:
    """Collective. Check that every rank sees the run's folder, and whose locks. Return a name for this job."""
    status.publish(flush=True)
    notes = collectives.exchange((status.note.host, status.note.pid, uuid.uuid4().hex[:8]), "meeting")
    deadline = time.monotonic() + _SHARING_SECONDS
    while not (shared := (status.read(0).host, status.read(0).pid) == notes[0][:2]) and time.monotonic() < deadline:
        time.sleep(0.2)
    # Every rank is alive now, so a lock that does not show as held will never tell of a death.
    following = (collectives.rank() + 1) % len(notes)
    nearby = [rank for rank, (host, *_) in enumerate(notes) if host == status.note.host or rank == following]
    held = {rank for rank in nearby if status.is_locked(rank)}
    seen = collectives.exchange((shared, following in held), "sharing a folder")
    if apart := [rank for rank, (sees, _) in enumerate(seen) if not sees]:
        raise VidllmError(
            f"Rank {a_few(apart)} does not see what rank 0 writes to output_dir. "
            "Put it on a file system that all machines share."
        )
    status.lock_shows_life = range(len(notes)) if all(sees_lock for _, sees_lock in seen) else held
    return notes[0][2]


@contextmanager
def _explaining_memory(config: Config, status: Status) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        log.debug(error)
        ways = "".join(f"\n  {key}={value}" for key, value in savings(config).items())
        raise VidllmError(
            f"Out of GPU memory on {status.note}.\nTo make room, cheapest first:{ways}\n"
            "  a lower video.max_frames or data.max_sample_tokens, which changes the run\n"
            "`vidllm plan` works out which of them is enough."
        ) from None
