"""What training returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class TrainResult:
    """Where a run stands. It is the same on every rank."""

    metrics: dict[str, Any]
    """The last step's line of metrics.jsonl. After a cross-validation it has the pooled evaluation."""
    checkpoint: Path | None
    """The newest checkpoint. A finished cross-validation has none of its own."""
    step: int
    finished: bool
    """False if steps are left, as after `train.time_limit` or a STOP file."""
    best: Path | None = None
    """The best checkpoint by `eval.best`."""
