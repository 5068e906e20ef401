"""Keep the commands from replacing a file that vidllm did not write."""

from pathlib import Path

from vidllm.artifacts.atomic import atomic_file
from vidllm.artifacts.json_lines import is_stream, writing
from vidllm.errors import VidllmError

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
