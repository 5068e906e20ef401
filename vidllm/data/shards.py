"""Index WebDataset shards by offset. Only annotations are read; no member is ever unpickled or unpacked."""

import json
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from vidllm.data import packed_frames, pictures
from vidllm.data.json_files import MAX_ROW_CHARACTERS
from vidllm.data.rows import IMAGE, VIDEO, Dialect, field_name, to_sample
from vidllm.data.storage import kept_copy, open_span, size_of
from vidllm.data.turns import CONVERSATION, first
from vidllm.data.video import natural_order
from vidllm.errors import BadSample, VidllmError, a_few
from vidllm.types import Blob, Sample

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".gif", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".3gp", ".ogv", ".mxf", ".h264", ".hevc", ".ivf", ".video", packed_frames.SUFFIX),
)
_NOTES = ("json", "txt")


def read_shard(path: str, dialect: Dialect) -> list[Sample]:
    """Samples come in the order of their first members. A sample's members need not be adjacent."""
    groups: dict[str, list[tuple[str, Blob, bytes]]] = {}
    for blob, text in _members(path):
        folder, _, base = blob.name.rpartition("/")
        stem, _, field = base.partition(".")
        if stem and field and not stem.startswith("__"):  # Hidden files, such as those that macOS adds, have no stem.
            groups.setdefault(f"{folder}/{stem}" if folder else stem, []).append((field.lower(), blob, text))
    return [_sample(key, members, f"{path}:{key}", dialect) for key, members in groups.items()]


def _members(path: str) -> Iterator[tuple[Blob, bytes]]:
    kept_copy(path).unlink(missing_ok=True)
    try:
        size = size_of(path)
        with open_span(path, 0, size) as file, tarfile.open(fileobj=file, mode="r:") as shard:
            for member in shard:
                if member.isreg():
                    text = b""
                    if member.name.lower().endswith(_NOTES) and member.size <= MAX_ROW_CHARACTERS:
                        file.seek(member.offset_data)
                        text = file.read(member.size)
                    yield Blob(path, member.name.removeprefix("./"), member.offset_data, member.size), text
            # tarfile takes a missing or damaged header for the end of the archive.
            file.seek(shard.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        raise VidllmError(
            f"{path} is cut off, compressed or no tar file ({error}). Shards must be plain tars."
        ) from None
    except OSError as error:
        raise VidllmError(f"Cannot read the shard {path}: {error}.") from None


def _sample(key: str, members: list[tuple[str, Blob, bytes]], place: str, dialect: Dialect) -> Sample:
    blobs = {field: blob for field, blob, _ in sorted(members, key=lambda member: natural_order(member[0]))}
    try:
        if len(blobs) < len(members):
            raise BadSample("two members have the same name.")
        row = _annotation(key, {field: text for field, _, text in members})
    except BadSample as error:
        return to_sample(error, key, place, dialect)
    videos = [field for field in blobs if f".{field}".endswith(VIDEO_SUFFIXES)]
    images = [field for field in blobs if PurePosixPath(f"x.{field}").suffix in pictures.SUFFIXES]
    names = blobs | {blob.name: blob for blob in blobs.values()}
    if (videos or images) and not _names_members(row, names):
        row = _with_members(row, videos, images)
    return to_sample(row, key, place, replace(dialect, members=names))


def _annotation(key: str, texts: dict[str, bytes]) -> dict[str, Any]:
    if not texts.keys() & set(_NOTES):
        dotted = any(field.endswith(_NOTES) for field in texts)
        cause = "A key ends at its first dot, so name the members without dots." if dotted else "Add one."
        raise BadSample(
            f"it has no {key}.json or {key}.txt, only {a_few(f'{key}.{field}' for field in texts)}. {cause}"
        )
    try:
        row = json.loads(texts.get("json", b"{}"))
        caption = texts.get("txt", b"").decode("utf-8-sig").replace("\r\n", "\n").strip()
    except (ValueError, RecursionError) as error:
        raise BadSample(f"its annotation is not valid JSON or UTF-8: {error}.") from None
    if not isinstance(row, dict):
        raise BadSample(f"{key}.json is not an object.")
    row = {field_name(name): value for name, value in row.items()}
    if row.get("clips"):  # video2dataset has cut the clip already; such times refer to the video that it came from.
        row = {name: value for name, value in row.items() if not name.startswith(("start", "end", "duration"))}
    return row | {"caption": caption} if caption else row


def _names_members(row: dict[str, Any], names: dict[str, Blob]) -> bool:
    def paths(value: Any) -> list[Any]:
        return [path for entry in value for path in paths(entry)] if isinstance(value, list) else [value]

    named = paths([first(row, VIDEO) or [], first(row, IMAGE) or []])
    return bool(named) and all(isinstance(path, str) and path in names for path in named)


def _with_members(row: dict[str, Any], videos: list[str], images: list[str]) -> dict[str, Any]:
    """Put the members in place of the paths that the row had before it was packed."""
    if not videos and first(row, ("video", "videos")) and not first(row, IMAGE):
        media: dict[str, Any] = {"videos": [images]}
    else:
        media = {"videos": videos, "images": images}
    turns = first(row, CONVERSATION)
    for turn in turns if isinstance(turns, list) else []:
        if isinstance(turn, dict) and isinstance(parts := turn.get("content"), list):
            turn["content"] = [
                {"type": p.get("type"), "text": p.get("text")} if isinstance(p, dict) else p for p in parts
            ]
    return {name: value for name, value in row.items() if name not in VIDEO + IMAGE} | media
