"""Sum an evaluation's lines up into its figures."""

from statistics import fmean
from typing import Any

from vidllm.data.batching.workers import Dropped

_OF_PAIRS = "dpo_loss", "reward_chosen", "reward_rejected", "reward_margin", "reward_accuracy"


class Evaluation(dict[str, float]):
    """The figures of an evaluation, under the keys that metrics.jsonl has, such as `eval_loss`."""

    def __init__(self, predictions: list[dict[str, Any]], dropped: list[Dropped], sft_weight: float = 0) -> None:
        """`sft_weight` is DPO's. Where there are preference pairs, `eval_loss` is the objective's loss on those."""
        super().__init__(eval_samples=len(predictions), eval_skipped=len(dropped))
        self.predictions = predictions
        """One for each usable sample, in the data's order."""
        self.dropped = dropped
        by_source: dict[str, list[dict[str, Any]]] = {}
        for prediction in predictions:
            by_source.setdefault(f"/{prediction['source']}", []).append(prediction)
        for suffix, own in ({"": predictions} | by_source).items():
            self.update({f"eval_{name}{suffix}": value for name, value in _figures(own, sft_weight).items()})


def _figures(lines: list[dict[str, Any]], sft_weight: float) -> dict[str, float]:
    figures = {"loss": _cross_entropy(lines)}
    if pairs := [line for line in lines if "dpo_loss" in line]:
        figures |= {name: fmean(line[name] for line in pairs) for name in _OF_PAIRS}
        figures["sft_loss"] = _cross_entropy(pairs)
        figures["loss"] = figures["dpo_loss"] + sft_weight * figures["sft_loss"]
    if lines[0]["prediction"] is not None:
        figures["accuracy"] = fmean(line["correct"] for line in lines)
    return figures | {name: fmean(line["scores"][name] for line in lines) for name in lines[0].get("scores", ())}


def _cross_entropy(lines: list[dict[str, Any]]) -> float:
    tokens = sum(line["labelled_tokens"] for line in lines)
    return sum(line["loss"] * line["labelled_tokens"] for line in lines) / tokens
