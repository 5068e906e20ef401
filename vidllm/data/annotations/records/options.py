"""Write the options of a multiple-choice question, and find the letter of the right one."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from vidllm.data.annotations.record import Record, is_blank, parse_list
from vidllm.errors import BadSample

_LABEL = re.compile(r"(?:\(([A-Za-z])\)|([A-Za-z])[.):])\s*(.*)", re.DOTALL)
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_NUMBER = re.compile(r"(\d{1,3})(\.0)?")


class Option(NamedTuple):
    """One option of a multiple-choice question."""

    letter: str
    text: str
    line: str
    """As the prompt shows it."""


class Listing(str):
    """The options, one to a line. A template may also loop over the lines."""

    def __iter__(self) -> Any:
        return iter(self.splitlines())


def read_options(record: Record, names: Sequence[str]) -> list[Option]:
    """Read one field that holds them all, or one field for each. Options that have their letters keep them."""
    values = [record.get(name) for name in names]
    by_letter = options_by_letter(values[0] if len(values) == 1 else values)
    if by_letter is None:
        raise BadSample(f"its options are {values!r:.60}, not a list of up to {len(ascii_uppercase)} texts.")
    labels = {letter: found for letter, text in by_letter.items() if (found := _LABEL.fullmatch(text))}
    labels = {letter: found for letter, found in labels.items() if (found[1] or found[2]).upper() == letter}
    options = []
    for letter, text in by_letter.items():
        label = labels.get(letter) if len(labels) > 1 else None  # One alone may be an initial.
        line = text if label and letter in text[:2] else f"{letter}. {label[3] if label else text}"
        options.append(Option(letter, label[3] if label else text, line))
    return options


def options_by_letter(value: Any) -> dict[str, str] | None:
    """Return the options that a list, an object or a text holds, by their letters. None if it is none of those."""
    value = parse_list(value)
    letters = list(ascii_uppercase)
    if isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
        value = {"text": [entry.get("text") for entry in value], "label": [entry.get("label") for entry in value]}
    if isinstance(value, dict):
        pairs = list(value.items())
        texts = value.get("text")
        if isinstance(texts, list):  # As in ARC.
            labels = value.get("label")
            pairs = list(zip(labels if isinstance(labels, list) else letters, texts, strict=False))
        if all(_LETTER.fullmatch(str(key)) for key, _ in pairs):
            pairs.sort(key=lambda pair: str(pair[0]).upper())
            letters = [str(key).strip("().").upper() for key, _ in pairs]
        elif all(str(key).isdecimal() for key, _ in pairs):
            pairs.sort(key=lambda pair: int(pair[0]))
        value = [text for _, text in pairs]
    elif isinstance(value, str) and value:
        value = _split(value.strip())
    if is_blank(value):
        return {}
    if not isinstance(value, list) or len(value) > len(letters):
        return None
    given = {letter: entry for letter, entry in zip(letters, value, strict=False) if not is_blank(entry)}
    are_texts = given and all(isinstance(entry, str | int | float) for entry in given.values())
    return {letter: str(entry).strip() for letter, entry in given.items()} if are_texts else None if given else {}


def _split(text: str) -> list[str] | bool:
    """Cut at line breaks, at bars, or at the labels B, C and so on in their order. False if there is none."""
    if "\n" in text or "|" in text:
        return [part for part in text.split("\n" if "\n" in text else "|") if part.strip()]
    parts = [text]
    for letter in ascii_uppercase[1:] if _LABEL.fullmatch(text) else "":
        if not (label := re.search(rf"(?<=\S)\s+(?=\(?{letter}[.):]\s*(?!\(?{letter}[.):])\S)", parts[-1][3:])):
            break
        parts[-1:] = parts[-1][: 3 + label.start()], parts[-1][3 + label.end() :]
    return len(parts) > 1 and parts


def letter_of(answer: Any, options: Sequence[Option], answer_is: str | None) -> str | None:
    """Return the letter of the option that an answer names. None if, with no `answer_is`, it is other text."""
    text = str(answer).strip()
    letters = [option.letter for option in options]
    letter = _LETTER.fullmatch(text)
    number = _NUMBER.fullmatch(text)
    readings = {
        "letter": letter and letter[1].upper(),
        "text": next((option.letter for option in options if text in (option.text, option.line)), None),
        "index_from_0": number and chr(ord("A") + int(number[1])),
        "index_from_1": number and chr(ord("A") + int(number[1]) - 1),
    }
    fitting = {
        found for kind in ([answer_is] if answer_is else ["letter", "text"]) if (found := readings[kind]) in letters
    }
    if len(fitting) == 1:
        return fitting.pop()
    if fitting:
        raise BadSample(
            f"its answer {text} is one option's letter and another's text. Say which is meant: "
            "`answer_is: letter` or `answer_is: text`."
        )
    if number and not answer_is:
        raise BadSample(
            f"its answer is the number {text}, and options may be counted from 0 or from 1. Say which: "
            "`answer_is: index_from_0` or `answer_is: index_from_1`."
        )
    if letter or answer_is:
        raise BadSample(f"its answer {text!r:.60} names none of its {len(options)} options.")
    return None
