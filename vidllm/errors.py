"""Errors that a user can fix. Each says where, what and the way out, and is shown without a traceback."""

import difflib
import json
import re
from collections.abc import Iterable
from pathlib import Path

_URL = re.compile(r"(?<=://)[^\s'\"]+")
_LOGIN = re.compile(r"^[^/]*@")
_SIGNATURE = re.compile(r"([?&][\w.-]{0,40}(?:sig|token|key|credential|secret|pass|auth|policy)[\w.-]*=)[^&]*", re.I)


class VidllmError(Exception):
    """An error in the settings, the data or the machine, which the user can fix. Its message says how."""

    def __str__(self) -> str:
        return without_secrets(super().__str__())


class StepRefused(VidllmError):
    """All ranks refuse a step before it has changed anything, so the run can save the step before."""


class BadSample(VidllmError):
    """An error in one sample. Training drops the sample, lists it and goes on."""


class NoMedia(BadSample):
    """An error in a sample that speaks of a video or an image, but names none."""


def without_secrets(text: str) -> str:
    """Mask the logins, tokens and signatures of the URLs in a text."""
    return _URL.sub(lambda url: _SIGNATURE.sub(r"\1***", _LOGIN.sub("***@", url[0])), text)


def closest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` is most likely a misspelling of."""
    return next(iter(difflib.get_close_matches(word, list(known), n=1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing when no known word is near."""
    guess = closest(word, known)
    return f" Did you mean {guess}?" if guess else ""


def format_list(names: Iterable[object], most: int = 5) -> str:
    """List the first few names and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def pluralize(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 sample` or `2 samples`."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def printable(text: str) -> str:
    """Escape control characters, so that an id or a path cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def printable_lines(text: str) -> str:
    """Escape control characters, but keep the line breaks of a message."""
    return "\n".join(map(printable, text.split("\n")))


def json_cause(error: json.JSONDecodeError) -> str:
    """Say why JSON is not valid, naming the usual slips where Python only says what it expected."""
    before = error.doc[max(error.pos - 1000, 0) : error.pos].rstrip()
    after = error.doc[error.pos : error.pos + 5]
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("]", "}"))):
        return "a trailing comma comes before the closing bracket. Remove it"
    for starts, cause in [
        (("//", "/*", "#"), "it has a comment. Remove it"),
        (("```",), "it has a Markdown fence. Remove the lines with ```"),
        (("'",), "text is in single quotes. Use double quotes"),
        (("True", "False", "None"), "it has Python's True, False or None. Write true, false or null"),
        ((",",), "it has a trailing comma, or one too many. Remove it"),
    ]:
        if after.startswith(starts):
            return cause
    return error.msg.lower().removesuffix(" at").removesuffix(" starting")


def suggest_path(path: Path) -> str:
    """Return a sentence that suggests an existing path like this one, or nothing."""
    if not path.parent.is_dir():
        return ""
    return did_you_mean(path.name, (entry.name for entry in path.parent.iterdir()))
