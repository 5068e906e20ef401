"""Clear the lock that a killed build has left. torch 2.11 locks with a plain file, and would wait for it for ever."""

import fcntl
import logging
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

_LONGEST_BUILD_SECONDS = 900


@contextmanager
def building_in(folder: Path) -> Iterator[None]:
    """Let one of this machine's ranks at a time build in an extension's folder, with no stale lock in its way."""
    folder.mkdir(parents=True, exist_ok=True)
    lock, builder = folder / "lock", folder / f"vidllm-building-on-{socket.gethostname()}"
    with (folder / "vidllm.lock").open("a") as guard:
        try:
            fcntl.flock(guard, fcntl.LOCK_EX)
            was_killed = builder.exists()  # No rank of this machine is building, yet one began to.
        except OSError:
            was_killed = False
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
