"""Each rank's record of what it is doing, in a file that outlives it."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from vidllm.errors import VidllmError, format_list
from vidllm.types import Sample

START_TIMEOUT = 1800
"""Downloading, compiling and loading get at least this long, however short `train.timeout` is."""
# A status is padded to one size, so that a single write replaces it.
_STATUS_BYTES = 4096
_LOCK_SECONDS = 5
_LOGS = ("ranks", "train.log", "tensorboard", "wandb")  # They also grow while a run is stalled.
_LEAST_BYTES_PER_SECOND = 1 << 18


@dataclass
class RankStatus:
    """What a rank is doing, as its status file says."""

    rank: int
    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    activity: str = "starting"
    samples: str = ""
    turn: int = 0
    """How many activities it has begun that all ranks share."""
    calls: int | None = None
    """How many collectives it had begun when the run failed. None if it could not say."""
    finished: bool = False

    def __str__(self) -> str:
        return f"rank {self.rank} ({self.host}, pid {self.pid}): {self.activity}" + (
            self.samples and f"; {self.samples}"
        )


class Heartbeat:
    """Writes this rank's status to a file in the run's folder, and reads the other ranks'.

    A rank also holds a lock while it lives. That keeps a second job out, and shows when a rank has died.
    """

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.status = RankStatus(rank)
        self.moved = time.monotonic()
        self.started = self.moved
        self.timeout: float = START_TIMEOUT
        """How long the current activity may take."""
        self.transfer: StorageProgress | None = None
        """Set while the activity is one in which moving bytes count as progress."""
        self.stop_requested = False
        self.is_terminating = False
        """Whether the job is about to be killed, so that it must save at once and not evaluate."""
        self.is_training = False
        """Whether the job has begun its steps, so that ending it at once would lose work."""
        self.lock_shows_life: Container[int] = ()
        """The ranks whose locks can be seen from here. Some file systems keep locks within a machine."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.descriptor = os.open(self.path(rank), os.O_RDWR | os.O_CREAT, 0o644)
            # The lock has a file of its own, since on SMB a locked file cannot be read.
            self._lock = os.open(self.path(rank).with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise VidllmError(f"output_dir: cannot write to {folder.parent}: {error.strerror}.") from None
        # The ranks of a job that was just killed need a moment to go.
        while not _try_lock(self._lock, fcntl.LOCK_EX):
            if time.monotonic() - self.moved > _LOCK_SECONDS:
                other = self.read(rank)
                os.close(self.descriptor)
                os.close(self._lock)
                raise VidllmError(
                    f"Another job is running in {folder.parent} (pid {other.pid} on {other.host}). "
                    "Stop it, or choose another output_dir."
                )
            time.sleep(0.1)
        self.publish()

    def set_activity(self, activity: str, samples: Sequence[Sample] = (), shared: bool = True) -> None:
        """Record progress. `shared` is false for an activity that other ranks need not have."""
        named = format_list((f"{sample.id} ({sample.location})"[:120] for sample in samples), most=12)
        self.status.activity = activity
        self.status.samples = named and f"samples {named}"
        self.status.turn += int(shared)
        self.moved = time.monotonic()
        self.transfer = None
        self.publish()

    def transferring(self, activity: str, *folders: Path) -> None:
        """Begin an activity that may last as long as this rank reads or writes, or as these folders change."""
        self.set_activity(activity)
        self.transfer = StorageProgress(folders)

    def publish(self, flush: bool = False) -> None:
        """Write the status to its file. With `flush`, other machines see it at once."""
        text = json.dumps(asdict(self.status), ensure_ascii=False).encode(errors="replace")
        with suppress(OSError):  # On a full disk the error that matters is the checkpoint's.
            os.pwrite(self.descriptor, text.ljust(_STATUS_BYTES), 0)
            if flush:
                os.fsync(self.descriptor)

    def path(self, rank: int) -> Path:
        """Return the path of a rank's status file."""
        return self.folder / f"{rank}.json"

    def read(self, rank: int) -> RankStatus:
        """Return the status that a rank last wrote."""
        try:
            return RankStatus(**json.JSONDecoder().raw_decode(self.path(rank).read_text(encoding="utf-8"))[0])
        except (OSError, ValueError, TypeError):
            return RankStatus(rank, "unknown host", 0, "unknown activity")

    def is_unlocked(self, rank: int) -> bool:
        """Say whether that rank's lock can be taken. An error says nothing about it."""
        try:
            with self.path(rank).with_suffix(".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def is_locked(self, rank: int) -> bool:
        """Say whether that rank's lock is seen to be held."""
        try:
            with self.path(rank).with_suffix(".lock").open("rb") as file:
                return not _try_lock(file.fileno(), fcntl.LOCK_SH)
        except OSError:
            return False

    def has_died(self, rank: int) -> bool:
        """Say whether a rank is known to have ended without finishing."""
        if rank not in self.lock_shows_life or not self.is_unlocked(rank):
            return False
        status = self.read(rank)
        return bool(status.pid) and not status.finished

    def close(self) -> None:
        """Mark this rank as finished, and release its lock."""
        self.status.finished = True
        self.status.activity = "finished"
        self.status.samples = ""
        self.publish(flush=True)
        os.close(self.descriptor)
        os.close(self._lock)


def _try_lock(file: int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems have no locks.
        pass
    return True


class StorageProgress:
    """A watch on whether bytes still move: the size of some folders, and what this process reads and writes."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = list(folders)
        self._last: tuple[int, int] | None = None
        self._looked = time.monotonic()

    def has_moved(self) -> bool:
        """Say whether bytes have moved since the last call. The first call counts as progress."""
        seconds = time.monotonic() - self._looked
        self._looked = time.monotonic()
        last = self._last
        self._last = (sum(map(_size, self._folders)), _transferred())
        return not last or self._last[0] != last[0] or self._last[1] - last[1] > _LEAST_BYTES_PER_SECOND * seconds


def _size(folder: Path) -> int:
    total = 0
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in (entry for entry in entries if entry.name not in _LOGS):
            with suppress(OSError):
                is_folder = entry.is_dir(follow_symlinks=False)
                total += 1 + (_size(Path(entry.path)) if is_folder else entry.stat(follow_symlinks=False).st_size)
    return total


def _transferred() -> int:
    try:
        counters = psutil.Process().io_counters()
    except (psutil.Error, OSError, AttributeError, ValueError):
        return 0
    return counters.read_chars + counters.write_chars + counters.read_bytes  # The last takes in mapped files.
