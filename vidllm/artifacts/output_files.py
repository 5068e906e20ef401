"""Write the commands' files: complete or absent, never over a file of the user's, and with a clear error."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from vidllm.artifacts.atomic import atomic_file
from vidllm.errors import VidllmError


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


_OPENING_BYTES = 4096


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
