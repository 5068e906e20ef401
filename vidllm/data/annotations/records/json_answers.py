"""Tell an answer that is an object or a list from turns and from alternative answers, and write it as JSON."""

import json
from typing import Any

from vidllm.data.annotations.record import field_name
from vidllm.errors import BadSample

_LABEL_WORDS = 6
_KEYS_OF_TURNS = ({"role"}, {"human", "assistant"}, {"question", "answer"}, {"q", "a"}, {"from", "value"})
_TYPES_OF_PARTS = ("text", "image", "video", "image_url", "video_url")


def is_json_answer(value: Any) -> bool:
    """Say whether a value can only be meant as JSON. A list of sentences, or with a text twice, has alternatives."""
    if isinstance(value, dict):
        keys = set(map(field_name, value))
        return not any(of_turn <= keys for of_turn in _KEYS_OF_TURNS) and value.get("type") not in _TYPES_OF_PARTS
    if not isinstance(value, list):
        return False
    if any(isinstance(entry, dict) for entry in value):
        return all(is_json_answer(entry) for entry in value if isinstance(entry, dict))
    if not all(isinstance(entry, str) for entry in value):
        return len(value) > 1 or isinstance(value[0], list)
    are_labels = all(len(entry.split()) <= _LABEL_WORDS and not entry.endswith((".", "!", "?")) for entry in value)
    return are_labels and len({*value}) == len(value) > 1


def as_json(value: Any) -> str:
    """Return a value as JSON on one line, with its keys in their order and its text as it is."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError):
        raise BadSample(
            f"{value!r:.60} cannot be written as JSON. It may have a key twice, a NaN, a date or bytes."
        ) from None
