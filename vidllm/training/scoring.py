"""Decide whether a generated answer is right."""

import re

_OPTION_LINE = re.compile(r"(?:^|\s)(?:\(([A-Z])\)|([A-Z])[.):])\s*\S")
_LEAD_IN = re.compile(r"^\W*(?:the\s+)?(?:best\s+|correct\s+)?(?:answer|option|choice)(?:\s+is)?\W*", re.IGNORECASE)
_LETTER = re.compile(r"\W*([A-Za-z])\W*$|[(\[*]*([A-Z])[.):,\]*\n]")


def is_correct(prediction: str, reference: str, question: str) -> bool:
    """Compare option letters for multiple choice, and otherwise the texts, but for case, spacing and a final stop."""
    if (letter := option_letter(reference)) and (len(reference.strip("(). \n")) == 1 or letter in _options(question)):
        return option_letter(prediction) == letter
    return _plain(prediction) == _plain(reference)


def option_letter(answer: str) -> str | None:
    """Read "B", "(B)", "B. a dog" and "The answer is B", but not the article in "A dog"."""
    found = _LETTER.match(_LEAD_IN.sub("", answer.strip()))
    return (found[1] or found[2]).upper() if found else None


def _options(question: str) -> set[str]:
    return {bracketed or bare for bracketed, bare in _OPTION_LINE.findall(question)}


def _plain(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".!\u3002")
