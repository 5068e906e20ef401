"""Each rank's note of what it is doing, in a file that outlives it."""

import fcntl
import json
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from vidllm.errors import VidllmError, a_few
from vidllm.types import Sample

START_TIMEOUT = 1800
"""Downloading, compiling and loading get at least this long, however short `train.timeout` is."""
# Notes are padded to one size, so that a single write replaces one.
_NOTE_BYTES = 4096
_LOCK_SECONDS = 5


@dataclass
class Note:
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


class Status:
    """A rank holds a lock on its file while it lives. That keeps a second job out, and shows when a rank has died."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.note, self.moved = folder, Note(rank), time.monotonic()
        self.started = self.moved
        self.timeout: float = START_TIMEOUT
        """How long the current activity may take."""
        folder.mkdir(parents=True, exist_ok=True)
        self.descriptor = os.open(self.path(rank), os.O_RDWR | os.O_CREAT, 0o644)
        # The ranks of a job that was just killed need a moment to go.
        while not _try_lock(self.descriptor, fcntl.LOCK_EX):
            if time.monotonic() - self.moved > _LOCK_SECONDS:
                other = self.read(rank)
                raise VidllmError(
                    f"Another job is running in {folder.parent} (pid {other.pid} on {other.host}). "
                    "Stop it, or choose another output_dir."
                )
            time.sleep(0.1)
        self.publish()

    def doing(self, activity: str, samples: Sequence[Sample] = (), shared: bool = True) -> None:
        """Record progress. `shared` is false for an activity that other ranks need not have."""
        named = a_few((f"{sample.id} ({sample.place})"[:120] for sample in samples), most=12)
        self.note.activity, self.note.samples = activity, named and f"samples {named}"
        self.note.turn += shared
        self.moved = time.monotonic()
        self.publish()

    def publish(self, flush: bool = False) -> None:
        text = json.dumps(asdict(self.note), ensure_ascii=False).encode(errors="replace")
        with suppress(OSError):  # On a full disk the error that matters is the checkpoint's.
            os.pwrite(self.descriptor, text.ljust(_NOTE_BYTES), 0)
            if flush:
                os.fsync(self.descriptor)

    def path(self, rank: int) -> Path:
        return self.folder / f"{rank}.json"

    def read(self, rank: int) -> Note:
        try:
            return Note(**json.JSONDecoder().raw_decode(self.path(rank).read_text(encoding="utf-8"))[0])
        except (OSError, ValueError):
            return Note(rank, "unknown host", 0, "unknown activity")

    def has_died(self, rank: int) -> bool:
        with self.path(rank).open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError:
                return False
        return not self.read(rank).finished

    def close(self) -> None:
        self.note.finished, self.note.activity, self.note.samples = True, "finished", ""
        self.publish(flush=True)
        os.close(self.descriptor)


def _try_lock(file: int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some cluster file systems have no locks.
        pass
    return True
