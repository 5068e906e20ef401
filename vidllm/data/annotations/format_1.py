"""Read records as the release of format 1 did, mistakes included. Do not change what it gives.

A checkpoint records a fingerprint of its samples. A run of that release whose records are read differently today can
be continued only with these.
"""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vidllm.data.annotations.readers.shards import Members, by_key, read_members
from vidllm.data.annotations.readers.tables import find_header, named_cells, read_parquet
from vidllm.data.annotations.records.media import SourceOptions
from vidllm.data.annotations.sources import Source
from vidllm.data.media.file_names import natural_order
from vidllm.data.storage import is_url
from vidllm.errors import BadSample, VidllmError, without_secrets
from vidllm.types import FileRef, Media, Message, Sample, place_media

_VIDEO = ("videos", "video", "video_path", "video_file", "file_name", "filename", "file", "path")
_IMAGE = ("images", "image", "image_path")
_CONVERSATION = ("messages", "conversations", "conversation")
_ANSWER = ("answer", "response", "completion", "output", "a")
_PICTURES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif")
_VIDEOS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".flv", ".gif", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"),
    *(".wmv", ".3gp", ".ogv", ".mxf", ".h264", ".hevc", ".ivf", ".video", ".frames.npz"),
)
_ROLES: dict[str, Any] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
}
_PROBLEM = "the release that began this run could not read it. `vidllm check` tells whether a new run could."
_RECORD_START = re.compile(r"[^\s\ufeff,\]]")
_UNREADABLE = (BadSample, ValueError, KeyError, RecursionError)


def read(source: Source) -> Iterator[tuple[int, Sample]]:
    """Yield each sample of a source with the number of its file."""
    numbers = itertools.count()
    for file, path in enumerate(source.files):
        options = source.source_options(path)
        if source.is_sharded:
            stored = {ref.offset: (ref, text) for ref, text in reversed(list(read_members(path)))}  # Without links.
            for key, members in by_key(stored[offset] for offset in sorted(stored)).items():
                yield file, _shard_sample(key, members, f"{without_secrets(path)}:{key}", options)
            continue
        in_table = path.lower().endswith((".csv", ".tsv"))
        read_file = read_parquet if path.lower().endswith(".parquet") else _read_table if in_table else _read_json
        try:
            for line, record in read_file(Path(path)):
                yield file, to_sample(record, next(numbers), f"{path}:{line}", options, in_table)
        except (OSError, ValueError, RecursionError, csv.Error) as error:
            raise VidllmError(f"Cannot read {path}: {error}.") from None


