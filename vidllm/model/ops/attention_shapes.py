"""The lengths to which attention's inputs are padded, and the masks that keep the branches of a prefix apart."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.types import AttentionLayout

LONG = 1024
"""From this length on, a sequence or a prefix is worth a call of the fastest causal kernel to itself."""
_MASKED = -30000.0  # Minus infinity could give NaN where a kernel's first block of keys is all masked.


def padded_length(length: int, sizes_per_doubling: int = 16) -> int:
    """Return a length rounded up to one of a few sizes.

    cuDNN spends about 0.2 s on each length that it has not seen. For the longest samples, more padding would cost
    more than that.
    """
    step = min(max((1 << length.bit_length()) // (2 * sizes_per_doubling), 256), 2048)
    return -(-length // step) * step


def equal_head_groups(key_heads: int, most: int) -> int:
    """Return the most groups of one size that the key heads make, up to a limit. One size needs one cuDNN plan."""
    return max(groups for groups in range(1, most + 1) if key_heads % groups == 0)


def mask_elements(layout: AttentionLayout) -> int:
    """Return the size of the masks that a layout's branches need. All layers use the same ones."""
    return sum(
        math.prod(mask_shape(length, branches, padded=True)[1:]) for length, branches in layout.sequences() if branches
    )


def mask_shape(length: int, branches: Sequence[int], padded: bool) -> tuple[int, int, int]:
    """Return how many tokens need no mask, and the mask's rows and columns. A short prefix goes under the mask too."""
    prefix = length - sum(branches)
    causal = prefix if prefix >= LONG else 0
    rows, columns = (
        padded_length(size, sizes_per_doubling=4) if padded else size for size in (length - causal, length)
    )
    return causal, rows, columns


def branch_mask(
    length: int, branches: Sequence[int], first: int, shape: Sequence[int], window: int | None, device: torch.device
) -> torch.Tensor:
    """Return the mask for the tokens from `first` on. Rows of padding repeat the last token's."""
    prefix = length - sum(branches)
    keys = torch.arange(shape[1], dtype=torch.int32, device=device)
    queries = np.minimum(first + np.arange(shape[0]), length - 1)
    starts = np.repeat(np.cumsum([0, prefix, *branches[:-1]]), [prefix, *branches])[queries]
    # A branch's tokens follow the prefix directly, as far as a window is concerned.
    places = queries - np.maximum(starts - prefix, 0)
    reach = window or length
    bounds = places - reach, np.minimum(places + 1, prefix), np.maximum(starts - 1, queries - reach), queries + 1
    after, before, own_after, own_before = to_device(np.stack(bounds).astype(np.int32), device)[..., None]
    allowed = ((keys > after) & (keys < before)) | ((keys > own_after) & (keys < own_before))
    return torch.full(shape, _MASKED, dtype=torch.float16, device=device).masked_fill_(allowed, 0)
