"""Write samples as WebDataset shards, with their media or with the frames that training takes."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from vidllm.artifacts.atomic import append_lines, atomic_file
from vidllm.data.identity import Identities, media_of
from vidllm.data.media import frame_archive
from vidllm.data.media.file_names import (
    FRAME_ARCHIVE_SUFFIX,
    IMAGE_SUFFIXES,
    SOUND_SUFFIXES,
    VIDEO_SUFFIXES,
    frame_files,
    with_suffixes,
)
from vidllm.data.media.planning import Probe, with_corrections
from vidllm.data.media.reader import Reader
from vidllm.data.processing.conversations import plan_conversations, split_answers
from vidllm.data.processing.processor import Processor
from vidllm.data.storage import open_file
from vidllm.errors import BadSample
from vidllm.pipeline.workers import Dropped
from vidllm.types import TAG, Example, FileRef, FramePlan, Media, Message, Sample, VisualInput
from vidllm.types.samples import SOUND_TAG

Members = dict[str, bytes]
Archives = Mapping[Media, tuple[bytes, float]]
"""Each medium's frame archive, and its duration."""


def write_shard(path: Path, results: Iterable[tuple[int, Members | Dropped]]) -> None:
    """Write the numbered samples to a shard, and list the bad ones beside it."""
    from webdataset import TarWriter  # Imports torch.

    skipped = path.with_suffix(".skipped.jsonl")
    skipped.unlink(missing_ok=True)
    with (
        atomic_file(path) as partial_path,
        partial_path.open("wb") as file,
        TarWriter(file, encoder=False, mtime=0) as shard,
    ):
        for number, result in results:
            if isinstance(result, Dropped):
                append_lines(skipped, [result.to_json()])
            else:  # The key is a number, since an id may have dots or repeat.
                shard.write({"__key__": f"{number:09}", **result})


def members_of(processor: Processor | None, sample: Sample, reader: Reader) -> Members:
    """Return a sample's files in a shard. With a processor, they hold its frames in place of the media."""
    if sample.error:
        raise BadSample(sample.error)
    archives = with_corrections(partial(_archives, processor, sample, reader), cache(reader.probe)) if processor else {}
    members = Members()
    record: dict[str, Any] = {"id": sample.id, "vidllm_source": sample.source, "messages": _turns(sample, archives)}
    record |= {"tools": json.loads(sample.tools)} if sample.tools else {}
    record |= {"vidllm_fields": dict(sample.fields)} if sample.fields else {}
    record |= {"vidllm_record": json.loads(sample.record)} if sample.record else {}
    record |= _add_media(members, record, "", sample, archives)
    if rejected := sample.rejected:
        record["rejected_messages"] = _turns(rejected, archives)
        if rejected.media != sample.media:
            fields = _add_media(members, record, "rejected.", rejected, archives)
            record |= {
                f"rejected_{key}": fields[key]
                for key in ("videos", "images", "audios", "start", "end")
                if key in fields
            }
    return members | {"json": json.dumps(record).encode()}


def _kind(media: Media, archives: Archives) -> str:
    """Return the field that names a medium, by which an animated image is a video or an image."""
    if media.kind == "sound":
        return "audio"
    return "image" if media.kind == "image" and not archives else "video"


def _keeps_track(media: Media, archives: Archives) -> bool:
    """Say whether a video's sound file is a member of its own, and not inside the archive of its frames."""
    return bool(media.track) and media not in archives


def _turns(sample: Sample, archives: Archives) -> list[dict[str, Any]]:
    tags = (f"<{_kind(media, archives)}>" + SOUND_TAG * _keeps_track(media, archives) for media in sample.media)
    return [_turn(message, lambda _: next(tags)) for message in sample.messages]


