"""One self-contained page about one or several runs."""

from collections.abc import Sequence
from pathlib import Path

from vidllm.artifacts.own_files import require_replaceable, write_text
from vidllm.errors import VidllmError
from vidllm.report.charts import COLOURS
from vidllm.report.page import page
from vidllm.report.runs import read_runs


def write_report(folders: Sequence[Path], out: Path, mistakes: int) -> Path:
    """Write the page, with up to this many mistakes of each run, and return its path."""
    if len(folders) > len(COLOURS):
        raise VidllmError(f"A report compares up to {len(COLOURS)} runs, and these are {len(folders)}.")
    require_replaceable(out, "<title>vidllm report</title>", "a report")
    write_text(out, page(read_runs(folders), mistakes))
    return out
