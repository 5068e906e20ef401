"""Long work shows what it is, and quick work shows nothing."""

import io
import logging
import time
from unittest import mock

from vidllm.progress import current_activity, progress_bar, working_on
from vidllm.runtime.console import Console


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_silent_console_names_the_innermost_work_until_it_is_ended():
    said = io.StringIO()
    console = Console(said, said, speaks=True)
    with mock.patch("vidllm.runtime.console.QUIET_SECONDS", 0.02):
        console.watch(current_activity)
        time.sleep(0.1)
        assert said.getvalue() == ""
        with working_on("exporting"):
            with working_on("loading \x1b[2J"):
                wait_for(said.getvalue)
            wait_for(lambda: "Exporting... " in said.getvalue())
            with console.lock:
                console.end_progress()
                shown = said.getvalue()
            time.sleep(0.1)
    assert said.getvalue() == shown and shown.startswith("Loading ") and "\x1b" not in shown


def test_without_a_terminal_a_bar_logs_lines_and_only_for_long_work():
    lines, logger = [], logging.getLogger("vidllm.progress")
    with mock.patch.object(logger, "info", lines.append):
        assert list(progress_bar(range(3), "Reading", 3)) == [0, 1, 2] and not lines
        with mock.patch("vidllm.progress.QUIET_SECONDS", 1e-9):
            list(progress_bar(range(2000), "Reading", 2000))
    assert lines[0].startswith("Reading: 1 of 2,000, ") and 15 < len(lines) < 200
