"""Learn a rank's number and its share of the cores, whichever launcher started it. Nothing here imports torch."""

import math
import os
import re
import socket
import tempfile
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

from vidllm.errors import VidllmError, pluralize

_ADDRESS_SECONDS = 120
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's numbers for a batch script and an interactive shell.
MOST_WORKERS = 16
"""For the default. Each worker holds a few decoded videos, and more seldom help."""
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def adopt_ranks() -> None:
    """Set RANK and its like from the variables of mpirun or srun, unless torchrun or deepspeed has set them."""
    os.environ.update(launcher_variables())


def launcher_variables() -> dict[str, str]:
    """Return the variables that `adopt_ranks` would set."""
    env = os.environ
    if "RANK" in env:
        return {}
    if "OMPI_COMM_WORLD_RANK" in env:
        found = [env.get(f"OMPI_COMM_WORLD_{name}", "") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif "MPI_LOCALRANKID" in env:  # MPICH and Intel MPI.
        found = [env.get(name, "") for name in ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")]
    elif _is_slurm_task():
        size = env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1")
        found = [env["SLURM_PROCID"], size, env.get("SLURM_LOCALID", ""), _slurm_tasks_here()]
    else:
        return {}
    rank, size, local_rank, local_size = found
    local_sizes = dict.fromkeys(("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), local_size) if local_size else {}
    return {"RANK": rank, "WORLD_SIZE": size or "1", "LOCAL_RANK": local_rank or "0"} | local_sizes


def require_visible_gpus(visible: int) -> None:
    """Raise a `VidllmError` if Slurm has bound each task to its own GPUs, so that NCCL cannot reach the others'."""
    if not _is_slurm_task() or visible >= int(_slurm_tasks_here() or 1):
        return
    env = os.environ
    binding = " ".join(env.get(f"SLURM_{name}", "") for name in ("TRES_PER_TASK", "TRES_BIND"))
    is_bound = "gpu" in binding or env.get("SLURM_GPU_BIND", "none") != "none"
    if is_bound or int(env.get("SLURM_GPUS_ON_NODE", 0)) > visible:
        raise VidllmError(
            f"Slurm shows each task only {pluralize(visible, 'GPU')} of its machine's, and NCCL must reach them all. "
            "Ask for them with --gpus-per-node, not --gpus-per-task, and give srun --gpu-bind=none."
        )


def launched_world_size() -> int:
    """Return how many ranks the launcher has started, or 1 without one."""
    variables = {**os.environ, **launcher_variables()}
    return int(variables.get("WORLD_SIZE", "1")) if "RANK" in variables else 1


def complete_rank_variables(shared_folder: Path | None = None) -> None:
    """Set all the variables that a process group needs, for a group of one if there is no launcher.

    Under mpirun on several machines, rank 0 leaves its host name in `shared_folder`.
    """
    adopt_ranks()
    env = os.environ
    if "RANK" not in env or (env.get("WORLD_SIZE") == "1" and "MASTER_PORT" not in env):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        env.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    env.setdefault("LOCAL_RANK", "0")
    env.setdefault("MASTER_PORT", str(20000 + zlib.crc32(_job_name().encode()) % 10000))
    if "MASTER_ADDR" not in env:
        env["MASTER_ADDR"] = _first_host(shared_folder)


def _is_slurm_task() -> bool:
    """Say whether srun started this process. A batch script has SLURM_PROCID too, but is one process."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or ""
    in_step = (
        0 <= int(step) < _FIRST_SPECIAL_STEP if step.lstrip("-").isdecimal() else "SLURM_STEP_NUM_TASKS" in os.environ
    )
    return in_step and "SLURM_PROCID" in os.environ


def _slurm_tasks_here() -> str:
    """Read a list such as `8(x3),4`."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    counts = [count for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(times or 1))]
    return "".join(counts[int(os.environ.get("SLURM_NODEID", "0")) :][:1])


def _job_name() -> str:
    """Return what is the same for all ranks of this launch, and differs from any other launch."""
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "PMIX_NAMESPACE", "PMI_KVSNAME")
    return " ".join(os.environ.get(name, "") for name in (*names, "OMPI_MCA_orte_precondition_transports"))


def _first_host(shared_folder: Path | None) -> str:
    env = os.environ
    if env.get("LOCAL_WORLD_SIZE") == env["WORLD_SIZE"]:
        return "127.0.0.1"
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST")
    if nodes and env.get("SLURM_PROCID") == env["RANK"] and not {"OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID"} & {*env}:
        return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]  # node[07-09,12],other
    if shared_folder and _job_name().strip():
        file = shared_folder / f"host-{zlib.crc32(_job_name().encode()):08x}"
        deadline = time.monotonic() + _ADDRESS_SECONDS
        while time.monotonic() < deadline:
            with suppress(OSError):
                if env["RANK"] == "0":
                    shared_folder.mkdir(parents=True, exist_ok=True)
                    file.write_text(f"{socket.gethostname()}\n")
                host = file.read_text()
                if host.endswith("\n"):
                    return host.strip()
            time.sleep(0.2)
    raise VidllmError(
        "The ranks cannot tell which machine has rank 0. Set MASTER_ADDR to its name, and put output_dir on a file "
        "system that all machines share."
    )


def use_local_kernel_cache() -> None:
    """Keep Triton's compiled kernels on this machine. In a home folder on NFS, ranks that compile at once crash."""
    if "TRITON_CACHE_DIR" in os.environ:
        return
    folder = Path(tempfile.gettempdir(), f"vidllm-triton-{os.getuid()}")
    with suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():  # Another user's folder could hold code of theirs.
            os.environ["TRITON_CACHE_DIR"] = str(folder)


def machine_cores() -> int:
    """Return the cores that this process may use."""
    return min(len(os.sched_getaffinity(0)), _quota())


def own_cores() -> int:
    """Return this rank's share of the machine's cores. srun and mpirun may have bound it to that share already."""
    env = os.environ | launcher_variables()
    allowed = shared = machine_cores()
    with suppress(psutil.Error):
        launcher = max(len(psutil.Process(os.getppid()).cpu_affinity()), allowed)
        shared = min(launcher, int(env.get("SLURM_CPUS_ON_NODE") or launcher), _quota())
    return max(min(allowed, shared // int(env.get("LOCAL_SIZE") or env.get("LOCAL_WORLD_SIZE") or 1)), 1)


def count_workers(setting: int | None) -> int:
    """Return a rank's number of decoder processes. By default the trainer keeps one core for itself."""
    return min(max(own_cores() - 1, 1), MOST_WORKERS) if setting is None else setting


def _quota() -> int:
    """Return how many cores' time this container gets, which may be fewer than it sees."""
    with suppress(OSError, ValueError):
        quota, period = _QUOTA.read_text().split()
        return math.ceil(int(quota) / int(period))
    return 1 << 20
