"""Read the records of an annotation file by its suffix, and join a second file's to them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from vidllm.config import JoinConfig
from vidllm.data.annotations.readers.json_files import read_json
from vidllm.data.annotations.readers.tables import read_csv, read_parquet
from vidllm.data.annotations.record import Record, field_name, from_pairs
from vidllm.errors import BadSample, VidllmError, format_list
from vidllm.plugins import RecordReader

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def read_records(path: Path, within: str | None = None, columns: Collection[str] = ()) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line. `within` is for a JSON object, and `columns` help to find a table's header."""
    try:
        match path.suffix.lower():
            case ".csv" | ".tsv":
                yield from read_csv(path, columns)
            case ".parquet":
                yield from read_parquet(path)
            case _:
                yield from read_json(path, within)
    except UnicodeDecodeError:
        with path.open(encoding="utf-8", errors="replace") as file:
            line = next(number for number, text in enumerate(file, 1) if "\ufffd" in text)
        raise VidllmError(f"{path}:{line}: the text is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise VidllmError(f"Cannot read {path}: {error}.") from None


def read_with_plugin(path: Path, read: RecordReader) -> Iterator[tuple[int, Any]]:
    """Yield each record that a user's reader gives, with its number in place of a line."""
    try:
        records = read(path)
        if not isinstance(records, Iterable):
            raise VidllmError(f"The record reader for {path} returns {records!r:.60}. It must yield the records.")
        for number, record in enumerate(records, 1):
            yield number, _as_json_values(record)
    except OSError as error:
        raise VidllmError(f"Cannot read {path}: {error}.") from None


def _as_json_values(value: Any) -> Any:
    """Turn the mappings, tuples, paths and NumPy values that Python code gives into what a JSON file would have."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _as_json_values(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json_values(inner) for inner in value]
    return str(value) if isinstance(value, PurePath) else value


class Join:
    """A second annotation file, held in memory by the value of the field that both files have."""

    def __init__(self, config: JoinConfig) -> None:
        self._path = Path(config.path).expanduser()
        self._by = field_name(config.by)
        self._matches: dict[str, dict[str, Any]] = {}
        for line, raw in read_records(self._path, config.records, {self._by}):
            if not isinstance(raw, dict):
                raise VidllmError(
                    f"{self._path}:{line}: {raw if isinstance(raw, BadSample) else 'it is not an object.'}"
                )
            if config.into:
                self._matches |= {key: {field_name(config.into): value} for key, value in raw.items()}
                continue
            fields = Record(raw).fields
            if self._by not in fields:
                raise VidllmError(
                    f"{self._path}:{line} has no {self._by} to join by. Its fields are {format_list(fields, 10)}."
                )
            value = str(fields.pop(self._by))
            if self._matches.setdefault(value, fields) != fields:
                raise VidllmError(f"{self._path}:{line}: {self._by} {value} came before. A join needs each value once.")

    def add_to(self, raw: Any) -> Any:
        """Return the record with its match's fields, or a BadSample if it has no match."""
        if not isinstance(raw, dict):
            return raw
        fields = Record(raw).fields
        if (match := self._matches.get(str(fields.get(self._by)))) is None:
            return BadSample(f"{self._path} has nothing for its {self._by}, which is {fields.get(self._by)!r:.60}.")
        return from_pairs([*fields.items(), *match.items()])
