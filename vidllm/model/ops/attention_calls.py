"""Divide a micro-batch's attention into calls of its kernels, and move the tokens to those calls and back."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from vidllm.compat.torch import to_device
from vidllm.model.ops.attention_shapes import branch_mask, mask_shapes, padded_length
from vidllm.model.ops.branch_tiles import Tiles, tiles_of
from vidllm.types import AttentionLayout

_MOST_LAST_QUERIES = 2048
_MOST_HELD = 1.15
"""How much memory a tensor and the copied ones of its pieces may take, as a multiple of all the pieces."""


class Kernels(NamedTuple):
    """How a layer attends, and what that may run on."""

    scaling: float | None
    dropout: float
    window: int | None
    softcap: float | None
    flash: bool
    long: int
    """From this length on, a sequence gets a call of its own."""
    joined_group: int | None = None
    """If all branches go into one call of `branch_attention`: how many query heads share a key head."""

    def take_varlen(self, length: int) -> bool:
        """Say whether a sequence suits FlashAttention's variable-length kernel."""
        return self.flash and not self.dropout and (self.window is not None or length < self.long)


class Rows(NamedTuple):
    """Some runs of a micro-batch's tokens, end to end, and then padding up to `size`."""

    runs: tuple[range, ...]
    size: int

    @classmethod
    def of(cls, *runs: range, size: int = 0) -> "Rows":
        """Return the rows of these runs, padded to a size if one is given."""
        return cls(tuple(filter(None, runs)), size or sum(map(len, runs)))

    def as_view(self, tokens: int) -> slice | None:
        """Return the slice that has these rows and takes the tokens after them as padding, if there is one."""
        start = self.runs[0].start
        is_unbroken = sum(map(len, self.runs)) == self.runs[-1].stop - start
        return slice(start, start + self.size) if is_unbroken and start + self.size <= tokens else None


class Call(NamedTuple):
    """One call of a kernel. Without a mask it is causal, and the queries are the last of their sequence."""

    queries: Rows
    keys: Rows
    mask: torch.Tensor | None = None
    ends: tuple[torch.Tensor, torch.Tensor] | None = None
    """For the variable-length kernel: 0, and then where each sequence's queries end; and the same for its keys."""
    longest: int = 0
    """The longest of those sequences."""
    tiles: Tiles | None = None
    """For `branch_attention`."""


@lru_cache(maxsize=2)  # Layers with and without a window may alternate.
def plan_calls(layout: AttentionLayout, kernels: Kernels, device: torch.device, dtype: torch.dtype) -> list[Call]:
    """Return the calls for a micro-batch. The cache makes their tensors once for all layers."""
    calls = []
    start = 0
    for is_joined, run in groupby(layout.sequences(), lambda own: not own[1] and kernels.take_varlen(own[0])):
        sequences = list(run)
        if is_joined:
            calls.append(_causal_call(start, [length for length, _ in sequences], kernels, device))
        for length, branches in sequences:
            if branches and kernels.joined_group:
                calls.append(_causal_call(start, [length - sum(branches)], kernels, device))
            elif branches:
                calls += _branch_calls(start, length, branches, kernels, device, dtype)
            elif not is_joined:
                calls.append(_causal_call(start, [length], kernels, device))
            start += length
    if kernels.joined_group and any(layout.branches):
        calls.append(_call_of_all_branches(layout, kernels.joined_group, device))
    return calls


