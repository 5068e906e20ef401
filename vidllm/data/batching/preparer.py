"""Turn a group of samples with the same media into parts of micro-batches. A worker does this for each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from vidllm.data.batching.packing import concatenate, pack
from vidllm.data.batching.sharing import GroupSize, Sharing
from vidllm.data.batching.workers import Dropped, or_dropped
from vidllm.data.processing.processor import HeaderReader, MediaReader, Prepare, Processor
from vidllm.data.processing.prompt_check import removal_warning
from vidllm.data.processing.shared_media import Conversations, SharedMedia
from vidllm.types import MicroBatch, Sample


@dataclass(frozen=True)
class PreparedGroup:
    """A group that is ready to be packed with others."""

    parts: list[MicroBatch]
    """Its sequences, in as few parts as fit into micro-batches. None is left if all its samples are bad."""
    dropped: list[Dropped]
    removed_text_warning: str
    unshared_warning: str


@dataclass(frozen=True)
class GroupPreparer:
    """Prepares groups for one model."""

    processor: Processor
    prepare: Prepare
    sharing: Sharing
    max_tokens: int | None
    """The limit for a micro-batch of several sequences. None if they cannot be packed."""
    check: Callable[[Sample], None] | None = None
    """Raises `BadSample` for a sample that is good in itself, but cannot be used."""

    def __call__(self, group: Sequence[Sample], read: MediaReader) -> PreparedGroup:
        """Return the group as training takes it."""
        results = self.conversations(group, read)
        good = [result for result in results if not isinstance(result, Dropped)]
        removals = (removal_warning(e.sample.location, e.removed) for sample in good for e in sample if e.removed)
        return PreparedGroup(
            parts=[concatenate(part) for part in pack(self.sharing.sequences(good), self.max_tokens)],
            dropped=[result for result in results if isinstance(result, Dropped)],
            removed_text_warning=next(removals, ""),
            unshared_warning=(reason := self.sharing.why_apart(good))
            and f"The questions on the video of {group[0].location} share its decoding and the tower, but not all of "
            f"them the LLM's pass: {reason}.",
        )

    def conversations(self, group: Sequence[Sample], read: MediaReader) -> list[Conversations | Dropped]:
        """Return each sample's examples. A bad sample costs only itself."""
        shared = SharedMedia(self.processor, self.prepare)

        def checked(sample: Sample, read: MediaReader) -> Conversations:
            examples = shared(sample, read)
            if self.check:
                self.check(sample)
            return examples

        return [or_dropped(checked, sample, read) for sample in group]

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