def _read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield the records of a list or of JSON Lines. Of a key that is repeated, the last value holds."""
    text = path.read_text(encoding="utf-8-sig")
    decode = json.JSONDecoder().raw_decode
    line = 1
    start = 0
    end = text.index("[") + 1 if re.match(r"[\s\ufeff]*\[", text) else 0
    while found := _RECORD_START.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        record, end = decode(text, start)
        yield line, record


def _read_table(path: Path) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(1 << 26)
    with path.open(encoding="utf-8-sig") as file:
        lines = list(file)
    skipped, separator, names = find_header(path, lines[:20], ())
    reader = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=True, strict=True)
    for row in reader:
        cells = [cell.strip() for cell in row]
        if any(cells):
            yield skipped + reader.line_num, named_cells(names, cells, separator)


def to_sample(
    record: Any, default_id: str | int, location: str, source_options: SourceOptions, in_table: bool = False
) -> Sample:
    """Return the sample that the first release made of a record."""
    fields = _fields(record) if isinstance(record, dict) else {}
    for name in fields.keys() & {*_CONVERSATION, *_VIDEO, *_IMAGE} if in_table else ():
        with suppress(ValueError, RecursionError):
            fields[name] = json.loads(fields[name]) if fields[name].startswith("[") else fields[name]
    id_ = fields.get("id")
    id_ = default_id if id_ in (None, "") else id_ if isinstance(id_, str | int) else str(id_)
    source = str(fields.get("vidllm_source") or source_options.source)
    try:
        return Sample(id_, location, source, *_read(fields, source_options))
    except _UNREADABLE:
        return Sample(id_, location, source, error=_PROBLEM)


def _shard_sample(key: str, members: Members, location: str, source_options: SourceOptions) -> Sample:
    """Return the sample that the first release made of a shard's members."""
    files = {field: ref for field, ref, _ in sorted(members, key=lambda member: natural_order(member[0]))}
    texts = {field: text for field, _, text in members}
    try:
        stored = json.loads(texts.get("json", b"{}"))
        caption = texts.get("txt", b"").decode("utf-8-sig").replace("\r\n", "\n").strip()
        _require(len(files) == len(members) and isinstance(stored, dict))
    except _UNREADABLE:
        return to_sample(None, key, location, source_options)
    record = _fields(stored) | ({"caption": caption} if caption else {})
    if record.get("clips"):
        record = {name: value for name, value in record.items() if not name.startswith(("start", "end", "duration"))}
    videos, images = ([field for field in files if f".{field}".endswith(ends)] for ends in (_VIDEOS, _PICTURES))
    names = files | {ref.name: ref for ref in files.values()}
    named = _flat([_first(record, _VIDEO) or [], _first(record, _IMAGE) or []])
    if (videos or images) and not (named and all(isinstance(path, str) and path in names for path in named)):
        are_frames = not videos and _first(record, ("video", "videos")) and not _first(record, _IMAGE)
        turns = _first(record, _CONVERSATION)
        for turn in turns if isinstance(turns, list) else []:
            if isinstance(turn, dict) and isinstance(parts := turn.get("content"), list):
                turn["content"] = [{k: p.get(k) for k in ("type", "text")} if isinstance(p, dict) else p for p in parts]
        record = {name: value for name, value in record.items() if name not in _VIDEO + _IMAGE}
        record |= {"videos": [images]} if are_frames else {"videos": videos, "images": images}
    return to_sample(record, key, location, replace(source_options, members=names))


def _require(condition: object) -> None:
    if not condition:
        raise BadSample


def _fields(record: dict[Any, Any]) -> dict[str, Any]:
    return {"_".join(str(key).lower().split()): value for key, value in record.items()}


def _first(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "", [])), None)


def _flat(value: Any) -> list[Any]:
    return [path for entry in value for path in _flat(entry)] if isinstance(value, list) else [value]


def _read(record: dict[str, Any], source_options: SourceOptions) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    _require(not _first(record, ("audio", "audios")))
    named = {"video": _first(record, _VIDEO), "image": _first(record, _IMAGE)}
    inline: dict[str, list[Any]] = {"video": [], "image": []}
    prompt = source_options.config.caption_prompt or (
        "Describe the video." if named["video"] else "Describe the image."
    )
    turns = _first(record, _CONVERSATION) or _turns_of_columns(record, prompt)
    _require(isinstance(turns, list))
    if system := _first(record, ("system", "system_prompt")):
        turns = [{"role": "system", "content": system}, *turns]
    messages = [message for turn in turns for message in _messages(turn, inline)]
    last = max(turn for turn, message in enumerate(messages) if message.is_trained_on)
    _require(any(message.role == "user" for message in messages[:last]))
    listed = {
        kind: value if isinstance(value, list) else [value] * (value is not None) for kind, value in named.items()
    }
    videos, images = (
        [_medium(entry, kind, source_options) for entry in inline[kind] or listed[kind]] for kind in named
    )
    _require(videos or images or _first(record, _CONVERSATION + _ANSWER) is not None)
    stills = all(video.kind == "video" and video.files[0].name.lower().endswith(_PICTURES) for video in videos)
    if len(videos) > 1 and isinstance(record.get("video"), list) and stills:
        videos = [_medium(record["video"], "video", source_options)]
    starts, ends = (_times(_first(record, (key, f"{key}_time")), len(videos)) for key in ("start", "end"))
    durations = rates = [None] * len(videos)  # type: list[float | None]
    with suppress(*_UNREADABLE):
        durations = _times(_first(record, ("duration",)), len(videos))
    with suppress(*_UNREADABLE):
        rates = _times(_first(record, ("frame_rate",)), len(videos))
    clips = []
    for video, start, end, duration, rate in zip(videos, starts, ends, durations, rates, strict=True):
        _require(end is None or end > (start or 0))
        clips.append(video._replace(start=start, end=end, duration=duration, frame_rate=rate or video.frame_rate))
    return place_media(messages, clips, images)


