"""Add the fields of a second file to a source's records, for data sets that come in two files."""

from pathlib import Path
from typing import Any

from vidllm.config import JoinConfig
from vidllm.data.annotations.readers import read_rows
from vidllm.data.annotations.record import Record, field_name, from_pairs
from vidllm.errors import BadSample, VidllmError, a_few


class Join:
    """Holds the second file in memory, by the value of the field that both files have."""

    def __init__(self, config: JoinConfig) -> None:
        self._path, self._by = Path(config.path).expanduser(), field_name(config.by)
        self._matches: dict[str, dict[str, Any]] = {}
        for line, row in read_rows(self._path, config.records, {self._by}):
            if not isinstance(row, dict):
                raise VidllmError(
                    f"{self._path}:{line}: {row if isinstance(row, BadSample) else 'it is not an object.'}"
                )
            if config.into:
                self._matches |= {key: {field_name(config.into): value} for key, value in row.items()}
                continue
            fields = Record(row).fields
            if self._by not in fields:
                raise VidllmError(
                    f"{self._path}:{line} has no {self._by} to join by. Its fields are {a_few(fields, 10)}."
                )
            value = str(fields.pop(self._by))
            if self._matches.setdefault(value, fields) != fields:
                raise VidllmError(f"{self._path}:{line}: {self._by} {value} came before. A join needs each value once.")

    def add_to(self, row: Any) -> Any:
        """Return the record with its match's fields, or a BadSample if it has no match."""
        if not isinstance(row, dict):
            return row
        fields = Record(row).fields
        if (match := self._matches.get(str(fields.get(self._by)))) is None:
            return BadSample(f"{self._path} has nothing for its {self._by}, which is {fields.get(self._by)!r:.60}.")
        return from_pairs([*fields.items(), *match.items()])
