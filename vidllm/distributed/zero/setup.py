"""Get DeepSpeed ready before any model loads: its process groups, and its native code."""

import logging
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path

import deepspeed
import torch
from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder
from deepspeed.ops.op_builder.cpu.reflow_cpu_adam import ReflowCPUAdamBuilder

from vidllm.artifacts.atomic import locked
from vidllm.compat.torch import default_group_timeout, folder_with_plain_lock
from vidllm.config import Config
from vidllm.distributed.process_group import environment, process_group
from vidllm.distributed.zero import compat
from vidllm.distributed.zero.config import ZeroSettings, on_gpu
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)
_LONGEST_BUILD_SECONDS = 900


def check_machine(config: Config) -> None:
    """Raise a `VidllmError` if this machine lacks what the run needs. DeepSpeed would fail later, and less clearly."""
    zero = config.zero
    if config.train.precision == "fp16" and not on_gpu():
        raise VidllmError("train.precision: fp16 needs a GPU, and there is none here. Use bf16 or fp32.")
    compiler = os.environ.get("CXX", "c++")
    nvme = "nvme" in (zero.offload_optimizer, zero.offload_params)
    if not nvme and zero.offload_optimizer == "none":
        return
    if not shutil.which(compiler):
        raise VidllmError(f"Offloading needs a C++ compiler, and {compiler} is not on PATH. Run `apt-get install g++`.")
    if not shutil.which("ninja"):
        raise VidllmError("Offloading needs ninja, which is not on PATH. Run `pip install ninja`.")
    if nvme:
        flags = f"{os.environ.get('CFLAGS', '')} {os.environ.get('LDFLAGS', '')}".split()
        command = [compiler, "-x", "c++", "-", "-o", os.devnull, *flags, "-laio"]
        if subprocess.run(command, input=b"#include <libaio.h>\nint main() {}", capture_output=True).returncode:
            raise VidllmError("NVMe offload needs libaio and its headers. Run `apt-get install libaio-dev`.")


@contextmanager
def deepspeed_session(timeout: timedelta, shared_folder: Path) -> Iterator[torch.device]:
    """Collective. Have a process group and DeepSpeed ready inside the block, and yield this rank's device.

    All that this changes in the process is undone afterwards, but for a process group that a launcher's ranks share.
    """
    # DeepSpeed builds with ninja, which pip put beside this Python even if its environment was never activated.
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    with ExitStack() as stack:
        compat.forget_destroyed_groups()
        stack.callback(compat.forget_destroyed_groups)
        device = stack.enter_context(process_group(on_gpu(), timeout, shared_folder))
        stack.enter_context(environment({"PATH": path}))
        stack.enter_context(compat.configured_for_training())
        stack.enter_context(default_group_timeout(timeout))  # DeepSpeed reduces gradients in groups of its own.
        deepspeed.init_distributed(auto_mpi_discovery=False, timeout=timeout)
        yield device


@contextmanager
def memory_limit(device: torch.device, gib: float | None) -> Iterator[None]:
    """Let tensors take at most so many GiB of a GPU inside the block."""
    if device.type != "cuda" or not gib:
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(gib * 2**30 / total, 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before)


def build_ops(settings: ZeroSettings) -> None:
    """Compile what offloading needs. It takes minutes the first time, and is cached."""
    adam = ReflowCPUAdamBuilder if settings.overlaps_optimizer else CPUAdamBuilder
    builders = [adam] if settings.options.offload_optimizer != "none" else []
    if settings.swap_folder:
        builders.append(AsyncIOBuilder)
    for builder in builders:
        try:
            folder = folder_with_plain_lock(builder.NAME)
            with building_in(folder) if folder else nullcontext():
                builder().load()
        except (RuntimeError, ImportError, OSError) as error:
            cause = next((line for line in str(error).splitlines() if "error:" in line), str(error)[:300])
            raise VidllmError(
                f"DeepSpeed could not build its {builder.NAME} extension: {cause}\n"
                "It needs g++, OpenMP and Python's headers: `apt-get install build-essential python3-dev`."
            ) from None


@contextmanager
def building_in(folder: Path) -> Iterator[None]:
    """Let one of this machine's ranks at a time build in an extension's folder, with no stale lock in its way.

    torch 2.11 locks with a plain file, and would wait for ever for one that a killed build has left.
    """
    folder.mkdir(parents=True, exist_ok=True)
    lock = folder / "lock"
    builder = folder / f"vidllm-building-on-{socket.gethostname()}"
    with locked(folder / "vidllm.lock") as has_lock:
        was_killed = has_lock and builder.exists()  # No rank of this machine is building, yet one began to.
        with suppress(FileNotFoundError):
            # Otherwise the lock may be another machine's or another program's.
            while not was_killed and time.time() - lock.stat().st_mtime < _LONGEST_BUILD_SECONDS:
                time.sleep(1)
            lock.unlink()
            log.info(f"Removed {lock}, which an interrupted build left.")
        builder.touch()
        try:
            yield
        finally:
            builder.unlink(missing_ok=True)
