"""Turn one record into a Sample."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vidllm.data.annotations.audit import Audit
from vidllm.data.annotations.field_mapping import DEFAULT_FIELDS, FieldMapping
from vidllm.data.annotations.json_reader import MAX_RECORD_CHARACTERS
from vidllm.data.annotations.media_tags import TAG, place_media
from vidllm.data.annotations.messages import Inline, read_tools, read_turns, which_field
from vidllm.data.annotations.preferences import as_pair, chosen_mapping, rejected_mapping
from vidllm.data.annotations.purpose import Purpose
from vidllm.data.annotations.record import Record, field_name, is_blank, parse_list
from vidllm.data.media.file_names import is_image
from vidllm.data.storage import is_url
from vidllm.errors import BadSample, NoMedia
from vidllm.types import FileRef, Media, Message, Sample

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)")
_PLACEHOLDER = re.compile("<bbox>|<ref-object>")
_LONGEST_PATH = 4096
_TIME_KEYS = ("start", "end", "duration", "frame_rate")


@dataclass(frozen=True)
class SourceOptions:
    """The settings of a source that reading its records needs."""

    source: str
    media_root: str
    caption_prompt: str | None = None
    frame_rate: float | None = None
    mapping: FieldMapping = field(default_factory=FieldMapping)
    members: Mapping[str, FileRef] = field(default_factory=dict)
    """In a shard, the files beside this record, by the names that it may call them."""
    purpose: Purpose = field(default_factory=Purpose)


def to_samples(
    raw: Any, default_id: str | int, location: str, source_options: SourceOptions, audit: Audit
) -> Iterator[Sample]:
    """Yield a record's sample: none if the source excludes it, and several if the source has `for_each`."""
    audit.note_present(raw)
    for entry, own in source_options.mapping.expand(raw):
        yield to_sample(own, default_id, location + entry, source_options, audit)


def to_sample(
    raw: Any, default_id: str | int, location: str, source_options: SourceOptions, audit: Audit | None = None
) -> Sample:
    """Return a record's sample. If the record cannot be used, or is a `BadSample`, the sample's `error` says why."""
    if not isinstance(raw, dict):
        problem = str(raw) if isinstance(raw, BadSample) else f"it is {raw!r:.40}, not an object."
        return Sample(default_id, location, source_options.source, error=problem)
    record, id_, source = Record(raw, source_options.mapping.hidden), default_id, source_options.source
    try:
        if (given := source_options.mapping.read(record, "id")) is not None:
            id_ = given if isinstance(given, str | int) else str(given)
        source = str(record.first(("vidllm_source",)) or source)
        sample = _read_pair(record, source_options, Sample(id_, location, source))
        packed = record.first(("vidllm_fields",))
        if kept := source_options.purpose.kept_fields:
            known = packed if isinstance(packed, dict) else {}
            values = ((name, known.get(name, record.get(field_name(name)))) for name in kept)
            sample = replace(
                sample, fields=tuple((name, str(own).strip()) for name, own in values if not is_blank(own))
            )
    except BadSample as error:
        sample = Sample(id_, location, source, error=str(error))
        if audit and isinstance(error, NoMedia):
            audit.note_without_media(record, sample)
    if audit:
        audit.note(record, sample)
    return sample


def _read_pair(record: Record, source_options: SourceOptions, empty: Sample) -> Sample:
    """Return the record's conversation, with the rejected one if the source is read as pairs."""

    def read(mapping: FieldMapping) -> Sample:
        options = source_options if mapping is source_options.mapping else replace(source_options, mapping=mapping)
        return Sample(empty.id, empty.location, empty.source, *_read(record, options), tools=read_tools(record))

    preferences = source_options.purpose.preferences
    chosen = read(mapping := chosen_mapping(record, source_options.mapping, preferences))
    if preferences != "unread" and (other := rejected_mapping(record, mapping)):
        try:
            return as_pair(chosen, read(other), record)
        except BadSample as error:
            raise BadSample(f"in its rejected conversation, {error}") from None
    if preferences == "required":
        raise BadSample(f"it has no rejected answer, which DPO needs. {which_field(record, 'rejected')}")
    return chosen


