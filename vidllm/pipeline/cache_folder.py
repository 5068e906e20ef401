"""A folder of entries that many processes share. Each entry is complete or absent, and their total size is limited."""

import json
import logging
import shutil
import threading
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np

from vidllm.artifacts.atomic import locked
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)

T = TypeVar("T")

_ABANDONED_SECONDS = 3600
_SPARE_SHARE = 0.05
_MOST_SPARE_BYTES = 20 << 30
"""How much of its disk the cache leaves free, since checkpoints may need it."""
_LONGEST_HEADER = 1 << 24


class CacheFolder:
    """Entries by key, each a line of JSON and then bytes. A damaged entry reads as absent, and none is ever evicted."""

    def __init__(self, path: Path, limit_bytes: float) -> None:
        self._path = path
        self._limit = limit_bytes
        self._partials = path / "entries" / "partial"
        self._is_growing = True
        self._has_counted = False
        self._lock = threading.Lock()
        if path.exists() and not path.is_dir():
            raise VidllmError(f"data.cache: {path} is a file. Name a folder.")
        for file in self._partials.glob("*"):  # What killed writers left.
            with suppress(OSError):
                if time.time() - file.stat().st_mtime > _ABANDONED_SECONDS:
                    file.unlink()

    def read(self, key: str, allocate: Callable[[Any], tuple[T, np.ndarray]]) -> T | None:
        """Return an entry's value. `allocate` takes its description, and returns the value and the bytes to fill."""
        try:
            with self._file(key).open("rb") as stream:
                checksum = int(stream.read(8), 16)
                header = stream.readline(_LONGEST_HEADER)
                if zlib.crc32(key.encode() + header) != checksum:
                    return None
                expected, description = json.loads(header)
                value, buffer = allocate(description)
                is_whole = stream.readinto(buffer.data) == buffer.nbytes and zlib.crc32(buffer.data) == expected
        except (OSError, ValueError):
            return None
        return value if is_whole else None

    def write(self, key: str, description: Any, content: np.ndarray) -> None:
        """Store a description, which is JSON, and flat bytes, if there is room. No error of the disk is raised."""
        if not self._is_growing:
            return None
        header = json.dumps([zlib.crc32(content.data), description]).encode() + b"\n"
        header = b"%08x" % zlib.crc32(key.encode() + header) + header
        partial = self._partials / uuid.uuid4().hex
        file = self._file(key)
        try:
            for folder in (self._partials, file.parent):
                folder.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as stream:
                if refusal := self._reserve(stream, len(header) + content.nbytes):
                    return self._stop_growing(refusal)
                stream.write(header)
                stream.write(content.data)
            partial.replace(file)  # After a power cut the checksums tell, so there is no need to flush.
        except OSError as error:
            self._stop_growing(f"it cannot be written ({error.strerror})")
        finally:
            with suppress(OSError):
                partial.unlink()

    def _file(self, key: str) -> Path:
        return self._path / "entries" / key[:2] / key

    def _reserve(self, stream: IO[bytes], size: int) -> str | None:
        """Count so many bytes as used, and give the file that size. Return the reason if there is no room."""
        disk = shutil.disk_usage(self._path)
        if disk.free - size < min(_SPARE_SHARE * disk.total, _MOST_SPARE_BYTES):
            return "its disk is nearly full"
        counter = self._path / "entries" / "size"
        with self._lock, locked(counter.with_suffix(".lock")):  # With no locks, the limit holds only roughly.
            text = counter.read_bytes() if counter.exists() else b""
            used = int(text) if text.isdigit() else None
            # The count is too high after a kill, after two writers of one entry, or once a user has deleted entries.
            if used is None or (used + size > self._limit and not self._has_counted):
                self._has_counted = used is not None
                used = self._count()
            fits = used + size <= self._limit
            if fits:
                stream.truncate(size)
            counter.write_bytes(b"%d" % (used + size * fits))
        return None if fits else "it has reached data.cache_gib"

    def _count(self) -> int:
        # Partial files come first, so that one that gets its name meanwhile is not missed.
        total = 0
        for pattern in ("partial/*", "??/*"):
            for file in (self._path / "entries").glob(pattern):
                with suppress(OSError):
                    total += file.stat().st_size
        return total

    def _stop_growing(self, reason: str) -> None:
        if self._is_growing:
            self._is_growing = False
            log.warning(f"data.cache takes no more entries, since {reason}. What it holds is still used.")
