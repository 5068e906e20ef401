"""End the whole run, with one report, when a rank stalls, dies or fails."""

import faulthandler
import math
import os
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil

from vidllm.distributed.heartbeat import Heartbeat, RankStatus
from vidllm.errors import format_list, printable_lines
from vidllm.runtime.console import Console
from vidllm.runtime.stalls import REPORT_SECONDS, StallDetector

STOP_SIGNAL = signal.SIGUSR1
"""A scheduler's warning: finish the step, save a checkpoint and stop."""
_TICK = 0.25
_ECHO_SECONDS = 1.0
"""A launcher passes on a signal that its ranks have got already, which is no second signal."""


class Watchdog:
    """A thread on each rank that ends the process, with a report, on a stall, a death, an error or a signal.

    The ranks talk through files in the run's folder, since their collectives may be stuck.
    """

    def __init__(self, heartbeat: Heartbeat, ranks: int, console: Console) -> None:
        self._heartbeat = heartbeat
        self._ranks = ranks
        self._console = console
        self._failure = heartbeat.folder / "failure.txt"
        self._alarm = self._failure
        """Its presence ends every rank. NFS remembers names, so once the ranks have met it is named for the job."""
        self._stacks = (heartbeat.folder / f"{heartbeat.status.rank}.stacks").open("w")
        self._count_calls: Callable[[], int] | None = None
        self._ending = threading.Lock()
        self._stopped = threading.Event()
        self._launchers = _launchers()
        self._terminated_at = math.inf
        if heartbeat.status.rank == 0:
            for earlier in heartbeat.folder.glob("failure*"):
                earlier.unlink(missing_ok=True)
        faulthandler.enable(self._stacks)
        faulthandler.register(signal.SIGUSR2, self._stacks)  # Works even on a rank that holds the GIL.
        # Python runs handlers in the main thread, which may be stuck in native code; this pipe hears at once.
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        for number in (signal.SIGTERM, signal.SIGINT, STOP_SIGNAL):
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._watch_or_fail, name="vidllm-watchdog", daemon=True).start()

    def joined(self, job: str, count_calls: Callable[[], int]) -> None:
        """Start watching the other ranks, whose files are now known to be this job's. `job` is a name unique to it."""
        self._alarm = self._failure.with_name(f"failure-{job}")
        self._count_calls = count_calls

    def stop(self) -> None:
        """Stop watching."""
        self._stopped.set()
        faulthandler.cancel_dump_traceback_later()

    def fail(self, message: str, maybe_a_symptom: bool = False) -> NoReturn:
        """End the run. With `maybe_a_symptom`, a dead rank is the better explanation, if there is one."""
        if maybe_a_symptom and self._count_calls:
            time.sleep(_TICK)  # A dying rank's sockets can close before its lock is free.
            self._check_deaths(range(self._ranks))
        self._end(lambda: message)

    def _watch_or_fail(self) -> None:
        try:
            self._watch()
        except Exception:  # Without this thread the run would be deaf to signals and stalls, and nothing would say so.
            self.fail(f"{traceback.format_exc()}The watchdog failed on {self._heartbeat.status}.")

    def _watch(self) -> None:
        """Look for trouble at each tick. An error of the file system costs one look, never this thread."""
        heartbeat = self._heartbeat
        flushed = 0.0
        stalls = StallDetector(heartbeat, self._lead_of_others)
        # In every other thread it stays blocked, so that it interrupts none of their system calls.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [STOP_SIGNAL, signal.SIGTERM])
        while not self._stopped.is_set():
            # The last resort, for native code that keeps the GIL and so stops this thread too.
            faulthandler.dump_traceback_later(heartbeat.timeout, exit=True, file=self._stacks)
            if select.select([self._signals], [], [], _TICK)[0]:
                self._on_signal(os.read(self._signals, 1)[0])
            # A warning signal to all of a job's processes kills torchrun and deepspeed, but the ranks still save.
            is_stopping = heartbeat.stop_requested or heartbeat.is_terminating
            if not is_stopping and not all(_alive(process) for process in self._launchers):
                if not heartbeat.is_training:
                    self._end(lambda: "The launcher is gone, so the run ends. The same command continues it.")
                heartbeat.is_terminating = True
            idle = time.monotonic() - heartbeat.moved
            if idle > 1 and flushed != heartbeat.moved:  # Other machines see a status only once it is flushed.
                flushed = heartbeat.moved
                with suppress(OSError):
                    os.fsync(heartbeat.descriptor)
            if self._count_calls and not self._stopped.is_set():
                if _stat(self._alarm):
                    self._end(lambda: "")
                self._check_deaths(range(heartbeat.status.rank + 1, heartbeat.status.rank + 2))
            if stalls.has_stalled():
                self._end(self._describe_stall)

    def _on_signal(self, number: int) -> None:
        if number == STOP_SIGNAL:
            self._heartbeat.stop_requested = True
        if number in (signal.SIGTERM, signal.SIGINT):
            if self._count_calls:  # Launchers send SIGTERM when a rank has died.
                self._check_deaths(range(self._ranks))
            self._terminated_at = min(self._terminated_at, time.monotonic())
            is_first = time.monotonic() - self._terminated_at < _ECHO_SECONDS
            if number == signal.SIGTERM and is_first and self._heartbeat.is_training:
                self._heartbeat.is_terminating = True
                return
            name = signal.Signals(number).name
            text = f"Stopped by {name} on {self._heartbeat.status}.\nThe same command continues the run."
            self._end(lambda: text, code=128 + number)

    def _check_deaths(self, ranks: range) -> None:
        others = {rank % self._ranks for rank in ranks} - {self._heartbeat.status.rank}
        if dead := [rank for rank in sorted(others) if self._heartbeat.has_died(rank)]:
            self._end(
                lambda: (
                    f"Rank {format_list(dead)} died without an error. It may have run out of memory, or crashed.\n"
                    + self._details([self._heartbeat.read(rank) for rank in dead])
                )
            )

    def _lead_of_others(self) -> float:
        """Return how much later than this rank any rank last moved, by the file system's clock."""
        if not self._count_calls:
            return 0
        stats = [_stat(self._heartbeat.path(rank)) for rank in range(self._ranks)]
        here = stats[self._heartbeat.status.rank]
        return max(stat.st_mtime for stat in stats if stat) - here.st_mtime if here else 0

    def _describe_stall(self) -> str:
        statuses = [self._heartbeat.status]
        deadline = time.monotonic() + REPORT_SECONDS
        while self._count_calls and time.monotonic() < deadline:
            statuses = [self._heartbeat.read(rank) for rank in range(self._ranks)]
            if all(status.calls is not None for status in statuses):
                break
            time.sleep(0.1)
        places = [(-1 if status.calls is None else status.calls, status.turn) for status in statuses]
        behind = [status for status, place in zip(statuses, places, strict=True) if place == min(places)]
        for status in statuses:
            if status.calls is None and status.host == socket.gethostname():
                _dump_and_kill(status.pid)
        if len(behind) < len(statuses):
            late = format_list(status.rank for status in behind)
            cause = f"Rank {late} has stalled, or makes other collective calls than the rest."
        else:
            cause = "Every rank stands at the same point."
        waiting = [status for status in statuses if status not in behind]
        return f"No progress within train.timeout ({self._heartbeat.timeout:g} s). {cause}\n" + self._details(
            behind + waiting
        )

    def _details(self, statuses: list[RankStatus]) -> str:
        return "".join(f"  {status}\n" for status in statuses[:8]) + f"Stacks and logs are in {self._heartbeat.folder}."

    def _end(self, report: Callable[[], str], code: int = 1) -> NoReturn:
        """End the process. The first rank here reports, and the rest wait, lest the launcher kill it first."""
        self._ending.acquire()
        try:
            self._console.end_progress()
            self._heartbeat.status.calls = self._count_calls() if self._count_calls else 0
            self._heartbeat.publish(flush=True)
            faulthandler.dump_traceback(self._stacks)
            if self._claim():
                message = printable_lines(report())
                print(message, file=self._console.err)
                print(message, flush=True)
                for file in (self._failure, self._alarm):
                    file.write_text(message + "\n", encoding="utf-8")
            deadline = time.monotonic() + 2 * REPORT_SECONDS
            while time.monotonic() < deadline and not ((stat := _stat(self._alarm)) and stat.st_size):
                time.sleep(0.1)
        finally:
            with suppress(psutil.Error):
                for child in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
            os._exit(code)

    def _claim(self) -> bool:
        if not self._count_calls:  # Before the ranks have met, the file may be an earlier job's.
            return os.environ["LOCAL_RANK"] == "0"
        try:
            self._alarm.touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def _stat(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _launchers() -> list[psutil.Process]:
    """Find the launcher's processes. Killing the `deepspeed` command alone would leave its ranks running."""
    parents = psutil.Process().parents()
    if parents and "deepspeed.launcher.launch" in parents[0].cmdline():
        return parents[:2]
    return parents[:1] if "TORCHELASTIC_RUN_ID" in os.environ else []


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _dump_and_kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGUSR2)
        os.kill(pid, signal.SIGCONT)
        time.sleep(_TICK)
        os.kill(pid, signal.SIGKILL)