def _read(record: Record, source_options: SourceOptions) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    if record.first(("audio", "audios")):
        raise BadSample("it has audio, which vidllm cannot hear. To train without it, list that field under `ignore`.")
    named, subject = _named_media(record, source_options.mapping)
    messages, inline = read_turns(
        record, source_options.mapping, subject and (source_options.caption_prompt or f"Describe the {subject}.")
    )
    if sum(len(message.content) + len(message.reasoning_content) for message in messages) > MAX_RECORD_CHARACTERS:
        raise BadSample(f"its text is over {MAX_RECORD_CHARACTERS:,} characters long.")
    videos, images = (_media(kind, named[kind], inline, record, source_options) for kind in ("video", "image"))
    if videos:
        times = zip(*(_times(record, source_options.mapping, key, len(videos)) for key in _TIME_KEYS), strict=True)
        videos = [_clip(video, *own) for video, own in zip(videos, times, strict=True)]
    elif not images:
        _note_blank_media(record, source_options.mapping)
    placed, media = place_media(messages, videos, images)
    media = _with_origins(media, record, source_options.members)
    if not source_options.mapping.format_2:
        _refuse_placeholders(record, placed)
    last = max(turn for turn, message in enumerate(placed) if message.is_trained_on)
    if any(TAG in message.content and message.role != "assistant" for message in placed[last:]):
        raise BadSample("a video or image comes after its last answer, where it affects no loss. Move its tag.")
    return placed, media


def _with_origins(media: tuple[Media, ...], record: Record, members: Mapping[str, FileRef]) -> tuple[Media, ...]:
    """Give the media of a shard that `pack` wrote the identities of the files that they were made from."""
    named = record.first(("vidllm_origins",))
    if not isinstance(named, dict):
        return media
    origins = {members.get(name): origin for name, origin in named.items() if type(origin) is int}
    return tuple(medium._replace(origin=origins.get(medium.files[0])) for medium in media)


def _refuse_placeholders(record: Record, messages: tuple[Message, ...]) -> None:
    """ms-swift fills these in from a record's `objects`, in each model's own way of writing boxes."""
    objects = parse_list(record.peek("objects"))
    found = _PLACEHOLDER.search("\n".join(message.content for message in messages))
    if found and objects and re.search(r"\b(bbox|ref)\b", str(objects)):
        raise BadSample(
            f"its text has ms-swift's placeholder {found[0]}, which would be trained on as it stands. Write the "
            "names and boxes of its `objects` into the text, in the model's own form."
        )


def _named_media(record: Record, mapping: FieldMapping) -> tuple[dict[str, Any], str | None]:
    """Return the record's videos and images as it has them, and which of the two a caption would describe."""
    named = {kind: mapping.read(record, kind) for kind in ("video", "image")}
    named |= {kind: parse_list(value) for kind, value in named.items() if kind in mapping.fields}
    subject = next((kind for kind, value in named.items() if value is not None), None)
    if named["video"] is None and not mapping.sets("video") and (name := record.find(DEFAULT_FIELDS["file"])):
        still = isinstance(record.peek(name), str) and is_image(record.peek(name))
        if not (
            subject and (still or record.peek(name) == named["image"])
        ):  # Else it only says what the image is called.
            named["video"], subject = record.get(name), "image" if still else "video"
    # A list of images where one video belongs is that video's frames.
    frames = named["video"] if "video" in mapping.fields or mapping.name_of(record, "video") == "video" else None
    if isinstance(frames, list) and len(frames) > 1 and all(is_image(_path_in(frame)) for frame in frames):
        named["video"] = [frames]
    return named, subject


def _path_in(entry: Any) -> str:
    return str(entry.get("path") or entry.get("url") if isinstance(entry, dict) else entry).strip()


def _note_blank_media(record: Record, mapping: FieldMapping) -> None:
    """A null is how tables mark a text-only sample. An empty cell is also what merged cells leave."""
    for kind in ("video", "image"):
        names = [mapping.fields[kind]] if kind in mapping.fields else DEFAULT_FIELDS[kind]
        is_empty = any(
            record.peek(name) == "" for name in names if kind in mapping.fields or name not in mapping.hidden
        )
        if is_empty and not mapping.format_2:
            raise BadSample(
                f"its {kind} is blank, as merged cells leave it. Fill it in. For a sample of text alone write null, "
                "or put it in a table without that column."
            )
        if is_empty or kind in mapping.templates:
            record.notes.append(f"have a blank {kind}, and are trained on as text alone.")
            return


def _media(kind: str, named: Any, inline: Inline, record: Record, source_options: SourceOptions) -> list[Media]:
    parts = [(path, part) for own, path, part in inline if own == kind]
    entries = [path for path, _ in parts if path is not None]
    if entries and kind not in source_options.mapping.replaced:
        parts = [(path, part) for path, part in parts if path is not None]
    else:
        entries = named if isinstance(named, list) else [] if named is None else [named]
    media = [_medium(entry, kind, record, source_options) for entry in entries]
    if len(parts) == len(media):
        media = [_with_own_bounds(medium, part) for medium, (_, part) in zip(media, parts, strict=True)]
        if not source_options.mapping.format_2:
            media = [_with_own_rate(medium, part) for medium, (_, part) in zip(media, parts, strict=True)]
    return media


