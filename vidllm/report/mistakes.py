"""Choose an evaluation's worst answers, and show each with frames of its video."""

from functools import partial
from typing import Any

from vidllm.data.media.reader import Reader
from vidllm.report.pictures import picture_workers, pictures_of
from vidllm.report.runs import Line


def worst_mistakes(predictions: list[Line], count: int) -> list[dict[str, Any]]:
    """Return the wrong answers that were furthest from the reference."""
    wrong = sorted((line for line in predictions if not line.get("correct")), key=_closeness)[:count]
    with picture_workers() as workers:
        return list(workers.in_order(partial(_card, line) for line in wrong))


def _closeness(line: Line) -> tuple[float, float]:
    if line.get("predicted_value") is not None and "class" not in line:
        return 1 / (1 + abs(line["predicted_value"] - line["value"])), 0
    of_class = line.get("probabilities", {}).get(line.get("class"), 0)
    return line.get("iou", line.get("overlap", line.get("rouge_l", of_class))), -line.get("loss", 0)


def _card(line: Line, reader: Reader) -> dict[str, Any]:
    likeliest = sorted(line.get("probabilities", {}).items(), key=lambda item: -item[1])[:5]
    facts = {
        "Question": line.get("question"),
        "Reference": line["reference"],
        "Answer": line["prediction"],
        "Probabilities": ", ".join(f"{name} {share:.0%}" for name, share in likeliest) or None,
    } | {title: f"{line[key]:.2f}" for title, key in (("ROUGE-L", "rouge_l"), ("IoU", "iou")) if key in line}
    return {"id": str(line["id"]), "facts": facts, "media": pictures_of(line, reader)}
