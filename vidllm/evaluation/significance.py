"""Intervals and paired tests. They count videos, or the groups of `holdout.by`, and never questions."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from vidllm.scoring.answer_kinds import is_amount
from vidllm.types import Lines

SIGNIFICANCE = 0.05
_Z = 1.959964  # For 95%.
OwnScore = Callable[[Mapping[str, Any]], float | None]
"""Gives how well a line's sample went, where its answer does not say that."""


class Comparison(NamedTuple):
    """On how many groups of samples one model does better than another, and on how many worse."""

    wins: int
    losses: int
    groups: int

    @classmethod
    def of(cls, gains: Iterable[tuple[Hashable, float]]) -> "Comparison":
        """Return the comparison in which each sample of a group has gained so much."""
        totals: dict[Hashable, float] = {}
        for group, gain in gains:
            totals[group] = totals.get(group, 0) + gain
        return cls(sum(gain > 0 for gain in totals.values()), sum(gain < 0 for gain in totals.values()), len(totals))

    @property
    def p_value(self) -> float:
        """The two-sided chance of so uneven a count if wins and losses were equally likely: the sign test."""
        total = self.wins + self.losses
        fewer = range(min(self.wins, self.losses) + 1)
        logs = (math.lgamma(total + 1) - math.lgamma(n + 1) - math.lgamma(total - n + 1) for n in fewer)
        return min(2 * sum(math.exp(log - total * math.log(2)) for log in logs), 1)

    @property
    def is_better(self) -> bool:
        """Whether the first model is better, beyond chance."""
        return self.wins > self.losses and self.p_value < SIGNIFICANCE

    def __str__(self) -> str:
        counts = f"better on {self.wins:,} and worse on {self.losses:,} of {self.groups:,} videos or groups"
        return f"{counts} (p = {self.p_value:.2g})"


def compare(lines: Lines, others: Lines, own_score: OwnScore = lambda _: None) -> Comparison:
    """Compare two evaluations on the samples that both have."""

    def key(line: dict[str, Any]) -> tuple[object, ...]:
        return line["source"], line["id"], line.get("question"), line["reference"], str(line.get("media"))

    if not others:
        return Comparison.of([])
    by_key = {key(line): line for line in others}
    gains = []
    for line, group in zip(lines, groups_of(lines), strict=True):
        other = by_key.get(key(line))
        if other and (other["prediction"] is None) == (line["prediction"] is None):
            own = own_score(line)
            others_own = own_score(other)
            gains.append((group, _gain(line, other) if own is None or others_own is None else own - others_own))
    return Comparison.of(gains)


def groups_of(lines: Lines) -> list[Hashable]:
    """Return for each line what is equal in those that are not independent."""
    return [line.get("group", number) for number, line in enumerate(lines)]


def share_interval(share: float, lines: Lines) -> tuple[float, float]:
    """Return the 95% interval of a share of these lines. Groups of uneven size count by Kish's formula."""
    sizes = Counter(groups_of(lines)).values()
    count = sum(sizes) ** 2 / sum(size**2 for size in sizes)
    return wilson_interval(share * count, count)


def wilson_interval(right: float, total: float) -> tuple[float, float]:
    """Return the 95% interval of a share, by Wilson's method."""
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(max(right * (total - right), 0) / total + _Z**2 / 4)
    return max((centre - spread) / (total + _Z**2), 0), min((centre + spread) / (total + _Z**2), 1)


def _gain(line: dict[str, Any], other: dict[str, Any]) -> float:
    """Return by how much one answer to a question is better than another, by what suits its kind."""
    if line["prediction"] is None:
        if "class" in line and "class" in other:
            return (line["likeliest"] == line["class"]) - (other["likeliest"] == other["class"])
        return other["loss"] - line["loss"]
    if is_amount(line) and "value" in other:
        said = line["predicted_value"]
        others = other["predicted_value"]
        if None in (said, others):
            return (said is not None) - (others is not None)
        return abs(others - line["value"]) - abs(said - line["value"])
    name = next((name for name in ("iou", "overlap", "rouge_l") if name in line and name in other), "correct")
    return line[name] - other[name]
