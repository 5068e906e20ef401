"""How `branch_attention` divides a micro-batch among its kernels' programs."""

from typing import NamedTuple

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.types import AttentionLayout

TILE = 128
"""How many rows, or how many keys, a program takes. A row is one query head of one token."""


class Tiles(NamedTuple):
    """The work of the kernels' programs.

    A tile is its own start and end, the start and end of what it meets in the branches, the start and end of its
    sequence's prefix, and how far each of that sequence's queries lies before its own key.
    """

    of_rows: torch.Tensor  # [tiles, 7]; these meet keys
    of_keys: torch.Tensor  # [tiles, 7]; these meet rows
    branch_starts: torch.Tensor  # [queries]; the first key of each one's branch


def tiles_of(layout: AttentionLayout, group: int, device: torch.device) -> Tiles:
    """Return the tiles for sequences that all have branches. `group` query heads share a key head."""
    of_rows = []
    of_keys = []
    branch_starts = []
    start = 0
    queries = 0
    for length, branches in layout.sequences():
        end = start + length
        prefix_end = end - sum(branches)
        shift = prefix_end - queries
        bounds = prefix_end + np.cumsum([0, *branches])
        starts = np.repeat(bounds[:-1], branches)
        ends = np.repeat(bounds[1:], branches)
        rows = _cut(group * queries, group * (end - shift))
        met_keys = starts[rows[0] // group - queries], (rows[1] - 1) // group + shift + 1
        keys = _cut(start, end)
        last_reader = np.where(keys[0] < prefix_end, end, ends[np.maximum(keys[1] - 1 - prefix_end, 0)])
        met_rows = group * (np.maximum(keys[0], prefix_end) - shift), group * (last_reader - shift)
        of_rows.append(np.stack(np.broadcast_arrays(*rows, *met_keys, start, prefix_end, shift), 1))
        of_keys.append(np.stack(np.broadcast_arrays(*keys, *met_rows, start, prefix_end, shift), 1))
        branch_starts.append(starts)
        start = end
        queries = end - shift
    tables = (np.concatenate(parts).astype(np.int32) for parts in (of_rows, of_keys, branch_starts))
    return Tiles(*(to_device(table, device) for table in tables))


def _cut(start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
    starts = np.arange(start, end, TILE)
    return starts, np.minimum(starts + TILE, end)
