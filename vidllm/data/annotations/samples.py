"""Turn one record into a Sample."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from vidllm.data.annotations.audit import Audit
from vidllm.data.annotations.field_mapping import USUAL, Form
from vidllm.data.annotations.json_reader import MAX_ROW_CHARACTERS
from vidllm.data.annotations.media_tags import TAG, place_media
from vidllm.data.annotations.messages import Inline, read_tools, read_turns
from vidllm.data.annotations.record import Record, parse_list
from vidllm.data.media.file_names import is_picture
from vidllm.data.storage import is_url
from vidllm.errors import BadSample, NoMedia
from vidllm.types import Blob, Media, Message, Sample

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)")
_LONGEST_PATH = 4096
_TIME_KEYS = ("start", "end", "duration", "frame_rate")


@dataclass(frozen=True)
class Dialect:
    """What a source's records leave unsaid."""

    source: str
    media_root: str
    caption_prompt: str | None = None
    frame_rate: float | None = None
    form: Form = field(default_factory=Form)
    members: Mapping[str, Blob] = field(default_factory=dict)
    """In a shard, the files beside this record, by the names that it may call them."""


def to_samples(row: Any, default_id: str | int, place: str, dialect: Dialect, audit: Audit) -> Iterator[Sample]:
    """Yield a record's sample: none if the source excludes it, and several if the source has `for_each`."""
    audit.note_present(row)
    for entry, own in dialect.form.expand(row):
        yield to_sample(own, default_id, place + entry, dialect, audit)


def to_sample(row: Any, default_id: str | int, place: str, dialect: Dialect, audit: Audit | None = None) -> Sample:
    """A record that cannot be used, or a BadSample in its place, becomes a sample that says why."""
    if not isinstance(row, dict):
        problem = str(row) if isinstance(row, BadSample) else f"it is {row!r:.40}, not an object."
        return Sample(default_id, place, dialect.source, problem=problem)
    record, id_, source = Record(row, dialect.form.hidden), default_id, dialect.source
    try:
        if (given := dialect.form.read(record, "id")) is not None:
            id_ = given if isinstance(given, str | int) else str(given)
        source = str(record.first(("vidllm_source",)) or source)
        sample = Sample(id_, place, source, *_read(record, dialect), tools=read_tools(record))
    except BadSample as error:
        sample = Sample(id_, place, source, problem=str(error))
        if audit and isinstance(error, NoMedia):
            audit.note_without_media(record, sample)
    if audit:
        audit.note(record, sample)
    return sample


def _read(record: Record, dialect: Dialect) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    if record.first(("audio", "audios")):
        raise BadSample("it has audio, which vidllm cannot hear. To train without it, list that field under `ignore`.")
    named, subject = _named_media(record, dialect.form)
    messages, inline = read_turns(
        record, dialect.form, subject and (dialect.caption_prompt or f"Describe the {subject}.")
    )
    if sum(len(message.content) + len(message.reasoning_content) for message in messages) > MAX_ROW_CHARACTERS:
        raise BadSample(f"its text is over {MAX_ROW_CHARACTERS:,} characters long.")
    videos, images = (_media(kind, named[kind], inline, record, dialect) for kind in ("video", "image"))
    if videos:
        times = zip(*(_times(record, dialect.form, key, len(videos)) for key in _TIME_KEYS), strict=True)
        videos = [_clip(video, *own) for video, own in zip(videos, times, strict=True)]
    elif not images:
        _note_blank_media(record, dialect.form)
    placed, media = place_media(messages, videos, images)
    last = max(turn for turn, message in enumerate(placed) if message.is_learnt)
    if any(TAG in message.content and message.role != "assistant" for message in placed[last:]):
        raise BadSample("a video or image comes after its last answer, where nothing is learnt from it. Move its tag.")
    return placed, media


