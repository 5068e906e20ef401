"""An evaluation's files: its predictions, and beside them its metrics with the model and the data that gave them."""

import json
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from vidllm.artifacts.atomic import atomic_file, is_stream, require_replaceable, write_lines, writing
from vidllm.config import Config
from vidllm.config.loading import public_settings
from vidllm.evaluation.metrics import Evaluation
from vidllm.types import Lines


def write_results(file: Path, evaluation: Evaluation, config: Config, fingerprint: str, **origin: Any) -> None:
    """Write the predictions to a file, last, and the metrics beside it. Earlier results there get another name."""
    if not is_stream(file):
        file = file.resolve()
        splits = {"eval", "holdout", "train"} if config.data.holdout else {"eval"}
        data = public_settings(config.data, include=splits, exclude_defaults=True)
        about = origin | {
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "data": data | {"fingerprint": fingerprint},
            "settings": config.eval.model_dump(mode="json"),
            "verdict": evaluation.verdict,
            "figures": evaluation,
            "confusion": evaluation.confusion,
        }
        with writing(file):
            file.parent.mkdir(parents=True, exist_ok=True)
            set_aside(file)
            with atomic_file(metrics_file(file), shared=True) as partial:
                partial.write_text(json.dumps(about, indent=1), encoding="utf-8")
    write_lines(file, evaluation.predictions)


def require_free(file: Path) -> None:
    """Raise a `VidllmError` if writing results to this file would touch one that holds something else."""
    if not is_stream(file):
        require_replaceable(file, '"prediction": ', "an evaluation's answers")
        require_replaceable(metrics_file(file.resolve()), '"time": ', "an evaluation's metrics")


def metrics_file(predictions: Path) -> Path:
    """Return where the metrics of these predictions are."""
    return predictions.with_name(f"{predictions.stem}.figures.json")


def set_aside(file: Path) -> None:
    """If there are results under this name, give them the first free one of NAME.1, NAME.2 and so on."""
    if file.exists():
        free = next(other for n in count(1) if not (other := file.with_stem(f"{file.stem}.{n}")).exists())
        if metrics_file(file).exists():
            metrics_file(file).rename(metrics_file(free))
        file.rename(free)


def step_file(run: Path, step: int) -> Path:
    """Return where a run has the predictions of a step."""
    return run / "eval" / f"step-{step}.jsonl"


def evaluated_steps(run: Path) -> list[int]:
    """Return the steps at which a run has been evaluated, in order."""
    numbers = (file.stem.removeprefix("step-") for file in run.glob("eval/step-*.jsonl"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def read_results(run: Path) -> dict[int, dict[str, Any]]:
    """Return the content of each step's metrics file. A run of format 1 has none."""
    files = {step: metrics_file(step_file(run, step)) for step in evaluated_steps(run)}
    return {step: json.loads(file.read_bytes()) for step, file in files.items() if file.exists()}


def first_predictions(run: Path, fingerprint: str) -> Lines | None:
    """Return the lines of a run's evaluation before training, if it had one on this data."""
    file = step_file(run, 0)
    with suppress(OSError, ValueError, KeyError):
        if json.loads(metrics_file(file).read_bytes())["data"]["fingerprint"] == fingerprint:
            return list(map(json.loads, file.read_bytes().splitlines()))
    return None
