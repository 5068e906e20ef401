"""Read a source's files as samples."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from vidllm import plugins
from vidllm.config import SourceConfig
from vidllm.data.annotations.audit import Audit
from vidllm.data.annotations.readers.files import Join, read_records, read_with_plugin
from vidllm.data.annotations.readers.folders import Folder, class_question, has_media_in_folders, read_folder, record_of
from vidllm.data.annotations.readers.shards import by_key, read_members, shard_samples
from vidllm.data.annotations.record import Record
from vidllm.data.annotations.records.field_mapping import FieldMapping, ReadOptions
from vidllm.data.annotations.records.json_answers import is_json_answer
from vidllm.data.annotations.records.media import SourceOptions
from vidllm.data.annotations.samples import to_samples
from vidllm.data.storage import is_url
from vidllm.errors import VidllmError, without_secrets
from vidllm.types import Sample


@dataclass(frozen=True)
class Source:
    """The files of one source, with the settings by which they are read."""

    config: SourceConfig
    files: list[str]
    key: str
    """What an error calls it, such as `data.train.0`."""
    options: ReadOptions
    only: str = ""
    """The name of the one video or image that is read, of the folder in `files`."""

    @property
    def is_sharded(self) -> bool:
        """Whether the files are WebDataset shards."""
        return suffix_of(self.files[0]) == ".tar" and not self.config.format

    @cached_property
    def folder(self) -> Folder | None:
        """The content of a source that is a folder of media."""
        if is_url(self.files[0]) or not (path := Path(self.files[0])).is_dir():
            return None
        if self.only:
            return Folder([record_of(Path(self.only))], [])
        options = self.options
        has_classes = not options.is_unlabelled and (not options.may_lack_answers or has_media_in_folders(path))
        folder = read_folder(path, has_classes, options.has_stills, options.format_2)
        if self.config.question or self.config.templates.prompt or not has_classes:
            return folder
        labels = [record["label"] for record in folder.records]
        if len(set(labels)) == 1 and not options.format_2 and not options.question:
            raise VidllmError(f"{path} has only the class {labels[0]}. Name the folder that holds one for each class.")
        question = options.question or class_question(folder.records)
        return folder._replace(records=[record | {"question": question} for record in folder.records])

    @property
    def plugin_reader(self) -> plugins.RegisteredReader | None:
        """The user's own reader for the files, if `format` names one."""
        return plugins.READERS.get(self.config.format, f"{self.key}.format") if self.config.format else None

    @cached_property
    def mapping(self) -> FieldMapping:
        """How the fields of a record map to the parts of a sample."""
        return FieldMapping(self.config, self.key, self.options, cache(self._has_json_lists))

    def read(self, audit: Audit) -> Iterator[tuple[int, Sample]]:
        """Yield each sample with the number of its file."""
        if self.is_sharded:
            yield from self._read_shards(audit)
            return
        join = Join(self.config.join).add_to if self.config.join else lambda record: record
        for count, (file, location, record, options) in enumerate(self._records()):
            default_id = 0 if self.folder else count
            yield from ((file, sample) for sample in to_samples(join(record), default_id, location, options, audit))

    def source_options(self, path: str) -> SourceOptions:
        """Return the options for the records in one of the files."""
        beside = path.rpartition("/")[0] if is_url(path) else path if self.folder else Path(path).parent
        return SourceOptions(self.config, absolute(self.config.media_root or str(beside)), self.mapping, self.options)

    def _has_json_lists(self, name: str) -> bool:
        """Say whether a field has lists that are JSON. Those with one entry or none are then JSON too."""
        records = () if self.is_sharded else (raw for _, _, raw, _ in self._records() if isinstance(raw, dict))
        values = (Record(raw).peek(name) for raw in records)
        return any(isinstance(value, list) and is_json_answer(value) for value in values)

    def _records(self) -> Iterator[tuple[int, str, Any, SourceOptions]]:
        """Yield each record, after the number of its file and its place."""
        for number, path in enumerate(self.files):
            options = self.source_options(path)
            if self.folder:
                for found in self.folder.records:
                    record = {"answer" if name == "label" else name: value for name, value in found.items()}
                    yield number, f"{path}/{found['id']}", record, options
                return
            if self.plugin_reader:
                records = read_with_plugin(Path(path), self.plugin_reader.read)
            else:
                records = read_records(Path(path), self.config.records, self.mapping.columns)
            line_before = 0
            for row, (line, record) in enumerate(records, 1):
                # JSON is often all on one line.
                yield number, f"{path}:{line}" + (f" (row {row})" if line == line_before else ""), record, options
                line_before = line

    def _read_shards(self, audit: Audit) -> Iterator[tuple[int, Sample]]:
        with ThreadPoolExecutor(16) as pool:
            for start in range(0, len(self.files), 64):
                shards = pool.map(lambda path: by_key(read_members(path)), self.files[start : start + 64])
                for number, groups in enumerate(shards, start):
                    options = self.source_options(self.files[number])
                    for key, members in groups.items():
                        location = f"{without_secrets(self.files[number])}:{key}"
                        yield from (
                            (number, sample) for sample in shard_samples(key, members, location, options, audit)
                        )


def suffix_of(path: str) -> str:
    """Return the suffix of a path or a URL, in lower case."""
    return PurePosixPath(path.partition("?")[0] if is_url(path) else path).suffix.lower()


def absolute(path: str) -> str:
    """Return a URL as it is, and any other path from the root."""
    return path if is_url(path) else str(Path(path).expanduser().absolute())
