"""A block of one of Qwen's towers, frozen and on a GPU, in fewer and faster kernels. They change only rounding."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from vidllm.compat.torch import linear_gelu
from vidllm.vision.fused_layers import linear, norm

_ALIGNMENT = 16
"""Products of other widths, such as Qwen2.5-VL's 3,420, get kernels that are three times slower."""


def fused_block(
    block: Any,
    attention: Callable[..., tuple[torch.Tensor, None]],
    hidden: torch.Tensor,
    cu_seqlens: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    max_seqlen: int,
    **_: Any,
) -> torch.Tensor:
    """Return what the block does for [patches, width]. It has no backward pass, and no size needs compiling."""
    from liger_kernel.transformers.functional import liger_rope  # Needs Triton, and so a GPU.

    own, normed = block.attn, norm(block.norm1, hidden)
    # Apart, the queries and the keys are contiguous, and so they are turned in place.
    query, key, value = (
        torch.addmm(bias, normed, weight.T).view(1, len(hidden), own.num_heads, -1).transpose(1, 2)
        for weight, bias in zip(own.qkv.weight.chunk(3), own.qkv.bias.chunk(3), strict=True)
    )
    query, key = liger_rope(query, key, *(part.float()[None] for part in position_embeddings))
    attended = attention(own, query, key, value, cu_seq_lens_q=cu_seqlens, max_length_q=max_seqlen, scaling=own.scaling)
    hidden = linear(own.proj, attended[0].reshape_as(hidden)).add_(hidden)
    return hidden.add_(_mlp(block.mlp, own.config.hidden_act, norm(block.norm2, hidden)))


def _mlp(mlp: Any, activation: str, hidden: torch.Tensor) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_swiglu

    if activation == "gelu_pytorch_tanh" and hasattr(mlp, "linear_fc1"):
        return linear(mlp.linear_fc2, linear_gelu(hidden, mlp.linear_fc1.weight, mlp.linear_fc1.bias))
    if activation == "silu" and hasattr(mlp, "gate_proj"):
        extra = -mlp.intermediate_size % _ALIGNMENT
        gate, up = (
            torch.addmm(F.pad(layer.bias, (0, extra)), hidden, F.pad(layer.weight, (0, 0, 0, extra)).T)
            for layer in (mlp.gate_proj, mlp.up_proj)
        )
        return torch.addmm(mlp.down_proj.bias, liger_swiglu(gate, up), F.pad(mlp.down_proj.weight, (0, extra)).T)
    return mlp(hidden)
