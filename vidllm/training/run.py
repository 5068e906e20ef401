"""Wire a run together."""

import gc
import logging
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from vidllm.assembly import Assembly
from vidllm.config import Config
from vidllm.data.index import Index
from vidllm.data.loader import Workers
from vidllm.data.schedule import Schedule
from vidllm.errors import VidllmError, a_few, counted
from vidllm.training import checkpoint
from vidllm.training.build import build_encoder, build_model
from vidllm.training.console import Console
from vidllm.training.evaluate import Evaluator
from vidllm.training.feed import Feed
from vidllm.training.flops import Flops
from vidllm.training.lookahead import Lookahead, room_ahead
from vidllm.training.loop import Loop, evaluation_owed
from vidllm.training.metrics import Meter
from vidllm.training.optim import adam_settings, parameter_groups, tower_replica
from vidllm.training.plan import savings
from vidllm.training.records import Records
from vidllm.training.resume import starting_point
from vidllm.training.status import Status
from vidllm.training.update import Updater
from vidllm.training.watchdog import Watchdog
from vidllm.zero import lockstep, start, state
from vidllm.zero.engine import Engine
from vidllm.zero.settings import resolve, stepped_weights, swap_folder

log = logging.getLogger(__name__)

_SHARING_SECONDS = 10  # Network file systems show a new file late.


def main(config: Config, status: Status, watchdog: Watchdog, console: Console) -> None:
    zero, settings = resolve(config)
    start.check_tools(zero)
    status.doing("connecting to the other ranks")
    start.join()
    _require_shared(status)
    watchdog.joined(lockstep.calls_made)
    train(config.model_copy(update={"zero": zero}), settings, status, console)
    lockstep.exchange(None, "parting")
    if "nvme" in (zero.offload_optimizer, zero.offload_params):
        shutil.rmtree(swap_folder(zero, config.output_dir), ignore_errors=True)
    watchdog.stop()
    dist.destroy_process_group()


def train(config: Config, settings: dict[str, Any], status: Status, console: Console) -> None:
    """Collective. Run or continue the training, in a process group that exists already."""

    def begin(activity: str) -> None:
        status.doing(activity)
        log.info(f"{activity[0].upper()}{activity[1:]}")

    begin("indexing the data")
    index, eval_index = _indexes(config)
    train = config.train
    schedule = Schedule(index.parts, train.batch_size, config.seed, config.data.shuffle, train.steps, train.epochs)

    status.doing("looking for a checkpoint")
    config, blueprint, progress, saved = starting_point(config, schedule.steps, index.fingerprint)
    if saved and progress.step >= progress.steps and not evaluation_owed(config, progress):
        log.info(f"Nothing to do: {saved} ends the run.")
        return
    if saved:
        state.check_loadable(saved, settings)
    if blueprint.connector_weights is None and train.lr.connector is None:
        log.warning("The connector is new and train.lr.connector is not set, so it keeps its random weights.")
    if blueprint.lora:  # The overlapped optimizer repays its threads only for a whole LLM.
        settings["zero_optimization"].pop("reflow", None)
    assembly = Assembly(blueprint)
    maker = assembly.example_maker(config.video, config.data.max_sample_tokens)

    if config.zero.offload_optimizer != "none" or config.zero.offload_params == "nvme":
        begin("preparing DeepSpeed's offload code, which takes minutes the first time")
        start.build_ops(config.zero, settings)
    with _explaining_memory(config, status), ExitStack() as cleanup:
        begin("loading the models")
        start.limit_memory(train.gpu_memory)
        device = start.device()
        encoder = build_encoder(assembly, config, device)
        tower = tower_replica(encoder, train)
        model = build_model(assembly, config, settings, device)
        groups = parameter_groups(model, train, lora=blueprint.lora is not None)
        engine = Engine(model, model.leaves(), groups, adam_settings(train), settings, tower)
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
            f"{counted(lockstep.ranks(), device.type.replace('cuda', 'gpu').upper() + ' rank')}, "
            f"ZeRO-{config.zero.stage}, {train.precision}"
        )
        flops = Flops.of(encoder.tower, model, train.lr.llm is not None and not blueprint.lora, tower is not None)
        workers = cleanup.enter_context(Workers(config.data.workers, config.video.decoder, config.video.timeout))
        evaluator = None
        if eval_index:
            evaluator = Evaluator(config, eval_index, maker, encoder, model, assembly.stop_ids, config.zero.stage == 3)
        records = None
        if lockstep.rank() == 0:
            records = cleanup.enter_context(closing(Records(config, settings, progress.step)))
        gc.freeze()  # Else each full collection walks all that the libraries imported, while the GPU idles.
        cleanup.callback(gc.unfreeze)
        Loop(
            config=config,
            progress=progress,
            feed=Feed(index, schedule, maker, workers, flops, model.max_tokens, status),
            update=update,
            evaluator=evaluator,
            save=partial(checkpoint.save, config, progress, assembly, encoder.tower, model, engine),
            meter=Meter(flops, device),
            records=records,
            status=status,
            console=console,
        ).run()


def _require_shared(status: Status) -> None:
    """Collective. Checkpoints and the watchdog need one folder that every rank sees."""
    status.publish(flush=True)
    pids = lockstep.exchange((status.note.host, status.note.pid), "meeting")
    deadline = time.monotonic() + _SHARING_SECONDS
    while not (shared := (status.read(0).host, status.read(0).pid) == pids[0]) and time.monotonic() < deadline:
        time.sleep(0.2)
    if apart := [rank for rank, sees in enumerate(lockstep.exchange(shared, "sharing a folder")) if not sees]:
        raise VidllmError(
            f"Rank {a_few(apart)} does not see what rank 0 writes to output_dir. "
            "Put it on a file system that all machines share."
        )


def _indexes(config: Config) -> tuple[Index, Index | None]:
    """Collective."""
    index = Index(config.data.train, config.seed, "data.train")
    eval_index = Index(config.data.eval, config.seed, "data.eval") if config.data.eval else None
    if len(set(lockstep.exchange((index.fingerprint, eval_index and eval_index.fingerprint), "the data"))) > 1:
        raise VidllmError("The ranks read different samples from the same paths. Give every machine the same files.")
    return index, eval_index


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
