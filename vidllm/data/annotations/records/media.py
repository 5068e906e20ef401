"""Find a record's videos, images and sounds, with their bounds and their own settings."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

from pydantic import ValidationError

from vidllm.config import SourceConfig, SourceVideoConfig
from vidllm.data.annotations.record import Record, is_blank, parse_list
from vidllm.data.annotations.records.field_mapping import DEFAULT_FIELDS, FieldMapping, ReadOptions
from vidllm.data.annotations.records.messages import Inline
from vidllm.data.media.file_names import is_image, is_sound
from vidllm.data.storage import is_url
from vidllm.errors import BadSample, without_secrets
from vidllm.types import FileRef, Media

_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)")
_LONGEST_PATH = 4096
_TIME_KEYS = ("start", "end", "duration", "frame_rate")


@dataclass(frozen=True)
class SourceOptions:
    """All that reading the records of one of a source's files needs."""

    config: SourceConfig
    """With its name."""
    media_root: str
    mapping: FieldMapping
    run: ReadOptions
    members: Mapping[str, FileRef] = field(default_factory=dict)
    """In a shard, the files beside this record, by the names that it may call them."""

    @property
    def source(self) -> str:
        """The source's name."""
        return self.config.name or PurePosixPath(without_secrets(self.config.path)).name


def named_media(record: Record, mapping: FieldMapping) -> tuple[dict[str, Any], str | None]:
    """Return the record's videos, images and sounds as it has them, and which kind a caption would describe."""
    named = {kind: mapping.read(record, kind) for kind in ("video", "image")}
    named["audio"] = mapping.read(record, "audio") or None
    if named["audio"] and not mapping.reads_sound:
        raise BadSample("it has audio, which vidllm cannot hear. To train without it, list that field under `ignore`.")
    named |= {kind: parse_list(value) for kind, value in named.items() if kind in mapping.fields}
    subject = next((kind for kind, value in named.items() if value is not None), None)
    if named["video"] is None and not mapping.sets("video") and (name := record.find(DEFAULT_FIELDS["file"])):
        still = isinstance(record.peek(name), str) and is_image(record.peek(name))
        is_images_name = named["image"] is not None and (still or record.peek(name) == named["image"])
        if mapping.reads_sound and is_sound(str(record.peek(name))):
            named["audio"] = named["audio"] or record.get(name)
            subject = subject or "audio"
        elif not is_images_name:
            named["video"] = record.get(name)
            subject = "image" if still else "video"
    # A list of images where one video belongs is that video's frames.
    frames = named["video"] if "video" in mapping.fields or mapping.name_of(record, "video") == "video" else None
    if isinstance(frames, list) and len(frames) > 1 and all(is_image(_path_in(frame)) for frame in frames):
        named["video"] = [frames]
    return named, subject


def read_media(
    named: Mapping[str, Any], inline: Inline, record: Record, options: SourceOptions
) -> list[Sequence[Media]]:
    """Return a record's videos, images and sounds, from the fields that name them and from the parts of its turns."""
    videos, images, sounds = (_media(kind, value, inline, record, options) for kind, value in named.items())
    if clips := videos or sounds:
        times = [_times(record, options.mapping, key, len(clips)) for key in _TIME_KEYS]
        clips[:] = map(_clip, list(clips), *times)
    elif not images:
        _note_blank_media(record, options.mapping)
    media = _with_origins((*videos, *images, *sounds), record, options.members)
    if options.run.format is None:
        media = _with_video_settings(media, record, options)
    seen = len(videos) + len(images)
    return [media[: len(videos)], media[len(videos) : seen], media[seen:]]


def _with_origins(media: tuple[Media, ...], record: Record, members: Mapping[str, FileRef]) -> tuple[Media, ...]:
    """Give the media of a shard that `pack` wrote the identities of the files that they were made from."""
    named = record.first(("vidllm_origins",))
    if not isinstance(named, dict):
        return media
    origins = {members.get(name): origin for name, origin in named.items() if type(origin) is int}
    return tuple(medium._replace(origin=origins.get(medium.files[0])) for medium in media)


def _path_in(entry: Any) -> str:
    return str(entry.get("path") or entry.get("url") if isinstance(entry, dict) else entry).strip()


def _note_blank_media(record: Record, mapping: FieldMapping) -> None:
    """Refuse an empty cell, which merged cells leave. A null is how tables mark a text-only sample."""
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


def _media(kind: str, named: Any, inline: Inline, record: Record, options: SourceOptions) -> list[Media]:
    parts = [(path, part) for of_part, path, part in inline if of_part == kind]
    entries = [path for path, _ in parts if path is not None]
    if entries and kind not in options.mapping.replaced:
        parts = [(path, part) for path, part in parts if path is not None]
    else:
        entries = named if isinstance(named, list) else [] if named is None else [named]
    media = [_medium(entry, kind, record, options) for entry in entries]
    if len(parts) == len(media):
        media = [_with_own_bounds(medium, part) for medium, (_, part) in zip(media, parts, strict=True)]
        if not options.mapping.format_2:
            media = [_with_own_rate(medium, part) for medium, (_, part) in zip(media, parts, strict=True)]
        if options.run.format is None:
            media = [_with_own_sampling(medium, part) for medium, (_, part) in zip(media, parts, strict=True)]
    return media


