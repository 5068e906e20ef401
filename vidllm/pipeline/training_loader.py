"""Bring each rank its micro-batches for each step: balanced across ranks, decoded ahead of time, and packed once."""

import operator
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.prefix_sharing import GroupSize
from vidllm.data.dataset import Group, GroupedDataset
from vidllm.data.media.reader import Reader
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.preparer import GroupPreparer, PreparedGroup, pack_groups
from vidllm.pipeline.rank_batch import RankBatch
from vidllm.pipeline.workers import WorkerPool, read_ahead
from vidllm.types import MicroBatch

T = TypeVar("T")
_REMEMBERED_STEPS = 20
Task = Callable[[], Future[T]]
"""Gives the future of some work, which it starts unless that has been done."""


class PendingBatch(NamedTuple):
    """One rank's part of a step, while the workers still prepare it."""

    groups: Sequence[Group]
    tasks: Sequence[Task[PreparedGroup]]
    preferred: Sequence[int]
    """The micro-batch that load balancing chose for each group."""

    def is_ready(self) -> bool:
        """Say whether all samples are prepared. A worker's error is not raised here: it belongs to its own step."""
        return all(task().done() and not task().exception() for task in self.tasks)


class TrainingLoader:
    """Yields this rank's part of each of some global batches. Every rank reads equally far ahead.

    Planning a sample holds the GIL, and at the start of a step the GPU waits for the host. So new work waits for
    `start_reading`, unless the data has lately kept a step waiting.
    """

    def __init__(
        self,
        loaded: LoadedModel,
        groups: GroupedDataset,
        batches: Iterable[list[int]],
        batch_size: int,
        workers: WorkerPool,
        heartbeat: Heartbeat,
        preparer: GroupPreparer | None = None,
        augment: Callable[[int, Group], Group] = lambda _, group: group,
    ) -> None:
        """Collective. `batches` hold indices into `groups`. `preparer` takes the place of the model's own.

        `augment` gets each group with the index of its batch among these.
        """
        self._augment = augment
        self._loaded = loaded
        self._groups = groups
        self._preparer = preparer or loaded.preparer
        self._workers = workers
        self._heartbeat = heartbeat
        self._unstarted: list[Task[Any]] = []
        self._was_late: deque[bool] = deque(maxlen=_REMEMBERED_STEPS)
        self._is_first = True
        # One step ahead, or enough to keep all workers busy. Headers are read one step before that.
        most_workers = collectives.all_reduce_max(workers.count)  # Machines may differ in their cores.
        self._depth = -(-2 * most_workers * self._loaded.dims.replicas // batch_size)
        estimated = read_ahead(map(self._estimate_sizes, batches), min(self._depth, 1))
        self._assigned = (self._assign(index, *batch) for index, batch in enumerate(estimated))
        self._queue: deque[PendingBatch | RankBatch] = deque()

    def next_batch(self, title: str) -> RankBatch:
        """Collective. Return the next batch, and start on a later one. `title` is what a report of a stall calls it."""
        began = time.perf_counter()
        self.start_reading()
        self._queue.extend(islice(self._assigned, self._depth + 1 - len(self._queue)))
        batch = self._queue.popleft()
        self._was_late.append(isinstance(batch, PendingBatch) and not batch.is_ready() and not self._is_first)
        self._is_first = False
        if isinstance(batch, PendingBatch):
            for group, task in zip(batch.groups, batch.tasks, strict=True):
                self._wait(task, f"{title}: decoding", group)
            batch = self._pack(batch)
        if any(self._was_late):
            self.start_reading()
        return replace(batch, stats=replace(batch.stats, data_wait=time.perf_counter() - began))

    def start_reading(self) -> None:
        """Not collective. Let the workers begin on the later batches. Call this once the GPU has work queued."""
        for task in self._unstarted:
            task()
        self._unstarted.clear()

    def upcoming(self) -> Sequence[MicroBatch]:
        """Not collective. Return the micro-batches that `next_batch` will give, or none if that would mean waiting."""
        if self._preparer.ranks:  # Its ranks would have to agree on their samples first.
            return ()
        if self._queue and isinstance(self._queue[0], PendingBatch) and self._queue[0].is_ready():
            self._queue[0] = self._pack(self._queue[0])
        return self._queue[0].micro_batches if self._queue and isinstance(self._queue[0], RankBatch) else ()

    def _estimate_sizes(self, indices: list[int]) -> tuple[list[int], list[tuple[Group, Task[GroupSize]]]]:
        """Start reading this rank's share of a step's headers. Few annotations say how long their videos are."""
        ranks = collectives.world_size()
        estimate = self._preparer.estimate_size
        share = (
            [self._groups[index] for index in indices[collectives.rank() :: ranks]]
            if self._loaded.dims.replicas > 1
            else []
        )
        return indices, [(group, self._task(partial(estimate, group))) for group in share]

    def _assign(self, index: int, indices: list[int], share: list[tuple[Group, Task[GroupSize]]]) -> PendingBatch:
        """Collective. Choose this rank's samples of a step, and start decoding them."""
        ranks = collectives.world_size()
        preferred = dict.fromkeys(range(len(indices)), 0)
        if self._loaded.dims.replicas > 1:
            own_sizes = [self._wait(task, "reading a header", group) for group, task in share]
            by_rank = collectives.all_gather_object(own_sizes, "the sizes of a step's samples")
            sizes = [by_rank[number % ranks][number // ranks] for number in range(len(indices))]
            costs = [self._loaded.flops.of_layout(size.frames, size.attention, 0) for size in sizes]
            lengths = [sum(size.attention.lengths) for size in sizes]
            micro_steps = balance_across_ranks(costs, lengths, self._loaded.dims.replicas, self._preparer.max_tokens)
            known = all(size.known for size in sizes)  # Micro-batches that were planned on guesses would be half empty.
            preferred = {
                number: turn if known else 0
                for turn, micro_step in enumerate(micro_steps)
                for number in micro_step[self._loaded.dims.replica]
            }
        groups = [self._augment(index, self._groups[indices[number]]) for number in preferred]
        tasks = [self._task(partial(self._preparer, group)) for group in groups]
        return PendingBatch(groups, tasks, list(preferred.values()))

    def _pack(self, pending: PendingBatch) -> RankBatch:
        """Collective in a sequence group."""
        preparer = self._preparer
        prepared = [task().result() for task in pending.tasks]
        for number, group in enumerate(pending.groups):
            results = preparer.reconcile_across_ranks(group, prepared[number].results, self._workers)
            if any(map(operator.is_not, results, prepared[number].results)):
                prepared[number] = preparer.assemble(results)
        samples = [sample for group in pending.groups for sample in group]
        return RankBatch.of(
            self._loaded, samples, prepared, pack_groups(prepared, pending.preferred, preparer.max_tokens)
        )

    def _task(self, work: Callable[[Reader], T]) -> Task[T]:
        task = cache(partial(self._workers.start, work))
        self._unstarted.append(task)
        return task

    def _wait(self, task: Task[T], activity: str, group: Group) -> T:
        if not task().done():
            self.start_reading()
            self._heartbeat.set_activity(activity, group, shared=False)
        return task().result()
