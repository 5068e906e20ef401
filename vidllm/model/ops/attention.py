"""Causal attention that stays inside each sample of a micro-batch, with no mask and no wasted blocks."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts
from transformers import AttentionInterface

from vidllm.errors import VidllmError
from vidllm.types import AttentionLayout

PACKED = "vidllm_packed"
# Below this length one variable-length call for all samples beats a faster kernel for each.
_LONG = 1024
_UNSUPPORTED = ("softcap", "s_aux", "position_bias")
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
    is_kernel = "_scaled_dot_product_" in str(operator) or "_varlen_attn" in str(operator)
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
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Return the attention output [1, tokens, heads, head width], as one of transformers' attention functions.

    The LLM passes `attention_layout` on to each layer. What the layout cannot express is refused, never ignored.
    """
    is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
    if attention_mask is not None or not is_causal or any(options.get(name) is not None for name in _UNSUPPORTED):
        raise VidllmError(
            f"{type(module).__name__} is not plain causal attention, so its samples cannot be packed. "
            "Set train.kernels=plain."
        )
    lengths, flash = attention_layout.lengths, has_flash(query, value)
    window = sliding_window if sliding_window and sliding_window < max(lengths) else None
    # Samples are packed longest first, so the samples that suit the variable-length kernel are a tail.
    num_long = len(lengths)
    if flash and not dropout:
        num_long = 0 if window else next((i for i, length in enumerate(lengths) if length < _LONG), num_long)
    sizes = [*lengths[:num_long], sum(lengths[num_long:])]
    # Indexing with [0] would be the same view, but its backward pass copies the gradient into another layout.
    *long_samples, tail = zip(*(t.squeeze(0).transpose(0, 1).split(sizes) for t in (query, key, value)), strict=True)
    cu_seqlens = _cu_seqlens(lengths[num_long:], query.device) if sizes[-1] else None
    # With dropout, a recomputation that skipped attention would go on with other random numbers.
    with (
        sdpa_kernel(_BACKENDS, set_priority=True),
        kept_attention() if kept_attention and not dropout else nullcontext(),
    ):
        outputs = [_one_sample(parts, scaling, dropout, window, flash) for parts in long_samples]
        if cu_seqlens is not None:
            q, k, v = tail
            k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
            longest, reach = max(lengths[num_long:]), (window - 1 if window else -1, 0)
            output = varlen_attn(q, k, v, cu_seqlens, cu_seqlens, longest, longest, scale=scaling, window_size=reach)
            assert isinstance(output, torch.Tensor)
            outputs.append(output)
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None


def padded_length(length: int) -> int:
    """Return a length rounded up to one of 16 sizes per doubling.

    cuDNN spends about 0.2 s on each length that it has not seen. For the longest samples, more padding would cost
    more than that.
    """
    step = min(max(1 << max(length.bit_length() - 5, 0), 256), 2048)
    return -(-length // step) * step


@lru_cache(maxsize=4)
def _cu_seqlens(lengths: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return where the sequences begin and end. The cache makes it one copy to the GPU for all layers."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, pin_memory=True).to(device, non_blocking=True)


def _one_sample(
    parts: Sequence[torch.Tensor], scaling: float | None, dropout: float, window: int | None, flash: bool
) -> torch.Tensor:
    """Take query, key and value, and return the output, all as [tokens, heads, head width]."""
    query, mask = parts[0], None
    if window:
        mask = torch.ones(len(query), len(query), dtype=torch.bool, device=query.device).tril().triu(1 - window)
    elif flash and (extra := padded_length(len(query)) - len(query)):
        parts = [F.pad(part, (0, 0, 0, 0, 0, extra)) for part in parts]  # No real token looks ahead to these.
    if query.is_cuda and not flash:  # The only other kernel that needs no square matrix lacks GQA.
        parts = [part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in parts]
    q, k, v = (part[None].transpose(1, 2) for part in parts)
    output = F.scaled_dot_product_attention(
        q, k, v, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=q.shape[1] != k.shape[1]
    )
    return output.transpose(1, 2).squeeze(0)[: len(query)]


def has_flash(query: torch.Tensor, value: torch.Tensor) -> bool:
    """Say whether FlashAttention's kernels take these tensors."""
    width = query.shape[-1]
    fits = query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 256
    return query.is_cuda and fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


AttentionInterface.register(PACKED, packed_attention)
