"""Turn a group of samples with the same media into parts of micro-batches. A worker does this for each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from vidllm.data.batching.packing import concatenate, pack
from vidllm.data.batching.prefix_sharing import GroupSize, PrefixSharing
from vidllm.data.batching.splitting import part_of
from vidllm.data.media.reader import Reader
from vidllm.data.processing.conversations import Conversations, removal_warning
from vidllm.data.processing.processor import Processor
from vidllm.errors import BadSample
from vidllm.pipeline.media_loader import MediaLoader
from vidllm.pipeline.workers import Dropped, WorkerPool, or_dropped
from vidllm.types import IGNORE_INDEX, Example, FramePlan, MicroBatch, Sample, SequenceGroup

if TYPE_CHECKING:
    from vidllm.pipeline.cache import MediaCache  # It imports torch.

Result = Conversations | Dropped


@dataclass(frozen=True)
class PreparedGroup:
    """A group that is ready to be packed with others."""

    results: list[Result]
    """One for each sample."""
    parts: list[MicroBatch]
    """Its sequences, in as few parts as fit into micro-batches. None is left if all its samples are bad."""
    removed_text_warning: str
    unshared_warning: str

    @property
    def good(self) -> list[Conversations]:
        """The examples of its other samples."""
        return [result for result in self.results if not isinstance(result, Dropped)]

    @property
    def dropped(self) -> list[Dropped]:
        """Its bad samples."""
        return [result for result in self.results if isinstance(result, Dropped)]

    @property
    def shrunk(self) -> int:
        """How many of its samples have lost frames or resolution."""
        return sum(examples[0].is_shrunk for examples in self.good)


@dataclass(frozen=True)
class GroupPreparer:
    """Prepares groups for one model."""

    processor: Processor
    sharing: PrefixSharing
    max_tokens: int | None
    """The limit for a micro-batch of several sequences, over all ranks that split it. None if they cannot be packed."""
    cache: "MediaCache | None" = None
    ranks: SequenceGroup | None = None
    check: Callable[[Sample], None] = lambda _: None
    """Raises `BadSample` for a sample that is good in itself, but that the objective cannot use."""
    form: Callable[[Sample], Sample] = lambda sample: sample
    """Gives what is loaded of a sample, such as its prompt alone."""
    teacher: "GroupPreparer | None" = None
    """Prepares each example's `twin`."""

    def __call__(self, group: Sequence[Sample], reader: Reader) -> PreparedGroup:
        """Return the group as training takes it."""
        return self.assemble(self.conversations(group, reader))

    def conversations(self, group: Sequence[Sample], reader: Reader, decodes_all: bool = False) -> list[Result]:
        """Return each sample's examples. A bad sample costs only itself."""
        loader = MediaLoader(self.processor, reader, self.cache, self.ranks, decodes_all)

        def load(sample: Sample) -> Conversations:
            examples = loader.conversations(sample if sample.error else self.form(sample))
            self.check(sample)
            return examples

        results = [or_dropped(load, sample) for sample in group]
        if not self.teacher:
            return results
        good = {index: result for index, result in enumerate(results) if not isinstance(result, Dropped)}
        twins = self.teacher.conversations([self.form(group[index]) for index in good], reader, decodes_all)
        for (index, examples), of_teacher in zip(good.items(), twins, strict=True):
            results[index] = or_dropped(_with_twins, group[index], examples, of_teacher)
        return results

    def assemble(self, results: list[Result]) -> PreparedGroup:
        """Return the group whose samples gave these results."""
        good = [result for result in results if not isinstance(result, Dropped)]
        removals = (removal_warning(e.sample.location, e.removed) for sample in good for e in sample if e.removed)
        reason = self.sharing.why_apart(good)
        return PreparedGroup(
            results=results,
            parts=[concatenate(part) for part in pack(self.sharing.sequences(good), self.max_tokens)],
            removed_text_warning=next(removals, ""),
            unshared_warning=reason
            and f"The questions on the video of {good[0][0].sample.location} share its decoding and the tower, but not "
            f"all of them the LLM's pass: {reason}.",
        )

    def reconcile_across_ranks(
        self, group: Sequence[Sample], results: list[Result], workers: WorkerPool
    ) -> list[Result]:
        """Collective in the sequence group. Return results that are the same on all its ranks.

        What one rank drops, all do. If decoding has corrected their plans in different ways, each decodes all frames.
        """
        if not self.ranks:
            return results
        results, differing = _compare(self.ranks, results)
        if differing:
            results = workers.start(partial(self.conversations, group, decodes_all=True)).result()
            results, differing = _compare(self.ranks, results)
        for number in differing:
            sample = group[number]
            results[number] = Dropped(sample.id, sample.location, "the ranks read different frames from its files.")
        return results

    def own_part(self, batch: MicroBatch) -> MicroBatch:
        """Return this rank's part of a micro-batch, which without sequence parallelism is all of it."""
        if not self.ranks:
            return batch
        return part_of(batch, self.ranks.rank, self.ranks.size, self.processor.format.frames_per_feature)

    def estimate_size(self, group: Sequence[Sample], reader: Reader) -> GroupSize:
        """Return a group's size without decoding."""
        return self.sharing.estimate_size(self.processor, group, reader.estimate)


def pack_groups(groups: Sequence[PreparedGroup], preferred: Sequence[int], max_tokens: int | None) -> list[MicroBatch]:
    """Return the micro-batches of these groups. `preferred` has the one that load balancing chose for each."""
    owners = {id(part): number for number, group in enumerate(groups) for part in group.parts}
    parts = [part for group in groups for part in group.parts]
    packed = pack(parts, max_tokens, [preferred[owner] for owner in owners.values()])
    if any(len(group.parts) > 1 for group in groups):  # A video's features stay in memory until its last part has run.
        packed.sort(key=lambda batch: owners[id(batch[0])])
    return [concatenate(batch) for batch in packed]


def _with_twins(_: Sample, examples: Conversations, twins: Result) -> Conversations:
    if isinstance(twins, Dropped):
        raise BadSample(f"for the teacher, {twins.reason}")
    if list(map(_label_ids, examples)) != list(map(_label_ids, twins)):
        raise BadSample("the teacher's chat template writes its answers with other tokens than the student's.")
    return tuple(replace(example, twin=twin) for example, twin in zip(examples, twins, strict=True))


def _label_ids(example: Example) -> list[int]:
    return example.labels[example.labels != IGNORE_INDEX].tolist()


def _compare(ranks: SequenceGroup, results: list[Result]) -> tuple[list[Result], list[int]]:
    """Collective in the group. Return the results with any rank's drops, and the numbers of those that differ."""
    agreed = []
    differing = []
    for number, by_rank in enumerate(zip(*ranks.gather(list(map(_plans, results))), strict=True)):
        dropped = next((plans for plans in by_rank if isinstance(plans, Dropped)), None)
        agreed.append(dropped or results[number])
        if not dropped and len(set(by_rank)) > 1:
            differing.append(number)
    return agreed, differing


def _plans(result: Result) -> Dropped | tuple[FramePlan, ...]:
    if isinstance(result, Dropped):
        return result
    examples = *result, *(example.twin for example in result if example.twin)
    return tuple(visual.plan for example in examples for visual in example.visual_inputs)
