"""The file of answers, from which an interrupted `predict` goes on."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vidllm.artifacts.atomic import exclusively, is_stream, json_line, read_lines, write_lines, writing
from vidllm.data.dataset import Dataset
from vidllm.data.identity import Identities, digest_of
from vidllm.errors import VidllmError
from vidllm.prediction.events import Line, undecided
from vidllm.prediction.windows import Windows


def input_digests(dataset: Dataset | Windows) -> list[str]:
    """Return for each record what changes with its id, its prompt, or the places and the content of its media."""
    tracks = Identities().of_tracks
    each = ((sample, ids + tracks(sample)) for sample, ids in zip(dataset, dataset.identities(), strict=True))
    described = ((s.id, s.messages, s.tools, [media.to_json() for media in s.media], ids) for s, ids in each)
    return [f"{digest_of(values) % 2**64:016x}" for values in described]


@contextmanager
def earlier_lines(out: Path, about: Line, inputs: Sequence[str]) -> Iterator[dict[int, Line]]:
    """Keep other jobs from the file, and yield the answers that the same call has written. Bad records are retried."""
    if is_stream(out):
        raise VidllmError(f"{out} is not a file. The answers are sorted at the end, so name one.")
    out = out.resolve()
    about_file = out.with_name(f".{out.name}.about")
    with ExitStack() as stack:
        with writing(out):
            out.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(exclusively(about_file))
            except BlockingIOError:
                raise VidllmError(f"Another job is writing {out}. Name another file.") from None
            content = out.read_bytes() if out.exists() else b""
            answers = _answers_in(content) if not content or list(read_lines(about_file)) == [about] else None
            if answers is None:
                raise VidllmError(f"{out} holds other answers: of another model or setting. Name another file.")
            lines = _renumbered(answers, inputs, out)
            write_lines(out, lines.values())
            about_file.write_bytes(json_line(about))
        yield lines


def _answers_in(content: bytes) -> list[Line] | None:
    """Return the lines that have an answer, or None if the file has been changed into something else."""
    try:
        whole = map(json.loads, filter(bytes.strip, content.split(b"\n")[:-1]))  # A kill can leave half a line.
        return [undecided(line) | {"input": str(line["input"])} for line in whole if "error" not in line]
    except (ValueError, KeyError, TypeError):
        return None


def _renumbered(answers: Sequence[Line], inputs: Sequence[str], out: Path) -> dict[int, Line]:
    """Return the answers by their records' present numbers, since records may have been added."""
    numbers: dict[str, list[int]] = {}
    for number, digest in reversed(list(enumerate(inputs))):
        numbers.setdefault(digest, []).append(number)
    lines = {}
    for line in answers:
        if not numbers.get(line["input"]):
            raise VidllmError(
                f"{out} holds other answers: the record, prompt, video or window of {line.get('id')} is not in this "
                "input. Name another file."
            )
        number = numbers[line["input"]].pop()
        lines[number] = line | {"number": number}
    return lines
