"""A source's samples in one Arrow file. It is built once, then mapped into memory and shared by all ranks."""

import fcntl
import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
from tqdm import tqdm

from vidllm.artifacts.atomic import atomic_file
from vidllm.artifacts.places import cache_folder
from vidllm.data.annotations.audit import Audit, Findings
from vidllm.data.annotations.sources import Source
from vidllm.data.identity import stamp_of
from vidllm.data.storage import is_url, remote_version
from vidllm.errors import VidllmError, without_secrets
from vidllm.types import FileRef, Media, Message, Sample

INDEX_VERSION = 4
"""Raise this whenever a record would be read or stored differently, so that cached indexes are built again."""
_SCHEMA = pa.schema(
    [("sample", pa.large_string()), ("file", pa.int32()), ("digest", pa.int64()), ("media", pa.int64())]
)
_BATCH_SAMPLES, _BATCH_CHARACTERS = 16384, 1 << 25


Once = Callable[[Callable[[], Any], str], Any]
"""Does some work, which the text describes, on one rank, and gives every rank its result."""


def alone(work: Callable[[], Any], about: str) -> Any:
    """Do the work in this process, where no other ranks need it."""
    return work()


def open_index(source: Source, once: Once = alone) -> tuple[pa.Table, Findings]:
    """Return the source's samples, and what reading them showed."""
    path = cache_folder() / "index" / f"{_identity(source, once)}.arrow"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            with suppress(OSError):  # With no locks, each rank builds the same file.
                fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(OSError, pa.ArrowInvalid):
                return _map(path)
            return _build(source, path)
    except OSError as error:
        raise VidllmError(f"Cannot write the data's index to {path.parent}: {error}. Set VIDLLM_CACHE.") from None


def decode(text: str, number: int) -> Sample:
    """Return the sample that a row of the index holds, as the one with this number."""
    return _from_values(json.loads(text), number, is_rejected=False)


def _from_values(values: list[Any], number: int, is_rejected: bool) -> Sample:
    id_, location, source, messages, media, error, tools, rejected, fields = values
    messages = tuple(Message(*message) for message in messages)
    media = tuple(Media(kind, tuple(FileRef(*ref) for ref in files), *times) for kind, files, *times in media)
    rejected = rejected and _from_values(rejected, number, is_rejected=True)
    fields = tuple(map(tuple, fields))
    return Sample(id_, location, source, messages, media, error, tools, rejected, is_rejected, fields, number=number)


def _values(sample: Sample) -> list[Any]:
    about, rejected = [sample.id, sample.location, sample.source], sample.rejected and _values(sample.rejected)
    return [*about, _stored(sample.messages), sample.media, sample.error, sample.tools, rejected, sample.fields]


def _stored(messages: tuple[Message, ...]) -> list[tuple[Any, ...]]:
    """A message with only a role and content stays a pair, as in the fingerprints of format 1."""
    return [message[:2] if message == Message(*message[:2]) else message for message in messages]


def _map(path: Path) -> tuple[pa.Table, Findings]:
    """The findings are the last row, so that they and the samples are replaced in one step."""
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    return table.slice(0, len(table) - 1), Findings.model_validate(json.loads(table["sample"][-1].as_py()))


def _build(source: Source, path: Path) -> tuple[pa.Table, Findings]:
    with atomic_file(path, shared=True) as partial:
        with pa.ipc.new_file(str(partial), _SCHEMA) as writer:
            for batch in _batches(source):
                writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
        return _map(partial)


def _batches(source: Source) -> Iterator[list[tuple[str, int, int, int]]]:
    audit, batch, characters = Audit(source.mapping), [], 0
    for file, sample in tqdm(
        source.read(audit), f"Indexing {without_secrets(source.config.path)}", unit=" samples", delay=2, disable=None
    ):
        batch.append((json.dumps(_values(sample)), file, _digest(sample), _media_digest(sample)))
        characters += len(batch[-1][0])
        if len(batch) == _BATCH_SAMPLES or characters > _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    yield [*batch, (json.dumps(audit.findings.model_dump(), default=sorted), 0, 0, 0)]


def _digest(sample: Sample) -> int:
    """What a sample says, wherever its files are kept. Checkpoints record this, so it must never change."""
    media = [(m.kind, [(ref.name, ref.size) for ref in m.files], m.start, m.end, m.frame_rate) for m in sample.media]
    rest = [*([sample.tools] if sample.tools else []), *([_digest(sample.rejected)] if sample.rejected else [])]
    return _hash([_stored(sample.messages), media, *rest])


def _media_digest(sample: Sample) -> int:
    """What is equal in samples that have the same media and bounds, or 0 for one that has none."""
    return _hash([media.key for media in sample.media]) if sample.media else 0


def _hash(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest(), signed=True)


def _remote_versions(source: Source) -> list[object]:
    def version(url: str) -> object:
        try:
            return url, remote_version(url, is_required=False)
        except OSError as error:
            raise VidllmError(f"{source.key}.path: cannot read {url}: {error}.") from None

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(version, source.files))


def _identity(source: Source, once: Once) -> str:
    stamps: list[object] = [source.folder and source.folder.records]
    if is_url(source.files[0]):  # If every rank asked, they would flood the server.
        stamps += once(lambda: _remote_versions(source), "the versions of the shards")
    else:
        joined = [str(Path(source.config.join.path).expanduser())] if source.config.join else []
        stamps += [(file, stamp_of(FileRef(file))) for file in source.files + joined]
    reading = 1 if source.format_1 else INDEX_VERSION, source.plugin_reader and source.plugin_reader.version
    settings = source.config.model_dump(exclude={"weight", "sampling_strategy"})
    return hashlib.sha256(
        json.dumps([reading, source.purpose, str(Path.cwd()), settings, stamps]).encode()
    ).hexdigest()[:32]
