"""Bring each rank its share of each update, decoded ahead of time."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import TypeVar

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.batching.workers import Dropped, PendingBatch, WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.processing.processor import Processor, SizeEstimate
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.training.metrics.flops import Flops
from vidllm.types import Sample

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedLoader:
    dataset: Dataset
    schedule: GlobalBatchSampler
    processor: Processor
    workers: WorkerPool
    flops: Flops
    max_tokens: int
    heartbeat: Heartbeat

    def batches(self, steps: range) -> Iterator[PendingBatch]:
        """Collective. Every rank reads equally far ahead: one update, or enough to keep all workers busy."""
        depth = -(-2 * self.workers.count * collectives.world_size() // self.schedule.batch_size)
        measured = _ahead(map(self._measure, steps), min(depth, 1))
        dealt = _ahead((self._deal(*update) for update, _ in measured), depth)
        for _ in steps:
            began, (batch, following) = time.perf_counter(), next(dealt)
            yield replace(batch, waited=time.perf_counter() - began, following=following)

    def _measure(self, step: int) -> tuple[list[int], list[Future[SizeEstimate | Dropped]]]:
        """Few annotations say how long their videos are, so the ranks share the work of reading the headers."""
        numbers = self.schedule.indices(step)
        own = numbers[collectives.rank() :: collectives.world_size()] if collectives.world_size() > 1 else []
        return numbers, [self.workers.measure(self.processor, self.dataset[number]) for number in own]

    def _deal(self, numbers: list[int], measuring: list[Future[SizeEstimate | Dropped]]) -> PendingBatch:
        rows = dict.fromkeys(range(len(numbers)), 0)
        if collectives.world_size() > 1:
            own = [self.dataset[number] for number in numbers[collectives.rank() :: collectives.world_size()]]
            shares = collectives.all_gather_object(
                list(map(self._await, own, measuring)), "the sizes of an update's samples"
            )
            sizes = [shares[place % len(shares)][place // len(shares)] for place in range(len(numbers))]
            costs = [self.flops.count(size.frames, [size.tokens], 0) for size in sizes]
            plan = balance_across_ranks(
                costs, [size.tokens for size in sizes], collectives.world_size(), self.max_tokens
            )
            known = all(size.known for size in sizes)  # Rows planned on guesses would be half empty.
            rows = {
                place: row * known
                for row, side_by_side in enumerate(plan)
                for place in side_by_side[collectives.rank()]
            }
        samples = [self.dataset[numbers[place]] for place in rows]
        futures = [self.workers.submit(self.processor, sample) for sample in samples]
        return PendingBatch(samples, futures, list(rows.values()))

    def _await(self, sample: Sample, future: Future[SizeEstimate | Dropped]) -> SizeEstimate:
        if not future.done():
            self.heartbeat.set_activity("reading a header", [sample], shared=False)
        size = future.result()
        return (
            size if isinstance(size, SizeEstimate) else SizeEstimate(0, 0, known=True)
        )  # It is dropped when its turn comes.


def _ahead(items: Iterable[T], count: int) -> Iterator[tuple[T, T | None]]:
    """Draw `count` items ahead. Yield each with the one after it, if that is drawn."""
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft(), next(iter(queue), None)
    while queue:
        yield queue.popleft(), next(iter(queue), None)
