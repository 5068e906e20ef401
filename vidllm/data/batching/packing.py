"""Sequence packing: group examples, and lay each group end to end as one micro-batch."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import numpy as np

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.types import IGNORE_INDEX, AttentionLayout, Example, MicroBatch

T = TypeVar("T", Example, MicroBatch)


def pack(examples: Sequence[T], max_tokens: int | None, preferred: Sequence[int] = ()) -> list[list[T]]:
    """Group examples into micro-batches, as `pack_lengths` does."""
    groups = pack_lengths([len(example.input_ids) for example in examples], max_tokens, preferred)
    return [[examples[index] for index in group] for group in groups]


def pack_lengths(lengths: Sequence[int], max_tokens: int | None, preferred: Sequence[int] = ()) -> list[list[int]]:
    """Return the indices in each micro-batch of up to `max_tokens`, longest first. With None, each is alone.

    `preferred` has the micro-batch that load balancing chose for each. Without it, the groups are as few as
    first-fit finds, and then of even length, which needs the least memory.
    """
    groups = _first_fit(lengths, max_tokens, preferred or [0] * len(lengths))
    if any(preferred) or len(groups) < 2:
        return groups
    even, *more = balance_across_ranks(lengths, lengths, len(groups), max_tokens)
    return groups if more else even


def _first_fit(lengths: Sequence[int], max_tokens: int | None, preferred: Sequence[int]) -> list[list[int]]:
    """Put each sequence into its preferred group if it fits there, and otherwise into the first with room."""
    groups: list[list[int]] = [[] for _ in range(len(lengths) + max(preferred, default=0))]
    used = [0] * len(groups)
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        length = lengths[number]
        candidates = (preferred[number], *range(len(groups)))
        index = next(i for i in candidates if not groups[i] or (max_tokens and used[i] + length <= max_tokens))
        groups[index].append(number)
        used[index] += length
    return [group for group in groups if group]


def collate(examples: Sequence[Example]) -> MicroBatch:
    """Return the micro-batch that holds these examples, in their order, each as a sequence of its own."""
    return concatenate([as_sequence([example]) for example in examples])


def as_sequence(examples: Sequence[Example], prefix: int = 0) -> MicroBatch:
    """Return one example, or several as the branches of their first `prefix` tokens.

    The prefix must hold all their visual tokens, and no position that predicts a label.
    """
    first = examples[0]
    lengths = [len(example.input_ids) - prefix for example in examples]
    # Labels are shifted within each example, so that none predicts the next one's first token.
    predicting = [np.flatnonzero(example.labels[1:] != IGNORE_INDEX) for example in examples]
    shifts = accumulate(lengths, initial=0)
    return MicroBatch(
        samples=tuple(example.sample for example in examples),
        input_ids=np.concatenate([first.input_ids, *(example.input_ids[prefix:] for example in examples[1:])]),
        position_ids=np.concatenate([first.position_ids, *(e.position_ids[..., prefix:] for e in examples[1:])], -1),
        attention=AttentionLayout(
            (prefix + sum(lengths),), (tuple(lengths),) if len(examples) > 1 else (), first.two_way
        ),
        logit_positions=np.concatenate(
            [positions + shift for positions, shift in zip(predicting, shifts, strict=False)]
        ),
        target_ids=np.concatenate([e.labels[positions + 1] for e, positions in zip(examples, predicting, strict=True)]),
        label_counts=tuple(map(len, predicting)),
        visual_inputs=first.visual_inputs,
        frame_groups=first.frame_groups,
        visual_positions=first.visual_positions,
        group_sizes=first.group_sizes,
    )


def concatenate(batches: Sequence[MicroBatch]) -> MicroBatch:
    """Return these micro-batches end to end. A visual input that several have stands in it once."""
    inputs = {visual: index for index, visual in enumerate(dict.fromkeys(v for b in batches for v in b.visual_inputs))}
    placed = list(zip(batches, accumulate((len(batch.input_ids) for batch in batches), initial=0), strict=False))
    return MicroBatch(
        samples=tuple(sample for batch in batches for sample in batch.samples),
        input_ids=np.concatenate([batch.input_ids for batch in batches]),
        position_ids=np.concatenate([batch.position_ids for batch in batches], axis=-1),
        attention=AttentionLayout.joined(batch.attention for batch in batches),
        logit_positions=np.concatenate([start + batch.logit_positions for batch, start in placed]),
        target_ids=np.concatenate([batch.target_ids for batch in batches]),
        label_counts=tuple(count for batch in batches for count in batch.label_counts),
        visual_inputs=tuple(inputs),
        frame_groups=tuple(g._replace(input=inputs[b.visual_inputs[g.input]]) for b in batches for g in b.frame_groups),
        visual_positions=np.concatenate(
            [np.where(batch.visual_positions < 0, -1, start + batch.visual_positions) for batch, start in placed]
        ),
        group_sizes=np.concatenate([batch.group_sizes for batch in batches]),
    )


def text_micro_batch(input_ids: np.ndarray, position_ids: np.ndarray, lengths: Sequence[int]) -> MicroBatch:
    """Return sequences of tokens that belong to no sample, with logits at the end of each."""
    empty = np.empty(0, np.int64)
    batch = MicroBatch(
        samples=(),
        input_ids=input_ids,
        position_ids=position_ids,
        attention=AttentionLayout(tuple(lengths)),
        logit_positions=empty,
        target_ids=empty,
        label_counts=(),
        visual_inputs=(),
        frame_groups=(),
        visual_positions=empty,
        group_sizes=empty,
    )
    return predicting_at_ends(batch)


def predicting_at_ends(batch: MicroBatch) -> MicroBatch:
    """Return the micro-batch with logits at the last token of each sequence that has one, and with no target."""
    ends = np.unique(np.cumsum([0, *batch.attention.lengths]))[1:] - 1
    targets = np.full(len(ends), IGNORE_INDEX)
    return replace(batch, logit_positions=ends, target_ids=targets, label_counts=(1,) * len(ends))


def dummy_micro_batch() -> MicroBatch:
    """Return a micro-batch for a rank that has no samples left. It enters every module, and its loss is exactly 0."""
    return text_micro_batch(np.zeros(2, np.int64), np.arange(2), [2])
