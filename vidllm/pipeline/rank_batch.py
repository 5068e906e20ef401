"""One rank's part of a step: its micro-batches, and what the other ranks need to know of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from vidllm.data.processing.conversations import Conversations
from vidllm.pipeline.flops import frames_of_usual_size
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.pipeline.preparer import PreparedGroup
from vidllm.pipeline.workers import Dropped
from vidllm.types import AttentionLayout, MicroBatch, Sample, count_frames


@dataclass(frozen=True)
class RankBatchStats:
    """What the other ranks need to know of one rank's part of a step. What is shared counts once."""

    micro_batches: int
    drawn: int
    """The samples of `train.batch_size`, each of which is a group of records."""
    counts: dict[str, int]
    """By their keys in metrics.jsonl, which has their sums over the ranks."""
    attention: AttentionLayout
    tower_work: float
    """In frames of the tower's usual size."""
    dropped: list[list[Dropped]]
    """The bad records of each sample that has some."""
    removed_text_warning: str
    unshared_warning: str
    data_wait: float = 0
    """Seconds that the trainer waited for the batch."""


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step, ready for the model."""

    samples: Sequence[Sample]
    """As the data has them, the bad ones too."""
    conversations: Sequence[Conversations]
    """The examples of each good one."""
    micro_batches: Sequence[MicroBatch]
    stats: RankBatchStats

    @classmethod
    def of(
        cls, loaded: LoadedModel, samples: Sequence[Sample], groups: Sequence[PreparedGroup], packed: list[MicroBatch]
    ) -> "RankBatch":
        """Return the batch whose samples gave these groups, which are `packed` into whole micro-batches."""
        parts = list(map(loaded.preparer.own_part, packed))
        inputs = dict.fromkeys(visual for part in parts for visual in part.visual_inputs)
        counted = groups if loaded.dims.is_first_of_replica else []
        counts = {
            "samples": sum(1 for group in counted if group.parts),
            "records": sum(len(group.good) for group in counted),
            "skipped": sum(len(group.dropped) for group in counted),
            "shrunk": sum(group.shrunk for group in counted),
            "frames": count_frames(inputs),
            "cached_frames": count_frames(visual for visual in inputs if visual.is_cached),
        }
        stats = RankBatchStats(
            micro_batches=0,
            drawn=len(counted),
            counts=counts,
            attention=AttentionLayout(()),
            tower_work=frames_of_usual_size(loaded.encoder.tower, (v for v in inputs if v.features is None)),
            dropped=[group.dropped for group in counted if group.dropped],
            removed_text_warning=next(filter(None, (group.removed_text_warning for group in counted)), ""),
            unshared_warning=next(filter(None, (group.unshared_warning for group in counted)), ""),
        )
        conversations = [examples for group in groups for examples in group.good]
        return cls(samples, conversations, parts, _with_tokens(stats, loaded, packed))

    def with_micro_batches(self, loaded: LoadedModel, packed: list[MicroBatch]) -> "RankBatch":
        """Return the batch with other micro-batches on the same media, such as those of sampled answers."""
        parts = list(map(loaded.preparer.own_part, packed))
        return replace(self, micro_batches=parts, stats=_with_tokens(self.stats, loaded, packed))


def _with_tokens(stats: RankBatchStats, loaded: LoadedModel, packed: Sequence[MicroBatch]) -> RankBatchStats:
    counted = packed if loaded.dims.is_first_of_replica else []
    counts = {
        "tokens": sum(len(batch.input_ids) for batch in counted),
        "visual_tokens": sum(int((batch.visual_positions >= 0).sum()) for batch in counted),
        "labelled_tokens": sum(sum(batch.label_counts) for batch in counted),
    }
    if loaded.processor.sound:
        counts["sound_tokens"] = sum(int(batch.is_sound.sum()) for batch in counted)
        counts["visual_tokens"] -= counts["sound_tokens"]
    attention = AttentionLayout.joined(batch.attention for batch in counted)
    return replace(stats, micro_batches=len(packed), counts=stats.counts | counts, attention=attention)
