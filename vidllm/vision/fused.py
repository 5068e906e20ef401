"""Frozen SigLIP and Qwen towers on a GPU, in fewer kernels than the compiler finds. They have no backward pass."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from vidllm.compat.torch import linear_gelu
from vidllm.vision.tower import Tower
from vidllm.vision.transformers_tower import TransformersTower

_ALIGNMENT = 16
"""Products of other widths, such as Qwen2.5-VL's 3,420, get kernels that are three times slower."""


def can_fuse(tower: Tower) -> bool:
    """Say whether `fused_siglip` can stand in for this tower."""
    return (
        isinstance(tower, TransformersTower)
        and tower.model.config.model_type == "siglip_vision_model"
        and tower.model.config.hidden_act == "gelu_pytorch_tanh"
        and tower.model.device.type == "cuda"
        and find_spec("liger_kernel") is not None
    )


def fused_siglip(tower: Any, pixels: torch.Tensor) -> torch.Tensor:
    """Return what `tower(pixels)` does. It has no backward pass."""
    hidden = _embed(tower.model.embeddings, pixels)  # [frames * patches, width]
    for block in tower.blocks:
        hidden += _attend(block.self_attn, _norm(block.layer_norm1, hidden), len(pixels))
        first = block.mlp.fc1
        normed = _norm(block.layer_norm2, hidden)
        hidden += _linear(block.mlp.fc2, linear_gelu(normed, first.weight, first.bias))
    return hidden.unflatten(0, (len(pixels), -1))


def _embed(embeddings: Any, pixels: torch.Tensor) -> torch.Tensor:
    """Embed the patches. They do not overlap, so their convolution is a matrix product."""
    convolution = embeddings.patch_embedding
    size = embeddings.patch_size
    patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2)
    hidden = torch.addmm(convolution.bias, patches, convolution.weight.flatten(1).T)
    return (hidden.unflatten(0, (len(pixels), -1)) + embeddings.position_embedding.weight).flatten(0, 1)


def _attend(attention: Any, hidden: torch.Tensor, frames: int) -> torch.Tensor:
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    weight = torch.cat([part.weight for part in parts])
    bias = torch.cat([part.bias for part in parts])
    projected = torch.addmm(bias, hidden, weight.T).view(frames, -1, 3, attention.num_heads, attention.head_dim)
    query, key, value = projected.permute(2, 0, 3, 1, 4)
    output = F.scaled_dot_product_attention(query, key, value)
    return _linear(attention.out_proj, output.transpose(1, 2).reshape_as(hidden))


def _linear(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Apply a linear layer. While ZeRO-3 is at work, DeepSpeed replaces `F.linear` with a slower one."""
    return torch.addmm(layer.bias, hidden, layer.weight.T)


def _norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Apply a layer norm, or one of transformers' RMS norms."""
    from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm  # Needs Triton, and so a GPU.

    if isinstance(layer, torch.nn.LayerNorm):
        return liger_layer_norm(hidden, layer.weight, layer.bias, layer.eps)
    return liger_rms_norm(hidden, layer.weight, layer.variance_epsilon)


def fused_qwen_block(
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

    layer = block.attn
    normed = _norm(block.norm1, hidden)
    # Apart, the queries and the keys are contiguous, and so they are turned in place.
    if hasattr(layer, "qkv"):
        projections = list(zip(layer.qkv.weight.chunk(3), layer.qkv.bias.chunk(3), strict=True))
    else:
        projections = [(linear.weight, linear.bias) for linear in (layer.q, layer.k, layer.v)]
    query, key, value = (
        torch.addmm(bias, normed, weight.T).view(1, len(hidden), layer.num_heads, -1).transpose(1, 2)
        for weight, bias in projections
    )
    query, key = liger_rope(query, key, *(part.float()[None] for part in position_embeddings))
    attended = attention(
        layer, query, key, value, cu_seq_lens_q=cu_seqlens, max_length_q=max_seqlen, scaling=layer.scaling
    )
    hidden = _linear(layer.proj, attended[0].reshape_as(hidden)).add_(hidden)
    return hidden.add_(_mlp(block.mlp, layer.config.hidden_act, _norm(block.norm2, hidden)))


def _mlp(mlp: Any, activation: str, hidden: torch.Tensor) -> torch.Tensor:
    from liger_kernel.transformers.functional import liger_swiglu

    if activation == "gelu_pytorch_tanh" and hasattr(mlp, "linear_fc1"):
        return _linear(mlp.linear_fc2, linear_gelu(hidden, mlp.linear_fc1.weight, mlp.linear_fc1.bias))
    if activation == "silu" and hasattr(mlp, "gate_proj"):
        extra = -mlp.intermediate_size % _ALIGNMENT
        gate, up = (
            torch.addmm(F.pad(layer.bias, (0, extra)), hidden, F.pad(layer.weight, (0, 0, 0, extra)).T)
            for layer in (mlp.gate_proj, mlp.up_proj)
        )
        return torch.addmm(mlp.down_proj.bias, liger_swiglu(gate, up), F.pad(mlp.down_proj.weight, (0, extra)).T)
    return mlp(hidden)
