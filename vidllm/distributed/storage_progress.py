"""Tell a long save, download or conversion from a stall, by whether bytes still move."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_LOGS = ("ranks", "train.log", "tensorboard", "wandb")  # They also grow while a run is stalled.
_LEAST_BYTES_PER_SECOND = 1 << 18


class StorageProgress:
    """A watch on whether bytes still move: the size of some folders, and what this process reads and writes."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = list(folders)
        self._last: tuple[int, int] | None = None
        self._looked = time.monotonic()

    def has_moved(self) -> bool:
        """Say whether bytes have moved since the last call. The first call counts as progress."""
        seconds, self._looked = time.monotonic() - self._looked, time.monotonic()
        last, self._last = self._last, (sum(map(_size, self._folders)), _transferred())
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
