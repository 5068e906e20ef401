"""Read the rows of a JSON list or a JSON Lines file, each with its line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from vidllm.errors import VidllmError

MAX_ROW_CHARACTERS = 1 << 26
_BLOCK = 1 << 20
_SPACE = re.compile(r"[ \t\r\n]*")


def read_json(path: Path) -> Iterator[tuple[int, Any]]:
    """The content decides which of the two it is. Only about a block of the file is in memory at a time."""
    with path.open(encoding="utf-8-sig") as file:
        text = _Text(file, path)
        if not text.take("["):
            while text.peek():
                yield text.value()
            return
        more = text.peek() != "]"
        while more:
            yield text.value()
            more = text.take(",")
        if not text.take("]"):
            raise text.error("a comma or ] should come here" if text.peek() else "the file ends before its ]")
        if text.peek():
            raise text.error("something follows the closing ]")


class _Text:
    """A window that moves over a file and knows its line."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._window, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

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
                raise self.error(error.msg.lower().removesuffix(" at").removesuffix(" starting")) from None
            except RecursionError:
                raise self.error("it is nested hundreds of levels deep") from None
            line = self._line
            self._advance(end)
            return line, value

    def error(self, cause: str) -> VidllmError:
        return VidllmError(f"{self._path}:{self._line}: not valid JSON: {cause}.")

    def _advance(self, to: int) -> None:
        self._line += self._window.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        held = len(self._window) - self._at
        if held > MAX_ROW_CHARACTERS:
            raise VidllmError(f"{self._path}:{self._line}: a row is over {MAX_ROW_CHARACTERS:,} characters long.")
        if not (block := self._file.read(max(_BLOCK, held))):
            return False
        self._window, self._at = self._window[self._at :] + block, 0
        return True
