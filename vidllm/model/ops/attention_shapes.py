"""The lengths to which attention's inputs are padded, and the masks that keep the branches of a prefix apart."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.types import AttentionLayout

LONG = 1024
"""From this length on, a sequence or a prefix is worth a call of the fastest causal kernel to itself."""
_MASKED_TOKENS = 2048
"""How many tokens of branches one mask may have, or as many as the prefix. One for all would grow with their square."""
_MASKED = -30000.0  # Minus infinity could give NaN where a kernel's first block of keys is all masked.


def padded_length(length: int, sizes_per_doubling: int = 32) -> int:
    """Return a length rounded up to one of a few sizes.

    cuDNN spends about 0.2 s on each length that it has not seen, once. Padding costs twice its share of the tokens,
    in every step.
    """
    step = min(max((1 << length.bit_length()) // (2 * sizes_per_doubling), 256), 2048)
    return -(-length // step) * step


def equal_head_groups(key_heads: int, most: int) -> int:
    """Return the most groups of one size that the key heads make, up to a limit. One size needs one cuDNN plan."""
    return max(groups for groups in range(1, most + 1) if key_heads % groups == 0)


class MaskShape(NamedTuple):
    """One masked call: a prefix and some of its branches, whose tokens are counted as if there were no others."""

    prefix: int
    branches: tuple[int, ...]
    first: int
    """The first token that is a query."""
    rows: int
    columns: int


def mask_elements(layout: AttentionLayout) -> int:
    """Return the size of the masks that a layout's branches need. All layers use the same ones."""
    shapes = (shape for sequence in layout.sequences() for shape in mask_shapes(*sequence, padded=True))
    return sum(shape.rows * shape.columns for shape in shapes)


def mask_shapes(length: int, branches: Sequence[int], padded: bool) -> list[MaskShape]:
    """Return the masked calls for a sequence's branches, in their order. A short prefix goes under the first mask."""
    prefix = length - sum(branches)
    runs: list[list[int]] = []
    room = 0
    for branch in branches:
        if branch > room:
            runs.append([])
            room = max(prefix, _MASKED_TOKENS)
        runs[-1].append(branch)
        room -= branch
    shapes: list[MaskShape] = []
    for run in runs:
        first = prefix if shapes or prefix >= LONG else 0
        sizes = prefix + sum(run) - first, prefix + sum(run)
        rows, columns = (padded_length(size, sizes_per_doubling=4) if padded else size for size in sizes)
        shapes.append(MaskShape(prefix, tuple(run), first, rows, columns))
    return shapes


def branch_mask(shape: MaskShape, window: int | None, device: torch.device) -> torch.Tensor:
    """Return what to add to a masked call's scores. Rows of padding repeat the last token's."""
    prefix, branches, first, rows, columns = shape
    length = prefix + sum(branches)
    keys = torch.arange(columns, dtype=torch.int32, device=device)
    queries = np.minimum(first + np.arange(rows), length - 1)
    starts = np.repeat(np.cumsum([0, prefix, *branches[:-1]]), [prefix, *branches])[queries]
    # A branch's tokens follow the prefix directly, as far as a window is concerned.
    places = queries - np.maximum(starts - prefix, 0)
    reach = window or length
    bounds = places - reach, np.minimum(places + 1, prefix), np.maximum(starts - 1, queries - reach), queries + 1
    after, before, own_after, own_before = to_device(np.stack(bounds).astype(np.int32), device)[..., None]
    allowed = ((keys > after) & (keys < before)) | ((keys > own_after) & (keys < own_before))
    return torch.full((rows, columns), _MASKED, dtype=torch.float16, device=device).masked_fill_(allowed, 0)
