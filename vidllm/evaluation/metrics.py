"""Sum an evaluation's lines up into its metrics."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import TYPE_CHECKING

from vidllm.config import EvalConfig
from vidllm.config.objectives import HEADLINE_METRICS
from vidllm.evaluation.significance import compare, share_interval
from vidllm.evaluation.verdict import Verdict, against_baseline, against_untrained
from vidllm.pipeline.workers import Dropped
from vidllm.scoring.answer_kinds import OTHER
from vidllm.scoring.answers import final_answer
from vidllm.scoring.multiple_choice import plain
from vidllm.scoring.task_metrics import task_metrics
from vidllm.scoring.tasks import Exchange, task_names
from vidllm.types import Lines

if TYPE_CHECKING:
    from vidllm.objectives.base import Objective  # It imports torch, which a report does without.

_MOST_VALUES = 200
_IN_SUMMARY = {"reward": "reward", "f1": "F1", "auc": "AUC", "mae": "MAE", "spearman": "Spearman"}
_IN_SUMMARY |= {"field_accuracy": "field accuracy", "rouge_l": "ROUGE-L", "iou": "IoU", "recall_at_0.5": "R@0.5"}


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
            metrics = _metrics(selected, objective).items()
            self.update({f"eval_{name}{suffix}": value for name, value in metrics if not (suffix and "/" in name)})
        self.confusion = _confusion(predictions)
        """Where the answers are classes or options: for each true one, how often each was predicted."""
        self.beats_baseline = self.get("eval_accuracy_low", 0) > self.get("eval_baseline", 0) and not is_trained_on
        """Whether all of the accuracy's interval lies above the baseline, on held-out samples."""
        verdicts = [against_baseline(self, predictions)]
        comparison = compare(predictions, untrained or [], objective.sample_score)
        if is_trained_on:
            text = "The model was trained on these samples, so they do not show whether it has learnt."
            verdicts = [Verdict(text, False)]
        elif comparison.groups:
            self["eval_p_value"] = comparison.p_value
            verdicts.append(against_untrained(comparison))
        self.verdict = " ".join(verdict.text for verdict in verdicts).strip()
        """Says whether the model beats the baseline and the untrained model, as far as that applies."""
        self.is_encouraging = all(verdict.is_encouraging for verdict in verdicts)

    def describe(self, settings: EvalConfig) -> str:
        """Return the main metrics, the confusion table if there is one, and the verdict, as lines of text."""
        rows = class_table(self.confusion, self) if self.confusion else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.rjust, row, widths)) for row in rows]
        return "\n".join(filter(None, [summary(self, settings), *table, self.verdict]))


def summary(metrics: Mapping[str, float], settings: EvalConfig) -> str:
    """Return the main metrics in one line, and then the plug-ins'."""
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
    named = _IN_SUMMARY | {name: name for name in settings.scorers + settings.metrics}
    parts += [f"{title} {metrics[f'eval_{key}']:.4g}" for key, title in named.items() if f"eval_{key}" in metrics]
    return "  ".join(parts)


def class_table(confusion: Mapping[str, Mapping[str, int]], metrics: Mapping[str, float]) -> list[list[str]]:
    """Return the confusion table with each class's precision and recall, as rows of text under a header."""
    header = ["true \\ predicted", *next(iter(confusion.values())), "precision", "recall"]
    rows = [header]
    for name, counts in confusion.items():
        shares = (metrics.get(f"eval_{key}/class={name}") for key in header[-2:])  # A class with no sample has none.
        rows.append([name, *map(str, counts.values()), *("-" if s is None else f"{s:.1%}" for s in shares)])
    return rows


def _metrics(lines: Lines, objective: "Objective") -> dict[str, float]:
    metrics = {"samples": len(lines)} | objective.eval_metrics(lines)
    if lines[0]["prediction"] is not None:
        metrics["accuracy"] = fmean(line["correct"] for line in lines)
        metrics["accuracy_low"], metrics["accuracy_high"] = share_interval(metrics["accuracy"], lines)
        metrics["baseline"] = _baseline(lines)
    if with_classes := [line for line in lines if "class" in line]:
        metrics["likeliest_accuracy"] = fmean(line["likeliest"] == line["class"] for line in with_classes)
    metrics |= task_metrics(lines)
    return metrics | {name: fmean(line["scores"][name] for line in lines) for name in lines[0].get("scores", ())}


def _baseline(lines: Lines) -> float:
    """Return the accuracy of always giving each task's commonest answer."""
    exchanges = [Exchange(line["source"], line.get("question", ""), final_answer(line["reference"])) for line in lines]
    by_task: dict[object, Counter[str]] = {}
    for line, exchange, task in zip(lines, exchanges, task_names(exchanges), strict=True):
        answer = line["class"] if line.get("class", OTHER) != OTHER else plain(exchange.answer)
        by_task.setdefault(task, Counter())[str(line.get("labels", answer))] += 1
    return sum(max(counts.values()) for counts in by_task.values()) / len(lines)


def _confusion(lines: Lines) -> dict[str, dict[str, int]]:
    lines = [line for line in lines if line.get("class", OTHER) != OTHER]
    counts = Counter((line["class"], line["predicted_class"]) for line in lines)
    names = sorted(
        {name for line in lines for name in (*line["probabilities"], line["class"], line["predicted_class"])} - {OTHER}
    )
    columns = names + [OTHER] * any(predicted == OTHER for _, predicted in counts)
    return {name: {other: counts[name, other] for other in columns} for name in names}
