"""Keep the console for vidllm's own few lines, and send everything else to the run's log."""

import logging
import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from vidllm.errors import printable, printable_lines
from vidllm.progress import QUIET_SECONDS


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
        self._spoke = time.monotonic()
        self._usual_silence = 0.0
        """How long the last step took. So much silence is no news."""
        self._is_watching = False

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

    def watch(self, activity: Callable[[], str]) -> None:
        """Show the present activity whenever the console falls silent, ever more seldom, until `end_progress`."""
        self._is_watching = True
        if self._speaks:
            threading.Thread(target=self._show_activity, args=[activity], name="vidllm-console", daemon=True).start()

    def _show_activity(self, activity: Callable[[], str]) -> None:
        shown = 0.0
        while True:
            time.sleep(QUIET_SECONDS / 16)
            now = time.monotonic()
            silence = now - self._spoke
            is_due = now - max(shown, self._spoke) > max(QUIET_SECONDS, 2 * self._usual_silence, silence / 8)
            with self.lock or nullcontext():
                if not self._is_watching:
                    return
                if not (text := printable(activity())):
                    self._spoke = now
                elif is_due:
                    self._write(f"{text[0].upper()}{text[1:]}... {silence:.0f} s", self.out)
                    shown = now

    def emit(self, record: logging.LogRecord) -> None:
        """Show a record. One that has `progress`, as the trainer logs after each step, moves the bar on a terminal."""
        if not self._speaks:
            return
        text = printable_lines(record.getMessage())
        progress = getattr(record, "progress", None)
        self._usual_silence = time.monotonic() - self._spoke if progress else 0
        self._spoke = time.monotonic()
        if record.levelno >= logging.WARNING:
            self._write(f"Warning: {text}", self.err)
        elif progress and self.err.isatty():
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
        """Close the progress bar, if there is one, and show no more activities."""
        self._is_watching = False
        if self._bar:
            self._bar.close()
        self._bar = None
