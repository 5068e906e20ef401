"""Bring each rank its micro-batches for each step: balanced across ranks, decoded ahead of time, and packed once."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.preparer import GroupPreparer, PreparedGroup, pack_groups
from vidllm.data.batching.sharing import GroupSize
from vidllm.data.batching.workers import Dropped, WorkerPool
from vidllm.data.groups import Group, GroupedDataset
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.training.metrics.flops import Flops
from vidllm.types import AttentionLayout, MicroBatch, Sample, VisualInput, count_frames

T = TypeVar("T")


@dataclass(frozen=True)
class RankBatchStats:
    """What the other ranks need to know of one rank's part of a step. What is shared counts once."""

    micro_batches: int
    drawn: int
    """The samples of `train.batch_size`, each of which is a group of records."""
    samples: int
    """Those of them of which a record could be used."""
    records: int
    shrunk: int
    """Those of them that have lost frames or resolution to `data.max_sample_tokens`."""
    label_tokens: int
    rejected_label_tokens: int
    attention: AttentionLayout
    frames: int
    cached_frames: int
    visual_tokens: int
    tower_work: float
    """In frames of the tower's usual size."""
    dropped: list[list[Dropped]]
    """The bad records of each sample that has some."""
    removed_text_warning: str
    """A warning, if the chat template removes text from one of the samples."""
    unshared_warning: str
    """A warning, if the questions of one of the samples cannot share the LLM's pass."""
    data_wait: float = 0
    """Seconds that the trainer waited for the batch."""


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step, ready for the model."""

    samples: Sequence[Sample]
    micro_batches: Sequence[MicroBatch]
    stats: RankBatchStats


class PendingBatch(NamedTuple):
    """One rank's part of a step, while the workers still prepare it."""

    groups: Sequence[Group]
    futures: Sequence[Future[PreparedGroup]]
    preferred: Sequence[int]
    """The micro-batch that load balancing chose for each group."""

    def is_ready(self) -> bool:
        """Say whether all samples are prepared. A worker's error is not raised here: it belongs to its own step."""
        return all(future.done() and not future.exception() for future in self.futures)


