"""Causal attention that stays inside each conversation of a micro-batch. Only branches of a prefix may need a mask."""

from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import AttentionInterface

from vidllm.errors import VidllmError
from vidllm.model.ops.attention_calls import Call, Kernels, cut, joined, plan_calls, without_unread_queries
from vidllm.model.ops.attention_shapes import LONG, equal_head_groups
from vidllm.model.ops.branch_attention import branch_attention, has_branch_kernel
from vidllm.model.ops.kv_cache import AnswerCache, KVCache
from vidllm.model.ops.range_attention import range_attention
from vidllm.model.ops.sequence_parallel import HeadExchange
from vidllm.model.ops.two_way_attention import with_two_way_rows
from vidllm.model.ops.wide_attention import wide_attention
from vidllm.types import AttentionLayout

PACKED = "vidllm_packed"
_LONG_PROMPT = 8192  # A shorter prefill would not repay the time that cuDNN takes over each new length.
_WIDEST_FOR_FLASH = 256
_UNSUPPORTED = ("s_aux", "position_bias")
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ANY_SHAPE = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each.


class KeptAttention:
    """Keeps the results of one checkpointed layer's attention kernels, so that its recomputation need not run them."""

    def __init__(self) -> None:
        self.is_recomputing = False
        self._replays: deque[AbstractContextManager[Any]] = deque()

    def __call__(self) -> AbstractContextManager[Any]:
        """Return the context for the layer's next attention call."""
        if self.is_recomputing:
            return self._replays.popleft()
        recording, replay = create_selective_checkpoint_contexts(_keep_attention_kernels)
        self._replays.append(replay)
        return recording


