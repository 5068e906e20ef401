"""Set the environment variables that a training process needs before it imports torch."""

import os
from pathlib import Path

import psutil

from vidllm.distributed.cores import own_cores
from vidllm.distributed.kernel_cache import use_local_kernel_cache
from vidllm.distributed.launchers import complete_rank_variables


def prepare_environment(shared_folder: Path | None = None) -> tuple[int, int]:
    """Set the variables for the ranks, the threads and the allocator. Return the rank and the number of ranks."""
    complete_rank_variables(shared_folder)
    env = os.environ
    if "OMP_NUM_THREADS" not in env or _torchrun_chose_one_thread():
        env["OMP_NUM_THREADS"] = str(own_cores())
    env.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")  # Inputs of every length would fragment it.
    env.setdefault("TOKENIZERS_PARALLELISM", "false")
    use_local_kernel_cache()
    return int(env["RANK"]), int(env["WORLD_SIZE"])


def _torchrun_chose_one_thread() -> bool:
    """Where it starts several ranks, torchrun sets OMP_NUM_THREADS to 1 unless the user has set it."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["OMP_NUM_THREADS"] != "1":
        return False
    try:  # This is the environment that the launcher was started with.
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False
