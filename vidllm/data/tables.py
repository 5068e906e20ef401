"""Read the rows of a CSV or Parquet table, each with its line or row number."""

import csv
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from vidllm.data.json_files import MAX_ROW_CHARACTERS
from vidllm.data.rows import IMAGE, VIDEO, field_name
from vidllm.data.turns import ANSWER, CAPTION, CONVERSATION, QUESTION
from vidllm.errors import BadSample, VidllmError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20


def read_csv(path: Path) -> Iterator[tuple[int, Any]]:
    """The header is the first line with known columns, and the separator is the one that shows them."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with path.open(encoding="utf-8-sig") as file:
        skipped, separator, names = _find_header(path, list(islice(file, _HEADER_WITHIN)))
        file.seek(0)
        reader = csv.reader(islice(file, skipped, None), delimiter=separator, skipinitialspace=True, strict=True)
        line = skipped + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, _row(names, [cell.strip() for cell in cells], separator)
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise VidllmError(
                f'{path}:{line}: {error}. Close each quoted cell, and write a " inside one as "".'
            ) from None


def read_parquet(path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet  # Slow to import, and a config error should be instant.

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise VidllmError(f"{path} is no Parquet file, or is cut off: {error}") from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [field_name(cell) for cell in cells]
                if _is_header(set(names)):
                    if twice := [name for name in names if name and names.count(name) > 1]:
                        raise VidllmError(f"{path}:{number}: two columns are called {twice[0]}. Rename one.")
                    return number, separator, names
    raise VidllmError(
        f"{path}:1: no header names the columns video and caption, or video, question and answer. "
        f"The first line is {''.join(lines[:1]).strip()[:200]!r}."
    )


def _is_header(names: set[str]) -> bool:
    def has(*kinds: tuple[str, ...]) -> bool:
        return all(names & set(kind) for kind in kinds)

    return has(CONVERSATION) or has(QUESTION, ANSWER) or has(VIDEO + IMAGE, CAPTION)


def _row(names: list[str], cells: list[str], separator: str) -> dict[str, Any] | BadSample:
    if any(cells[len(names) :]) or any(cell for name, cell in zip(names, cells, strict=False) if not name and names[0]):
        return BadSample(f"it has more cells than the header names. Put a cell that holds {separator!r} in quotes.")
    if [field_name(cell) for cell in cells[: len(names)]] == names:
        return BadSample("it is the header again.")
    row: dict[str, Any] = dict(zip(names, cells, strict=False))
    for name in row.keys() & {*CONVERSATION, *VIDEO, *IMAGE}:
        with suppress(ValueError, RecursionError):  # A file's name may start with a bracket too.
            row[name] = json.loads(row[name]) if row[name].startswith("[") else row[name]
    return row
