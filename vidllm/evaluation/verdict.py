"""Say in words whether an evaluation shows that the model has learnt."""

from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple

from vidllm.evaluation.significance import SIGNIFICANCE, Comparison, groups_of, share_interval
from vidllm.scoring.answer_kinds import OTHER, is_amount
from vidllm.scoring.task_metrics import numbers
from vidllm.types import Lines


class Verdict(NamedTuple):
    """Some sentences, which may be none, and whether they are good news."""

    text: str
    is_encouraging: bool


def against_baseline(metrics: Mapping[str, float], lines: Lines) -> Verdict:
    """Compare the model with one that always gives the same answer, unless most answers are captions or spans."""
    if "eval_accuracy" not in metrics or 2 * sum("rouge_l" in line or "iou" in line for line in lines) > len(lines):
        return Verdict("", True)
    if 2 * sum(map(is_amount, lines)) > len(lines):
        return _against_median(metrics, [line for line in lines if "value" in line])
    accuracy, low, baseline = (metrics[f"eval_{name}"] for name in ("accuracy", "accuracy_low", "baseline"))
    compared = f"always giving the commonest answer, which is right {baseline:.1%} of the time"
    if low > baseline:
        return Verdict(f"The model is better than {compared}.", True)
    if apart := _tells_classes_apart(metrics, lines):
        return Verdict(f"{apart} Its accuracy has not been shown to be better than {compared}.", True)
    if accuracy <= baseline:
        return Verdict(f"The model is no better than {compared}.", False)
    few = f"{len({*groups_of(lines)}):,} videos or groups cannot tell them apart"
    return Verdict(f"The model is no better, beyond chance, than {compared}. {few}.", False)


def against_untrained(comparison: Comparison) -> Verdict:
    """Say what a comparison with the untrained model shows."""
    if comparison.p_value >= SIGNIFICANCE:
        text = f"Training has not been shown to beat the untrained model: it is {comparison}."
        if not Comparison(comparison.groups, 0, comparison.groups).is_better:
            text += " So few could never show it: hold more out, or pool the folds of data.holdout.folds."
        return Verdict(text, False)
    outcome = "beat" if comparison.is_better else "fell behind"
    return Verdict(f"Training {outcome} the untrained model: it is {comparison}.", comparison.is_better)


def _against_median(metrics: Mapping[str, float], lines: Lines) -> Verdict:
    true, said, middle = numbers(lines)
    comparison = Comparison.of(zip(groups_of(lines), abs(middle - true) - abs(said - true), strict=True))
    error = metrics["eval_mae"]
    baseline = metrics["eval_mae_baseline"]
    is_better = comparison.is_better and error < baseline
    outcome = "better" if is_better else "no better, beyond chance," if error < baseline else "no better"
    return Verdict(
        f"The model is {outcome} than always giving the median: its mean error is {error:.3g} against {baseline:.3g}.",
        is_better,
    )


def _tells_classes_apart(metrics: Mapping[str, float], lines: Lines) -> str:
    """Return a sentence if the balanced accuracy beats chance. With a rare class, the plain one can hardly show that.

    Among several tasks it proves nothing, since a model could give each one's commonest answer.
    """
    if len({tuple(line.get("probabilities", ())) for line in lines}) > 1:
        return ""
    by_class: dict[str, Lines] = {}
    for line in lines:
        by_class.setdefault(line.get("class", OTHER), []).append(line)
    if OTHER in by_class or len(by_class) < 2:
        return ""
    lows = (share_interval(metrics[f"eval_recall/class={name}"], of_class)[0] for name, of_class in by_class.items())
    chance = 1 / len(by_class)
    if fmean(lows) <= chance:
        return ""
    balanced = metrics["eval_balanced_accuracy"]
    return f"The model tells the classes apart: its balanced accuracy is {balanced:.1%}, where chance is {chance:.1%}."
