"""Open the bytes that a FileRef names: a file or a member of a shard, local or remote."""

import hashlib
import io
import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import IO, Any, TypeVar

from vidllm.artifacts.atomic import atomic_file
from vidllm.artifacts.places import cache_folder
from vidllm.errors import BadSample, pluralize
from vidllm.types import FileRef

T = TypeVar("T")

# fsspec knows more, some of which run programs or write files.
SCHEMES = ("http", "https", "s3", "gs", "az", "hf")
_RETRY_SECONDS = 30
_THROTTLE_SECONDS = 90
_HOPELESS = (400, 401, 403, 404, 405, 410)
_BLOCK = 1 << 26
_HEADER = 512
_VERSION_KEYS = ("etag", "last-modified", "lastmodified", "last_modified", "generation", "blob_id", "content-md5")


def is_url(path: str) -> bool:
    """Say whether a path is a URL."""
    return re.match(r"[A-Za-z][A-Za-z0-9+.:-]+://|pipe:|data:", path) is not None


def open_file(ref: FileRef) -> IO[bytes]:
    """Return a seekable stream of a file or a shard's member, or raise `BadSample`.

    A remote one is fetched completely, in as few requests as memory allows, since a decoder seeks all over it.
    """
    try:
        size = ref.size if ref.offset else size_of(ref.path)
        if size == 0:
            raise BadSample("the file is empty.")
        if not is_url(ref.path) and not ref.offset:
            return Path(ref.path).open("rb")
        if not is_url(ref.path):
            return open_span(ref.path, ref.offset, size)
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        # The member's header comes along, to show that the shard is still the one that was indexed.
        lead = _HEADER if ref.offset else 0
        for start in range(ref.offset - lead, ref.offset + size, _BLOCK):
            block = fetch(ref.path, start, min(start + _BLOCK, ref.offset + size))
            if start < ref.offset and block[257:262] != b"ustar":
                raise BadSample("the shard has changed since it was indexed. The next job indexes it again.")
            copy.write(block[lead:] if start < ref.offset else block)
        copy.seek(0)
        return copy
    except FileNotFoundError:
        raise BadSample("the file is missing.") from None
    except (OSError, ValueError) as error:
        raise BadSample(f"the file cannot be read ({getattr(error, 'strerror', None) or error}).") from None


def open_span(path: str, offset: int, size: int) -> IO[bytes]:
    """Open part of a local or remote file as if it were a whole one. Bytes are read only when asked for."""
    return io.BufferedReader(_Span(path, offset, size), buffer_size=1 << 14)


def stamp_of(ref: FileRef) -> tuple[int, ...]:
    """Return what changes whenever a local file does. A copy can get its time of modification, but not of change."""
    status = os.stat(ref.path)  # noqa: PTH116
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns, ref.offset, ref.size


def size_of(path: str) -> int:
    """Return the size in bytes of a local or remote file."""
    if not is_url(path):
        return Path(path).stat().st_size
    size = _with_retries(path, lambda system, inner: system.size(inner))
    if size is None:
        raise OSError("the server does not say how large it is")
    return size


def remote_version(url: str, is_required: bool = True) -> str:
    """Return a remote file's size, with its ETag or time of modification. Without those, `is_required` raises."""
    about = {
        str(key).lower(): value for key, value in _with_retries(url, lambda system, inner: system.info(inner)).items()
    }
    marks = [about[key] for key in _VERSION_KEYS if about.get(key)]
    if is_required and not marks:
        raise OSError("the server gives no ETag or time of modification")
    return repr([about.get("size"), *marks])


def fetch(url: str, start: int, end: int) -> bytes:
    """Return a range of a remote file. A server that knows no ranges sends it all; that is kept, and read from."""
    whole = kept_copy(url)

    def attempt(system: Any, inner: str) -> bytes:
        # The Hub's file system would read 5 MiB ahead for each range.
        data = system.cat_file(inner, start, end, **({"cache_type": "none"} if url.startswith("hf://") else {}))
        if len(data) < end - start:
            raise OSError("the answer was cut short")
        return data

    if not whole.exists():
        data = _with_retries(url, attempt)
        if len(data) == end - start:
            return data
        whole.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(whole, shared=True) as partial:
            partial.write_bytes(data)
    with open_span(str(whole), start, end - start) as file:
        return file.read()


def kept_copy(url: str) -> Path:
    """Return where a remote file is cached if its server cannot send ranges."""
    return cache_folder() / "files" / hashlib.sha256(url.encode()).hexdigest()


def _with_retries(url: str, request: Callable[[Any, str], T]) -> T:
    if url.partition("://")[0] not in SCHEMES or "::" in url.partition("://")[0] or re.search(r"::\w+://", url):
        raise OSError(f"vidllm reads only URLs of the kinds {', '.join(SCHEMES)}")
    import fsspec  # Slow to import, and most decoder processes never need these.
    import tenacity

    scheme = url.partition("://")[0]
    try:  # aiohttp reads HTTP_PROXY and its like only if it is told to.
        system = fsspec.filesystem(scheme, **({"client_kwargs": {"trust_env": True}} if "http" in scheme else {}))
    except ImportError as error:
        raise OSError(str(error)) from None
    # Jitter keeps the ranks from all coming back at once.
    backoff = tenacity.wait_random_exponential(0.2, max=10, min=0.1)
    retrying = tenacity.Retrying(
        wait=backoff + tenacity.wait_exception(_retry_after),
        stop=lambda state: tenacity.stop_before_delay(_patience(state.outcome and state.outcome.exception()))(state),
    )
    try:
        return retrying(request, system, url)
    except tenacity.RetryError as error:
        cause = _cause(error.last_attempt.exception())
        if _status(cause) == 404:
            raise FileNotFoundError(f"{url} does not exist") from None
        attempts = pluralize(error.last_attempt.attempt_number, "attempt")
        raise OSError(f"{attempts} failed, the last with {type(cause).__name__}: {cause}") from None


def _cause(error: Any) -> Any:
    """Return what went wrong. For HTTP, fsspec reports a lost connection as the cause of a missing file."""
    return error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error


def _status(cause: Any) -> int | None:
    answer = getattr(cause, "response", cause)  # aiohttp's errors carry the status, and others' their response.
    if isinstance(cause, FileNotFoundError):
        return 404
    return getattr(answer, "status", None) or getattr(answer, "status_code", None)


def _patience(error: Any) -> float:
    """Return for how many seconds a request that fails so is tried."""
    status = _status(_cause(error))
    return 0 if status in _HOPELESS else _THROTTLE_SECONDS if status in (429, 503) else _RETRY_SECONDS


def _retry_after(error: Any) -> float:
    """Return how many seconds a server asks to be left alone for."""
    answer = getattr(_cause(error), "response", _cause(error))
    text = str((getattr(answer, "headers", None) or {}).get("Retry-After", "")).strip()
    with suppress(ValueError):
        return int(text) if text.isdecimal() else max(parsedate_to_datetime(text).timestamp() - time.time(), 0)
    return 0


class _Span(io.RawIOBase):
    def __init__(self, path: str, offset: int, size: int) -> None:
        self._path = path
        self._offset = offset
        self._size = size
        self._at = 0
        self._local: int | None = None
        if not is_url(path):
            self._local = os.open(path, os.O_RDONLY)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        start = self._offset + self._at
        count = min(len(buffer), self._size - self._at)
        if count <= 0:
            return 0
        data = fetch(self._path, start, start + count) if self._local is None else os.pread(self._local, count, start)
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)

    def close(self) -> None:
        if self._local is not None and not self.closed:
            os.close(self._local)
        super().close()
