"""Use the caller's process group, or make one: from a launcher's variables, or for this process alone."""

import atexit
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from vidllm.distributed import collectives, network
from vidllm.distributed.heartbeat import START_TIMEOUT
from vidllm.distributed.launchers import (
    complete_rank_variables,
    launched_world_size,
    launcher_variables,
    require_visible_gpus,
    use_local_kernel_cache,
)
from vidllm.errors import VidllmError


def unsupervised_timeout(seconds: float) -> timedelta:
    """Return the timeout of collectives where no watchdog runs. It must also cover downloading and compiling."""
    return timedelta(seconds=max(seconds, START_TIMEOUT))


@contextmanager
def process_group(gpu: bool, timeout: timedelta, shared_folder: Path) -> Iterator[torch.device]:
    """Collective. Have a default process group inside the block, and yield this rank's device.

    A group that exists already is used and left as it is. A group of one is destroyed when the block ends. A launcher's
    group stays until the process ends, since torch cannot reliably connect the same ranks twice.
    """
    is_alone = not dist.is_initialized() and launched_world_size() == 1
    is_launched = not dist.is_initialized() and not is_alone
    if is_launched:
        complete_rank_variables(shared_folder)
    device, backend = _select_device(gpu), "nccl" if gpu else "gloo"
    if is_launched:
        with network.connecting():
            dist.init_process_group(backend, timeout=timeout)
            collectives.open_control_group(timeout)
    elif is_alone:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    elif backend not in dist.get_backend_config():
        raise VidllmError(
            f"The process group has the backend {dist.get_backend()}, but training on {device.type} needs {backend}. "
            f"Make it with that backend, or let vidllm make it."
        )
    collectives.open_control_group(timeout)
    # DeepSpeed reads these, and a caller's own group may have been made without them.
    ranks = {"RANK": collectives.rank(), "WORLD_SIZE": collectives.world_size(), "LOCAL_RANK": _local_rank(gpu)}
    try:
        with environment(launcher_variables() | {name: str(value) for name, value in ranks.items()}):
            yield device
    finally:
        if is_alone:
            dist.destroy_process_group()
    if is_launched:  # Not after an error: destroying a group waits for its collectives, which may never end.
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _local_rank(gpu: bool) -> int:
    given = {**os.environ, **launcher_variables()}.get("LOCAL_RANK")
    return int(given) if given else torch.cuda.current_device() if gpu else 0


def _select_device(gpu: bool) -> torch.device:
    if not gpu:
        return torch.device("cpu")
    use_local_kernel_cache()
    require_visible_gpus(torch.cuda.device_count())
    if (index := _local_rank(gpu)) >= (present := torch.cuda.device_count()):
        raise VidllmError(f"More ranks were launched on this machine than its {present} GPUs. Launch fewer.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
