"""Read the rows of a CSV or Parquet table, each with its line or row number."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from vidllm.data.annotations.record import MAX_RECORD_CHARACTERS, field_name, parse_list
from vidllm.data.annotations.records.field_mapping import DEFAULT_FIELDS
from vidllm.data.media.file_names import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from vidllm.errors import BadSample, VidllmError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20
_MEDIA = (*DEFAULT_FIELDS["video"], *DEFAULT_FIELDS["file"], *DEFAULT_FIELDS["image"])
_SUFFIXES = "|".join(map(re.escape, VIDEO_SUFFIXES + IMAGE_SUFFIXES))


def read_csv(path: Path, columns: Collection[str] = ()) -> Iterator[tuple[int, Any]]:
    """Yield each row of a CSV or TSV file as a record, with its line number.

    The header is the first line with the usual columns or any of `columns`. The separator is what shows them.
    """
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    with path.open(encoding="utf-8-sig") as file:
        skipped, separator, names = find_header(path, list(islice(file, _HEADER_WITHIN)), columns)
        file.seek(0)
        plain = separator == "\t" and _quotes_are_text(islice(file, skipped, None), len(names))
        file.seek(0)
        quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
        lines = islice(file, skipped, None)
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting)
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
    """Yield each row of a Parquet file as a record, with its number."""
    import pyarrow.parquet  # Slow to import, and a config error should be instant.

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        yield from enumerate((row for batch in batches for row in batch.to_pylist()), 1)
    except pyarrow.ArrowException as error:
        raise VidllmError(f"{path} is not a Parquet file, or is cut off: {error}") from None


def _quotes_are_text(lines: Iterable[str], columns: int) -> bool:
    """Say whether this is plain TSV, with no quoting: every line is a whole row, and some are not validly quoted."""
    invalid = False
    for line in lines:
        if line.strip() and line.count("\t") != columns - 1:
            return False
        if '"' in line and not invalid:
            try:
                next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))
            except csv.Error:
                invalid = True
    return invalid


def find_header(path: Path, lines: list[str], columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, the separator and the columns' names."""
    for number, line in enumerate(lines, 1):
        for separator in _SEPARATORS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                names = [field_name(cell) for cell in cells]
                named = set(names).intersection(columns)
                if _is_header(set(names)) or (named and (len(names) > 1 or named <= {*_MEDIA})):
                    if twice := [name for name in names if name and names.count(name) > 1]:
                        raise VidllmError(f"{path}:{number}: two columns are called {twice[0]}. Rename one.")
                    return number, separator, [cell.strip() for cell in cells]
    raise VidllmError(
        f"{path}:1: no header names the columns video and caption, or video, question and answer. "
        f"The first line is {''.join(lines[:1]).strip()[:200]!r}. If the columns have other names, give them: "
        "`fields: {video: NAME, question: NAME, answer: NAME}`."
    )


def _is_header(names: set[str]) -> bool:
    def has(*kinds: tuple[str, ...]) -> bool:
        return all(names & set(kind) for kind in kinds)

    return (
        has(DEFAULT_FIELDS["conversation"])
        or has(DEFAULT_FIELDS["question"], DEFAULT_FIELDS["answer"])
        or has(_MEDIA, DEFAULT_FIELDS["caption"] + DEFAULT_FIELDS["label"])
    )


def named_cells(names: list[str], cells: list[str], separator: str) -> dict[str, Any] | BadSample:
    """Return a row's cells by their columns' names."""
    if any(cells[len(names) :]) or any(cell for name, cell in zip(names, cells, strict=False) if not name and names[0]):
        return BadSample(f"it has more cells than the header names. Put a cell that holds {separator!r} in quotes.")
    if [field_name(cell) for cell in cells[: len(names)]] == list(map(field_name, names)):
        return BadSample("it is the header again.")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _row(names: list[str], cells: list[str], separator: str) -> dict[str, Any] | BadSample:
    row = named_cells(names, cells, separator)
    if isinstance(row, BadSample):
        return row
    # Two stray quotation marks make one valid cell of all the rows between them.
    row_inside = f"\n(?:[^\n]*[{separator}])?[^\n ]+(?:{_SUFFIXES})[{separator}]\\S"
    if any("\n" in cell and re.search(row_inside, cell) for cell in cells):
        return BadSample('a quoted cell runs on over the rows below it. Write a " inside a quoted cell as "".')
    for name, cell in row.items():
        if field_name(name) in (*DEFAULT_FIELDS["conversation"], *_MEDIA):
            row[name] = parse_list(cell)
        elif field_name(name) == "caption" and isinstance(captions := parse_list(cell), list):
            row[name] = captions if all(isinstance(text, str) for text in captions) else cell
    return row
