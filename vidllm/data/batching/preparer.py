"""Turn a group of samples with the same media into parts of micro-batches. A worker does this for each group."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from vidllm.data.batching.packing import concatenate, pack
from vidllm.data.batching.sharing import GroupSize, Sharing
from vidllm.data.batching.splitting import part_of
from vidllm.data.batching.workers import Dropped, WorkerPool, or_dropped
from vidllm.data.media.part_reader import PartReader
from vidllm.data.processing.processor import HeaderReader, MediaReader, Prepare, Processor
from vidllm.data.processing.prompt_check import removal_warning
from vidllm.data.processing.shared_media import Conversations, SharedMedia
from vidllm.types import MicroBatch, Sample, SequenceGroup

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
    def dropped(self) -> list[Dropped]:
        """Its bad samples."""
        return [result for result in self.results if isinstance(result, Dropped)]

    @property
    def shrunk(self) -> int:
        """How many of its samples have lost frames or resolution."""
        return sum(not isinstance(result, Dropped) and result[0].is_shrunk for result in self.results)


@dataclass(frozen=True)
class GroupPreparer:
    """Prepares groups for one model."""

    processor: Processor
    prepare: Prepare
    sharing: Sharing
    max_tokens: int | None
    """The limit for a micro-batch of several sequences, over all ranks that split it. None if they cannot be packed."""
    check: Callable[[Sample], None] | None = None
    """Raises `BadSample` for a sample that is good in itself, but cannot be used."""
    sequence_group: SequenceGroup | None = None
    decodes_all: bool = False
    """Whether a rank of a sequence group decodes the other ranks' frames too."""

    def __call__(self, group: Sequence[Sample], read: MediaReader) -> PreparedGroup:
        """Return the group as training takes it."""
        return self.assemble(self.conversations(group, read))

    def conversations(self, group: Sequence[Sample], read: MediaReader) -> list[Result]:
        """Return each sample's examples. A bad sample costs only itself."""
        shared = SharedMedia(self.processor, self.prepare)
        if ranks := self.sequence_group:
            read = partial(PartReader(ranks.rank, ranks.size, self.processor.frames_per_group, self.decodes_all), read)

        def checked(sample: Sample, read: MediaReader) -> Conversations:
            examples = shared(sample, read)
            if self.check:
                self.check(sample)
            return examples

        return [or_dropped(checked, sample, read) for sample in group]

    def assemble(self, results: list[Result]) -> PreparedGroup:
        """Return the group whose samples gave these results."""
        good = [result for result in results if not isinstance(result, Dropped)]
        removals = (removal_warning(e.sample.location, e.removed) for sample in good for e in sample if e.removed)
        return PreparedGroup(
            results=results,
            parts=[concatenate(part) for part in pack(self.sharing.sequences(good), self.max_tokens)],
            removed_text_warning=next(removals, ""),
            unshared_warning=(reason := self.sharing.why_apart(good))
            and f"The questions on the video of {good[0][0].sample.location} share its decoding and the tower, but not "
            f"all of them the LLM's pass: {reason}.",
        )

    def agreed(self, group: Sequence[Sample], results: list[Result], workers: WorkerPool) -> list[Result] | None:
        """Collective in the sequence group. Return other results if its ranks' differ, so that all have the same.

        What one rank drops, all do. If they have arrived at different frames, each decodes the whole video.
        """
        if not self.sequence_group:
            return None
        verdicts = list(zip(*self.sequence_group.gather(list(map(_digest, results))), strict=True))
        if all(len(set(own)) == 1 for own in verdicts):
            return None
        bad = [next((one for one in own if isinstance(one, Dropped)), None) for own in verdicts]
        if differing := [number for number, own in enumerate(verdicts) if not bad[number] and len(set(own)) > 1]:
            if not self.decodes_all:
                again = replace(self, prepare=self.processor, decodes_all=True)
                results = workers.start(partial(again.conversations, group)).result()
                return again.agreed(group, results, workers) or results
            for n in differing:
                bad[n] = Dropped(group[n].id, group[n].location, "the ranks read different frames from its files.")
        return [dropped or own for dropped, own in zip(bad, results, strict=True)]

    def own_part(self, batch: MicroBatch) -> MicroBatch:
        """Return this rank's part of a micro-batch, which without sequence parallelism is all of it."""
        ranks = self.sequence_group
        return part_of(batch, ranks.rank, ranks.size, self.processor.frames_per_feature) if ranks else batch

    def estimate_size(self, group: Sequence[Sample], read_header: HeaderReader) -> GroupSize:
        """Return a group's size without decoding."""
        return self.sharing.estimate_size(self.processor, group, read_header)


def pack_groups(groups: Sequence[PreparedGroup], preferred: Sequence[int], max_tokens: int | None) -> list[MicroBatch]:
    """Return the micro-batches of these groups. `preferred` has the one that load balancing chose for each."""
    owners = {id(part): number for number, group in enumerate(groups) for part in group.parts}
    parts = [part for group in groups for part in group.parts]
    packed = pack(parts, max_tokens, [preferred[owner] for owner in owners.values()])
    if any(len(group.parts) > 1 for group in groups):  # A video's features stay in memory until its last part has run.
        packed.sort(key=lambda batch: owners[id(batch[0])])
    return [concatenate(batch) for batch in packed]


def _digest(result: Result) -> Dropped | bytes:
    if isinstance(result, Dropped):
        return result
    digest = hashlib.blake2b(digest_size=16)
    for example in result:
        frames = ((visual.times, np.array(visual.pixels.shape)) for visual in example.visual_inputs)
        for array in (example.input_ids, example.position_ids, *chain.from_iterable(frames)):
            digest.update(array.tobytes())
    return digest.digest()
