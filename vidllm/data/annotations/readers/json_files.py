"""Read the records of a JSON list or a JSON Lines file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from vidllm.data.annotations.record import MAX_RECORD_CHARACTERS, from_pairs
from vidllm.errors import VidllmError, format_list, json_cause

_BLOCK = 1 << 20
_SPACE = re.compile("[ \t\r\n\ufeff]*")  # Files that were joined keep their byte-order marks.


def read_json(path: Path, within: str | None = None) -> Iterator[tuple[int, Any]]:
    """Yield each record with its line number.

    The content decides which of the two formats it is. Only about a block of the file is in memory at a time.
    """
    with path.open(encoding="utf-8-sig") as file:
        text = _Text(file, path)
        if within is not None:
            yield from _list_within(text, within, path)
        elif text.peek() == "[":
            yield from _list(text)
        else:
            while text.peek():
                yield text.value()
        if text.peek():
            raise text.error(f"something follows the closing {'}' if within else ']'}")


def _list(text: "_Text") -> Iterator[tuple[int, Any]]:
    text.take("[")
    more = text.peek() != "]"
    while more:
        yield text.value()
        more = text.take(",")
    if not text.take("]"):
        if text.peek() in ("/", "#", "`"):
            text.value()  # Its error names the comment or the fence.
        raise text.error("a comma or ] should come here" if text.peek() else "the file ends before its ]")


def _list_within(text: "_Text", within: str, path: Path) -> Iterator[tuple[int, Any]]:
    if not text.take("{"):
        raise VidllmError(f"{path} is not one JSON object, so the setting `records: {within}` does not apply to it.")
    lists = []
    more = text.peek() != "}"
    while more:
        key = text.value()[1]
        if not text.take(":"):
            raise text.error("a colon should come here")
        if text.peek() == "[":
            lists.append(key)
            yield from (record for record in _list(text) if key == within)
        else:
            text.value()
        more = text.take(",")
    if not text.take("}"):
        raise text.error("a comma or } should come here")
    if within not in lists:
        raise VidllmError(f"{path} has no list called {within}. Its lists are {format_list(lists, 10) or 'none'}.")


class _Text:
    """A window that moves over a file and knows its line."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._window = ""
        self._at = 0
        self._line = 1
        self._decode = json.JSONDecoder(object_pairs_hook=from_pairs).raw_decode

    def peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            assert space is not None
            self._advance(space.end())
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        if found and character == "," and self.peek() in ("]", "}"):
            raise self.error("a trailing comma comes before the closing bracket. Remove it")
        return found

    def value(self) -> tuple[int, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decode(self._window, self._at)
            except json.JSONDecodeError as error:
                # Only a fault at the window's edge can be the window's doing.
                at_edge = error.pos > len(self._window) - 16 or error.msg.startswith("Unterminated")
                if at_edge and self._extend():
                    continue
                self._advance(error.pos)
                raise self.error(json_cause(error)) from None
            except ValueError:
                raise self.error("a number has thousands of digits") from None
            except RecursionError:
                raise self.error("it is nested hundreds of levels deep") from None
            if end == len(self._window) and isinstance(value, int | float) and self._extend():
                continue
            self._check_length(end - self._at)
            line = self._line
            self._advance(end)
            return line, value

    def error(self, cause: str) -> VidllmError:
        return VidllmError(f"{self._path}:{self._line}: not valid JSON: {cause}.")

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _check_length(self, length: int) -> None:
        if length > MAX_RECORD_CHARACTERS:
            raise VidllmError(
                f"{self._path}:{self._line}: a record is over {MAX_RECORD_CHARACTERS:,} characters long. If the file "
                "is one object with the records in a list, name that list: `records: KEY`."
            )

    def _extend(self) -> bool:
        held = len(self._window) - self._at
        self._check_length(held)
        if not (block := self._file.read(max(_BLOCK, held))):
            return False
        self._window = self._window[self._at :] + block
        self._at = 0
        return True
