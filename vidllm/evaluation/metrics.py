"""Sum an evaluation's lines up into its metrics, and say what those mean."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from statistics import fmean
from typing import TYPE_CHECKING, Any

from vidllm.config.objectives import HEADLINE_METRICS
from vidllm.pipeline.workers import Dropped
from vidllm.scoring.answer_kinds import OTHER
from vidllm.scoring.answers import final_answer
from vidllm.scoring.multiple_choice import plain
from vidllm.scoring.tasks import Exchange, task_names
from vidllm.types import Lines

if TYPE_CHECKING:
    from vidllm.objectives.base import Objective  # It imports torch, which a report does without.

_MOST_VALUES = 200
_Z = 1.959964  # For 95%.
SIGNIFICANCE = 0.05


class Evaluation(dict[str, float]):
    """The metrics of an evaluation, under the keys that metrics.jsonl has, such as `eval_loss`."""

    def __init__(
        self,
        predictions: Lines,
        dropped: list[Dropped],
        objective: "Objective",
        untrained: Lines | None = None,
        is_trained_on: bool = False,
    ) -> None:
        """`untrained` has the lines from before training. With `is_trained_on`, the samples are not held out."""
        super().__init__(eval_samples=len(predictions), eval_skipped=len(dropped))
        if is_trained_on:
            self["eval_trained_on"] = len(predictions)
        self.predictions = predictions
        """One for each usable sample, in the data's order."""
        self.dropped = dropped
        by_source = dict[str, Lines]()
        by_field = dict[str, Lines]()
        for line in predictions:
            by_source.setdefault(f"/{line['source']}", []).append(line)
            for name, value in line.get("fields", {}).items():
                by_field.setdefault(f"/{name}={value}", []).append(line)
        largest = dict(sorted(by_field.items(), key=lambda item: -len(item[1]))[:_MOST_VALUES])
        for suffix, selected in ({"": predictions} | by_source | dict(sorted(largest.items()))).items():
            self.update({f"eval_{name}{suffix}": value for name, value in _metrics(selected, objective).items()})
        self.confusion = _confusion(predictions)
        """Where the answers are classes or options: for each true one, how often each was predicted."""
        for name, row in self.confusion.items():
            predicted = sum(selected[name] for selected in self.confusion.values())
            self[f"eval_precision/class={name}"] = row[name] / max(predicted, 1)
            self[f"eval_recall/class={name}"] = row[name] / max(sum(row.values()), 1)
        self.beats_baseline = self.get("eval_accuracy_low", 0) > self.get("eval_baseline", 0) and not is_trained_on
        """Whether all of the accuracy's interval lies above the baseline, on held-out samples."""
        self.verdict = _verdict(self, predictions)
        """Says whether the model beats the baseline and the untrained model, as far as that applies."""
        self.is_encouraging = self.beats_baseline or not self.verdict
        if is_trained_on:
            self.verdict = "The model was trained on these samples, so they do not show whether it has learnt."
            self.is_encouraging = False
        elif untrained and (counts := _wins_and_losses(predictions, untrained, objective)):
            wins, losses, _ = counts
            self["eval_p_value"] = p_value = sign_test(wins, losses)
            self.verdict = f"{self.verdict} {_paired_verdict(*counts, p_value)}".strip()
            self.is_encouraging &= wins > losses and p_value < SIGNIFICANCE

    def describe(self) -> str:
        """Return the main metrics, the confusion table if there is one, and the verdict, as lines of text."""
        rows = class_table(self.confusion, self) if self.confusion else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join(filter(None, [summary(self, []), *table, self.verdict]))


def summary(metrics: Mapping[str, float], scorers: list[str]) -> str:
    """Return the main metrics in one line."""
    parts = [f"loss {metrics['eval_loss']:.4f}"]
    parts += [
        f"{title} {metrics[f'eval_{name}']:.1%}"
        for name, title in HEADLINE_METRICS.items()
        if f"eval_{name}" in metrics
    ]
    if "eval_accuracy" in metrics:
        low, high, baseline = (metrics[f"eval_{name}"] for name in ("accuracy_low", "accuracy_high", "baseline"))
        parts.append(f"accuracy {metrics['eval_accuracy']:.1%} ({low:.1%} to {high:.1%})  baseline {baseline:.1%}")
    if "eval_likeliest_accuracy" in metrics:
        parts.append(f"by the likeliest class {metrics['eval_likeliest_accuracy']:.1%}")
    named = {"reward": "reward", "ROUGE-L": "rouge_l", "IoU": "iou"} | {name: name for name in scorers}
    return "  ".join(
        parts + [f"{title} {metrics[f'eval_{key}']:.4g}" for title, key in named.items() if f"eval_{key}" in metrics]
    )


def class_table(confusion: Mapping[str, Mapping[str, int]], metrics: Mapping[str, float]) -> list[list[str]]:
    """Return the confusion table with each class's precision and recall, as rows of text under a header."""
    header = ["true \\ predicted", *next(iter(confusion.values())), "precision", "recall"]
    return [header] + [
        [name, *map(str, row.values()), *(f"{metrics[f'eval_{key}/class={name}']:.1%}" for key in header[-2:])]
        for name, row in confusion.items()
    ]


