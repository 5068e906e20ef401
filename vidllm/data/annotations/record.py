"""One record of an annotation file, which keeps track of the fields that were read."""

import ast
import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

from vidllm.errors import BadSample

MAX_RECORD_CHARACTERS = 1 << 23
_LONGEST_LIST_CELL = 100_000


class Repeated:
    """A placeholder for the value of a key that a record has twice, with different values. Reading it is an error."""


@lru_cache(maxsize=4096)
def field_name(key: object) -> str:
    """Return a field's name in lower case, with underscores for its spaces."""
    return "_".join(str(key).lstrip("\ufeff").lower().split())


def is_blank(value: Any) -> bool:
    """Say whether a value is null, an empty text or an empty list."""
    return value is None or value == "" or value == []


def from_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dictionary in which no value is lost to a later one with the same key."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        for key, value in pairs:
            if not is_blank(value) and value != fields[key]:
                fields[key] = value if is_blank(fields[key]) else Repeated()
    return fields


def parse_list(value: Any) -> Any:
    """Return the list that a table's cell holds, as JSON or as pandas writes it. Any other value stays as it is."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with suppress(ValueError, RecursionError):
            return json.loads(value, object_pairs_hook=from_pairs)
        # Python would run NumPy's ['a' 'b'] together into one text.
        if len(value) < _LONGEST_LIST_CELL and not re.search(r"""['"]\s+['"]""", value):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return ast.literal_eval(value)
    return value


class Record:
    """The fields of a record, or of an object inside one, under their normalised names."""

    def __init__(self, raw: dict[Any, Any], hidden: Collection[str] = (), prefix: str = "") -> None:
        """`hidden` fields are found only by `get`. `prefix` is the path of an inner object, such as `messages.`."""
        self.fields = from_pairs([(field_name(key), value) for key, value in raw.items()])
        self.notes: list[str] = []
        """What may be wrong with the record, each as the end of a sentence about such records."""
        self._raw = raw
        self._hidden = hidden
        self._prefix = prefix
        self._read: set[str] = set()
        self._inner: list[Record] = []

    def find(self, names: Iterable[str]) -> str | None:
        """Return the first of these names whose field is not blank. Tables have every column in every row."""
        for name in names:
            if name in self.fields and not is_blank(self.fields[name]) and self._prefix + name not in self._hidden:
                return name
        return None

    def first(self, names: Iterable[str]) -> Any:
        """Read the first of these fields that is not blank."""
        name = self.find(names)
        return None if name is None else self.get(name)

    def get(self, path: str) -> Any:
        """Read a field by its name, or by a path such as `meta.video` or `span.0`. Return None if it is absent."""
        value = self.peek(path)
        if isinstance(value, Repeated):
            raise BadSample(f"it has the key {self._prefix}{path} twice, with different values. Remove one.")
        self._read.add(path)
        return value

    def pass_over(self, names: Iterable[str]) -> None:
        """Count these fields as read. No sample needs them."""
        self._read.update(names)

    def as_json(self) -> str:
        """Return all of its fields as the file names them. A value that JSON cannot hold becomes text."""
        return json.dumps(self._raw, default=lambda value: None if isinstance(value, Repeated) else str(value))

    def peek(self, path: str) -> Any:
        """Return what `get` would, without counting the field as read."""
        if path in self.fields or "." not in path:
            return self.fields.get(path)
        value: Any = self.fields
        for step in path.split("."):
            value = parse_list(value)
            if isinstance(value, dict):
                value = next((inner for key, inner in value.items() if field_name(key) == step), None)
            elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
                value = value[int(step)]
            elif isinstance(value, list) and not step.isdecimal():  # The field of each entry that has it.
                found = (Record(entry).fields.get(step) for entry in value if isinstance(entry, dict))
                entries = chain.from_iterable(inner if isinstance(inner, list) else [inner] for inner in found)
                value = [entry for entry in entries if not is_blank(entry)] or None
            else:
                return None
        return value

    def inner(self, name: str, raw: dict[Any, Any]) -> "Record":
        """Return an object inside the field `name` as a record, whose unread fields count as this one's."""
        record = Record(raw, self._hidden, f"{self._prefix}{name}.")
        self._inner.append(record)
        record.notes = self.notes
        return record

    def path_of(self, name: str) -> str:
        """Return what a source's settings call this field."""
        return self._prefix + name

    def unread(self) -> Iterator[tuple[str, Any]]:
        """Yield the path, as the file spells it, and the value of each field that is neither blank, read nor hidden."""
        yield from self._unread(self._raw, "")
        for record in self._inner:
            yield from record.unread()

    def _unread(self, raw: dict[Any, Any], within: str) -> Iterator[tuple[str, Any]]:
        for key, value in raw.items():
            path = field_name(within) + field_name(key)
            if path in self._read or is_blank(value) or self._prefix + path in self._hidden:
                continue
            if not any(name.startswith(f"{path}.") for name in (*self._read, *self._hidden)):
                yield f"{self._prefix}{within}{str(key).strip()}", value
            elif isinstance(value, dict):
                yield from self._unread(value, f"{within}{key}.")
