"""Read the records of an annotation file, by the reader that its suffix calls for."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

from vidllm.data.annotations.json_reader import read_json
from vidllm.data.annotations.table_reader import read_csv, read_parquet
from vidllm.errors import VidllmError
from vidllm.plugins import RecordReader

SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def read_records(
    path: Path, within: str | None = None, columns: Collection[str] = (), format_1: bool = False
) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line. `within` is for a JSON object, and `columns` help to find a table's header."""
    try:
        match path.suffix.lower():
            case ".csv" | ".tsv":
                yield from read_csv(path, columns, format_1)
            case ".parquet":
                yield from read_parquet(path)
            case _:
                yield from read_json(path, within, format_1)
    except UnicodeDecodeError:
        with path.open(encoding="utf-8", errors="replace") as file:
            line = next(number for number, text in enumerate(file, 1) if "\ufffd" in text)
        raise VidllmError(f"{path}:{line}: the text is not UTF-8. Save the file as UTF-8.") from None
    except OSError as error:
        raise VidllmError(f"Cannot read {path}: {error}.") from None


def read_with_plugin(path: Path, read: RecordReader) -> Iterator[tuple[int, Any]]:
    """Yield each record that a user's reader gives, with its number in place of a line."""
    try:
        if not isinstance(records := read(path), Iterable):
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