def _metrics(lines: Lines, objective: "Objective") -> dict[str, float]:
    metrics = {"samples": len(lines)} | objective.eval_metrics(lines)
    if lines[0]["prediction"] is not None:
        metrics["accuracy"] = fmean(line["correct"] for line in lines)
        count = effective_count(_groups(lines))
        metrics["accuracy_low"], metrics["accuracy_high"] = wilson_interval(metrics["accuracy"] * count, count)
        metrics["baseline"] = _baseline(lines)
    if with_classes := [line for line in lines if "class" in line]:
        metrics["likeliest_accuracy"] = fmean(line["likeliest"] == line["class"] for line in with_classes)
    for name in ("rouge_l", "iou"):
        if values := [line[name] for line in lines if name in line]:
            metrics[name] = fmean(values)
    return metrics | {name: fmean(line["scores"][name] for line in lines) for name in lines[0].get("scores", ())}


def _groups(lines: Lines) -> list[object]:
    return [line.get("group", number) for number, line in enumerate(lines)]


def _baseline(lines: Lines) -> float:
    """Return the accuracy of always giving each task's commonest answer."""
    exchanges = [Exchange(line["source"], line.get("question", ""), final_answer(line["reference"])) for line in lines]
    by_task: dict[object, Counter[str]] = {}
    for line, exchange, task in zip(lines, exchanges, task_names(exchanges), strict=True):
        answer = line["class"] if line.get("class", OTHER) != OTHER else plain(exchange.answer)
        by_task.setdefault(task, Counter())[answer] += 1
    return sum(max(counts.values()) for counts in by_task.values()) / len(lines)


def _wins_and_losses(lines: Lines, untrained: Lines, objective: "Objective") -> tuple[int, int, int] | None:
    """Count the groups of samples on which a model does better than the untrained one, those where worse, and all."""

    def key(line: dict[str, Any]) -> tuple[object, ...]:
        return line["source"], line["id"], line.get("question"), line["reference"], str(line.get("media"))

    earlier = {key(line): line for line in untrained}
    gains: dict[object, float] = {}
    for line, group in zip(lines, _groups(lines), strict=True):
        if (before := earlier.get(key(line))) and (before["prediction"] is None) == (line["prediction"] is None):
            gains[group] = gains.get(group, 0) + _score(line, objective) - _score(before, objective)
    if not gains:
        return None
    return sum(gain > 0 for gain in gains.values()), sum(gain < 0 for gain in gains.values()), len(gains)


def _score(line: dict[str, Any], objective: "Objective") -> float:
    """Return the metric of a line that suits its kind of answer. Higher is better."""
    score = objective.sample_score(line)
    if score is not None:
        return score
    if line["prediction"] is None:
        return float(line["likeliest"] == line["class"]) if "class" in line else -line["loss"]
    return float(line.get("iou", line.get("rouge_l", line["correct"])))


def _paired_verdict(wins: int, losses: int, groups: int, p_value: float) -> str:
    counts = f"better on {wins:,} and worse on {losses:,} of {groups:,} videos or groups (p = {p_value:.2g})"
    if p_value >= SIGNIFICANCE:
        return f"Training has not been shown to beat the untrained model: it is {counts}."
    return f"Training {'beat' if wins > losses else 'fell behind'} the untrained model: it is {counts}."


def _confusion(lines: Lines) -> dict[str, dict[str, int]]:
    lines = [line for line in lines if line.get("class", OTHER) != OTHER]
    counts = Counter((line["class"], line["predicted_class"]) for line in lines)
    names = sorted(
        {name for line in lines for name in (*line["probabilities"], line["class"], line["predicted_class"])} - {OTHER}
    )
    columns = names + [OTHER] * any(predicted == OTHER for _, predicted in counts)
    return {name: {other: counts[name, other] for other in columns} for name in names}


def _verdict(metrics: Mapping[str, float], lines: Lines) -> str:
    """Compare the accuracy with the baseline, unless most answers are captions or spans, which seldom match."""
    if "eval_accuracy" not in metrics or 2 * sum("rouge_l" in line or "iou" in line for line in lines) > len(lines):
        return ""
    accuracy, low, baseline = (metrics[f"eval_{name}"] for name in ("accuracy", "accuracy_low", "baseline"))
    compared = f"always giving the commonest answer, which is right {baseline:.1%} of the time"
    if low > baseline:
        return f"The model is better than {compared}."
    if accuracy <= baseline:
        return f"The model is no better than {compared}."
    few = f"{len({*_groups(lines)}):,} videos or groups cannot tell them apart"
    return f"The model is no better, beyond chance, than {compared}. {few}."


def wilson_interval(right: float, total: float) -> tuple[float, float]:
    """Return the 95% interval of a share, by Wilson's method."""
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(max(right * (total - right), 0) / total + _Z**2 / 4)
    return max((centre - spread) / (total + _Z**2), 0), min((centre + spread) / (total + _Z**2), 1)


def effective_count(groups: Iterable[Hashable]) -> float:
    """Return how many independent samples these are worth, by Kish's formula. Groups of one size count once each."""
    sizes = Counter(groups).values()
    return sum(sizes) ** 2 / sum(size**2 for size in sizes)


def sign_test(wins: int, losses: int) -> float:
    """Return the two-sided chance of so uneven a count if both outcomes were equally likely."""
    total = wins + losses
    log_half = total * math.log(2)
    logs = (
        math.lgamma(total + 1) - math.lgamma(n + 1) - math.lgamma(total - n + 1) for n in range(min(wins, losses) + 1)
    )
    return min(2 * sum(math.exp(log - log_half) for log in logs), 1)
