"""Draw what suits an evaluation's kind of answer, and tabulate the thresholds of its rarest classes."""

from collections import Counter

import numpy as np

from vidllm.report.charts import COLOURS, as_svg, new_axes
from vidllm.scoring.task_metrics import Tradeoff, numbers, span_recall, tradeoffs
from vidllm.types import Lines

_MOST_DOTS = 2000
_MOST_BARS = 20
_LONGEST_NAME = 28
_RECALLS = (0.5, 0.8, 0.9, 0.95, 1)


def task_charts(lines: Lines, metrics: dict[str, float]) -> dict[str, str]:
    """Return the drawings by their titles."""
    charts = {}
    if curves := _rarest(lines):
        charts["Precision against recall"] = _curves(curves, "recall", "precision")
        charts["Recall against false alarms"] = _curves(curves, "false_alarms", "recall")
    if any("labels" in line for line in lines):
        charts["F1 of each label"] = _bars(metrics, "eval_f1/class=")
    if any("value" in line for line in lines):
        charts["Answers against references"] = _scatter(lines)
    if "eval_field_accuracy" in metrics:
        charts["Accuracy of each field"] = _bars(metrics, "eval_field_accuracy/field=")
    if any(line.get("span_ious") for line in lines):
        axes = new_axes(xlabel="IoU", ylabel="recall", xlim=(0, 1.02), ylim=(-0.02, 1.02))
        thresholds = np.linspace(0.05, 1, 20)
        axes.plot(thresholds, [span_recall(lines, threshold) for threshold in thresholds], ".-", c=COLOURS[0])
        charts["Recall of spans against the IoU"] = as_svg(axes)
    return charts


def threshold_tables(lines: Lines) -> list[list[list[str]]]:
    """Return for each class that is drawn the thresholds that reach some recalls, and the one with the best F1."""
    tables = []
    for name, curve in _rarest(lines).items():
        f1 = 2 * curve.true_positives / (curve.true_positives + curve.false_positives + curve.true_positives[-1])
        rows = [[f"threshold for {name}", "precision", "recall", "F1"]]
        for place in sorted({f1.argmax(), *np.searchsorted(curve.recall, np.array(_RECALLS) - 1e-9)}):
            shares = (f"{values[place]:.1%}" for values in (curve.precision, curve.recall, f1))
            rows.append([_threshold(curve, int(place)), *shares])
        tables.append(rows)
    return tables


def _threshold(curve: Tradeoff, place: int) -> str:
    """Return a short number that finds what this threshold does, between it and the next lower one."""
    high, low = [*curve.thresholds, 0][place : place + 2]
    shortest = (f"{(high + low) / 2:.{digits}g}" for digits in range(2, 18))
    return next((text for text in shortest if low < float(text) <= high), "0")


def _rarest(lines: Lines) -> dict[str, Tradeoff]:
    counts = Counter(line.get("class") for line in lines)
    return dict(sorted(tradeoffs(lines).items(), key=lambda item: counts[item[0]])[: len(COLOURS)])


def _curves(curves: dict[str, Tradeoff], across: str, up: str) -> str:
    axes = new_axes(xlabel=across.replace("_", " "), ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    drawn = []
    for curve, colour in zip(curves.values(), COLOURS, strict=False):
        is_precision = up == "precision"
        points = [0, *getattr(curve, across)], [curve.precision[0] * is_precision, *getattr(curve, up)]
        drawn += axes.plot(*points, c=colour, drawstyle="steps-pre" if is_precision else "default")
    axes.legend(drawn, list(map(_short, curves)), frameon=False, fontsize="small")
    return as_svg(axes)


def _bars(metrics: dict[str, float], prefix: str) -> str:
    """Draw the lowest of the shares whose keys begin so."""
    shares = sorted((value, key.removeprefix(prefix)) for key, value in metrics.items() if key.startswith(prefix))
    shown = shares[:_MOST_BARS]
    axes = new_axes(max(2.8, 0.2 * len(shown)), xlim=(0, 1))
    labels = [_short(name) for _, name in shown]
    axes.barh(range(len(shown)), [value for value, _ in shown], color=COLOURS[0], tick_label=labels)
    return as_svg(axes)


def _scatter(lines: Lines) -> str:
    true, said, _ = numbers(lines)
    every = -(-len(true) // _MOST_DOTS)
    axes = new_axes(xlabel="reference", ylabel="answer")
    axes.plot([true.min(), true.max()], [true.min(), true.max()], "--", c="#999")
    axes.scatter(true[::every], said[::every], 12, COLOURS[0], alpha=0.6)
    return as_svg(axes)


def _short(name: str) -> str:
    """Return a name that fits, without the characters that SVG cannot hold."""
    printable = "".join(letter if letter.isprintable() else " " for letter in name)
    return printable if len(printable) <= _LONGEST_NAME else f"{printable[: _LONGEST_NAME - 1]}…"
