"""Write files and folders that are complete or absent, even after a kill or a power cut."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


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
