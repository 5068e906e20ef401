"""A source's samples in one Arrow file. It is built once, then mapped into memory and shared by all ranks."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from vidllm.artifacts.atomic import atomic_file, locked
from vidllm.artifacts.places import cache_folder
from vidllm.data.annotations import format_1
from vidllm.data.annotations.audit import Audit, Findings
from vidllm.data.annotations.sources import Source
from vidllm.data.storage import is_url, remote_version, stamp_of
from vidllm.errors import VidllmError, without_secrets
from vidllm.progress import progress_bar
from vidllm.types import FileRef, Media, Message, Sample

INDEX_VERSION = 7
"""Raise this whenever a record would be read or stored differently, so that cached indexes are built again."""
_SCHEMA = pa.schema(
    [("sample", pa.large_string()), ("file", pa.int32()), ("digest", pa.int64()), ("media", pa.int64())]
)
_BATCH_SAMPLES = 16384
_BATCH_CHARACTERS = 1 << 25


Once = Callable[[Callable[[], Any], str], Any]
"""Does some work, which the text describes, on one rank, and gives every rank its result."""


Row = tuple[str, int, int, int]
Rows = Iterable[Row]


class Index(NamedTuple):
    """A source's samples, what reading them showed, and the file that has both."""

    table: pa.Table
    findings: Findings
    file: Path


def alone(work: Callable[[], Any], about: str) -> Any:
    """Do the work in this process, where no other ranks need it."""
    return work()


def open_index(source: Source, once: Once = alone, rows: Rows | None = None, version: object = None) -> Index:
    """Return a source's index. If it has none, that is built from its files, or from `rows` of some `version`."""
    path = cache_folder() / "index" / f"{_identity(source, once, version)}.arrow"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_suffix(".lock")):  # With no locks, each rank builds the same file.
            with suppress(OSError, pa.ArrowInvalid):
                return map_index(path)
            with atomic_file(path, shared=True) as partial:
                _write(partial, rows or _read_rows(source))
                return map_index(partial)._replace(file=path)
    except OSError as error:
        raise VidllmError(f"Cannot write the data's index to {path.parent}: {error}. Set VIDLLM_CACHE.") from None


def map_index(path: Path) -> Index:
    """Return the index in a file. The findings are its last row, so that all of it is replaced in one step."""
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    return Index(table.slice(0, len(table) - 1), Findings.model_validate(json.loads(table["sample"][-1].as_py())), path)


def sample_row(sample: Sample, file: int) -> Row:
    """Return a sample's row. Runs keep their rows, so a value may be added only at the end of its list."""
    return json.dumps(_values(sample)), file, _digest(sample), _media_digest(sample)


def findings_row(findings: Findings) -> Row:
    """Return an index's last row."""
    return json.dumps(findings.model_dump(), default=sorted), 0, 0, 0


def decode(text: str, number: int) -> Sample:
    """Return the sample that a row of the index holds, as the one with this number."""
    return _from_values(json.loads(text), number, is_rejected=False)


def _from_values(values: list[Any], number: int, is_rejected: bool) -> Sample:
    id_, location, source, messages, media, error, tools, rejected, fields, *record = values
    messages = tuple(Message(*message) for message in messages)
    media = tuple(_medium(Media(*values)) for values in media)
    rejected = rejected and _from_values(rejected, number, is_rejected=True)
    fields = tuple(map(tuple, fields))
    known = id_, location, source, messages, media, error, tools, rejected, is_rejected, fields
    return Sample(*known, record="".join(record), number=number)


def _medium(stored: Any) -> Media:
    overrides = stored.overrides and tuple(map(tuple, stored.overrides))
    files = tuple(FileRef(*ref) for ref in stored.files)
    return stored._replace(files=files, overrides=overrides, track=stored.track and FileRef(*stored.track))


def _values(sample: Sample) -> list[Any]:
    about = [sample.id, sample.location, sample.source]
    rejected = sample.rejected and _values(sample.rejected)
    values = [*about, _stored(sample.messages), sample.media, sample.error, sample.tools, rejected, sample.fields]
    return [*values, sample.record] if sample.record else values


def _stored(messages: tuple[Message, ...]) -> list[tuple[Any, ...]]:
    """Return messages as plain values. One with only a role and content is a pair, as in format 1's fingerprints."""
    return [message[:2] if message == Message(*message[:2]) else message for message in messages]


def _read_rows(source: Source) -> Iterator[Row]:
    audit = Audit(source.mapping)
    samples = format_1.read(source) if source.options.format == 1 and not source.folder else source.read(audit)
    title = f"Indexing {without_secrets(source.config.path)}"
    for file, sample in progress_bar(samples, title, unit=" samples"):
        yield sample_row(sample, file)
    yield findings_row(audit.findings)


def _write(path: Path, rows: Rows) -> None:
    batch: list[Row] = []
    characters = 0
    with pa.ipc.new_file(str(path), _SCHEMA) as writer:
        for row in rows:
            if len(batch) == _BATCH_SAMPLES or characters > _BATCH_CHARACTERS:
                writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
                batch.clear()
                characters = 0
            batch.append(row)
            characters += len(row[0])
        writer.write_batch(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))


def _digest(sample: Sample) -> int:
    """Return a hash of what a sample says, wherever its files are kept. Checkpoints record it."""
    media = [(m.kind, [(ref.name, ref.size) for ref in m.files], m.start, m.end, m.frame_rate) for m in sample.media]
    rest = [*([sample.tools] if sample.tools else []), *([_digest(sample.rejected)] if sample.rejected else [])]
    if any(medium.overrides for medium in sample.media):
        rest.append([medium.overrides for medium in sample.media])
    if sample.record:
        rest.append(sample.record)
    if any(medium.track for medium in sample.media):
        rest.append([medium.track and (medium.track.name, medium.track.size) for medium in sample.media])
    return _hash([_stored(sample.messages), media, *rest])


def _media_digest(sample: Sample) -> int:
    """Return what is equal in samples that have the same media and bounds, or 0 for one that has none."""
    return _hash([media.key for media in sample.media]) if sample.media else 0


def _hash(value: Any) -> int:
    return int.from_bytes(hashlib.blake2b(json.dumps(value).encode(), digest_size=8).digest(), signed=True)


def remote_versions(source: Source) -> list[object]:
    """Return what changes when a source's remote shards do."""

    def version(url: str) -> object:
        try:
            return remote_version(url, is_required=False)
        except OSError as error:
            raise VidllmError(f"{source.key}.path: cannot read {url}: {error}.") from None

    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(version, source.files))


def _identity(source: Source, once: Once, version: object) -> str:
    stamps: list[object] = [source.files, source.folder and source.folder.records]
    if is_url(source.files[0]):  # If every rank asked, they would flood the server.
        stamps += once(lambda: remote_versions(source), "the versions of the shards")
    else:
        joined = [str(Path(source.config.join.path).expanduser())] if source.config.join else []
        stamps += [(file, stamp_of(FileRef(file))) for file in source.files + joined]
    reading = INDEX_VERSION, version, source.plugin_reader and source.plugin_reader.version
    settings = source.config.model_dump(exclude={"weight", "sampling_strategy"})
    return hashlib.sha256(
        json.dumps([reading, source.options, str(Path.cwd()), settings, stamps]).encode()
    ).hexdigest()[:32]
