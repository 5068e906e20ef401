"""Read an answer as a value: a number, a set of labels or JSON. Two spellings of one value are the same answer."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from vidllm.scoring.answers import final_answer, split_reasoning
from vidllm.scoring.multiple_choice import plain

_DIGITS = r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d{1,15})(?:\.\d+)?(?:e[-+]?\d{1,2})?|[-+]?\.\d+"
_NUMBER = re.compile(rf"(?<![\w.])({_DIGITS})(?![\d.,]*\d)")
_QUANTITY = re.compile(rf"({_DIGITS}) ?(%|\N{{DEGREE SIGN}}|[^\W\d_]+(?:/[^\W\d_]+)?)?")
_FENCED = re.compile(r"```[a-zA-Z]*\s*(.*?)```", re.DOTALL)
_BETWEEN_LABELS = re.compile(r"[,;\n]")
_NO_LABEL = re.compile(r"none|nothing|null|n/a|")
_DEEPEST = 20


def quantity(answer: str) -> tuple[float, str] | None:
    """Return the number and the unit, which may be empty, if a final answer is nothing more."""
    found = _QUANTITY.fullmatch(plain(answer))
    return (float(found[1].replace(",", "")), found[2] or "") if found else None


def stated_number(answer: str) -> float | None:
    """Return the number in a final answer that has exactly one, as "About 3.5 metres." does."""
    numbers = {float(digits.replace(",", "")) for digits in _NUMBER.findall(plain(answer))}
    return numbers.pop() if len(numbers) == 1 else None


def json_value(text: str) -> dict[str, Any] | list[Any] | None:
    """Return the object or the list that an answer is, after its reasoning and inside any tags or code fence."""
    answer = split_reasoning(text)[1] or ""
    answer = answer.partition("</answer>")[0].rpartition("<answer>")[2]
    fenced = _FENCED.findall(answer)
    try:
        value = json.loads(fenced[0] if len(fenced) == 1 else answer)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) and _is_within(value, _DEEPEST) else None


def json_fields(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each field of an object with its value. One inside another is named `outer.inner`."""
    for name, inner in value.items():
        if isinstance(inner, dict) and inner:
            yield from json_fields(inner, f"{prefix}{name}.")
        else:
            yield prefix + name, inner


def is_same_value(one: Any, other: Any, in_order: bool) -> bool:
    """Compare two JSON values. The order of keys never counts, and that of a list's texts only `in_order`."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(is_same_value(one[key], other[key], in_order) for key in one)
    if isinstance(one, list) and isinstance(other, list):
        if not in_order and all(isinstance(entry, str) for entry in (*one, *other)):
            return sorted(map(plain, one)) == sorted(map(plain, other))
        return len(one) == len(other) and all(is_same_value(a, b, in_order) for a, b in zip(one, other, strict=True))
    if isinstance(one, str) and isinstance(other, str):
        return plain(one) == plain(other)
    return isinstance(one, bool) == isinstance(other, bool) and bool(one == other)


def is_number(value: Any) -> bool:
    """Say whether a JSON value is a number that a float can hold."""
    return type(value) in (int, float) and abs(value) < 1e100 and math.isfinite(value)


def label_set(text: str) -> list[str]:
    """Return an answer's labels in plain spelling and sorted. They are a JSON list, or have commas between them."""
    value = json_value(text)
    if isinstance(value, list):
        return sorted({plain(str(entry)) for entry in value})
    labels = {plain(part).removeprefix("- ").removeprefix("and ") for part in _BETWEEN_LABELS.split(final_answer(text))}
    return sorted(label for label in labels if not _NO_LABEL.fullmatch(label))


def _is_within(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    entries = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(_is_within(entry, depth - 1) for entry in entries)
