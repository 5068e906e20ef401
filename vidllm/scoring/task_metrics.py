"""The metrics that suit each kind of answer, over an evaluation's lines. A line has the keys of its own kind."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean, median
from typing import NamedTuple

import numpy as np

from vidllm.scoring.answer_kinds import OTHER
from vidllm.types import Lines

IOU_THRESHOLDS = (0.3, 0.5, 0.7)
TITLES = {
    "balanced_accuracy": "Balanced accuracy",
    "f1": "F1",
    "micro_f1": "Micro F1",
    "auc": "AUC",
    "average_precision": "Average precision",
    "mae": "Mean absolute error",
    "rmse": "Root mean square error",
    "pearson": "Pearson's r",
    "spearman": "Spearman's rho",
    "field_accuracy": "Field accuracy",
    "valid_json": "Valid JSON",
    "rouge_l": "ROUGE-L",
    "iou": "IoU",
    **{f"recall_at_{threshold}": f"Recall at IoU {threshold}" for threshold in IOU_THRESHOLDS},
    "precision_at_0.5": "Precision at IoU 0.5",
}
"""The metrics that reports show, and what they call each."""
ERRORS = ("mae", "rmse", "field_mae", "unread_numbers")
"""The metrics, beside losses, of which the lowest value is the best."""
_MOST_NAMES = 200
"""Of so many classes, labels or fields, the commonest have metrics of their own."""


class Tradeoff(NamedTuple):
    """For one class: what each threshold on its probability finds, from the highest threshold down."""

    thresholds: np.ndarray
    true_positives: np.ndarray
    false_positives: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        """The share of what is found that has the class."""
        return self.true_positives / (self.true_positives + self.false_positives)

    @property
    def recall(self) -> np.ndarray:
        """The share of the class that is found."""
        return self.true_positives / self.true_positives[-1]

    @property
    def false_alarms(self) -> np.ndarray:
        """The share of the other samples that is found."""
        return self.false_positives / self.false_positives[-1]


def task_metrics(lines: Lines) -> dict[str, float]:
    """Return the metrics that these lines have. Those of one class or field end in `/class=NAME` or `/field=NAME`."""
    metrics = _of_classes(lines) | _of_probabilities(lines) | _of_numbers(lines) | _of_fields(lines) | _of_spans(lines)
    for name in ("rouge_l", "iou", "valid_json"):
        if values := [line[name] for line in lines if name in line]:
            metrics[name] = fmean(values)
    return metrics


def tradeoffs(lines: Lines) -> dict[str, Tradeoff]:
    """Return the trade-off of each class that some samples have and others could have."""
    classified = [line for line in lines if line.get("class", OTHER) != OTHER]
    found = {}
    for name in _commonest(Counter(line["class"] for line in classified)):
        asked = [line for line in classified if name in line["probabilities"] or name == line["class"]]
        has_class = np.array([line["class"] == name for line in asked])
        if has_class.all():
            continue
        scores = np.array([line["probabilities"].get(name, 0) for line in asked])
        thresholds, places = np.unique(-scores, return_inverse=True)
        counts = (np.bincount(places, flags).cumsum() for flags in (has_class, ~has_class))
        found[name] = Tradeoff(-thresholds, *counts)
    return found


def numbers(lines: Lines) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the references, the answers, and the references' median, which stands in for an answer with no number."""
    counted = [line for line in lines if "value" in line]
    middle = median([line["value"] for line in counted] or [0])
    said = [middle if line["predicted_value"] is None else line["predicted_value"] for line in counted]
    return np.array([line["value"] for line in counted]), np.array(said), middle


def span_recall(lines: Lines, threshold: float) -> float:
    """Return the share of the references' spans that one of the answer's matches with at least this IoU."""
    return fmean(iou >= threshold - 1e-9 for line in lines for iou in line.get("span_ious", ()))


