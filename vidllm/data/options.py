"""Write the options of a multiple-choice question, and find the letter of the right one."""

import re
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from vidllm.data.record import Record, is_blank, parse_list
from vidllm.errors import BadSample

_LABEL = re.compile(r"\s*(?:\(([A-Z])\)|([A-Z])[.):])\s*(.*)", re.DOTALL)
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_NUMBER = re.compile(r"(\d{1,3})(\.0)?")


class Option(NamedTuple):
    letter: str
    text: str
    line: str
    """As the prompt shows it."""


def read_options(record: Record, names: Sequence[str]) -> list[Option]:
    """Read one field that holds them all, or one field for each. Options that have their letters keep them."""
    values = [record.get(name) for name in names]
    if len(values) == 1:
        whole = parse_list(values[0])
        if isinstance(whole, dict):
            lettered = all(_LETTER.fullmatch(str(key)) for key in whole)
            whole = [whole[key] for key in (sorted(whole) if lettered else whole)]
        elif isinstance(whole, str) and whole:
            whole = re.split(r"\s*\n\s*|\s+(?=\([B-Z]\) |[B-Z][.)] )", whole.strip())
            if len(whole) < 2:
                raise BadSample(f"its {names[0]} is {values[0]!r:.60}, not a list of options.")
        values = whole if isinstance(whole, list) else [] if is_blank(whole) else [whole]
    if len(values) > len(ascii_uppercase) or not all(isinstance(value, str | int | float | None) for value in values):
        raise BadSample(f"its options are {values!r:.60}, not a list of up to {len(ascii_uppercase)} texts.")
    given = {letter: str(v).strip() for letter, v in zip(ascii_uppercase, values, strict=False) if not is_blank(v)}
    labels = {letter: found for letter, text in given.items() if (found := _LABEL.fullmatch(text))}
    if [found[1] or found[2] for found in labels.values()] == list(given):
        return [Option(letter, labels[letter][3], text) for letter, text in given.items()]
    return [Option(letter, text, f"{letter}. {text}") for letter, text in given.items()]


def letter_of(answer: Any, options: Sequence[Option], answer_is: str | None) -> str | None:
    """Return the letter of the option that an answer names. None if, with no `answer_is`, it is other text."""
    text, letters = str(answer).strip(), [option.letter for option in options]
    letter, number = _LETTER.fullmatch(text), _NUMBER.fullmatch(text)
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