def without_unread_queries(call: Call, read: np.ndarray, kernels: Kernels, device: torch.device) -> Call:
    """Return one sequence's call with only its last queries, if those are few and no others are among the `read`."""
    if call.mask is not None or call.tiles or (call.ends and len(call.ends[0]) > 2) or kernels.dropout:
        return call
    [tokens] = call.keys.runs
    last = range(int(read[read >= tokens.start].min(initial=tokens[-1])), tokens.stop)
    if len(last) > min(len(tokens) // 4, _MOST_LAST_QUERIES):
        return call
    ends = (_ends([len(last)], device), _ends([len(tokens)], device)) if kernels.flash else None
    return Call(Rows.of(last), Rows.of(tokens), None, ends, len(tokens))


def cut(tensor: torch.Tensor, pieces: Sequence[Rows]) -> Sequence[torch.Tensor]:
    """Return these pieces of a tensor. Any two runs must be the same or apart.

    Their padding may be later tokens, which saves a copy. So no real row may depend on it, and it gets no gradient.
    """
    return _Cut.apply(pieces, tensor)


def joined(tensors: Sequence[torch.Tensor], pieces: Sequence[Rows], tokens: int) -> torch.Tensor:
    """Return the tensor of which these are the pieces, with zeros in any other rows."""
    return _Join.apply(pieces, tokens, *tensors)


def _causal_call(start: int, lengths: Sequence[int], kernels: Kernels, device: torch.device) -> Call:
    tokens = range(start, start + sum(lengths))
    if kernels.take_varlen(max(lengths)):
        ends = _ends(lengths, device)
        return Call(Rows.of(tokens), Rows.of(tokens), None, (ends, ends), max(lengths))
    # No real token looks ahead to the padding.
    rows = Rows.of(tokens, size=padded_length(len(tokens)) if kernels.flash and not kernels.window else 0)
    return Call(rows, rows)


def _branch_calls(
    start: int, length: int, branches: Sequence[int], kernels: Kernels, device: torch.device, dtype: torch.dtype
) -> Iterator[Call]:
    shapes = mask_shapes(length, branches, kernels.flash)
    prefix = range(start, start + shapes[0].prefix)
    if shapes[0].first:
        yield _causal_call(start, [len(prefix)], kernels, device)
    end = prefix.stop
    for shape in shapes:
        own = range(end, end + sum(shape.branches))
        end = own.stop
        queries = Rows.of(prefix[shape.first :], own, size=shape.rows)
        mask = branch_mask(shape, kernels.window, device).to(dtype)
        yield Call(queries, Rows.of(prefix, own, size=shape.columns), mask)


def _call_of_all_branches(layout: AttentionLayout, group: int, device: torch.device) -> Call:
    queries = []
    keys = []
    branched = []
    for (length, branches), end in zip(layout.sequences(), accumulate(layout.lengths), strict=True):
        if branches:
            queries.append(range(end - sum(branches), end))
            keys += [range(end - length, end - sum(branches)), queries[-1]]
            branched.append(AttentionLayout((length,), (branches,)))
    return Call(Rows.of(*queries), Rows.of(*keys), tiles=tiles_of(AttentionLayout.joined(branched), group, device))


def _ends(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    return to_device(np.cumsum([0, *lengths], dtype=np.int32), device)


def _places(rows: Rows) -> Iterator[tuple[slice, slice]]:
    """Yield where each run is in the whole, and where in its piece."""
    for run, end in zip(rows.runs, accumulate(map(len, rows.runs)), strict=True):
        yield slice(run.start, run.stop), slice(end - len(run), end)


def _cut_out(whole: torch.Tensor, rows: Rows) -> torch.Tensor:
    """Return a piece, padded with zeros."""
    real = sum(map(len, rows.runs))
    if real == rows.size and (view := rows.as_view(len(whole))):
        return whole[view]
    piece = whole.new_empty(rows.size, *whole.shape[1:])
    for in_whole, in_piece in _places(rows):
        piece[in_piece] = whole[in_whole]
    piece[real:] = 0
    return piece


def _put_together(tensors: Sequence[torch.Tensor], pieces: Sequence[Rows], tokens: int) -> torch.Tensor:
    """Return the whole, in which a run that several pieces have is their sum."""
    is_complete = sum(map(len, {run for rows in pieces for run in rows.runs})) == tokens
    if is_complete and len(tensors) == 1:
        return tensors[0][:tokens]
    whole = (tensors[0].new_empty if is_complete else tensors[0].new_zeros)(tokens, *tensors[0].shape[1:])
    written = set()
    for tensor, rows in zip(tensors, pieces, strict=True):
        for in_whole, in_piece in _places(rows):
            write = torch.Tensor.add_ if in_whole.start in written else torch.Tensor.copy_
            write(whole[in_whole], tensor[in_piece])
            written.add(in_whole.start)
    return whole


class _Cut(torch.autograd.Function):
    """Autograd's own padding and slicing would each fill a tensor with zeros, and copy once more."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        ctx.pieces, whole = arguments
        ctx.tokens = len(whole)
        views = [rows.as_view(len(whole)) for rows in ctx.pieces]
        sizes = [rows.size for rows in ctx.pieces]
        held = len(whole) + sum(size for size, view in zip(sizes, views, strict=True) if not view)
        if not whole.is_contiguous() or held > _MOST_HELD * sum(sizes):  # cuDNN plans again for other strides.
            views = [None] * len(views)
        return tuple(
            whole[view] if view else _cut_out(whole, rows) for rows, view in zip(ctx.pieces, views, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, _put_together(gradients, ctx.pieces, ctx.tokens)


class _Join(torch.autograd.Function):
    """Also pins the layout of attention's output gradient.

    cuDNN's backward pass keeps the strides that it first saw for a shape, and gives wrong gradients for any others.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        ctx.pieces, tokens, *tensors = arguments
        return _put_together(tensors, ctx.pieces, tokens)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *(_cut_out(gradients[0], rows).contiguous() for rows in ctx.pieces)