def _add_media(
    members: Members, record: dict[str, Any], opening: str, sample: Sample, archives: Archives
) -> dict[str, list[Any]]:
    """Add a conversation's media as members whose names have this opening. Return the fields that describe them.

    The record gets each medium's identity and settings, by the name of its first member.
    """
    fields: dict[str, list[Any]] = {}
    for number, media in enumerate(sample.media):
        prefix = opening + (f"{number}." if len(sample.media) > 1 else "")
        content, duration = archives.get(media, (None, media.duration))
        added = {prefix + FRAME_ARCHIVE_SUFFIX[1:]: content} if content else _copy(with_suffixes(media), prefix)
        members |= added
        first = next(iter(added))
        record.setdefault("vidllm_origins", {})[first] = Identities().of_media(media)
        if media.overrides:
            record.setdefault("vidllm_video", {})[first] = dict(media.overrides)
        name = list(added) if not content and frame_files(media) else first
        times = {"start": media.start, "end": media.end, "duration": duration, "frame_rate": media.frame_rate}
        kind = _kind(media, archives)
        entry: dict[str, Any] = {"images": name} if kind == "image" else {"videos": name} | times
        if kind == "audio":
            entry = {"audios": {"path": name, "start": media.start, "end": media.end}}
        elif _keeps_track(media, archives):
            track = _copy(with_suffixes(media.sound), f"{prefix}track.")
            members |= track
            entry["audios"] = next(iter(track))
        for key, value in entry.items():
            fields.setdefault(key, []).append(value)
    return fields


def _turn(message: Message, next_tag: Callable[[object], str]) -> dict[str, Any]:
    content = message.content if message.role == "assistant" else re.sub(TAG, next_tag, message.content)
    turn: dict[str, Any] = {"role": message.role, "content": content} | json.loads(message.tool_use or "{}")
    turn |= {"reasoning_content": message.reasoning_content} if message.reasoning_content else {}
    return turn if message.learn else turn | {"weight": 0}


def _archives(processor: Processor, sample: Sample, reader: Reader, probe: Probe) -> Archives:
    archives = {}
    for media, plans in _plans_to_keep(processor, sample, probe).items():
        media_format = processor.format_of(media)
        frames = np.concatenate([reader.decode(media, plan) for plan in plans])
        times = np.concatenate([plan.times if plan.duration else [0.0] for plan in plans])
        sound = None
        if processor.sound and processor.hears(media):
            track = processor.sound.plan_track(media, probe(media), plans[0])
            sound = VisualInput(track, reader.decode(media.sound, track)).samples if track else np.empty(0, np.int16)
        content = frame_archive.write(frames, times, plans[0].duration, media_format.packing, sound)
        archives[media] = content, plans[0].duration or 1 / media_format.sampling.fps
    return archives


def _plans_to_keep(processor: Processor, sample: Sample, probe: Probe) -> dict[Media, list[FramePlan]]:
    """Return each medium's plans: the full one, and any with fewer frames that is tried to make the sample fit.

    Under a model's own rule the frames' size depends on their number, so only what training takes in the end is kept.
    """
    processor.check(sample)
    plans: dict[Media, list[FramePlan]] = {}
    if "rule" in processor.format.packing:
        for example in plan_conversations(processor, sample, probe):
            for media, plan in _frame_plans(example):
                plans.setdefault(media, [plan])
        return plans
    for media in (media for media in media_of(sample) if media.kind != "sound"):
        plans[media] = [
            probe(media).plan_evenly(media, processor.format_of(media).sampling, processor.format.usual_size)
        ]
    with suppress(BadSample):  # It may still suit a run with another model or a higher limit.
        parts = [part for side in (sample, sample.rejected) if side for part in split_answers(processor, side)]
        for example in (example for part in parts for example in processor.attempts(part, probe)):
            for media, plan in _frame_plans(example):
                plans[media] += [plan] * (plan not in plans[media])
    return plans


def _frame_plans(example: Example) -> list[tuple[Media, FramePlan]]:
    planned = zip(example.media, example.visual_inputs, strict=True)
    return [(media, visual.plan) for media, visual in planned if not visual.plan.sound]


def _copy(media: Media, prefix: str) -> Members:
    def named(ref: FileRef, is_image: bool) -> str:
        if media.kind == "sound":  # The suffix of a video would make it the sample's video.
            return next((end for end in SOUND_SUFFIXES if str(ref).lower().endswith(end)), ".audio")[1:]
        known = IMAGE_SUFFIXES if is_image else VIDEO_SUFFIXES + IMAGE_SUFFIXES
        return next((end for end in known if str(ref).lower().endswith(end)), ".png" if is_image else ".video")[1:]

    def contents(ref: FileRef) -> bytes:
        try:
            with open_file(ref) as file:
                return file.read()
        except BadSample as error:
            raise BadSample(f"{ref}: {error}") from None

    if frames := frame_files(media):
        return {f"{prefix}{number:06}.{named(ref, True)}": contents(ref) for number, ref in enumerate(frames)}
    return {prefix + named(media.files[0], media.kind == "image"): contents(media.files[0])}