def _keep_attention_kernels(_: object, operator: object, /, *__: object, **___: object) -> CheckpointPolicy:
    is_kernel = any(name in str(operator) for name in ("_scaled_dot_product_", "_varlen_attn", "branch_attention"))
    return CheckpointPolicy.MUST_SAVE if is_kernel else CheckpointPolicy.PREFER_RECOMPUTE


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head width]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    attention_layout: AttentionLayout,
    kept_attention: KeptAttention | None = None,
    head_groups: int = 1,
    head_exchange: HeadExchange | None = None,
    kv_cache: KVCache | AnswerCache | None = None,
    sequence_ends: torch.Tensor | None = None,
    read_positions: np.ndarray | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Return the attention output [1, tokens, heads, head width], as one of transformers' attention functions.

    The LLM passes `attention_layout` on to each layer. What the layout cannot express is refused, never ignored.
    The heads run in `head_groups` calls, which divides the working memory of the kernels' backward pass.
    A CUDA graph gives the layout as `sequence_ends` too, which may hold others when it is replayed.
    With `read_positions`, the output at any other position may be zero.
    """
    is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
    if attention_mask is not None or not is_causal or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise VidllmError(
            f"{type(module).__name__} is not plain causal attention, so its samples cannot be packed. "
            "Set train.kernels=plain."
        )
    # Indexing with [0] would be the same view, but its backward pass copies the gradient into another layout.
    parts = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
    parts = head_exchange.to_heads(*parts) if head_exchange else parts
    if not parts[0].shape[1]:  # This rank has no head, but must take part in the exchanges' backward pass.
        output = parts[2] + parts[0].sum() + parts[1].sum()
    elif kv_cache and kv_cache.parent:
        pools = kv_cache.add_keys(*parts[1:])
        output = range_attention(parts[0], pools, kv_cache.ranges, scaling, softcap, sliding_window)
    else:
        if kv_cache:
            kv_cache.add_keys(*parts[1:])
        longest = attention_layout.longest_conversation if sequence_ends is None else len(parts[0])
        window = sliding_window if sliding_window and sliding_window < longest else None
        flash = has_flash(query, value) and not softcap
        joins = flash and not (window or dropout) and any(attention_layout.branches) and has_branch_kernel(query)
        group = parts[0].shape[1] // parts[1].shape[1] if joins else None
        kernels = Kernels(scaling, dropout, window, softcap, flash, _LONG_PROMPT if kv_cache else LONG, group)
        if sequence_ends is not None:
            return _varlen(parts, (sequence_ends, sequence_ends), longest, kernels)[None], None
        outputs = [
            _attend_all(heads, attention_layout, kernels, kept_attention, read_positions)
            for heads in _by_heads(parts, head_groups)
        ]
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        if sliding_window and attention_layout.two_way:
            with sdpa_kernel(_ANY_SHAPE):
                output = with_two_way_rows(output, parts, attention_layout, sliding_window, scaling, dropout)
    return (head_exchange.to_tokens(output, query.shape[1]) if head_exchange else output)[None], None


def _by_heads(parts: Sequence[torch.Tensor], groups: int) -> Iterable[Sequence[torch.Tensor]]:
    """Cut query, key and value into equal groups of whole key heads: as many as can be, up to `groups`."""
    groups = equal_head_groups(parts[1].shape[1], groups)
    return [parts] if groups == 1 else zip(*(part.chunk(groups, dim=1) for part in parts), strict=True)


def _attend_all(
    parts: Sequence[torch.Tensor],
    layout: AttentionLayout,
    kernels: Kernels,
    kept: KeptAttention | None,
    read: np.ndarray | None,
) -> torch.Tensor:
    """Take query, key and value, and return the output, all as [tokens, heads, head width]."""
    query, key, value = parts
    calls = plan_calls(layout, kernels, query.device, query.dtype)
    if read is not None:
        calls = [without_unread_queries(call, read, kernels, query.device) for call in calls]
    queries = [call.queries for call in calls]
    keys = [call.keys for call in calls]
    inputs = zip(cut(query, queries), cut(key, keys), cut(value, keys), strict=True)
    # With dropout, a recomputation that skipped attention would go on with other random numbers.
    with sdpa_kernel(_BACKENDS, set_priority=True), kept() if kept and not kernels.dropout else nullcontext():
        outputs = [_attend(call, of_call, kernels) for call, of_call in zip(calls, inputs, strict=True)]
    return joined(outputs, queries, len(query))


def _attend(call: Call, parts: Sequence[torch.Tensor], kernels: Kernels) -> torch.Tensor:
    query, key, value = parts
    if call.tiles:
        return branch_attention(query, key, value, call.tiles, kernels.scaling)
    if call.ends:
        return _varlen(parts, call.ends, call.longest, kernels)
    if call.mask is not None:
        return _sdpa(parts, call.mask, kernels)
    skipped = len(key) - len(query)
    if skipped or kernels.window:
        mask = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril(skipped)
        return _sdpa(parts, mask.triu(skipped + 1 - (kernels.window or len(key))), kernels)
    if query.is_cuda and query.shape[2] > _WIDEST_FOR_FLASH and not (kernels.dropout or kernels.softcap):
        return wide_attention(query, key, value, kernels.scaling or query.shape[2] ** -0.5)
    return _sdpa(parts, None, kernels)


def _varlen(
    parts: Sequence[torch.Tensor], ends: tuple[torch.Tensor, torch.Tensor], longest: int, kernels: Kernels
) -> torch.Tensor:
    query, *others = parts
    key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in others)
    reach = (kernels.window - 1 if kernels.window else -1, 0)
    sizes = min(longest, len(query)), min(longest, len(key))
    output = varlen_attn(query, key, value, *ends, *sizes, scale=kernels.scaling, window_size=reach)
    assert isinstance(output, torch.Tensor)
    return output


def _sdpa(parts: Sequence[torch.Tensor], mask: torch.Tensor | None, kernels: Kernels) -> torch.Tensor:
    """Attend causally, or by a mask. Inputs and output are [tokens, heads, head width]."""
    if kernels.softcap:  # No kernel has it. Such an LLM comes here only under sequence parallelism.
        causal = torch.ones(len(parts[0]), len(parts[1]), dtype=torch.bool, device=parts[0].device).tril()
        return _capped_attention(parts, causal if mask is None else mask, kernels.scaling, kernels.softcap)
    q, k, v = (part[None].transpose(1, 2) for part in parts)
    mask = None if mask is None else mask[None, None]
    group = q.shape[1] // k.shape[1]
    if q.is_cuda and group > 1 and not _takes_grouped_keys(q, k, v, mask, kernels):
        k, v = (part.repeat_interleave(group, dim=1)[None].transpose(1, 2) for part in parts[1:])
    output = F.scaled_dot_product_attention(
        q,
        k,
        v,
        mask,
        kernels.dropout,
        is_causal=mask is None,
        scale=kernels.scaling,
        enable_gqa=q.shape[1] != k.shape[1],
    )
    return output.transpose(1, 2).squeeze(0)


def _capped_attention(
    parts: Sequence[torch.Tensor], mask: torch.Tensor, scaling: float | None, softcap: float
) -> torch.Tensor:
    """Attend with all scores in memory."""
    query, key, value = parts
    scores = torch.einsum("qhgw,khw->hgqk", query.unflatten(1, (key.shape[1], -1)), key)
    scores = scores.float() * (scaling or query.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap
    scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return torch.einsum("hgqk,khw->qhgw", scores.softmax(-1).to(value.dtype), value).flatten(1, 2)


def _takes_grouped_keys(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, kernels: Kernels
) -> bool:
    """Say whether a kernel takes fewer key heads than query heads here. With a mask, only cuDNN's does."""
    if mask is None:
        return kernels.flash
    return can_use_cudnn_attention(SDPAParams(q, k, v, mask, kernels.dropout, False, True))


def has_flash(query: torch.Tensor, value: torch.Tensor) -> bool:
    """Say whether FlashAttention's kernels take these tensors."""
    width = query.shape[-1]
    fits = query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= _WIDEST_FOR_FLASH
    return query.is_cuda and fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


AttentionInterface.register(PACKED, packed_attention)