def _of_classes(lines: Lines) -> dict[str, float]:
    """Return precision, recall and F1 for classes and for sets of labels."""
    pairs = [({*line["labels"]}, {*line["predicted_labels"]}) for line in lines if "labels" in line]
    has_sets = bool(pairs)
    classified = [line for line in lines if line.get("class", OTHER) != OTHER]
    pairs += [({line["class"]}, {line["predicted_class"]} - {OTHER}) for line in classified]
    true = Counter(name for names, _ in pairs for name in names)
    said = Counter(name for _, names in pairs for name in names)
    right = Counter(name for names, others in pairs for name in names & others)
    if not true:
        return {}
    possible = Counter({name for line in classified for name in (*line["probabilities"], line["predicted_class"])})
    del possible[OTHER]
    f1 = {name: 2 * right[name] / max(true[name] + said[name], 1) for name in true | possible}
    # A label that the model has made up lowers the micro F1, and is no class of the mean.
    metrics = {"f1": fmean(value for name, value in f1.items() if true[name] or said[name])}
    if has_sets:
        metrics["micro_f1"] = 2 * right.total() / (true.total() + said.total())
    if classified:
        metrics["balanced_accuracy"] = fmean(right[name] / true[name] for name in {c["class"] for c in classified})
    for name in sorted(true) if classified else _commonest(true):
        metrics[f"precision/class={name}"] = right[name] / max(said[name], 1)
        metrics[f"recall/class={name}"] = right[name] / true[name]
        metrics[f"f1/class={name}"] = f1[name]
    return metrics


def _of_probabilities(lines: Lines) -> dict[str, float]:
    areas: dict[str, dict[str, float]] = {"auc": {}, "average_precision": {}}
    for name, curve in tradeoffs(lines).items():
        areas["auc"][name] = float(np.trapezoid([0, *curve.recall], [0, *curve.false_alarms]))
        areas["average_precision"][name] = float(np.diff(curve.recall, prepend=0) @ curve.precision)
    metrics = {metric: fmean(by_class.values()) for metric, by_class in areas.items() if by_class}
    return metrics | {f"{metric}/class={name}": area for metric in areas for name, area in areas[metric].items()}


def _of_numbers(lines: Lines) -> dict[str, float]:
    true, said, middle = numbers(lines)
    if not len(true):
        return {}
    return {
        "mae": fmean(abs(said - true)),
        "rmse": math.sqrt(fmean((said - true) ** 2)),
        "mae_baseline": fmean(abs(middle - true)),
        "pearson": _correlation(true, said),
        "spearman": _correlation(_ranks(true), _ranks(said)),
        "unread_numbers": fmean(line["predicted_value"] is None for line in lines if "value" in line),
    }


def _of_fields(lines: Lines) -> dict[str, float]:
    metrics = {}
    if checked := [line["right_fields"] for line in lines if line.get("right_fields")]:
        metrics["field_accuracy"] = fmean(fmean(fields.values()) for fields in checked)
    for name in _commonest(Counter(name for fields in checked for name in fields)):
        metrics[f"field_accuracy/field={name}"] = fmean(fields[name] for fields in checked if name in fields)
        pairs = [line["field_values"][name] for line in lines if name in line.get("field_values", ())]
        if pairs:
            true, said, _ = numbers([{"value": value, "predicted_value": given} for value, given in pairs])
            metrics[f"field_mae/field={name}"] = fmean(abs(said - true))
    return metrics


def _of_spans(lines: Lines) -> dict[str, float]:
    spans = sum(len(line.get("span_ious", ())) for line in lines)
    if not spans:
        return {}
    metrics = {f"recall_at_{threshold}": span_recall(lines, threshold) for threshold in IOU_THRESHOLDS}
    said = sum(line.get("predicted_spans", 0) for line in lines)
    return metrics | {"precision_at_0.5": metrics["recall_at_0.5"] * spans / max(said, 1)}


def _correlation(one: np.ndarray, other: np.ndarray) -> float:
    """Return Pearson's r, or 0 if either side never varies."""
    return float(np.corrcoef(one, other)[0, 1]) if np.ptp(one) and np.ptp(other) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank. Equal ones get the mean of theirs."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[places]


def _commonest(counts: Counter[str]) -> Sequence[str]:
    return sorted(sorted(counts, key=lambda name: (-counts[name], name))[:_MOST_NAMES])
