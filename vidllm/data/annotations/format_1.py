"""Read records as the release of format 1 did, mistakes included. Do not change what it gives.

A checkpoint records a fingerprint of its samples. A run of that release whose records are read differently today can
be continued only with these.
"""

import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vidllm.data.annotations.media_tags import place_media
from vidllm.data.annotations.samples import Dialect
from vidllm.data.annotations.tar_reader import Members
from vidllm.data.media.file_names import natural_order
from vidllm.data.storage import is_url
from vidllm.errors import BadSample
from vidllm.types import Blob, Media, Message, Sample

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
_UNREADABLE = (BadSample, ValueError, KeyError, RecursionError)


def to_sample(row: Any, default_id: str | int, place: str, dialect: Dialect, in_table: bool = False) -> Sample:
    fields = _fields(row) if isinstance(row, dict) else {}
    for name in fields.keys() & {*_CONVERSATION, *_VIDEO, *_IMAGE} if in_table else ():
        with suppress(ValueError, RecursionError):
            fields[name] = json.loads(fields[name]) if fields[name].startswith("[") else fields[name]
    id_ = fields.get("id")
    id_ = default_id if id_ in (None, "") else id_ if isinstance(id_, str | int) else str(id_)
    source = str(fields.get("vidllm_source") or dialect.source)
    try:
        return Sample(id_, place, source, *_read(fields, dialect))
    except _UNREADABLE:
        return Sample(id_, place, source, problem=_PROBLEM)


def shard_sample(key: str, members: Members, place: str, dialect: Dialect) -> Sample:
    blobs = {field: blob for field, blob, _ in sorted(members, key=lambda member: natural_order(member[0]))}
    texts = {field: text for field, _, text in members}
    try:
        stored = json.loads(texts.get("json", b"{}"))
        caption = texts.get("txt", b"").decode("utf-8-sig").replace("\r\n", "\n").strip()
        _require(len(blobs) == len(members) and isinstance(stored, dict))
    except _UNREADABLE:
        return to_sample(None, key, place, dialect)
    row = _fields(stored) | ({"caption": caption} if caption else {})
    if row.get("clips"):
        row = {name: value for name, value in row.items() if not name.startswith(("start", "end", "duration"))}
    videos, images = ([field for field in blobs if f".{field}".endswith(ends)] for ends in (_VIDEOS, _PICTURES))
    names = blobs | {blob.name: blob for blob in blobs.values()}
    named = _flat([_first(row, _VIDEO) or [], _first(row, _IMAGE) or []])
    if (videos or images) and not (named and all(isinstance(path, str) and path in names for path in named)):
        are_frames = not videos and _first(row, ("video", "videos")) and not _first(row, _IMAGE)
        for turn in turns if isinstance(turns := _first(row, _CONVERSATION), list) else []:
            if isinstance(turn, dict) and isinstance(parts := turn.get("content"), list):
                turn["content"] = [{k: p.get(k) for k in ("type", "text")} if isinstance(p, dict) else p for p in parts]
        row = {name: value for name, value in row.items() if name not in _VIDEO + _IMAGE}
        row |= {"videos": [images]} if are_frames else {"videos": videos, "images": images}
    return to_sample(row, key, place, replace(dialect, members=names))


def _require(condition: object) -> None:
    if not condition:
        raise BadSample


def _fields(row: dict[Any, Any]) -> dict[str, Any]:
    return {"_".join(str(key).lower().split()): value for key, value in row.items()}


