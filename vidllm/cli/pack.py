"""`vidllm pack`: any source to WebDataset shards."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from vidllm.artifacts.atomic import atomic_file
from vidllm.artifacts.json_lines import append_lines
from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.data.annotations.folder_reader import has_media
from vidllm.data.annotations.media_tags import TAG
from vidllm.data.batching.workers import Dropped, WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.identity import Identities
from vidllm.data.media import frame_archive
from vidllm.data.media.file_names import FRAME_ARCHIVE_SUFFIX, IMAGE_SUFFIXES, VIDEO_SUFFIXES, with_suffixes
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Video, list_frames
from vidllm.data.media.resizing import ResizeRule
from vidllm.data.processing.processor import MediaReader, Processor
from vidllm.data.processing.shared_media import prepare_alone
from vidllm.data.splits import PACK_FILE
from vidllm.data.storage import is_url, open_file
from vidllm.errors import BadSample, VidllmError, pluralize
from vidllm.types import FileRef, Media, Message, Sample

log = logging.getLogger(__name__)

FORMAT = 2
_MEDIA_FILE = ".media.npy"
Members = dict[str, bytes]


def pack(config: Config, out: Path, frames: bool, shard_size: int) -> str:
    """Write data.train to `out` and data.eval to `out/eval`, skipping shards that are there. Return a summary."""
    datasets = inputs.splits(config).datasets()
    processor = inputs.preparer(config).processor if frames else None
    settings: dict[str, Any] = {"format": FORMAT, "shard_size": shard_size}
    settings |= {"data": {split: dataset.fingerprint for split, dataset in datasets.items()}}
    settings |= {"eval_is_holdout": bool(config.data.holdout) and not config.data.eval}
    settings |= {"frames": processor and frame_archive.settings_to_json(processor.sampling, processor.resize)}
    if any(part.weight != 1 for dataset in datasets.values() for part in dataset.parts):
        log.warning("Shards hold each sample once. To keep the sources' weights, pack each source on its own.")
    if not frames and any(m.start or m.end for dataset in datasets.values() for s in dataset.spread() for m in s.media):
        log.warning("Each clip's sample gets a copy of its whole video. For clips of long videos, --frames is smaller.")
    if config.data.questions_per_video > 1:
        log.warning(
            "Each sample of a shard has its own copy of its video, so data.questions_per_video finds none to share."
        )
    try:
        _claim(out, settings)
        with inputs.workers(config) as workers:
            for split, dataset in datasets.items():
                folder = out if split == "train" else out / split
                _require_same_media(dataset, folder, shard_size)
                _pack_split(dataset, folder, shard_size, workers, partial(_members, processor))
    except OSError as error:
        raise VidllmError(f"Cannot write to {out}: {error.strerror}. The same command continues.") from None
    dropped = sum(len(file.read_bytes().splitlines()) for file in out.rglob("*.skipped.jsonl"))
    summary = f"Packed {pluralize(sum(map(len, datasets.values())) - dropped, 'sample')} into {out}."
    summary += f" The evaluation data is in {out / 'eval'}." if "eval" in datasets else ""
    return summary + (f" Left out {dropped:,}, listed in the .skipped.jsonl files there." if dropped else "")


def _claim(out: Path, settings: dict[str, Any]) -> None:
    file = out / PACK_FILE
    if file.exists() and file.stat().st_size:
        if json.loads(file.read_bytes()) != settings:
            raise VidllmError(f"{out} holds shards of other data or settings. Remove it, or name another folder.")
    elif out.is_dir() and any(out.rglob("*.tar")):
        raise VidllmError(f"{out} holds shards already. Name another folder.")
    elif out.is_dir() and has_media(out):
        raise VidllmError(f"{out} holds videos or images, and a folder of shards is read without them. Name another.")
    else:
        out.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings, indent=2))


def _require_same_media(dataset: Dataset, folder: Path, size: int) -> None:
    """Record the identities of the samples' media, and refuse to go on with shards that were made from others."""
    file, contents = folder / _MEDIA_FILE, dataset.contents()
    is_changed = np.load(file, allow_pickle=False) != contents if file.exists() else np.zeros(len(contents), bool)
    for shard in {number // size for number in np.flatnonzero(is_changed).tolist()}:
        if (folder / f"{shard:06}.tar").exists():
            raise VidllmError(f"{folder} holds shards of other videos by the same names. Remove it, or name another.")
    folder.mkdir(exist_ok=True)
    with atomic_file(file) as partial_path, partial_path.open("wb") as stream:
        np.save(stream, contents)


def _pack_split(
    dataset: Dataset, folder: Path, size: int, workers: WorkerPool, prepare: Callable[[Sample, MediaReader], Members]
) -> None:
    shards = {
        folder / f"{start // size:06}.tar": range(start, min(start + size, len(dataset)))
        for start in range(0, len(dataset), size)
    }
    unwritten = {path: numbers for path, numbers in shards.items() if not path.exists()}
    samples = (dataset[number] for numbers in unwritten.values() for number in numbers)
    results = iter(inputs.with_progress(workers.map(prepare, samples), sum(map(len, unwritten.values())), "pack"))
    for path, numbers in unwritten.items():
        _write_shard(path, zip(numbers, islice(results, len(numbers)), strict=True))


def _write_shard(path: Path, results: Iterable[tuple[int, Members | Dropped]]) -> None:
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


def _members(processor: Processor | None, sample: Sample, read: MediaReader) -> Members:
    if sample.error:
        raise BadSample(sample.error)
    videos, members = _read_as_training_does(processor, sample, read) if processor else {}, Members()
    record: dict[str, Any] = {"id": sample.id, "vidllm_source": sample.source}
    record |= {"messages": _turns(sample, processor)} | ({"tools": json.loads(sample.tools)} if sample.tools else {})
    record |= {"vidllm_fields": dict(sample.fields)} if sample.fields else {}
    record["vidllm_origins"] = origins = dict[str, int]()
    record |= _add_media(members, origins, "", sample, processor, videos)
    if rejected := sample.rejected:
        record["rejected_messages"] = _turns(rejected, processor)
        if rejected.media != sample.media:
            fields = _add_media(members, origins, "rejected.", rejected, processor, videos)
            record |= {f"rejected_{key}": fields[key] for key in ("videos", "images", "start", "end") if key in fields}
    return members | {"json": json.dumps(record).encode()}


def _kinds(sample: Sample, processor: Processor | None) -> list[str]:
    """An animated image is a video or an image by the field that names it."""
    return ["image" if media.kind == "image" and not processor else "video" for media in sample.media]


def _turns(sample: Sample, processor: Processor | None) -> list[dict[str, Any]]:
    tags = (f"<{kind}>" for kind in _kinds(sample, processor))
    return [_turn(message, lambda _: next(tags)) for message in sample.messages]


def _add_media(
    members: Members,
    origins: dict[str, int],
    opening: str,
    sample: Sample,
    processor: Processor | None,
    videos: dict[object, list[Video]],
) -> dict[str, list[Any]]:
    """Add a conversation's media as members whose names have this opening. Return the fields that describe them.

    `origins` gets each medium's identity, by the name of its first member.
    """
    fields: dict[str, list[Any]] = {}
    for number, (media, kind) in enumerate(zip(sample.media, _kinds(sample, processor), strict=True)):
        prefix, duration = opening + (f"{number}." if len(sample.media) > 1 else ""), media.duration
        if processor:
            name: Any = prefix + FRAME_ARCHIVE_SUFFIX[1:]
            frames, times = (
                np.concatenate([getattr(v, key) for v in videos[media.key]]) for key in ("frames", "times")
            )
            duration = videos[media.key][0].duration
            members[name] = frame_archive.write(frames, times, duration, processor.sampling, processor.resize)
            duration = duration or 1 / processor.sampling.fps
        else:
            copies = _copy(media := with_suffixes(media), prefix)
            members |= copies
            name = list(copies) if _frame_files(media) else next(iter(copies))
        origins[name if isinstance(name, str) else name[0]] = Identities().of_media(media)
        times_given = {"start": media.start, "end": media.end, "duration": duration, "frame_rate": media.frame_rate}
        for key, value in ({"images": name} if kind == "image" else {"videos": name} | times_given).items():
            fields.setdefault(key, []).append(value)
    return fields


def _turn(message: Message, next_tag: Callable[[object], str]) -> dict[str, Any]:
    content = message.content if message.role == "assistant" else re.sub(TAG, next_tag, message.content)
    turn: dict[str, Any] = {"role": message.role, "content": content} | json.loads(message.tool_use or "{}")
    turn |= {"reasoning_content": message.reasoning_content} if message.reasoning_content else {}
    return turn if message.learn else turn | {"weight": 0}


def _read_as_training_does(processor: Processor, sample: Sample, read: MediaReader) -> dict[object, list[Video]]:
    """Return each medium, by its key, at the full sampling and at any lower one that makes the sample fit.

    Under a model's own rules the frames' size depends on their number, so only what training takes in the end is kept.
    """
    processor.check(sample)
    if isinstance(processor.resize, ResizeRule):
        return _videos_in_examples(processor, sample, read)
    videos: dict[object, dict[Sampling, Video]] = {}

    def remembering(media: Media, sampling: Sampling, resize: Any) -> Video:
        if sampling not in videos.setdefault(media.key, {}):
            videos[media.key][sampling] = read(media, sampling, resize)
        return videos[media.key][sampling]

    for media in (*sample.media, *(sample.rejected.media if sample.rejected else ())):
        remembering(media, processor.sampling, processor.resize)
    with suppress(BadSample):  # It may still suit a run with another model or a higher limit.
        prepare_alone(processor, sample, remembering)
    return {key: list(own.values()) for key, own in videos.items()}


def _videos_in_examples(processor: Processor, sample: Sample, read: MediaReader) -> dict[object, list[Video]]:
    tried: dict[object, list[Video]] = {}

    def keeping(media: Media, sampling: Any, resize: Any) -> Video:
        tried.setdefault(media.key, []).append(video := read(media, sampling, resize))
        return video

    taken: dict[object, list[Video]] = {}
    for example in prepare_alone(processor, sample, keeping):
        for media, visual in zip(example.sample.media, example.visual_inputs, strict=True):
            fitting = (own for own in tried[media.key] if own.frames.shape == visual.pixels.shape or not own.duration)
            taken.setdefault(media.key, [next(fitting)])
    return taken


def _frame_files(media: Media) -> tuple[FileRef, ...]:
    path = media.files[0].path
    if media.kind == "frames":
        return media.files
    return list_frames(Path(path)) if not is_url(path) and Path(path).is_dir() else ()


def _copy(media: Media, prefix: str) -> Members:
    def named(ref: FileRef, is_image: bool) -> str:
        known = IMAGE_SUFFIXES if is_image else VIDEO_SUFFIXES + IMAGE_SUFFIXES
        return next((end for end in known if str(ref).lower().endswith(end)), ".png" if is_image else ".video")[1:]

    def contents(ref: FileRef) -> bytes:
        try:
            with open_file(ref) as file:
                return file.read()
        except BadSample as error:
            raise BadSample(f"{ref}: {error}") from None

    if frames := _frame_files(media):
        return {f"{prefix}{number:06}.{named(ref, True)}": contents(ref) for number, ref in enumerate(frames)}
    return {prefix + named(media.files[0], media.kind == "image"): contents(media.files[0])}
