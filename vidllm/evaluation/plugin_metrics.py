"""Run the scorers and the metrics that plug-ins have registered."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from vidllm import plugins
from vidllm.errors import VidllmError
from vidllm.types import Lines, Media, Message, Prediction, Sample


def run_scorer(name: str, prediction: Prediction) -> float:
    """Return a scorer's value for one prediction."""
    score = plugins.SCORERS.get(name, "eval.scorers")(prediction)
    return _finite(score, f"The scorer {name}", prediction.sample.location)


def run_metrics(names: Sequence[str], lines: Lines) -> dict[str, float]:
    """Return the metrics' values by their keys. They get what the lines hold, so pooled folds can have them too."""
    values = {name: plugins.METRICS.get(name, "eval.metrics")(list(map(_prediction, lines))) for name in names}
    return {f"eval_{name}": _finite(value, f"The metric {name}", "an evaluation") for name, value in values.items()}


def _prediction(line: dict[str, Any]) -> Prediction:
    turns = Message("user", line["question"]), Message("assistant", line["reference"])
    media = tuple(map(Media.from_json, line["media"]))
    sample = Sample(line["id"], "", line["source"], turns, media, fields=tuple(line.get("fields", {}).items()))
    text = line["prediction"] or ""
    known = text, line["reference"], line["question"], sample, line.get("answer", text)
    return Prediction(*known, probabilities=line.get("probabilities", {}))


def _finite(value: Any, giver: str, subject: str) -> float:
    with suppress(TypeError, ValueError):
        number = float(value)
        if math.isfinite(number):
            return number
    raise VidllmError(f"{giver} gives {value!r:.60} for {subject}, not a finite number.")
