"""Fill a source's Jinja templates from a record, in a sandbox."""

import json
import re
from collections.abc import Callable
from typing import Any, ClassVar

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from vidllm.data.annotations.record import field_name, parse_list
from vidllm.errors import BadSample, VidllmError

_NUMBER = re.compile(r"-?\d+(\.\d*)?")


class _Absent(Undefined):
    """A field that the record lacks. A template may test for it, but not write it."""

    __str__ = StrictUndefined.__str__
    __iter__ = StrictUndefined.__iter__


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops: ClassVar = frozenset(("+", "*", "**"))  # type: ignore[misc]

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        # Tables hold numbers as text, which + would join and * repeat; and * and ** can exhaust the memory.
        if operator == "+" and not all(isinstance(value, str) and _NUMBER.fullmatch(value) for value in (left, right)):
            return left + right
        if operator != "*" or not all(isinstance(value, int | float) for value in (left, right)):
            raise SecurityError("+ and * take only numbers, as in `start | float * 2`, and ** is not allowed")
        return left * right

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field inside another comes before a dictionary's method of that name."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


class _AnyField:
    """Gives `record["Start (s)"]`, for a field whose name is not an identifier."""

    def __init__(self, value_of: Callable[[str], Any]) -> None:
        self._value_of = value_of

    def __getitem__(self, name: str) -> Any:
        if (value := self._value_of(field_name(name))) is None:
            raise KeyError(name)
        return value


def _as_text(value: Any) -> Any:
    if not isinstance(value, str | int | float | Undefined) or value != value:
        raise TypeError(f"{value!r:.60} is not text. Write one of its entries, or use the join filter")
    return value


def _whole_number(value: Any) -> int:
    return int(value) if isinstance(value, str) and value.isdecimal() else int(float(value))


def _join(entries: Any, separator: str = "") -> str:
    """Join a list, also one that a cell holds as text, which Jinja's filter would take apart into letters."""
    entries = parse_list(entries)
    if type(entries) is str:
        raise TypeError(f"{entries!r:.60} is not a list to join")
    return separator.join(str(_as_text(entry)) for entry in entries)


def _to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent)


_SANDBOX = _Sandbox(undefined=_Absent, finalize=_as_text)
_SANDBOX.globals.clear()
# Jinja's own make 0 of a text that is not a number.
_SANDBOX.filters |= {"join": _join, "float": lambda value: float(value), "int": _whole_number}
# Jinja's `tojson` is for web pages: it sorts keys, and escapes quotes and all that is not ASCII.
_WITH_PLAIN_JSON = _SANDBOX.overlay()
_WITH_PLAIN_JSON.filters = _SANDBOX.filters | {"tojson": _to_json}


class Template:
    """A compiled template. The values that it writes are never read as template syntax."""

    def __init__(self, text: str, key: str, escapes_json: bool = False) -> None:
        """`key` is what errors call it, such as `data.train.0.templates.prompt`. Formats up to 3 escaped JSON."""
        self._key = key
        try:
            self._variables = meta.find_undeclared_variables(_SANDBOX.parse(text))
            self._template = (_SANDBOX if escapes_json else _WITH_PLAIN_JSON).from_string(text)
        except TemplateSyntaxError as error:
            raise VidllmError(f"{key} is not a valid Jinja template: {str(error).rstrip('.')}.") from None
        self.fields = {field_name(name) for name in self._variables} - {"record"}

    def render(self, value_of: Callable[[str], Any]) -> str:
        """Return the filled template. `value_of` gives a field's value by its normalised name, or None."""
        values = {name: value for name in self._variables if (value := value_of(field_name(name))) is not None}
        try:
            return self._template.render({"record": _AnyField(value_of)} | values)
        except Exception as error:  # A template can call any method of a text or a list.
            raise BadSample(f"{self._key} fails on it: {str(error).rstrip('.')}.") from None
