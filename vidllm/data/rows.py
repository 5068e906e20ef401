"""Turn one annotation row into a Sample."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vidllm.data.pictures import SUFFIXES
from vidllm.data.storage import is_url
from vidllm.data.tags import place_media
from vidllm.data.turns import ANSWER, CONVERSATION, first, read_turns
from vidllm.errors import BadSample
from vidllm.types import Blob, Media, Message, Sample

VIDEO = ("videos", "video", "video_path", "video_file", "file_name", "filename", "file", "path")
IMAGE = ("images", "image", "image_path")
_TIME_FIELDS = (("start", "start_time"), ("end", "end_time"), ("duration",), ("frame_rate",))
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)")


@dataclass(frozen=True)
class Dialect:
    """What a source's rows leave unsaid."""

    source: str
    media_root: str
    caption_prompt: str | None = None
    frame_rate: float | None = None
    members: Mapping[str, Blob] = field(default_factory=dict)
    """In a shard, the files beside this row, by the names that it may call them."""


def field_name(key: object) -> str:
    return "_".join(str(key).lower().split())


def to_sample(row: Any, default_id: str | int, place: str, dialect: Dialect) -> Sample:
    """A row that cannot be used, or a BadSample in its place, becomes a sample that says why."""
    fields = {field_name(key): value for key, value in row.items()} if isinstance(row, dict) else {}
    id_ = fields.get("id")
    id_ = default_id if id_ in (None, "") else id_ if isinstance(id_, str | int) else str(id_)
    source = str(fields.get("vidllm_source") or dialect.source)
    try:
        if not isinstance(row, dict):
            raise row if isinstance(row, BadSample) else BadSample(f"it is {row!r:.40}, not an object.")
        return Sample(id_, place, source, *_read(fields, dialect))
    except BadSample as error:
        return Sample(id_, place, source, problem=str(error))


def _read(row: dict[str, Any], dialect: Dialect) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    if first(row, ("audio", "audios")):
        raise BadSample("it has audio, which vidllm cannot hear.")
    named: dict[str, Any] = {"video": first(row, VIDEO), "image": first(row, IMAGE)}
    prompt = dialect.caption_prompt or ("Describe the video." if named["video"] else "Describe the image.")
    messages, inline = read_turns(row, prompt)
    videos, images = (
        [_medium(entry, kind, dialect) for entry in [entry for k, entry in inline if k == kind] or _listed(named[kind])]
        for kind in ("video", "image")
    )
    if not videos and not images and first(row, CONVERSATION + ANSWER) is None:
        raise BadSample("it has a caption but no video or image.")
    # A list of pictures where one video belongs is that video's frames.
    if len(videos) > 1 and isinstance(row.get("video"), list) and all(_is_picture(medium) for medium in videos):
        videos = [_medium(row["video"], "video", dialect)]
    times = zip(*(_times(row, keys, len(videos)) for keys in _TIME_FIELDS), strict=True)
    videos = [_clip(video, *own) for video, own in zip(videos, times, strict=True)]
    return place_media(messages, videos, images)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _medium(entry: Any, kind: str, dialect: Dialect) -> Media:
    if kind == "video" and isinstance(entry, list) and entry:
        return Media("frames", tuple(_blob(frame, "frame", dialect) for frame in entry), frame_rate=dialect.frame_rate)
    blobs = (_blob(entry, kind, dialect),)
    return Media("video", blobs, frame_rate=dialect.frame_rate) if kind == "video" else Media("image", blobs)


def _blob(path: Any, kind: str, dialect: Dialect) -> Blob:
    if isinstance(path, dict) and not path.get("bytes"):
        path = first(path, ("path", "url"))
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


def _is_picture(medium: Media) -> bool:
    return medium.kind == "video" and medium.blobs[0].name.lower().endswith(tuple(SUFFIXES))


def _times(row: dict[str, Any], keys: tuple[str, ...], videos: int) -> list[float | None]:
    """One value holds for all of a row's videos; a list has one for each."""
    value = first(row, keys)
    values = value if isinstance(value, list) else [value] * videos
    try:
        if len(values) != videos:
            raise BadSample(f"its {keys[0]} lists {len(values)} times for {videos} videos.")
        return [_seconds(value, keys[0]) for value in values]
    except BadSample:
        if keys[0] not in ("start", "end"):  # Data sets also write "short", or "30000/1001", in such fields.
            return [None] * videos
        raise


def _seconds(value: Any, key: str) -> float | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    try:
        clock = _CLOCK.fullmatch(str(value).strip())
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise BadSample(f"its {key} is {value!r:.40}. Write seconds, such as 12.5, or a time, such as 00:01:30.")
    return seconds


def _clip(video: Media, start: float | None, end: float | None, duration: float | None, rate: float | None) -> Media:
    if end is not None and end <= (start or 0):
        raise BadSample(f"its end ({end:g} s) is not after its start ({start or 0:g} s).")
    return video._replace(start=start, end=end, duration=duration, frame_rate=rate or video.frame_rate)