def _medium(entry: Any, kind: str, record: Record, options: SourceOptions) -> Media:
    if isinstance(entry, dict) and not entry.get("bytes"):
        inner = record.inner(kind, entry)
        return _with_own_bounds(_medium(inner.first(("path", "url")), kind, inner, options), inner)
    if kind == "video" and isinstance(entry, list) and entry:
        frames = (
            frame.get("path") or frame.get("url") or frame if isinstance(frame, dict) else frame for frame in entry
        )
        return Media(
            "frames",
            tuple(_file_ref(frame, "frame", options) for frame in frames),
            frame_rate=options.config.frame_rate,
        )
    files = (_file_ref(entry, kind, options),)
    if kind == "video":
        return Media("video", files, frame_rate=options.config.frame_rate)
    return Media("image" if kind == "image" else "sound", files)


def _with_own_bounds(medium: Media, beside: Record) -> Media:
    """Read the bounds that stand beside a video's path, which can mean nothing else."""
    if medium.kind == "image":
        return medium
    kind = "audio" if medium.kind == "sound" else "video"
    start, end = (_seconds(beside.first((*DEFAULT_FIELDS[key], f"{kind}_{key}")), key) for key in ("start", "end"))
    return medium if start is None and end is None else medium._replace(start=start, end=end)


def _with_own_rate(medium: Media, beside: Record) -> Media:
    """Read the rate of a list of frames, which Qwen's records give beside it. Beside a file, `fps` is a setting."""
    names = ("frame_rate", "sample_fps", "fps") if medium.kind == "frames" else ("frame_rate",)
    rate = None if medium.kind == "image" else _seconds(beside.first(names), "frame_rate")
    return medium._replace(frame_rate=rate) if rate else medium


def _with_own_sampling(medium: Media, beside: Record) -> Media:
    """Read how many frames to take, as Qwen's records say it beside a video."""
    if medium.kind == "image":
        return medium
    settings = {"num_frames": beside.first(("nframes", "num_frames")), "max_frames": beside.first(("max_frames",))}
    settings["fps"] = beside.first(("fps",)) if medium.kind == "video" else None
    return medium._replace(overrides=_video_settings(settings).overrides or None)


def _with_video_settings(media: Sequence[Media], record: Record, options: SourceOptions) -> tuple[Media, ...]:
    """Return the media with the settings of the source, of the record and of each one itself. The later ones hold."""
    named = options.mapping.fields
    shared: SourceVideoConfig = options.config.video
    if of_record := {key: record.get(named[key]) for key in ("fps", "num_frames") if key in named}:
        shared = shared.under(_video_settings(of_record, named))
    packed = record.first(("vidllm_video",))
    by_file = {options.members.get(name): packed[name] for name in packed} if isinstance(packed, dict) else {}
    found = []
    for medium in media:
        given = by_file.get(medium.files[0]) or dict(medium.overrides or ())
        settings = shared.under(_video_settings(given)) if given else shared
        found.append(medium._replace(overrides=settings.overrides or None))
    return tuple(found)


def _video_settings(values: Any, names: Mapping[str, Any] | None = None) -> SourceVideoConfig:
    """Return checked settings. `names` has what the record calls them, where that differs."""
    try:
        return SourceVideoConfig(**{key: value for key, value in dict(values).items() if not is_blank(value)})
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        reason = problem["msg"].replace("Input", "it")
        raise BadSample(f"its {(names or {}).get(key, key)} is {problem['input']!r:.40}, but {reason}.") from None
    except (TypeError, ValueError):
        raise BadSample(f"its video settings are {values!r:.40}, not an object.") from None


def _file_ref(path: Any, kind: str, options: SourceOptions) -> FileRef:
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
    if name in options.members:
        return options.members[name]
    if is_url(name):
        return FileRef(name, name)
    name = name.replace("\\", "/")
    return FileRef(name if name.startswith("/") else f"{options.media_root.rstrip('/')}/{name}", name)


def _times(record: Record, mapping: FieldMapping, key: str, videos: int) -> list[float | None]:
    """Return a time for each of a record's videos. One value holds for all, and a list has one for each."""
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
    start = start if video.start is None else video.start
    end = end if video.end is None else video.end
    if end is not None and end <= (start or 0):
        raise BadSample(f"its end ({end:g} s) is not after its start ({start or 0:g} s).")
    return video._replace(start=start, end=end, duration=duration, frame_rate=rate or video.frame_rate)
