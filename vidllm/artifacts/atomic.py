"""Write files and folders that are complete or absent, even after a kill or a power cut, and never over a user's."""

import fcntl
import glob
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock

from vidllm.errors import VidllmError

_CONTENT = "export"
_OPENING_BYTES = 4096


@contextmanager
def atomic_file(path: Path, shared: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file takes the name `path`.

    With `shared`, other processes may be writing the same file. Otherwise what a killed writer left is overwritten.
    """
    # A process id would not do for a name: two containers may have the same one.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial") if shared else path.with_suffix(".partial")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder to fill. If the block succeeds, its content is at `path`, which must be absent or empty."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    is_irreplaceable = path == Path.cwd() or path.is_mount()
    place = path if is_irreplaceable else path.parent
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=place) as work, exclusively(Path(work)):
        folder = Path(work, _CONTENT)
        folder.mkdir()
        yield folder
        if not is_irreplaceable:
            commit_folder(folder, path)
            return
        for entry in list(folder.iterdir()):
            entry.rename(path / entry.name)


def remove_abandoned_folders(path: Path) -> None:
    """Remove what killed processes have left of `atomic_folder(path)`."""
    path = path.resolve()
    pattern = f".{glob.escape(path.name)}.{'?' * 8}"
    for work in [*path.parent.glob(pattern), *path.glob(pattern)]:
        with suppress(OSError), exclusively(work):
            if [entry.name for entry in work.iterdir()] == [_CONTENT]:
                shutil.rmtree(work)


@contextmanager
def exclusively(path: Path) -> Iterator[None]:
    """Lock a file or a folder for the block, or raise `BlockingIOError` if another process has it."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # The file system has no locks.
            pass
        yield
    finally:
        os.close(descriptor)


def commit_folder(partial: Path, final: Path) -> None:
    """Flush a folder to disk, and then give it its final name, which must be free or an empty folder's."""
    for path in [*partial.rglob("*"), partial]:
        sync(path)
    partial.replace(final)
    sync(final.parent)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Give a file that never changes a second name."""
    try:
        os.link(source, target)
    except OSError:  # They are on different file systems, or on one without links.
        shutil.copy(source, target)


@contextmanager
def locked(path: Path) -> Iterator[bool]:
    """Wait for a lock file, and hold it for the block. Yield False at once if the file system has no locks."""
    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.UnixFileLock(path, poll_interval=0.005, fallback_to_soft=False))
        except (OSError, NotImplementedError):
            yield False
        else:
            yield True


def read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """Yield the objects of a JSON Lines file that a job may still be writing, or may not have begun."""
    with suppress(FileNotFoundError), file.open("rb") as stream:
        for line in stream:
            with suppress(ValueError):
                values = json.loads(line)
                if isinstance(values, dict):
                    yield values


def write_lines(file: Path, objects: Iterable[Mapping[str, Any]]) -> None:
    """Write a file that is complete or absent."""
    with writing(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        target = nullcontext(file) if is_stream(file) else atomic_file(file.resolve(), shared=True)
        with target as partial, partial.open("wb") as stream:
            stream.writelines(map(json_line, objects))


def is_stream(file: Path) -> bool:
    """Say whether a name stands for a pipe or a device, such as /dev/stdout, wherever that is redirected to."""
    is_descriptor = str(file).startswith(("/dev/std", "/dev/fd/", "/proc/"))
    return is_descriptor or (file.exists() and not file.is_file())


def append_lines(file: Path, objects: Iterable[Mapping[str, Any]]) -> None:
    """Add lines to the end of a file."""
    with writing(file), file.open("ab") as stream:
        stream.writelines(map(json_line, objects))


def json_line(values: Mapping[str, Any]) -> bytes:
    """Return one object as a line of UTF-8."""
    return json.dumps(values, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` inside the block into a `VidllmError` that names this path."""
    try:
        yield
    except OSError as error:
        raise VidllmError(f"Cannot write {path}: {error.strerror}.") from None


def opening(file: Path) -> bytes:
    """Return a file's first bytes, or none if there is no such file."""
    if is_stream(file) or not file.exists():
        return b""
    with writing(file), file.open("rb") as stream:
        return stream.read(_OPENING_BYTES)


def require_replaceable(file: Path, mark: str, what: str) -> None:
    """Raise a `VidllmError` if the file exists and lacks the mark that `what` has near its start."""
    start = opening(file)
    if start and mark.encode() not in start:
        raise VidllmError(f"{file} exists, and is not {what}. Name another file, or remove it.")


def write_text(file: Path, text: str) -> None:
    """Write a file that is complete or absent. A link goes on pointing to it."""
    content = text.encode(errors="replace")
    with writing(file):
        if is_stream(file):
            file.write_bytes(content)
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(file.resolve(), shared=True) as partial:
            partial.write_bytes(content)