def _first(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((row[key] for key in keys if row.get(key) not in (None, "", [])), None)


def _flat(value: Any) -> list[Any]:
    return [path for entry in value for path in _flat(entry)] if isinstance(value, list) else [value]


def _read(row: dict[str, Any], dialect: Dialect) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    _require(not _first(row, ("audio", "audios")))
    named, inline = {"video": _first(row, _VIDEO), "image": _first(row, _IMAGE)}, {"video": [], "image": []}  # type: ignore[var-annotated]
    prompt = dialect.caption_prompt or ("Describe the video." if named["video"] else "Describe the image.")
    turns = _first(row, _CONVERSATION) or _turns_of_columns(row, prompt)
    _require(isinstance(turns, list))
    if system := _first(row, ("system", "system_prompt")):
        turns = [{"role": "system", "content": system}, *turns]
    messages = [message for turn in turns for message in _messages(turn, inline)]
    last = max(turn for turn, message in enumerate(messages) if message.is_learnt)
    _require(any(message.role == "user" for message in messages[:last]))
    listed = {
        kind: value if isinstance(value, list) else [value] * (value is not None) for kind, value in named.items()
    }
    videos, images = ([_medium(entry, kind, dialect) for entry in inline[kind] or listed[kind]] for kind in named)
    _require(videos or images or _first(row, _CONVERSATION + _ANSWER) is not None)
    stills = all(video.kind == "video" and video.blobs[0].name.lower().endswith(_PICTURES) for video in videos)
    if len(videos) > 1 and isinstance(row.get("video"), list) and stills:
        videos = [_medium(row["video"], "video", dialect)]
    starts, ends = (_times(_first(row, (key, f"{key}_time")), len(videos)) for key in ("start", "end"))
    durations = rates = [None] * len(videos)  # type: list[float | None]
    with suppress(*_UNREADABLE):
        durations = _times(_first(row, ("duration",)), len(videos))
    with suppress(*_UNREADABLE):
        rates = _times(_first(row, ("frame_rate",)), len(videos))
    clips = []
    for video, start, end, duration, rate in zip(videos, starts, ends, durations, rates, strict=True):
        _require(end is None or end > (start or 0))
        clips.append(video._replace(start=start, end=end, duration=duration, frame_rate=rate or video.frame_rate))
    return place_media(messages, clips, images)


def _turns_of_columns(row: dict[str, Any], caption_prompt: str) -> list[Any]:
    question, answer = _first(row, ("question", "query", "prompt", "instruction", "q")), _first(row, _ANSWER)
    if isinstance(question, list) and isinstance(answer, list):
        return question + answer
    if answer is None:
        question, answer = question or caption_prompt, _first(row, ("caption", "text", "description"))
    _require(question is not None and answer is not None)
    if "instruction" in row and row.get("input"):
        question = f"{question}\n{row['input']}"
    history = row.get("history") or []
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
    text, after_medium = "", False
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


def _medium(entry: Any, kind: str, dialect: Dialect) -> Media:
    if kind == "video" and isinstance(entry, list) and entry:
        return Media("frames", tuple(_blob(frame, dialect) for frame in entry), frame_rate=dialect.frame_rate)
    blobs = (_blob(entry, dialect),)
    return Media("video", blobs, frame_rate=dialect.frame_rate) if kind == "video" else Media("image", blobs)


def _blob(path: Any, dialect: Dialect) -> Blob:
    if isinstance(path, dict) and not path.get("bytes"):
        path = _first(path, ("path", "url"))
    _require(isinstance(path, str) and path.strip() and not re.search("^data:|[\0\ud800-\udfff]", path))
    name = path.strip().removeprefix("file://")
    if name in dialect.members or is_url(name):
        return dialect.members.get(name, Blob(name, name))
    name = name.replace("\\", "/")
    return Blob(name if name.startswith("/") else f"{dialect.media_root.rstrip('/')}/{name}", name)


def _times(value: Any, videos: int) -> list[float | None]:
    values = value if isinstance(value, list) else [value] * videos
    _require(len(values) == videos)
    return [None if value is None or value != value else _seconds(str(value)) for value in values]


def _seconds(text: str) -> float:
    clock = re.fullmatch(r"(?:(\d+):)?(\d+):(\d+(?:\.\d*)?)", text.strip())
    seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3]) if clock else float(text)
    _require(0 <= seconds < math.inf)
    return seconds
