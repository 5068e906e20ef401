"""Join the process group, and build DeepSpeed's native code before any model loads."""

import os
import shutil
import subprocess
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder import AsyncIOBuilder, CPUAdamBuilder
from deepspeed.ops.op_builder.cpu.reflow_cpu_adam import ReflowCPUAdamBuilder
from deepspeed.utils import nvtx
from torch.distributed import distributed_c10d
from torch.utils import cpp_extension

from vidllm.config import ZeroConfig
from vidllm.distributed import collectives, network
from vidllm.distributed.zero.build_lock import building_in
from vidllm.distributed.zero.config import on_gpu
from vidllm.errors import VidllmError


def check_tools(zero: ZeroConfig) -> None:
    """Name what to install. DeepSpeed would fail minutes later, with an error about something else."""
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


def join() -> torch.device:
    """Collective. Connect to the other ranks, and return this one's device."""
    if on_gpu():
        local, present = int(os.environ["LOCAL_RANK"]), get_accelerator().device_count()
        if local >= present:
            raise VidllmError(f"More ranks were launched on this machine than its {present} GPUs. Launch fewer.")
        get_accelerator().set_device(local)
    # On CPUs DeepSpeed would compile this for a minute, though only its inference engine calls it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    nvtx.enable_nvtx = False  # These labels for profilers cost the host time in every layer.
    # DeepSpeed reduces gradients in groups that it makes with torch's default timeout, which is 10 minutes on NCCL.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = collectives.COLLECTIVE_TIMEOUT
    with network.connecting():
        deepspeed.init_distributed(auto_mpi_discovery=False, timeout=collectives.COLLECTIVE_TIMEOUT)
        collectives.all_gather_object(None, "connecting")
    return device()


def device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def limit_memory(gib: float | None) -> None:
    if on_gpu():
        total = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(gib * 2**30 / total, 1.0) if gib else 1.0)


def build_ops(zero: ZeroConfig, settings: dict[str, Any]) -> None:
    """Compile what offloading needs. It takes minutes the first time, and is cached."""
    adam = ReflowCPUAdamBuilder if "reflow" in settings["zero_optimization"] else CPUAdamBuilder
    builders = [adam] if zero.offload_optimizer != "none" else []
    if "nvme" in (zero.offload_optimizer, zero.offload_params):
        builders.append(AsyncIOBuilder)
    for builder in builders:
        try:
            with _without_stale_lock(builder.NAME):
                builder().load()
        except (RuntimeError, ImportError, OSError) as error:
            cause = next((line for line in str(error).splitlines() if "error:" in line), str(error)[:300])
            raise VidllmError(
                f"DeepSpeed could not build its {builder.NAME} extension: {cause}\n"
                "It needs g++, OpenMP and Python's headers: `apt-get install build-essential python3-dev`."
            ) from None


def _without_stale_lock(extension: str) -> AbstractContextManager[None]:
    if not hasattr(cpp_extension, "FileBaton"):  # Later versions of torch use a real lock.
        return nullcontext()
    return building_in(Path(cpp_extension._get_build_directory(extension, verbose=False)))
