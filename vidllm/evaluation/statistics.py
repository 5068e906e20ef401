"""The interval of an accuracy, and the test of whether two models differ, for samples that come in groups."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

_Z = 1.959964  # For 95%.
SIGNIFICANCE = 0.05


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
