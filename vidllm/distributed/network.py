"""Tell gloo which network interface to use. By itself it takes the host name's address, which is often loopback."""

import ipaddress
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch.distributed as dist

from vidllm.errors import VidllmError

INTERFACE = "GLOO_SOCKET_IFNAME"


@contextmanager
def connecting() -> Iterator[None]:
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
    env, store = os.environ, None
    master = str(socket.getaddrinfo(env["MASTER_ADDR"], None, type=socket.SOCK_DGRAM)[0][4][0])
    if env.get("LOCAL_WORLD_SIZE", env.get("LOCAL_SIZE")) != env["WORLD_SIZE"]:
        # On the first machine its own name may mean loopback, so it takes the address that the others know it by.
        store, rank, ranks = next(dist.rendezvous("env://"))
        store.set(f"vidllm/master/{rank}", master)
        known = (store.get(f"vidllm/master/{other}").decode() for other in range(ranks))
        master = (
            next((address for address in known if not _is_loopback(address)), master)
            if _is_loopback(master)
            else master
        )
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
            own = probe.getsockname()[0]
    except OSError:
        return None
    found = (name for name, links in psutil.net_if_addrs().items() if any(link.address == own for link in links))
    return next(found, None)
