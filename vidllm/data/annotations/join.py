"""Add the fields of a second file to a source's records, for data sets that come in two files."""

from pathlib import Path
from typing import Any

from vidllm.config import JoinConfig
from vidllm.data.annotations.readers import read_records
from vidllm.data.annotations.record import Record, field_name, from_pairs
from vidllm.errors import BadSample, VidllmError, format_list


class Join:
    """A second annotation file, held in memory by the value of the field that both files have."""

    def __init__(self, config: JoinConfig) -> None:
        self._path, self._by = Path(config.path).expanduser(), field_name(config.by)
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
