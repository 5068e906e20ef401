"""Errors that a user can mend. Each says where, what and the way out, and is shown without a traceback."""

import difflib
from collections.abc import Iterable


class VidllmError(Exception):
    """The command cannot go on."""


class BadSample(VidllmError):
    """One sample cannot be used. Training drops it, lists it and goes on."""


def closest(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` is most likely a misspelling of."""
    return next(iter(difflib.get_close_matches(word, list(known), n=1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing when no known word is near."""
    guess = closest(word, known)
    return f" Did you mean {guess}?" if guess else ""


def a_few(names: Iterable[object], most: int = 5) -> str:
    """List the first few names and count the rest."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