def _turns_of_columns(record: dict[str, Any], caption_prompt: str) -> list[Any]:
    question = _first(record, ("question", "query", "prompt", "instruction", "q"))
    answer = _first(record, _ANSWER)
    if isinstance(question, list) and isinstance(answer, list):
        return question + answer
    if answer is None:
        question = question or caption_prompt
        answer = _first(record, ("caption", "text", "description"))
    _require(question is not None and answer is not None)
    if "instruction" in record and record.get("input"):
        question = f"{question}\n{record['input']}"
    history = record.get("history") or []
    _require(isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history))
    return [{"human": asked, "assistant": said} for asked, said in [*history, (question, answer)]]


def _messages(turn: Any, inline: dict[str, list[Any]]) -> list[Message]:
    _require(isinstance(turn, dict))
    turn = {str(key).strip().lower(): value for key, value in turn.items()}
    _require(turn.get("loss") is not False and turn.get("loss_scale") in (None, 1))
    if "human" in turn and "assistant" in turn:
        return [Message("user", _text(turn["human"], inline)), Message("assistant", _text(turn["assistant"], inline))]
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), None)
    return [Message(_ROLES[str(_first(turn, ("role", "from"))).strip().lower()], _text(content, inline))]


def _text(content: Any, inline: dict[str, list[Any]]) -> str:
    if not isinstance(content, list):
        _require(not isinstance(content, dict | None) and content == content)
        return str(content).encode().decode()
    text = ""
    after_medium = False
    for part in content:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = str(part.get("type")).lower().removesuffix("_url") if isinstance(part, dict) else ""
        _require(kind in ("text", "video", "image"))
        piece = _text(part.get("text"), {"video": [], "image": []}) if kind == "text" else f"<{kind}>"
        if kind != "text" and (named := _first(part, (kind, f"{kind}_url", "path", "url"))) is not None:
            inline[kind].append(named)
        text += "\n" * (after_medium and not piece.startswith("\n")) + piece
        after_medium = kind != "text"
    return text


def _medium(entry: Any, kind: str, source_options: SourceOptions) -> Media:
    if kind == "video" and isinstance(entry, list) and entry:
        return Media(
            "frames",
            tuple(_file_ref(frame, source_options) for frame in entry),
            frame_rate=source_options.config.frame_rate,
        )
    files = (_file_ref(entry, source_options),)
    return (
        Media("video", files, frame_rate=source_options.config.frame_rate) if kind == "video" else Media("image", files)
    )


def _file_ref(path: Any, source_options: SourceOptions) -> FileRef:
    if isinstance(path, dict) and not path.get("bytes"):
        path = _first(path, ("path", "url"))
    _require(isinstance(path, str) and path.strip() and not re.search("^data:|[\0\ud800-\udfff]", path))
    name = path.strip().removeprefix("file://")
    if name in source_options.members or is_url(name):
        return source_options.members.get(name, FileRef(name, name))
    name = name.replace("\\", "/")
    return FileRef(name if name.startswith("/") else f"{source_options.media_root.rstrip('/')}/{name}", name)


def _times(value: Any, videos: int) -> list[float | None]:
    values = value if isinstance(value, list) else [value] * videos
    _require(len(values) == videos)
    return [None if value is None or value != value else _seconds(str(value)) for value in values]


def _seconds(text: str) -> float:
    clock = re.fullmatch(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)", text.strip())
    seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else float(text)
    _require(0 <= seconds < math.inf)
    return seconds
