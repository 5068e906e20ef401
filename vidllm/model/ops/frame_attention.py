"""Attention inside each frame or window of Qwen's towers, in one call. transformers' SDPA makes a call for each."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from vidllm.compat.torch import suits_hopper_kernels
from vidllm.model.ops.attention import has_flash

FRAME_ATTENTION = "vidllm_frames_flash"
"""Only a function with `flash` in its name is told where the sequences begin and end."""


def frame_attention(
    module: torch.nn.Module,
    query: torch.Tensor,  # [1, heads, patches, head width]
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    cu_seq_lens_q: torch.Tensor,
    max_length_q: int,
    scaling: float,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Return [1, patches, heads, head width], as one of transformers' attention functions. No size needs compiling."""
    q, k, v = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    bounds = cu_seq_lens_q
    longest = int(max_length_q)
    if _has_frame_kernel(q, v):
        from vidllm.model.ops.frame_kernel import attend_within  # Needs Triton, and so a GPU.

        return attend_within(q, k, v, bounds, longest, scaling)[None], None
    if has_flash(q, v):
        output = varlen_attn(q, k, v, bounds, bounds, longest, longest, scale=scaling)
        assert isinstance(output, torch.Tensor)
        return output[None], None
    if (len(bounds) - 1) * longest == len(q):
        q, k, v = (tensor.unflatten(0, (-1, longest)).transpose(1, 2) for tensor in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, scale=scaling).transpose(1, 2).flatten(0, 1)[None], None
    places = bounds[:-1, None] + torch.arange(longest, device=q.device)  # Windows at a frame's edge are smaller.
    is_real = places < bounds[1:, None]
    q, k, v = (tensor[places.clamp(max=len(tensor) - 1)].transpose(1, 2) for tensor in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, is_real[:, None, None], scale=scaling)
    return output.transpose(1, 2)[is_real][None], None


def _has_frame_kernel(query: torch.Tensor, value: torch.Tensor) -> bool:
    is_suited = has_flash(query, value) and 64 <= query.shape[2] <= 80 and not torch.is_grad_enabled()
    return is_suited and suits_hopper_kernels(query)


AttentionInterface.register(FRAME_ATTENTION, frame_attention)
