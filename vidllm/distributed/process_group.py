"""Use the caller's process group, or make one: from a launcher's variables, or for this process alone."""

import atexit
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import START_TIMEOUT
from vidllm.distributed.launchers import (
    complete_rank_variables,
    launched_world_size,
    launcher_variables,
    require_visible_gpus,
    use_local_kernel_cache,
)
from vidllm.errors import VidllmError

INTERFACE = "GLOO_SOCKET_IFNAME"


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
    device = _select_device(gpu)
    backend = "nccl" if gpu else "gloo"
    if is_launched:
        with _connecting():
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
    index = _local_rank(gpu)
    present = torch.cuda.device_count()
    if index >= present:
        raise VidllmError(f"More ranks were launched on this machine than its {present} GPUs. Launch fewer.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


@contextmanager
def _connecting() -> Iterator[None]:
    """Collective. Make the first process groups inside this, on the interface that leads to the other machines."""
    try:
        store = _choose_interface() if int(os.environ["WORLD_SIZE"]) > 1 else None
        yield
        del store  # On rank 0 it is the server, which the process group has shared.
    except (RuntimeError, OSError) as error:
        raise VidllmError(
            f"The ranks cannot connect ({str(error).strip().splitlines()[0][:300]}). MASTER_ADDR is "
            f"{os.environ.get('MASTER_ADDR')}, and {INTERFACE} is {os.environ.get(INTERFACE, 'not set')} on "
            f"{socket.gethostname()}. Set {INTERFACE} to the interface that joins the machines, such as eth0 or ib0."
        ) from None


def _choose_interface() -> Any:
    """Collective. Return the store through which the ranks spoke, if they did."""
    env = os.environ
    store = None
    master = str(socket.getaddrinfo(env["MASTER_ADDR"], None, type=socket.SOCK_DGRAM)[0][4][0])
    if env.get("LOCAL_WORLD_SIZE", env.get("LOCAL_SIZE")) != env["WORLD_SIZE"]:
        # On the first machine its own name may mean loopback, so it takes the address that the others know it by.
        store, rank, ranks = next(dist.rendezvous("env://"))
        store.set(f"vidllm/master/{rank}", master)
        known = (store.get(f"vidllm/master/{other}").decode() for other in range(ranks))
        if _is_loopback(master):
            master = next((address for address in known if not _is_loopback(address)), master)
    if INTERFACE not in env and (interface := _interface_towards(master)):
        env[INTERFACE] = interface
    return store


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_towards(address: str) -> str | None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((address, 1))  # This only looks up the route.
            local = probe.getsockname()[0]
    except OSError:
        return None
    found = (name for name, links in psutil.net_if_addrs().items() if any(link.address == local for link in links))
    return next(found, None)
