"""Bring each rank its micro-batches for each step: balanced across ranks, decoded ahead of time, and packed once."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, TypeVar

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.data.batching.packing import collate, pack
from vidllm.data.batching.sampler import GlobalBatchSampler
from vidllm.data.batching.workers import Dropped, WorkerPool
from vidllm.data.dataset import Dataset
from vidllm.data.processing.processor import Prepare, Processor, SizeEstimate
from vidllm.data.processing.prompt_check import removal_warning
from vidllm.distributed import collectives
from vidllm.distributed.heartbeat import Heartbeat
from vidllm.training.metrics.flops import Flops
from vidllm.types import Example, MicroBatch, Sample, VisualInput, count_frames

T = TypeVar("T")


@dataclass(frozen=True)
class RankBatchStats:
    """What the other ranks need to know of one rank's part of a step."""

    micro_batches: int
    label_tokens: int
    lengths: list[int]
    frames: int
    cached_frames: int
    visual_tokens: int
    tower_work: float
    """In frames of the tower's usual size."""
    dropped: list[Dropped]
    removed_text_warning: str
    """A warning, if the chat template removes text from one of the samples."""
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

    samples: Sequence[Sample]
    futures: Sequence[Future[Example | Dropped]]
    preferred: Sequence[int]
    """The micro-batch that load balancing chose for each sample."""

    def is_ready(self) -> bool:
        """Say whether all samples are prepared. A worker's error is not raised here: it belongs to its own step."""
        return all(future.done() and not future.exception() for future in self.futures)


class DistributedLoader:
    """Yields this rank's batch for each of some steps. Every rank reads equally far ahead."""

    def __init__(
        self,
        steps: range,
        *,
        dataset: Dataset,
        sampler: GlobalBatchSampler,
        processor: Processor,
        prepare: Prepare,
        workers: WorkerPool,
        flops: Flops,
        tower_work: Callable[[Iterable[VisualInput]], float],
        max_tokens: int | None,
        heartbeat: Heartbeat,
    ) -> None:
        """Collective."""
        self._dataset, self._sampler, self._processor, self._workers = dataset, sampler, processor, workers
        self._flops, self._max_tokens, self._heartbeat = flops, max_tokens, heartbeat
        self._prepare, self._tower_work = prepare, tower_work
        # One step ahead, or enough to keep all workers busy. Headers are read one step before that.
        most_workers = collectives.all_reduce_max(workers.count)  # Machines may differ in their cores.
        self._depth = -(-2 * most_workers * collectives.world_size() // sampler.batch_size)
        estimated = _read_ahead(map(self._estimate_sizes, steps), min(self._depth, 1))
        self._assigned = (self._assign(*step) for step in estimated)
        self._queue: deque[PendingBatch | RankBatch] = deque()

    def next_batch(self, step: int) -> RankBatch:
        """Collective. Return the next step's batch, and start on a later one."""
        began = time.perf_counter()
        self._queue.extend(islice(self._assigned, self._depth + 1 - len(self._queue)))
        if isinstance(batch := self._queue.popleft(), PendingBatch):
            for sample, future in zip(batch.samples, batch.futures, strict=True):
                self._wait(future, f"step {step}: decoding", sample)
            batch = self._pack(batch)
        return replace(batch, stats=replace(batch.stats, data_wait=time.perf_counter() - began))

    def upcoming(self) -> Sequence[MicroBatch]:
        """Not collective. Return the micro-batches that `next_batch` will give, or none if that would mean waiting."""
        if self._queue and isinstance(pending := self._queue[0], PendingBatch) and pending.is_ready():
            self._queue[0] = self._pack(pending)
        return self._queue[0].micro_batches if self._queue and isinstance(self._queue[0], RankBatch) else ()

    def _estimate_sizes(self, step: int) -> tuple[list[int], list[tuple[Sample, Future[SizeEstimate | Dropped]]]]:
        """Few annotations say how long their videos are, so the ranks share the work of reading the headers."""
        indices, ranks = self._sampler.indices(step), collectives.world_size()
        own = [self._dataset[index] for index in indices[collectives.rank() :: ranks]] if ranks > 1 else []
        return indices, [(sample, self._workers.estimate_size(self._processor, sample)) for sample in own]

    def _assign(self, indices: list[int], own: list[tuple[Sample, Future[SizeEstimate | Dropped]]]) -> PendingBatch:
        """Collective. Choose this rank's samples of a step, and start decoding them."""
        ranks, preferred = collectives.world_size(), dict.fromkeys(range(len(indices)), 0)
        if ranks > 1:
            results = (self._wait(future, "reading a header", sample) for sample, future in own)
            # A bad sample costs nothing, and is dropped when its turn comes.
            own_sizes = [size if isinstance(size, SizeEstimate) else SizeEstimate(0, 0, True) for size in results]
            by_rank = collectives.all_gather_object(own_sizes, "the sizes of a step's samples")
            sizes = [by_rank[number % ranks][number // ranks] for number in range(len(indices))]
            costs = [self._flops.count(size.frames, [size.tokens], 0) for size in sizes]
            micro_steps = balance_across_ranks(costs, [size.tokens for size in sizes], ranks, self._max_tokens)
            known = all(size.known for size in sizes)  # Micro-batches that were planned on guesses would be half empty.
            preferred = {
                number: turn if known else 0
                for turn, micro_step in enumerate(micro_steps)
                for number in micro_step[collectives.rank()]
            }
        samples = [self._dataset[indices[number]] for number in preferred]
        futures = [self._workers.submit(self._prepare, sample) for sample in samples]
        return PendingBatch(samples, futures, list(preferred.values()))

    def _pack(self, pending: PendingBatch) -> RankBatch:
        results = [future.result() for future in pending.futures]
        examples = [result for result in results if isinstance(result, Example)]
        preferred = [own for result, own in zip(results, pending.preferred, strict=True) if isinstance(result, Example)]
        micro_batches = [collate(group) for group in pack(examples, self._max_tokens, preferred)]
        inputs = [visual for example in examples for visual in example.visual_inputs]
        stats = RankBatchStats(
            micro_batches=len(micro_batches),
            label_tokens=sum(example.num_label_tokens for example in examples),
            lengths=[len(example.input_ids) for example in examples],
            frames=sum(example.num_frames for example in examples),
            cached_frames=count_frames(visual for visual in inputs if visual.is_cached),
            visual_tokens=sum(int((example.visual_positions >= 0).sum()) for example in examples),
            tower_work=self._tower_work(visual for visual in inputs if visual.features is None),
            dropped=[result for result in results if isinstance(result, Dropped)],
            removed_text_warning=next(
                (removal_warning(e.sample.location, e.removed) for e in examples if e.removed), ""
            ),
        )
        return RankBatch(pending.samples, micro_batches, stats)

    def _wait(self, future: Future[T], activity: str, sample: Sample) -> T:
        if not future.done():
            self._heartbeat.set_activity(activity, [sample], shared=False)
        return future.result()


def _read_ahead(items: Iterable[T], count: int) -> Iterator[T]:
    """Yield the items, each only once `count` more have been drawn."""
    queue: deque[T] = deque()
    for item in items:
        queue.append(item)
        if len(queue) > count:
            yield queue.popleft()
    yield from queue
