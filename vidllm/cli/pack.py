"""`vidllm pack`: any source to WebDataset shards."""

import json
import logging
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from vidllm.artifacts.atomic import atomic_file
from vidllm.cli import inputs
from vidllm.config import Config
from vidllm.data.annotations.readers.folders import has_media
from vidllm.data.dataset import Dataset
from vidllm.data.media.reader import Reader
from vidllm.data.splits import PACK_FILE
from vidllm.errors import VidllmError, pluralize
from vidllm.pipeline.shard_writer import Members, members_of, write_shard
from vidllm.pipeline.workers import WorkerPool
from vidllm.types import Sample

log = logging.getLogger(__name__)

FORMAT = 2
_MEDIA_FILE = ".media.npy"


def pack(config: Config, out: Path, frames: bool, shard_size: int) -> str:
    """Write data.train to `out` and data.eval to `out/eval`, skipping shards that are there. Return a summary."""
    if frames and config.train.objective.has_teacher:
        raise VidllmError("--frames packs one model's frames, and the teacher takes frames of its own. Use data.cache.")
    if config.folds:
        raise VidllmError("Shards can hold only one split. Pack with data.holdout=null, and set the folds to train.")
    datasets = inputs.splits(config).datasets()
    processor = inputs.preparer(config).processor if frames else None
    settings: dict[str, Any] = {"format": FORMAT, "shard_size": shard_size}
    settings |= {"data": {split: dataset.fingerprint for split, dataset in datasets.items()}}
    settings |= {"eval_is_holdout": bool(config.data.holdout) and not config.data.eval}
    settings |= {"frames": processor and processor.format.packing}
    if processor and processor.sound and processor.format.video.sound is not False:
        settings["sound"] = True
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
                _pack_split(dataset, folder, shard_size, workers, partial(members_of, processor))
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
    file = folder / _MEDIA_FILE
    contents = dataset.contents()
    is_changed = np.load(file, allow_pickle=False) != contents if file.exists() else np.zeros(len(contents), bool)
    for shard in {number // size for number in np.flatnonzero(is_changed).tolist()}:
        if (folder / f"{shard:06}.tar").exists():
            raise VidllmError(f"{folder} holds shards of other videos by the same names. Remove it, or name another.")
    folder.mkdir(exist_ok=True)
    with atomic_file(file) as partial_path, partial_path.open("wb") as stream:
        np.save(stream, contents)


def _pack_split(
    dataset: Dataset, folder: Path, size: int, workers: WorkerPool, prepare: Callable[[Sample, Reader], Members]
) -> None:
    shards = {
        folder / f"{start // size:06}.tar": range(start, min(start + size, len(dataset)))
        for start in range(0, len(dataset), size)
    }
    unwritten = {path: numbers for path, numbers in shards.items() if not path.exists()}
    samples = (dataset[number] for numbers in unwritten.values() for number in numbers)
    results = iter(inputs.with_progress(workers.map(prepare, samples), sum(map(len, unwritten.values())), "pack"))
    for path, numbers in unwritten.items():
        write_shard(path, zip(numbers, islice(results, len(numbers)), strict=True))
