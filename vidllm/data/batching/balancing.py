"""Assign a step's samples to ranks and micro-batches, so that no rank waits long for another.

Under ZeRO-3 the ranks meet in every layer, so each micro-batch takes as long as the slowest rank's. Equal totals are
not enough: the micro-batches that run side by side must cost the same.
"""

import heapq
import math
from collections.abc import Sequence

MicroStep = list[list[int]]
"""The micro-batches that run side by side: for each rank, the indices of its samples."""


def balance_across_ranks(
    costs: Sequence[float], lengths: Sequence[float], ranks: int, max_tokens: int | None
) -> list[MicroStep]:
    """Return the quickest of a few assignments of samples with these FLOPs and numbers of tokens.

    No micro-batch is over `max_tokens`, unless it holds one sample. With None, each sample is a micro-batch.
    """
    order = sorted(range(len(costs)), key=lambda index: -costs[index])
    fewest = math.ceil(sum(min(length / (max_tokens or 1), 1) for length in lengths) / ranks)
    options = [_fill_micro_steps(order, costs, lengths, ranks, max_tokens, count) for count in (fewest, fewest + 1)]
    # A micro-step has a cost of its own, for fetching the weights and reducing their gradients.
    step_overhead = 0.05 * sum(costs) / ranks / max(fewest, 1)

    def duration(micro_steps: list[MicroStep]) -> float:
        return sum(step_overhead + max(sum(costs[i] for i in batch) for batch in batches) for batches in micro_steps)

    return min(options, key=duration)


def _fill_micro_steps(
    waiting: list[int], costs: Sequence[float], lengths: Sequence[float], ranks: int, max_tokens: int | None, count: int
) -> list[MicroStep]:
    """Assign samples to about `count` micro-steps, most expensive first, each to the least loaded rank.

    A rank's budget for a micro-step is the remaining cost divided by the remaining micro-batches, or the largest
    remaining sample's cost if that is higher.
    """
    micro_steps: list[MicroStep] = []
    while waiting:
        left = count - len(micro_steps)
        even = sum(costs[index] for index in waiting) / ranks / left if left > 1 else math.inf
        budget = max(even, costs[waiting[0]])
        batches: MicroStep = [[] for _ in range(ranks)]
        loads = [(0.0, 0.0, rank) for rank in range(ranks)]
        later = []
        for index in waiting:
            load, tokens, rank = loads[0]
            has_room = max_tokens is not None and tokens + lengths[index] <= max_tokens
            if not batches[rank] or (has_room and load + costs[index] <= budget):
                batches[rank].append(index)
                heapq.heapreplace(loads, (load + costs[index], tokens + lengths[index], rank))
            else:
                later.append(index)
        micro_steps.append(batches)
        waiting = later
    return micro_steps
