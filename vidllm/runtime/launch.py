"""Take over one rank's process, whichever launcher started it, and train in it under the watchdog."""

import gc
import os
import signal
import sys
import traceback
from pathlib import Path

import psutil

from vidllm.config import Config
from vidllm.distributed.heartbeat import START_TIMEOUT, Heartbeat
from vidllm.distributed.launchers import complete_rank_variables, own_cores, use_local_kernel_cache
from vidllm.errors import VidllmError
from vidllm.runtime.console import Console
from vidllm.runtime.watchdog import STOP_SIGNAL, Watchdog
from vidllm.training.preflight import check_run


def launch(config: Config) -> None:
    """Train, with all output but vidllm's own in the run's log. Any error ends the process, with one report."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [STOP_SIGNAL])  # It waits until the watchdog is there to hear it.
    check_run(config)
    rank, ranks = prepare_environment(config.output_dir / "ranks")
    heartbeat = Heartbeat(config.output_dir / "ranks", rank)
    heartbeat.timeout = max(config.train.timeout, START_TIMEOUT)
    log_file = config.output_dir / "train.log" if rank == 0 else heartbeat.folder / f"{rank}.log"
    console = Console.capture(log_file, speaks=rank == 0)
    console.watch(lambda: heartbeat.status.activity)
    watchdog = Watchdog(heartbeat, ranks, console)
    try:
        was_terminated = _train(config, heartbeat, watchdog)
    except VidllmError as error:
        watchdog.fail(str(error))
    except Exception:
        watchdog.fail(f"{traceback.format_exc()}This happened on {heartbeat.status}.", maybe_a_symptom=True)
    console.end_progress()
    heartbeat.close()
    if was_terminated:  # A scheduler must not take the run for finished.
        sys.exit(128 + signal.SIGTERM)
    gc.freeze()  # The process ends next, and need not look for garbage first.


def _train(config: Config, heartbeat: Heartbeat, watchdog: Watchdog) -> bool:
    """Train, and say whether SIGTERM has stopped the run before its end."""
    # Imported only now, so that what the libraries print goes to the log. Collecting garbage meanwhile costs seconds.
    gc.disable()
    from vidllm.distributed import collectives
    from vidllm.distributed.shared_folder import check_shared_folder
    from vidllm.distributed.zero.setup import deepspeed_session
    from vidllm.training.trainer import train_to_the_end

    gc.freeze()
    gc.enable()
    heartbeat.set_activity("connecting to the other ranks")
    with deepspeed_session(collectives.COLLECTIVE_TIMEOUT, heartbeat.folder):
        watchdog.joined(check_shared_folder(heartbeat), collectives.calls_made)
        result = train_to_the_end(config, heartbeat)
        signalled = collectives.all_gather_object(heartbeat.is_terminating, "ending the run")
        watchdog.stop()
    return any(signalled) and not result.finished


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
    """Say whether OMP_NUM_THREADS is torchrun's default of 1, and not the user's choice."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["OMP_NUM_THREADS"] != "1":
        return False
    try:  # This is the environment that the launcher was started with.
        return "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ()
    except psutil.Error:
        return False
