"""A source's samples in one Arrow file. It is built once, then mapped into memory and shared by all ranks."""

import fcntl
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from vidllm.data.sources import Source
from vidllm.data.storage import cache_folder, is_url, size_of
from vidllm.errors import VidllmError
from vidllm.types import Blob, Media, Message, Sample

_SCHEMA = pa.schema([("sample", pa.large_string()), ("file", pa.int32()), ("digest", pa.int64())])
# Whatever decides how a row is read. A change to any of them makes every index anew.
_READING = ("rows", "turns", "tags", "tables", "shards", "json_files", "sources", "index_file")


def open_index(source: Source) -> pa.Table:
    path = cache_folder() / "index" / f"{_identity(source)}.arrow"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            with suppress(OSError):  # With no locks, each rank builds the same file.
                fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError, pa.ArrowInvalid):
                return _map(path)
            _build(source, path)
            return _map(path)
    except OSError as error:
        raise VidllmError(f"Cannot write the data's index to {path.parent}: {error}. Set VIDLLM_CACHE.") from None


def decode(text: str) -> Sample:
    id_, place, source, messages, media, problem = json.loads(text)
    media = tuple(Media(kind, tuple(Blob(*blob) for blob in blobs), *rest) for kind, blobs, *rest in media)
    return Sample(id_, place, source, tuple(Message(*message) for message in messages), media, problem)


def _map(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def _build(source: Source, path: Path) -> None:
    partial = path.with_suffix(f".{os.getpid()}.partial")
    rows: Iterator[tuple[str, int, int]] = (
        (json.dumps(list(vars(sample).values())), file, _digest(sample))
        for file, sample in tqdm(
            source.read(), f"Indexing {source.config.path}", unit=" samples", delay=2, disable=None
        )
    )
    try:
        with pa.ipc.new_file(str(partial), _SCHEMA) as writer:
            while batch := list(islice(rows, 16384)):
                writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _digest(sample: Sample) -> int:
    """What a sample says, wherever its files are kept."""
    media = [(m.kind, [(blob.name, blob.size) for blob in m.blobs], m.start, m.end, m.frame_rate) for m in sample.media]
    text = json.dumps([sample.messages, media])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _identity(source: Source) -> str:
    stamps: list[object] = []
    for number, file in enumerate(source.files):
        if not is_url(file):
            stat = Path(file).stat()
            stamps.append((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        elif number in (0, len(source.files) - 1):  # Every rank asks, so asking for all would flood the server.
            try:
                stamps.append((file, size_of(file)))
            except OSError as error:
                raise VidllmError(f"{source.key}.path: cannot read {file}: {error}.") from None
        else:
            stamps.append(file)
    code = [Path(__file__).with_name(f"{module}.py").read_text(encoding="utf-8") for module in _READING]
    settings = source.config.model_dump(exclude={"weight", "sampling_strategy"})
    return hashlib.sha256(json.dumps([code, str(Path.cwd()), settings, stamps]).encode()).hexdigest()[:32]
