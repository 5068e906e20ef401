"""How many CPU cores this rank has. Nothing here imports torch."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from vidllm.distributed.launchers import launcher_variables

MOST_WORKERS = 16
"""For the default. Each worker holds a few decoded videos, and more seldom help."""
_QUOTA = Path("/sys/fs/cgroup/cpu.max")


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
    """A container may see all of the machine's cores, and get the time of only a few."""
    with suppress(OSError, ValueError):
        quota, period = _QUOTA.read_text().split()
        return math.ceil(int(quota) / int(period))
    return 1 << 20