class DistributedLoader:
    """Yields this rank's part of each of some global batches. Every rank reads equally far ahead."""

    def __init__(
        self,
        batches: Iterable[list[int]],
        *,
        batch_size: int,
        groups: GroupedDataset,
        preparer: GroupPreparer,
        workers: WorkerPool,
        flops: Flops,
        tower_work: Callable[[Iterable[VisualInput]], float],
        heartbeat: Heartbeat,
    ) -> None:
        """Collective. `batches` hold indices into `groups`."""
        self._groups, self._preparer, self._workers = groups, preparer, workers
        self._flops, self._tower_work, self._heartbeat = flops, tower_work, heartbeat
        # The ranks of a sequence group all get the same samples, and so count as one.
        self._place, size = (ranks.rank, ranks.size) if (ranks := preparer.sequence_group) else (0, 1)
        self._replica, self._replicas = collectives.rank() // size, collectives.world_size() // size
        # One step ahead, or enough to keep all workers busy. Headers are read one step before that.
        most_workers = collectives.all_reduce_max(workers.count)  # Machines may differ in their cores.
        self._depth = -(-2 * most_workers * self._replicas // batch_size)
        estimated = _read_ahead(map(self._estimate_sizes, batches), min(self._depth, 1))
        self._assigned = (self._assign(*batch) for batch in estimated)
        self._queue: deque[PendingBatch | RankBatch] = deque()

    def next_batch(self, title: str) -> RankBatch:
        """Collective. Return the next batch, and start on a later one. `title` is what a report of a stall calls it."""
        began = time.perf_counter()
        self._queue.extend(islice(self._assigned, self._depth + 1 - len(self._queue)))
        if isinstance(batch := self._queue.popleft(), PendingBatch):
            for group, future in zip(batch.groups, batch.futures, strict=True):
                self._wait(future, f"{title}: decoding", group)
            batch = self._pack(batch)
        return replace(batch, stats=replace(batch.stats, data_wait=time.perf_counter() - began))

    def upcoming(self) -> Sequence[MicroBatch]:
        """Not collective. Return the micro-batches that `next_batch` will give, or none if that would mean waiting."""
        if self._preparer.sequence_group:  # Its ranks would have to agree on their samples first.
            return ()
        if self._queue and isinstance(pending := self._queue[0], PendingBatch) and pending.is_ready():
            self._queue[0] = self._pack(pending)
        return self._queue[0].micro_batches if self._queue and isinstance(self._queue[0], RankBatch) else ()

    def _estimate_sizes(self, indices: list[int]) -> tuple[list[int], list[tuple[Group, Future[GroupSize]]]]:
        """Few annotations say how long their videos are, so the ranks share the work of reading the headers."""
        ranks, estimate = collectives.world_size(), self._preparer.estimate_size
        own = [self._groups[index] for index in indices[collectives.rank() :: ranks]] if self._replicas > 1 else []
        return indices, [(group, self._workers.start_with_headers(partial(estimate, group))) for group in own]

    def _assign(self, indices: list[int], own: list[tuple[Group, Future[GroupSize]]]) -> PendingBatch:
        """Collective. Choose this rank's samples of a step, and start decoding them."""
        ranks, preferred = collectives.world_size(), dict.fromkeys(range(len(indices)), 0)
        if self._replicas > 1:
            own_sizes = [self._wait(future, "reading a header", group) for group, future in own]
            by_rank = collectives.all_gather_object(own_sizes, "the sizes of a step's samples")
            sizes = [by_rank[number % ranks][number // ranks] for number in range(len(indices))]
            costs = [self._flops.of_layout(size.frames, size.attention, 0) for size in sizes]
            lengths = [sum(size.attention.lengths) for size in sizes]
            micro_steps = balance_across_ranks(costs, lengths, self._replicas, self._preparer.max_tokens)
            known = all(size.known for size in sizes)  # Micro-batches that were planned on guesses would be half empty.
            preferred = {
                number: turn if known else 0
                for turn, micro_step in enumerate(micro_steps)
                for number in micro_step[self._replica]
            }
        groups = [self._groups[indices[number]] for number in preferred]
        futures = [self._workers.start(partial(self._preparer, group)) for group in groups]
        return PendingBatch(groups, futures, list(preferred.values()))

    def _pack(self, pending: PendingBatch) -> RankBatch:
        """Collective in a sequence group."""
        preparer, prepared = self._preparer, [future.result() for future in pending.futures]
        for number, group in enumerate(pending.groups):
            if agreed := preparer.agreed(group, prepared[number].results, self._workers):
                prepared[number] = preparer.assemble(agreed)
        batches = pack_groups(prepared, pending.preferred, preparer.max_tokens)
        parts = list(map(preparer.own_part, batches))
        inputs = dict.fromkeys(visual for part in parts for visual in part.visual_inputs)
        if self._place:  # The group's first rank counts what all its ranks have.
            prepared, batches = [], []
        labels = [own for batch in batches for own in zip(batch.samples, batch.label_counts, strict=True)]
        stats = RankBatchStats(
            micro_batches=len(parts),
            drawn=len(prepared),
            samples=sum(1 for group in prepared if group.parts),
            records=sum(not sample.is_rejected and not sample.is_earlier_answer for sample, _ in labels),
            shrunk=sum(group.shrunk for group in prepared),
            label_tokens=sum(count for _, count in labels),
            rejected_label_tokens=sum(count for sample, count in labels if sample.is_rejected),
            attention=AttentionLayout.joined(batch.attention for batch in batches),
            frames=count_frames(inputs),
            cached_frames=count_frames(visual for visual in inputs if visual.is_cached),
            visual_tokens=sum(int((batch.visual_positions >= 0).sum()) for batch in batches),
            tower_work=self._tower_work(visual for visual in inputs if visual.features is None),
            dropped=[group.dropped for group in prepared if group.dropped],
            removed_text_warning=next(filter(None, (group.removed_text_warning for group in prepared)), ""),
            unshared_warning=next(filter(None, (group.unshared_warning for group in prepared)), ""),
        )
        return RankBatch([sample for group in pending.groups for sample in group], parts, stats)

    def _wait(self, future: Future[T], activity: str, group: Group) -> T:
        if not future.done():
            self._heartbeat.set_activity(activity, group, shared=False)
        return future.result()


def _read_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield the items, each only once `count` more have been drawn."""
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue
