"""Sequence packing: group examples, and lay each group end to end as one micro-batch."""

from collections.abc import Sequence

import numpy as np

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.types import IGNORE_INDEX, AttentionLayout, Example, FrameGroup, MicroBatch, VisualInput


def pack(examples: Sequence[Example], max_tokens: int | None, preferred: Sequence[int] = ()) -> list[list[Example]]:
    """Group examples into micro-batches of up to `max_tokens`, longest first in each. With None, each is alone.

    `preferred` has the micro-batch that load balancing chose for each example. Without it, the groups are as few as
    first-fit finds, and then of even length, which needs the least memory.
    """
    groups = _first_fit(examples, max_tokens, preferred or [0] * len(examples))
    if any(preferred) or len(groups) < 2:
        return groups
    lengths = [len(example.input_ids) for example in examples]
    even, *more = balance_across_ranks(lengths, lengths, len(groups), max_tokens)
    return groups if more else [[examples[index] for index in group] for group in even]


def _first_fit(examples: Sequence[Example], max_tokens: int | None, preferred: Sequence[int]) -> list[list[Example]]:
    """Put each example into its preferred group if it fits there, and otherwise into the first with room."""
    groups: list[list[Example]] = [[] for _ in range(len(examples) + max(preferred, default=0))]
    used = [0] * len(groups)
    longest_first = sorted(zip(examples, preferred, strict=True), key=lambda pair: -len(pair[0].input_ids))
    for example, preferred_index in longest_first:
        length, candidates = len(example.input_ids), (preferred_index, *range(len(groups)))
        index = next(i for i in candidates if not groups[i] or (max_tokens and used[i] + length <= max_tokens))
        groups[index].append(example)
        used[index] += length
    return [group for group in groups if group]


def collate(examples: Sequence[Example]) -> MicroBatch:
    """Return the micro-batch that holds these examples, in their order."""
    logit_positions, target_ids, visual_positions = [], [], []
    inputs: list[VisualInput] = []
    frame_groups: list[FrameGroup] = []
    start = 0
    for example in examples:
        # Labels are shifted within the example, so that no sample predicts the next one's first token.
        own = np.flatnonzero(example.labels[1:] != IGNORE_INDEX)
        logit_positions.append(start + own)
        target_ids.append(example.labels[own + 1])
        visual_positions.append(np.where(example.visual_positions < 0, -1, start + example.visual_positions))
        frame_groups += [group._replace(input=len(inputs) + group.input) for group in example.frame_groups]
        inputs += example.visual_inputs
        start += len(example.input_ids)
    return MicroBatch(
        samples=tuple(example.sample for example in examples),
        input_ids=np.concatenate([example.input_ids for example in examples]),
        position_ids=np.concatenate([example.position_ids for example in examples], axis=-1),
        attention=AttentionLayout(tuple(len(example.input_ids) for example in examples)),
        logit_positions=np.concatenate(logit_positions),
        target_ids=np.concatenate(target_ids),
        label_counts=tuple(map(len, target_ids)),
        visual_inputs=tuple(inputs),
        frame_groups=tuple(frame_groups),
        visual_positions=np.concatenate(visual_positions),
    )


def dummy_micro_batch() -> MicroBatch:
    """Return a micro-batch for a rank that has no samples left. It enters every module, and its loss is exactly 0."""
    return MicroBatch(
        samples=(),
        input_ids=np.zeros(2, np.int64),
        position_ids=np.arange(2),
        attention=AttentionLayout((2,)),
        logit_positions=np.zeros(1, np.int64),
        target_ids=np.full(1, IGNORE_INDEX),
        label_counts=(1,),
        visual_inputs=(),
        frame_groups=(),
        visual_positions=np.empty(0, np.int64),
    )
