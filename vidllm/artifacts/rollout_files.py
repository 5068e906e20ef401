"""Where a run has the answers that its steps sampled."""

import re
from pathlib import Path

_FOLDER = "rollouts"


def rollout_file(run: Path, step: int) -> Path:
    """Return the file with a step's answers."""
    return run / _FOLDER / f"step-{step}.jsonl"


def rollout_steps(run: Path) -> list[int]:
    """Return the steps that have such a file, in their order."""
    names = (re.fullmatch(r"step-(\d+)\.jsonl", file.name) for file in (run / _FOLDER).glob("step-*.jsonl"))
    return sorted(int(name[1]) for name in names if name)
