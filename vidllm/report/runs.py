"""Read what a run has written down, whether it has ended or is still going."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidllm.artifacts.atomic import read_lines
from vidllm.artifacts.checkpoints import BEST
from vidllm.artifacts.rollout_files import rollout_file, rollout_steps
from vidllm.config.loading import is_text_setting
from vidllm.config.yaml_files import parse_yaml
from vidllm.errors import VidllmError, suggest_path
from vidllm.evaluation.results import read_results, step_file

Line = dict[str, Any]


@dataclass(frozen=True)
class RunRecord:
    """The files of a run's folder."""

    name: str
    settings: dict[str, Any]
    """By their full keys, such as `train.lr.llm`."""
    metrics: list[Line]
    results: dict[int, Line]
    """Each evaluated step's metrics file."""
    shown_step: int | None
    """The evaluation that is shown in detail: the best, or else the last."""
    predictions: list[Line]
    skipped: list[Line]
    rollouts: dict[int, list[Line]]
    """The sampled answers of the last step that has some, and of the first."""

    @property
    def shown(self) -> Line:
        """The metrics file of `shown_step`."""
        return {"figures": {}} if self.shown_step is None else self.results[self.shown_step]


def read_runs(folders: Sequence[Path]) -> list[RunRecord]:
    """Return the runs, each named by as much of its path as tells it from the others."""
    paths = [folder.absolute() for folder in folders]
    common = os.path.commonpath([path.parent for path in paths])
    return [_read(folder, str(path.relative_to(common))) for folder, path in zip(folders, paths, strict=True)]


def _read(folder: Path, name: str) -> RunRecord:
    if (folder / "fold-1").is_dir() and not (folder / "metrics.jsonl").is_file():
        raise VidllmError(
            f"The folds of {folder} have not all ended. Name those that have, such as {folder / 'fold-1'}."
        )
    if not (folder / "metrics.jsonl").is_file() or not (config := folder / "config.yaml").is_file():
        raise VidllmError(
            f"{folder} is not a run's output_dir, which has metrics.jsonl and config.yaml.{suggest_path(folder)}"
        )
    metrics = [line for line in read_lines(folder / "metrics.jsonl") if "step" in line]
    # Runs of format 1 have their metrics in metrics.jsonl alone.
    results = {line["step"]: {"figures": line} for line in metrics if "eval_loss" in line} | read_results(folder)
    settings = dict(_flattened(parse_yaml(config.read_bytes(), str(config), is_text_setting), ""))
    best = (folder / BEST).resolve().name.removeprefix("checkpoint-") if settings.get("eval.best") else ""
    shown = int(best) if best.isdecimal() and int(best) in results else max(results, default=None)
    sampled = rollout_steps(folder)
    return RunRecord(
        name=name,
        settings=settings,
        metrics=metrics,
        results=dict(sorted(results.items())),
        shown_step=shown,
        predictions=[] if shown is None else list(read_lines(step_file(folder, shown))),
        skipped=list(read_lines(folder / "skipped.jsonl")),
        rollouts={step: list(read_lines(rollout_file(folder, step))) for step in sampled[-1:] + sampled[:1]},
    )


def _flattened(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value
