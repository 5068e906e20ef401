"""Deal an update's samples to ranks and rows, so that no rank waits long for another.

Under ZeRO-3 the ranks meet in every layer, so each row takes as long as the slowest rank's. Equal totals are not
enough: the rows that run side by side must cost the same.
"""

import heapq
import math
from collections.abc import Sequence

MicroStep = list[list[int]]
"""The row of each rank, as indices of samples."""


def balance_across_ranks(
    costs: Sequence[float], lengths: Sequence[float], ranks: int, max_tokens: float
) -> list[MicroStep]:
    """Return the quickest of a few ways to do it. No row is over `max_tokens`, but for a longer sample's own."""
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    fewest = math.ceil(sum(min(length / max_tokens, 1) for length in lengths) / ranks)
    plans = [_fill_micro_steps(order, costs, lengths, ranks, max_tokens, count) for count in (fewest, fewest + 1)]
    # A round has a price of its own, for fetching the weights and reducing their gradients.
    step_overhead = 0.05 * sum(costs) / ranks / max(fewest, 1)
    return min(
        plans, key=lambda plan: sum(step_overhead + max(sum(costs[i] for i in row) for row in rows) for rows in plan)
    )


def _fill_micro_steps(
    waiting: list[int], costs: Sequence[float], lengths: Sequence[float], ranks: int, max_tokens: float, count: int
) -> list[MicroStep]:
    """Fill one round after another to its share of what is left, or to the cost of the dearest sample left."""
    plan: list[MicroStep] = []
    while waiting:
        left = count - len(plan)
        even = sum(costs[index] for index in waiting) / ranks / left if left > 1 else math.inf
        level = max(even, costs[waiting[0]])
        rows: MicroStep = [[] for _ in range(ranks)]
        loads, later = [(0.0, 0.0, rank) for rank in range(ranks)], []
        for index in waiting:
            load, tokens, rank = loads[0]
            if not rows[rank] or (load + costs[index] <= level and tokens + lengths[index] <= max_tokens):
                rows[rank].append(index)
                heapq.heapreplace(loads, (load + costs[index], tokens + lengths[index], rank))
            else:
                later.append(index)
        plan.append(rows)
        waiting = later
    return plan
