"""Where a run stands, as each checkpoint records it."""

from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from vidllm.artifacts.manifest import Task
from vidllm.data.dataset import GroupedDataset
from vidllm.data.splits import Splits
from vidllm.training.guards import FailureCounters

_FILE = "training.json"


class TrainState(BaseModel):
    """A run's progress and identity. The position in the data and the learning rates follow from `step`.

    The fields are JSON keys of format 1.
    """

    step: int = 0
    steps: int
    data: str
    """The training data's fingerprint."""
    start: list[str]
    """The digest or commit of each pretrained part that the run began with."""
    chat_template: str | None
    """The text of `model.chat_template`."""
    config: dict[str, Any]
    guards: FailureCounters = FailureCounters()
    index_version: int = 1
    """The version of the reading of records with which the run began."""
    held_out: str | None = None
    """Which samples `data.holdout` took: a bit for each, in hexadecimal. Formats 1 and 2 have none."""

    @classmethod
    def read(cls, checkpoint: Path) -> "TrainState":
        """Return the state that a checkpoint recorded."""
        return cls.model_validate_json((checkpoint / _FILE).read_bytes())

    def write(self, checkpoint: Path) -> None:
        """Record the state in a checkpoint."""
        (checkpoint / _FILE).write_text(self.model_dump_json(indent=2), encoding="utf-8")


class RunData(NamedTuple):
    """A run's data, and what its checkpoints record of it."""

    groups: GroupedDataset
    splits: Splits
    tasks: list[Task]
