"""Keep the console for vidllm's own few lines, and send everything else to the run's log."""

import logging
import os
import sys
import warnings
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from vidllm.errors import printable_lines


class EscapingFormatter(logging.Formatter):
    """A formatter that escapes control characters, so that a path or an id cannot steer a reader's terminal."""

    def format(self, record: logging.LogRecord) -> str:
        return printable_lines(super().format(record))


def _show_once(message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: object) -> None:
    """Show a warning once. Python forgets that it has whenever a library changes the filters."""
    _print_once(warnings.formatwarning(message, category, filename, lineno))


@lru_cache(maxsize=1000)
def _print_once(text: str) -> None:
    sys.stderr.write(text)


class Console(logging.Handler):
    """A log handler that shows vidllm's records once, on rank 0, without tearing the progress bar."""

    def __init__(self, out: TextIO, err: TextIO, speaks: bool) -> None:
        super().__init__(logging.INFO)
        self.out = out
        self.err = err
        self._speaks = speaks
        self._bar: tqdm | None = None

    @classmethod
    def capture(cls, log_file: Path, speaks: bool) -> "Console":
        """Return a console, and point this process's stdout and stderr at the log, for native code and children too."""
        sys.stdout.flush()
        out, err = (os.fdopen(os.dup(number), "w", buffering=1, errors="backslashreplace") for number in (1, 2))
        with log_file.open("ab") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        to_file = logging.StreamHandler(sys.stderr)
        to_file.setFormatter(EscapingFormatter("%(asctime)s %(levelname)s %(message)s"))
        warnings.showwarning = _show_once  # type: ignore[assignment]
        console = cls(out, err, speaks)
        logger = logging.getLogger("vidllm")
        logger.handlers = [to_file, console]
        logger.propagate = False
        logger.setLevel(logging.DEBUG)
        return console

    def emit(self, record: logging.LogRecord) -> None:
        """Show a record. One that has `progress`, as the trainer logs after each step, moves the bar on a terminal."""
        if not self._speaks:
            return
        text = printable_lines(record.getMessage())
        if record.levelno >= logging.WARNING:
            self._write(f"Warning: {text}", self.err)
        elif (progress := getattr(record, "progress", None)) and self.err.isatty():
            self._show_bar(*progress)
        else:
            self._write(text, self.out)

    def _write(self, text: str, stream: TextIO) -> None:
        if self._bar:
            self._bar.clear()
        print(text, file=stream)
        if self._bar:
            self._bar.refresh()

    def _show_bar(self, step: int, steps: int, metrics: str) -> None:
        if self._bar is None:
            layout = "{percentage:3.0f}%|{bar}| {n}/{total}  {desc}"
            self._bar = tqdm(
                total=steps, initial=step, desc=metrics, file=self.err, bar_format=layout, dynamic_ncols=True
            )
        self._bar.n = step
        self._bar.set_description_str(metrics)

    def end_progress(self) -> None:
        """Close the progress bar, if there is one."""
        if self._bar:
            self._bar.close()
        self._bar = None