def _named_media(record: Record, form: Form) -> tuple[dict[str, Any], str | None]:
    """Return the record's videos and images as it has them, and which of the two a caption would describe."""
    named = {kind: form.read(record, kind) for kind in ("video", "image")}
    named |= {kind: parse_list(value) for kind, value in named.items() if kind in form.fields}
    subject = next((kind for kind, value in named.items() if value is not None), None)
    if named["video"] is None and not form.sets("video") and (name := record.find(USUAL["file"])):
        still = isinstance(record.peek(name), str) and is_picture(record.peek(name))
        if not (
            subject and (still or record.peek(name) == named["image"])
        ):  # Else it only says what the image is called.
            named["video"], subject = record.get(name), "image" if still else "video"
    # A list of pictures where one video belongs is that video's frames.
    frames = named["video"] if "video" in form.fields or form.name_of(record, "video") == "video" else None
    if isinstance(frames, list) and len(frames) > 1 and all(is_picture(_path_in(frame)) for frame in frames):
        named["video"] = [frames]
    return named, subject


def _path_in(entry: Any) -> str:
    return str(entry.get("path") or entry.get("url") if isinstance(entry, dict) else entry).strip()


def _note_blank_media(record: Record, form: Form) -> None:
    """A null is how tables mark a text-only sample. An empty cell is also what merged cells leave."""
    for kind in ("video", "image"):
        if form.sets(kind) or any(record.fields.get(name) == "" for name in USUAL[kind]):
            record.notes.append(f"have a blank {kind}, and are learnt as text alone. Merged cells leave such blanks.")
            return


def _media(kind: str, named: Any, inline: Inline, record: Record, dialect: Dialect) -> list[Media]:
    parts = [(path, part) for own, path, part in inline if own == kind]
    entries = [path for path, _ in parts if path is not None]
    if entries:
        parts = [(path, part) for path, part in parts if path is not None]
    else:
        entries = named if isinstance(named, list) else [] if named is None else [named]
    media = [_medium(entry, kind, record, dialect) for entry in entries]
    if len(parts) == len(media):
        media = [_with_own_bounds(medium, part) for medium, (_, part) in zip(media, parts, strict=True)]
    return media


def _medium(entry: Any, kind: str, record: Record, dialect: Dialect) -> Media:
    if isinstance(entry, dict) and not entry.get("bytes"):
        inner = record.inner(kind, entry)
        return _with_own_bounds(_medium(inner.first(("path", "url")), kind, inner, dialect), inner)
    if kind == "video" and isinstance(entry, list) and entry:
        frames = (
            frame.get("path") or frame.get("url") or frame if isinstance(frame, dict) else frame for frame in entry
        )
        return Media("frames", tuple(_blob(frame, "frame", dialect) for frame in frames), frame_rate=dialect.frame_rate)
    blobs = (_blob(entry, kind, dialect),)
    return Media("video", blobs, frame_rate=dialect.frame_rate) if kind == "video" else Media("image", blobs)


def _with_own_bounds(medium: Media, beside: Record) -> Media:
    """Bounds that stand beside a video's path can mean nothing else."""
    if medium.kind == "image":
        return medium
    start, end = (_seconds(beside.first((*USUAL[key], f"video_{key}")), key) for key in ("start", "end"))
    return medium if start is None and end is None else medium._replace(start=start, end=end)


def _blob(path: Any, kind: str, dialect: Dialect) -> Blob:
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
    if name in dialect.members:
        return dialect.members[name]
    if is_url(name):
        return Blob(name, name)
    name = name.replace("\\", "/")
    return Blob(name if name.startswith("/") else f"{dialect.media_root.rstrip('/')}/{name}", name)


def _times(record: Record, form: Form, key: str, videos: int) -> list[float | None]:
    """One value holds for all of a record's videos; a list has one for each."""
    is_bound = key in ("start", "end")
    value = form.read(record, key) if is_bound else record.find((key,)) and record.peek(key)
    values = value if isinstance(value, list) else [value] * videos
    try:
        if len(values) != videos:
            raise BadSample(f"its {key} lists {len(values)} times for {videos} videos.")
        seconds = [_seconds(value, key) for value in values]
    except BadSample:
        if is_bound:
            raise
        return [None] * videos  # Data sets also write "short", or "30000/1001", in such fields. They stay unread.
    if not is_bound and value is not None:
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
