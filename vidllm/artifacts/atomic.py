"""Write files and folders that are complete or absent, even after a kill or a power cut."""

import fcntl
import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

_CONTENT = "export"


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