def _medium(entry: Any, kind: str, record: Record, source_options: SourceOptions) -> Media:
    if isinstance(entry, dict) and not entry.get("bytes"):
        inner = record.inner(kind, entry)
        return _with_own_bounds(_medium(inner.first(("path", "url")), kind, inner, source_options), inner)
    if kind == "video" and isinstance(entry, list) and entry:
        frames = (
            frame.get("path") or frame.get("url") or frame if isinstance(frame, dict) else frame for frame in entry
        )
        return Media(
            "frames",
            tuple(_file_ref(frame, "frame", source_options) for frame in frames),
            frame_rate=source_options.frame_rate,
        )
    files = (_file_ref(entry, kind, source_options),)
    return Media("video", files, frame_rate=source_options.frame_rate) if kind == "video" else Media("image", files)


def _with_own_bounds(medium: Media, beside: Record) -> Media:
    """Bounds that stand beside a video's path can mean nothing else."""
    if medium.kind == "image":
        return medium
    start, end = (_seconds(beside.first((*DEFAULT_FIELDS[key], f"video_{key}")), key) for key in ("start", "end"))
    return medium if start is None and end is None else medium._replace(start=start, end=end)


def _with_own_rate(medium: Media, beside: Record) -> Media:
    """Qwen's examples give the rate of a list of frames beside it. Beside a file, `fps` means something else."""
    names = ("frame_rate", "sample_fps", "fps") if medium.kind == "frames" else ("frame_rate",)
    rate = None if medium.kind == "image" else _seconds(beside.first(names), "frame_rate")
    return medium._replace(frame_rate=rate) if rate else medium


def _file_ref(path: Any, kind: str, source_options: SourceOptions) -> FileRef:
    if type(path) is int:  # Some data sets number their videos.
        path = str(path)
    elif isinstance(path, bytes) and len(path) < _LONGEST_PATH:
        with suppress(UnicodeDecodeError):
            path = path.decode()
    if isinstance(path, dict | bytes) or (isinstance(path, str) and path.startswith("data:")):
        raise BadSample(f"its {kind} is embedded in the annotation. Save it as a file, and give the path.")
    if not isinstance(path, str) or not path.strip() or re.search("[\0\ud800-\udfff]", path):
        raise BadSample(f"its {kind} is {path!r:.80}, not a path.")
    name = path.strip().removeprefix("file://")
    if name in source_options.members:
        return source_options.members[name]
    if is_url(name):
        return FileRef(name, name)
    name = name.replace("\\", "/")
    return FileRef(name if name.startswith("/") else f"{source_options.media_root.rstrip('/')}/{name}", name)


def _times(record: Record, mapping: FieldMapping, key: str, videos: int) -> list[float | None]:
    """One value holds for all of a record's videos; a list has one for each."""
    is_named = key in ("start", "end") or key in mapping.fields
    value = mapping.read(record, key) if is_named else record.find((key,)) and record.peek(key)
    values = value if isinstance(value, list) else [value] * videos
    try:
        if len(values) != videos:
            raise BadSample(f"its {key} lists {len(values)} times for {videos} videos.")
        seconds = [_seconds(value, key) for value in values]
    except BadSample:
        if is_named:
            raise
        return [None] * videos  # Data sets also write "short", or "30000/1001", in such fields. They stay unread.
    if not is_named and value is not None:
        record.get(key)
    return seconds


def _seconds(value: Any, key: str) -> float | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    try:
        clock = _CLOCK.fullmatch(str(value).strip())
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        comma = ", which has a decimal comma" if re.fullmatch(r"[\d:]+,\d+", str(value)) else ""
        raise BadSample(f"its {key} is {value!r:.40}{comma}. Write seconds, such as 12.5, or a time, such as 00:01:30.")
    return seconds


def _clip(video: Media, start: float | None, end: float | None, duration: float | None, rate: float | None) -> Media:
    start, end = start if video.start is None else video.start, end if video.end is None else video.end
    if end is not None and end <= (start or 0):
        raise BadSample(f"its end ({end:g} s) is not after its start ({start or 0:g} s).")
    return video._replace(start=start, end=end, duration=duration, frame_rate=rate or video.frame_rate)
