"""Ulysses-style sequence parallelism.

Around attention, the ranks exchange their own tokens of all heads for all tokens of their own heads. The heads need not
divide evenly, and a key head goes to every rank that has one of its query heads.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from vidllm.compat.torch import to_device
from vidllm.types import SequenceGroup, TokenSplit


def head_shares(heads: int, key_heads: int, ranks: int) -> list[tuple[range, range]]:
    """Return each rank's query heads, and the key heads that go with those. With few heads, a rank may have none."""
    group = heads // key_heads
    ends = [heads * rank // ranks for rank in range(ranks + 1)]
    return [(range(a, b), range(a // group, (b - 1) // group + 1) if a < b else range(0)) for a, b in pairwise(ends)]


class HeadExchange:
    """The exchanges of one micro-batch. Every method is collective in the group, and so is its backward pass."""

    def __init__(self, ranks: SequenceGroup, split: TokenSplit, device: torch.device) -> None:
        self._ranks = ranks
        self._counts = split.counts
        places = np.empty_like(split.order)
        places[split.order] = np.arange(len(places))
        self._order = to_device(split.order, device)
        self._places = to_device(places, device)
        self._own_labels = to_device(split.own_labels, device)

    def to_heads(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        """Map [own tokens and padding, all heads, width] to [all tokens, own heads, width]."""
        shares = head_shares(query.shape[1], key.shape[1], self._ranks.size)
        count = self._counts[self._ranks.rank]
        tensors = [tensor[:count] for tensor in (query, key, value)]
        heads = [(held, of_keys, of_keys) for held, of_keys in shares]
        by_head = [tensor.unbind(1) for tensor in tensors]  # Its backward pass is one copy, and a slice's one each.
        sent = [[parts[head] for parts, held in zip(by_head, share, strict=True) for head in held] for share in heads]
        held = heads[self._ranks.rank]
        widths = [len(share) * tensor.shape[2] for share, tensor in zip(held, tensors, strict=True)]
        flat = torch.cat([torch.cat(parts, 1).flatten() for parts in sent if parts])
        sizes = [count * sum(part.shape[1] for part in parts) for parts in sent]
        received = _AllToAll.apply(flat, sizes, [n * sum(widths) for n in self._counts], self._ranks.process_group)
        ordered = _Permutation.apply(received.view(len(self._order), sum(widths)), self._places, self._order)
        query, key, value = (
            part.unflatten(1, (len(share), tensor.shape[2]))
            for part, share, tensor in zip(ordered.split(widths, 1), held, tensors, strict=True)
        )
        group = tensors[0].shape[1] // tensors[1].shape[1]
        used = [head // group - held[1].start for head in held[0]]
        if len({used.count(head) for head in used}) > 1:  # The kernels take only groups of one size.
            key, value = (torch.stack([tensor[:, head] for head in used], 1) for tensor in (key, value))
        return [query, key, value]

    def to_tokens(self, output: torch.Tensor, heads: int) -> torch.Tensor:
        """Map [all tokens, own heads, width] to [own tokens and padding, all heads, width]. The padding gets zeros."""
        count = self._counts[self._ranks.rank]
        width = output.shape[2]
        of_ranks = [len(held) for held, _ in head_shares(heads, heads, self._ranks.size)]
        flat = _Permutation.apply(output.flatten(1), self._order, self._places).flatten()
        sent = [n * output.shape[1] * width for n in self._counts]
        sizes = [count * held * width for held in of_ranks]
        received = _AllToAll.apply(flat, sent, sizes, self._ranks.process_group).split(sizes)
        joined = torch.cat([part.view(count, held, width) for part, held in zip(received, of_ranks, strict=True)], 1)
        return F.pad(joined, (0, 0, 0, 0, 0, 1))

    def all_labels(self, values: torch.Tensor, count: int) -> torch.Tensor:
        """Map a value for each own label token and the padding to one for each of the whole's `count` label tokens."""
        return self._gathered(values, self._own_labels, count)

    def all_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Map a value for each own token and the padding to one for each token."""
        held = self._order.split(list(self._counts))[self._ranks.rank]
        return self._gathered(values, held, len(self._order))

    def _gathered(self, values: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
        whole = values.new_zeros(count, *values.shape[1:]).index_copy(0, places, values[:-1])
        return _SumOverRanks.apply(whole, self._ranks.process_group)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: torch.Tensor, sent: list[int], received: list[int], group: Any) -> torch.Tensor:
        ctx.backwards = received, sent, group
        output = flat.new_empty(sum(received))
        dist.all_to_all_single(output, flat.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return _AllToAll.apply(gradients[0], *ctx.backwards), None, None, None


class _Permutation(torch.autograd.Function):
    """Reorders rows. The backward pass of plain indexing would add them up in zeros, which is slower."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor) -> torch.Tensor:
        ctx.inverse = inverse
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradients[0].index_select(0, ctx.inverse), None, None


class _SumOverRanks(torch.autograd.Function):
    """Every rank goes on to compute the same loss from the sum, so each has the gradient of its own part already."""

    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: Any) -> torch.Tensor:
        total = values.clone()
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None
