"""A frozen SigLIP on a GPU, in fewer and faster kernels than the compiler finds. They change only rounding."""

from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F

from vidllm.compat.torch import linear_gelu
from vidllm.vision.fused_layers import linear, norm
from vidllm.vision.tower import Tower
from vidllm.vision.transformers_tower import TransformersTower


def can_fuse(tower: Tower) -> bool:
    """Say whether `fused_forward` can stand in for this tower."""
    return (
        isinstance(tower, TransformersTower)
        and tower.model.config.model_type == "siglip_vision_model"
        and tower.model.config.hidden_act == "gelu_pytorch_tanh"
        and tower.model.device.type == "cuda"
        and find_spec("liger_kernel") is not None
    )


def fused_forward(tower: Any, pixels: torch.Tensor) -> torch.Tensor:
    """Return what `tower(pixels)` does. It has no backward pass."""
    hidden = _embed(tower.model.embeddings, pixels)  # [frames * patches, width]
    for block in tower.blocks:
        hidden += _attend(block.self_attn, norm(block.layer_norm1, hidden), len(pixels))
        first, normed = block.mlp.fc1, norm(block.layer_norm2, hidden)
        hidden += linear(block.mlp.fc2, linear_gelu(normed, first.weight, first.bias))
    return hidden.unflatten(0, (len(pixels), -1))


def _embed(embeddings: Any, pixels: torch.Tensor) -> torch.Tensor:
    """The patches do not overlap, so their convolution is a matrix product, which needs no change of layout."""
    convolution, size = embeddings.patch_embedding, embeddings.patch_size
    patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(0, 2)
    hidden = torch.addmm(convolution.bias, patches, convolution.weight.flatten(1).T)
    return (hidden.unflatten(0, (len(pixels), -1)) + embeddings.position_embedding.weight).flatten(0, 1)


def _attend(attention: Any, hidden: torch.Tensor, frames: int) -> torch.Tensor:
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    weight, bias = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
    projected = torch.addmm(bias, hidden, weight.T).view(frames, -1, 3, attention.num_heads, attention.head_dim)
    query, key, value = projected.permute(2, 0, 3, 1, 4)
    output = F.scaled_dot_product_attention(query, key, value)
    return linear(attention.out_proj, output.transpose(1, 2).reshape_as(hidden))
