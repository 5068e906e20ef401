"""Causal attention that stays inside each sample of a packed row, with no mask and no wasted blocks."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

PACKED = "vidllm_packed"
# Below this length one variable-length call for all samples beats a faster kernel for each.
_LONG = 1024
_BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class AttentionLayout:
    """The samples of a row. Passed to the LLM as `segments=`, and by it to each attention layer."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self.lengths = list(lengths)
        self._bounds: dict[int, torch.Tensor] = {}

    def bounds(self, first: int, device: torch.device) -> torch.Tensor:
        """Where the samples from `first` on begin and end. Copied to the GPU once for all layers."""
        if first not in self._bounds:
            ends = torch.tensor([0, *accumulate(self.lengths[first:])], dtype=torch.int32, pin_memory=True)
            self._bounds[first] = ends.to(device, non_blocking=True)
        return self._bounds[first]


def can_pack(config: Any, model_class: Any) -> bool:
    """Say whether attention is all that joins tokens in this LLM, and is of the kind computed here."""
    text = config.get_text_config()
    rope = str(getattr(text, "rope_parameters", None))
    return (
        model_class._supports_attention_backend
        and model_class._supports_sdpa
        and not getattr(model_class, "_is_stateful", False)
        and set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and not getattr(text, "attn_logit_softcapping", None)
        # These choose their frequencies by the longest position in the call, which would be another sample's.
        and "dynamic" not in rope
        and "longrope" not in rope
    )


def packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, tokens, head width]
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    segments: AttentionLayout,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    lengths, flash = segments.lengths, _has_flash(query, value)
    window = sliding_window if sliding_window and sliding_window < max(lengths) else None
    # Rows are packed longest first, so the samples that suit the variable-length kernel are a tail.
    alone = len(lengths)
    if flash and not dropout:
        alone = 0 if window else next((i for i, length in enumerate(lengths) if length < _LONG), alone)
    sizes = [*lengths[:alone], sum(lengths[alone:])]
    # Indexing with [0] would be the same view, but its backward pass copies the gradient into another layout.
    *heads, tail = zip(*(t.squeeze(0).transpose(0, 1).split(sizes) for t in (query, key, value)), strict=True)
    with sdpa_kernel(_BACKENDS, set_priority=True):
        outputs = [_one_sample(parts, scaling, dropout, window, flash) for parts in heads]
    if sizes[-1]:
        q, k, v = tail
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
        bounds, longest = segments.bounds(alone, q.device), max(lengths[alone:])
        reach = (window - 1 if window else -1, 0)
        output = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scaling, window_size=reach)
        assert isinstance(output, torch.Tensor)
        outputs.append(output)
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None], None


def padded_length(length: int) -> int:
    """Round up to one of eight sizes per doubling: cuDNN spends about 0.2 s on each length that it has not seen.

    For the longest samples, more padding would cost more than that.
    """
    step = min(max(1 << max(length.bit_length() - 4, 0), 256), 2048)
    return -(-length // step) * step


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


def _has_flash(query: torch.Tensor, value: torch.Tensor) -> bool:
    width = query.shape[-1]
    fits = query.dtype != torch.float32 and width == value.shape[-1] and width % 8 == 0 and width <= 256
    return query.is_cuda and fits and torch.cuda.get_device_capability(query.device) >= (8, 0)


AttentionInterface.register(PACKED, packed_attention)
