"""Lay examples end to end in rows."""

from collections.abc import Sequence

import numpy as np

from vidllm.data.batching.balancing import balance_across_ranks
from vidllm.types import IGNORE_INDEX, Example, MicroBatch, VisualTokenLayout


def pack(examples: Sequence[Example], max_tokens: int, planned: Sequence[int] = ()) -> list[list[Example]]:
    """Group examples into rows of up to `max_tokens`, longest first in each. A longer one gets its own row.

    With no `planned` rows, they are as few as first-fit finds, and then of even length, which needs the least memory.
    """
    rows = _fit(examples, max_tokens, planned or [0] * len(examples))
    if any(planned) or len(rows) < 2:
        return rows
    lengths = [len(example.ids) for example in examples]
    even, *more = balance_across_ranks(lengths, lengths, len(rows), max_tokens)
    return rows if more else [[examples[index] for index in row] for row in even]


def _fit(examples: Sequence[Example], max_tokens: int, preferred_indices: Sequence[int]) -> list[list[Example]]:
    """Put each in the row of its wish if it fits there, and otherwise in the first with room."""
    rows: list[list[Example]] = [[] for _ in range(len(examples) + max(preferred_indices, default=0))]
    used = [0] * len(rows)
    for example, preferred_index in sorted(
        zip(examples, preferred_indices, strict=True), key=lambda pair: -len(pair[0].ids)
    ):
        length = len(example.ids)
        index = next(i for i in (preferred_index, *range(len(rows))) if not rows[i] or used[i] + length <= max_tokens)
        rows[index].append(example)
        used[index] += length
    return [row for row in rows if row]


def collate(examples: Sequence[Example]) -> MicroBatch:
    logit_positions, targets, units, slots = [], [], [], []
    position = frame = 0
    for example in examples:
        # Shifted within the example, so that no sample predicts the next one's first token.
        own = np.flatnonzero(example.labels[1:] != IGNORE_INDEX)
        logit_positions.append(position + own)
        targets.append(example.labels[own + 1])
        units.append(frame + example.units)
        slots.append(np.where(example.slots < 0, -1, position + example.slots))
        position += len(example.ids)
        frame += sum(len(frames) for frames in example.frames)
    return MicroBatch(
        samples=tuple(example.sample for example in examples),
        lengths=tuple(len(example.ids) for example in examples),
        ids=np.concatenate([example.ids for example in examples]),
        logit_positions=np.concatenate(logit_positions),
        targets=np.concatenate(targets),
        frames=tuple(frames for example in examples for frames in example.frames),
        units=np.concatenate(units),
        slots=np.concatenate(slots),
        questions=tuple(question for example in examples for question in example.questions),
    )


def dummy_micro_batch(layout: VisualTokenLayout) -> MicroBatch:
    """A row for a rank with nothing to do: it enters every module and adds exactly zero to the loss."""
    return MicroBatch(
        samples=(),
        lengths=(2,),
        ids=np.zeros(2, np.int64),
        logit_positions=np.zeros(1, np.int64),
        targets=np.full(1, IGNORE_INDEX),
        frames=(),
        units=np.empty((0, layout.frames_per_group), np.int64),
        slots=np.empty((0, layout.tokens_per_group + layout.num_separator_tokens), np.int64),
        questions=(),
    )
