"""A run keeps a copy of each source's index, and resumes from that, however a later version would read its records.

A copy is named after the content of the source's files and after its settings. So it serves data that has moved, and
never data that has changed.
"""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vidllm.artifacts.atomic import atomic_file, link_or_copy, write_text, writing
from vidllm.data.annotations.records.media import SourceOptions
from vidllm.data.annotations.sources import Source
from vidllm.data.identity import Identities
from vidllm.data.index_cache import (
    Index,
    Once,
    Row,
    decode,
    findings_row,
    map_index,
    open_index,
    remote_versions,
    sample_row,
)
from vidllm.data.storage import is_url
from vidllm.errors import without_secrets
from vidllm.types import FileRef, Media, Sample

FOLDER = "index"
_NOT_READ = {
    "path": True,
    "media_root": True,
    "name": True,
    "weight": True,
    "sampling_strategy": True,
    "join": {"path"},
}


def keep_index(source: Source, index: Index, run: Path) -> None:
    """Put a source's index into a run's folder, unless it is there, or holds a URL with a password or a signature."""
    copy = _copy_of(source, run)
    if copy.with_suffix(".json").exists() and _is_whole(copy):
        return
    texts = index.table["sample"]
    with_urls = (text.as_py() for text in texts.filter(pc.match_substring(texts, "://")))
    if any(without_secrets(text) != text for text in with_urls):
        return
    with writing(copy):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(copy, shared=True) as partial:
            link_or_copy(index.file, partial)
        write_text(copy.with_suffix(".json"), json.dumps(_places(source)))


def open_kept_index(source: Source, run: Path, once: Once) -> Index:
    """Return the index that a run has kept of a source, or else the one that reading the source gives."""
    copy = once(partial(_copy_of, source, run), "the run's copy of its index")
    with suppress(OSError, ValueError, pa.ArrowInvalid):
        before = json.loads(copy.with_suffix(".json").read_bytes())
        kept = map_index(copy)
        now = _places(source)
        return kept if before == now else open_index(source, once, _moved(kept, before, source), copy.stem)
    return open_index(source, once)


def _copy_of(source: Source, run: Path) -> Path:
    if is_url(source.files[0]):
        content: list[Any] = remote_versions(source)
    elif source.is_sharded:
        content = [Identities().of_media(Media("video", (FileRef(file),))) for file in source.files]
    elif source.folder:
        content = [record["id"] for record in source.folder.records]
    else:
        content = list(map(_file_digest, source.files))
    if source.config.join:
        content.append(_file_digest(source.config.join.path))
    settings = source.config.model_dump(exclude=_NOT_READ, exclude_defaults=True)  # type: ignore[arg-type]
    options = {name: value for name, value in source.options._asdict().items() if value}
    described = json.dumps([content, settings, options, source.plugin_reader and source.plugin_reader.version])
    return run / FOLDER / f"{hashlib.sha256(described.encode()).hexdigest()[:32]}.arrow"


def _file_digest(path: str) -> str:
    with Path(path).expanduser().open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_whole(copy: Path) -> bool:
    with suppress(OSError, ValueError, pa.ArrowInvalid):
        return bool(map_index(copy))
    return False


def _places(source: Source) -> list[list[str]]:
    """Return for each of a source's files its path, its media root and the source's name."""
    each = ((path, source.source_options(path)) for path in source.files)
    return [[without_secrets(path), without_secrets(options.media_root), options.source] for path, options in each]


def _moved(kept: Index, before: list[list[str]], source: Source) -> Iterator[Row]:
    """Yield a kept index's rows, with the paths that the source has now."""
    options = [source.source_options(path) for path in source.files]
    for batch in kept.table.to_batches():
        for row in batch.to_pylist():
            file = row["file"]
            sample = _moved_sample(decode(row["sample"], -1), before[file], source.files[file], options[file])
            text, _, _, media = sample_row(sample, file)
            yield text, file, row["digest"], media
    yield findings_row(kept.findings)


def _moved_sample(sample: Sample, before: list[str], path: str, options: SourceOptions) -> Sample:
    old_path, old_root, old_name = before

    def moved(ref: FileRef) -> FileRef:
        if ref.path == f"{old_root.rstrip('/')}/{ref.name}" and not ref.offset:
            return ref._replace(path=f"{options.media_root.rstrip('/')}/{ref.name}")
        return ref._replace(path=path) if ref.offset else ref

    return replace(
        sample,
        location=sample.location.replace(old_path, without_secrets(path), 1),
        source=options.source if sample.source == old_name else sample.source,
        media=tuple(
            media._replace(files=tuple(map(moved, media.files)), track=media.track and moved(media.track))
            for media in sample.media
        ),
        rejected=sample.rejected and _moved_sample(sample.rejected, before, path, options),
    )
