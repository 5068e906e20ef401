"""Split a micro-batch among the ranks of a sequence group.

Attention puts the tokens back in their order, so a rank's need not be adjacent. Each visual token goes to the rank that
has decoded its frame. The label tokens are shared evenly, and the other text evens out the rest.
"""

from dataclasses import replace

import numpy as np

from vidllm.types import IGNORE_INDEX, FrameGroup, MicroBatch, TokenSplit, VisualInput


def part_of(batch: MicroBatch, rank: int, ranks: int, frames_per_feature: int) -> MicroBatch:
    """Return one rank's part. Its last token is padding with no label, so that it enters every module in any case."""
    group_owners = _group_owners(batch, ranks, frames_per_feature)
    entry_owners = np.repeat(group_owners, batch.group_sizes)
    owners = _token_owners(batch, entry_owners, ranks)
    kept = np.flatnonzero(owners == rank)
    own_labels = np.flatnonzero(owners[batch.logit_positions] == rank)

    inputs: dict[VisualInput, int] = {}
    groups: list[FrameGroup] = []
    for group in (group for group, owner in zip(batch.frame_groups, group_owners, strict=True) if owner == rank):
        visual = batch.visual_inputs[group.input]
        first = visual.shares[rank][0] // frames_per_feature if visual.part else 0
        index = inputs.setdefault(visual.part or visual, len(inputs))
        groups.append(group._replace(input=index, frames=tuple(frame - first for frame in group.frames)))
    positions = batch.visual_positions[entry_owners == rank]
    # A RoPE whose frequencies depend on the longest position must find that on every rank.
    longest = batch.position_ids.max(-1, keepdims=True)
    counts = tuple(np.bincount(owners, minlength=ranks).tolist())
    return replace(
        batch,
        input_ids=np.append(batch.input_ids[kept], 0),
        position_ids=np.concatenate([batch.position_ids[..., kept], longest], -1),
        logit_positions=np.append(np.searchsorted(kept, batch.logit_positions[own_labels]), len(kept)),
        target_ids=np.append(batch.target_ids[own_labels], IGNORE_INDEX),
        visual_inputs=tuple(inputs),
        frame_groups=tuple(groups),
        visual_positions=np.where(positions < 0, -1, np.searchsorted(kept, positions)),
        group_sizes=batch.group_sizes[group_owners == rank],
        split=TokenSplit(counts, owners.argsort(kind="stable"), own_labels),
    )


def _group_owners(batch: MicroBatch, ranks: int, frames_per_feature: int) -> np.ndarray:
    """Return each frame group's rank. All have an image or a sound whole, so it goes where tokens are fewest."""
    inputs = np.array([group.input for group in batch.frame_groups], np.int64)
    frames = np.array([group.frames[0] for group in batch.frame_groups], np.int64) * frames_per_feature
    owners = np.full(len(inputs), -1)
    for index, visual in enumerate(batch.visual_inputs):
        for rank, (first, last) in enumerate(visual.shares):
            owners[(inputs == index) & (first <= frames) & (frames < last)] = rank
    for index in np.unique(inputs[owners < 0]):
        groups = np.flatnonzero(inputs == index)
        for together in groups[:, None] if batch.visual_inputs[index].plan.sound else [groups]:
            owners[together] = np.bincount(owners + 1, batch.group_sizes, ranks + 1)[1:].argmin()
    return owners


def _token_owners(batch: MicroBatch, entry_owners: np.ndarray, ranks: int) -> np.ndarray:
    owners = np.full(len(batch.input_ids), -1)
    is_used = batch.visual_positions >= 0
    owners[batch.logit_positions] = np.arange(len(batch.logit_positions)) * ranks // max(len(batch.logit_positions), 1)
    owners[batch.visual_positions[is_used]] = entry_owners[is_used]
    room = np.maximum(-(-len(owners) // ranks) - np.bincount(owners + 1, minlength=ranks + 1)[1:], 0)
    rest = np.flatnonzero(owners < 0)
    owners[rest] = np.repeat(np.arange(ranks), room)[: len(rest)]
    return owners
