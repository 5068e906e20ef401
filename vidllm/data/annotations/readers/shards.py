"""Index WebDataset shards by offset. Only annotations are read; no member is ever unpickled or unpacked."""

import json
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from vidllm.data.annotations.audit import Audit
from vidllm.data.annotations.record import MAX_RECORD_CHARACTERS, Record, from_pairs
from vidllm.data.annotations.records.field_mapping import DEFAULT_FIELDS
from vidllm.data.annotations.records.media import SourceOptions
from vidllm.data.annotations.samples import to_samples
from vidllm.data.media.file_names import VIDEO_SUFFIXES, in_frame_order, is_image, is_sound, natural_order
from vidllm.data.storage import kept_copy, open_span, size_of
from vidllm.errors import BadSample, VidllmError, format_list, json_cause
from vidllm.types import FileRef, Sample

_NOTES = ("json", "txt")
_LARGEST_NOTE = 1 << 26
_VIDEO = (*DEFAULT_FIELDS["video"], *DEFAULT_FIELDS["file"])
_PATHS_IN_PARTS = ("video", "video_url", "image", "image_url", "path", "url")

Members = list[tuple[str, FileRef, bytes]]
"""A sample's members: what follows the key in each one's name, its bytes, and its content if it is an annotation."""


def by_key(members: Iterable[tuple[FileRef, bytes]]) -> dict[str, Members]:
    """Return the members by key, in the order of their first members. A sample's members need not be adjacent."""
    groups: dict[str, Members] = {}
    for ref, text in members:
        folder, _, base = ref.name.rpartition("/")
        stem, _, field = base.partition(".")
        if stem and field and not stem.startswith("__"):  # Hidden files, such as those that macOS adds, have no stem.
            groups.setdefault(f"{folder}/{stem}" if folder else stem, []).append((field.lower(), ref, text))
    return groups


def shard_samples(
    key: str, members: Members, location: str, source_options: SourceOptions, audit: Audit
) -> Iterator[Sample]:
    """Yield the samples of the members that share one key in a shard."""
    files = {field: ref for field, ref, _ in sorted(members, key=lambda member: natural_order(member[0]))}
    try:
        if len(files) < len(members):
            raise BadSample("two members have the same name.")
        record = _annotation(key, {field: text for field, _, text in members})
    except BadSample as error:
        return to_samples(error, key, location, source_options, audit)
    videos = [field for field in files if f".{field}".endswith(VIDEO_SUFFIXES)]
    images = in_frame_order(field for field in files if is_image(f".{field}"))
    names = files | {ref.name: ref for ref in files.values()}
    is_mapped = source_options.mapping.sets("video") or source_options.mapping.sets("image")
    if (videos or images) and not is_mapped and not _names_members(record, names):
        record = _with_members(record, videos, images)
    sounds = _sound_members(record, files, source_options) if source_options.mapping.reads_sound else []
    if sounds and not (videos or images or _first(record, DEFAULT_FIELDS["audio"])):
        record["audios"] = sounds
    # Any other member counts as a field, so that it is reported if nothing reads it.
    read = (*_NOTES, *videos, *images, *sounds)
    record |= {f"key.{field}": ref.name for field, ref in files.items() if field not in read}
    return to_samples(record, key, location, replace(source_options, members=names), audit)


def read_members(path: str) -> Iterator[tuple[FileRef, bytes]]:
    """Yield each of a shard's files, with its content if it is an annotation."""
    kept_copy(path).unlink(missing_ok=True)
    try:
        size = size_of(path)
        with open_span(path, 0, size) as file, tarfile.open(fileobj=file, mode="r:") as shard:
            stored: dict[str, tarfile.TarInfo] = {}
            for member in shard:
                # tar stores a file once, however many names it has.
                data = stored.get(member.linkname, member) if member.islnk() else member
                if data.isreg():
                    stored[member.name] = data
                    text = b""
                    if member.name.lower().endswith(_NOTES) and data.size <= _LARGEST_NOTE:
                        file.seek(data.offset_data)
                        text = file.read(data.size)
                    yield FileRef(path, member.name.removeprefix("./"), data.offset_data, data.size), text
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


def _annotation(key: str, texts: dict[str, bytes]) -> dict[str, Any]:
    if not texts.keys() & set(_NOTES):
        dotted = any(field.endswith(_NOTES) for field in texts)
        cause = "A key ends at its first dot, so name the members without dots." if dotted else "Add one."
        raise BadSample(
            f"it has no {key}.json or {key}.txt, only {format_list(f'{key}.{field}' for field in texts)}. {cause}"
        )
    if any(len(text) > MAX_RECORD_CHARACTERS for text in texts.values()):
        raise BadSample(f"its annotation is over {MAX_RECORD_CHARACTERS:,} bytes long.")
    try:
        record = json.loads(texts.get("json", b"{}"), object_pairs_hook=from_pairs)
        caption = texts.get("txt", b"").decode("utf-8-sig").replace("\r\n", "\n").strip()
    except (ValueError, RecursionError) as error:
        cause = json_cause(error) if isinstance(error, json.JSONDecodeError) else str(error)
        raise BadSample(f"its annotation is not valid JSON or UTF-8: {cause}.") from None
    if not isinstance(record, dict):
        raise BadSample(f"{key}.json is not an object.")
    record = Record(record).fields
    if record.get("clips"):  # video2dataset has cut the clip already; such times refer to the video that it came from.
        record = {name: value for name, value in record.items() if not name.startswith(("start", "end", "duration"))}
    return record | {"caption": caption} if caption else record


def _first(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((record[name] for name in names if record.get(name)), [])


def _sound_members(record: dict[str, Any], files: dict[str, FileRef], options: SourceOptions) -> list[str]:
    """Return the sounds that the record names, or else all of a sample that has nothing to see."""
    sounds = [field for field in files if is_sound(f".{field}")]
    if options.mapping.sets("audio") or len(sounds) == len(files.keys() - set(_NOTES)):
        return sounds
    named = str([record.get(name) for name in (*DEFAULT_FIELDS["audio"], "rejected_audios")])
    return [field for field in sounds if field in named]


def _names_members(record: dict[str, Any], names: dict[str, FileRef]) -> bool:
    def paths(value: Any) -> list[Any]:
        if isinstance(value, list):
            return [path for entry in value for path in paths(entry)]
        return [value.get("path") if isinstance(value, dict) else value]

    named = paths([_first(record, _VIDEO), _first(record, DEFAULT_FIELDS["image"])])
    return bool(named) and all(isinstance(path, str) and path in names for path in named)


def _with_members(record: dict[str, Any], videos: list[str], images: list[str]) -> dict[str, Any]:
    """Put the members in place of the paths that the record had before it was packed."""
    if not videos and _first(record, ("video", "videos")) and not _first(record, DEFAULT_FIELDS["image"]):
        media: dict[str, Any] = {"videos": [images]}
    elif len(videos) == 1 and isinstance(record.get("video"), dict):  # It may have bounds.
        media = {"video": record["video"] | {"path": videos[0], "url": None, "bytes": None}, "images": images}
    else:
        media = {"videos": videos, "images": images}
    turns = _first(record, DEFAULT_FIELDS["conversation"])
    for turn in turns if isinstance(turns, list) else []:
        if isinstance(turn, dict) and isinstance(parts := turn.get("content"), list):
            turn["content"] = [
                part | dict.fromkeys(_PATHS_IN_PARTS) if isinstance(part, dict) else part for part in parts
            ]
    return {name: value for name, value in record.items() if name not in _VIDEO + DEFAULT_FIELDS["image"]} | media
