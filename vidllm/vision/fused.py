"""Frozen SigLIP and Qwen towers on a GPU, in fewer kernels than the compiler finds. They have no backward pass."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from transformers.activations import GELUTanh, SiLUActivation

from vidllm.compat.torch import linear_gelu, suits_hopper_kernels
from vidllm.vision.tower import Tower
from vidllm.vision.transformers_tower import TransformersTower

_ALIGNMENT = 16
"""Products of other widths, such as Qwen2.5-VL's 3,420, get kernels that are three times slower."""


def has_kernels(device: torch.device) -> bool:
    """Say whether the fused kernels run on a device."""
    return device.type == "cuda" and find_spec("liger_kernel") is not None


def can_fuse(tower: Tower) -> bool:
    """Say whether `fused_siglip` can stand in for this tower."""
    return (
        isinstance(tower, TransformersTower)
        and tower.model.config.model_type == "siglip_vision_model"
        and tower.model.config.hidden_act == "gelu_pytorch_tanh"
        and has_kernels(tower.model.device)
    )


def fused_siglip(tower: Any, pixels: torch.Tensor) -> torch.Tensor:
    """Return what `tower(pixels)` does. It has no backward pass."""
    hidden = _embed(tower.model.embeddings, pixels)  # [frames * patches, width]
    for block in tower.blocks:
        attend = partial(_attend, block.self_attn, len(pixels))
        hidden = _block(hidden, block.layer_norm1, attend, block.self_attn.out_proj, block.layer_norm2, block.mlp)
    return hidden.unflatten(0, (len(pixels), -1))


def _block(
    hidden: torch.Tensor,
    first_norm: Any,
    attend: Callable[[torch.Tensor], torch.Tensor],
    projection: Any,
    second_norm: Any,
    mlp: Any,
) -> torch.Tensor:
    """Return a block's output. Both halves' last products add into the residual, which has their biases beforehand."""
    from vidllm.vision.norm_kernel import norm_and_shift, norm_without_shift  # Needs Triton, and so a GPU.

    *widening, last = (layer for layer in mlp.children() if isinstance(layer, torch.nn.Linear))
    normed, hidden = norm_and_shift(first_norm, hidden, projection.bias.float() + last.bias)
    hidden.addmm_(attend(normed), projection.weight.T)
    inner = _activated(mlp, widening, norm_without_shift(second_norm, hidden, last.bias))
    extra = inner.shape[1] - last.in_features
    return hidden.addmm_(inner, (F.pad(last.weight, (0, extra)) if extra else last.weight).T)


def _activated(mlp: Any, layers: Sequence[Any], hidden: torch.Tensor) -> torch.Tensor:
    """Return the input of an MLP's last layer, perhaps with further columns of zeros."""
    from liger_kernel.ops import LigerSiLUMulFunction

    activation = next(layer for layer in mlp.children() if not isinstance(layer, torch.nn.Linear))
    if len(layers) == 1 and isinstance(activation, GELUTanh):
        return linear_gelu(hidden, layers[0].weight, layers[0].bias)
    if len(layers) == 1:
        return activation(torch.addmm(layers[0].bias, hidden, layers[0].weight.T))
    extra = -layers[0].out_features % _ALIGNMENT
    if isinstance(activation, SiLUActivation) and suits_hopper_kernels(hidden) and hidden.shape[1] % 8 == 0:
        from vidllm.vision.gate_kernel import gated_product

        return gated_product(layers, hidden, layers[0].out_features + extra)
    gate, up = (
        torch.addmm(F.pad(layer.bias, (0, extra)), hidden, F.pad(layer.weight, (0, 0, 0, extra)).T) for layer in layers
    )
    return LigerSiLUMulFunction.apply(gate, up) if isinstance(activation, SiLUActivation) else activation(gate) * up


def embed_patches(convolution: torch.nn.Conv2d, pixels: torch.Tensor) -> torch.Tensor:
    """Return what a convolution gives whose patches do not overlap, by a matrix product. It has the channels last."""
    height, width = convolution.kernel_size
    patches = pixels.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
    return F.linear(patches, convolution.weight.flatten(1), convolution.bias).permute(0, 3, 1, 2)


def _embed(embeddings: Any, pixels: torch.Tensor) -> torch.Tensor:
    hidden = embed_patches(embeddings.patch_embedding, pixels).flatten(2).mT
    return (hidden + embeddings.position_embedding.weight).flatten(0, 1)


def _attend(attention: Any, frames: int, hidden: torch.Tensor) -> torch.Tensor:
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    weight = torch.cat([part.weight for part in parts])
    bias = torch.cat([part.bias for part in parts])
    projected = torch.addmm(bias, hidden, weight.T).view(frames, -1, 3, attention.num_heads, attention.head_dim)
    query, key, value = projected.permute(2, 0, 3, 1, 4)
    output = F.scaled_dot_product_attention(query, key, value)
    return output.transpose(1, 2).reshape_as(hidden)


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
    # Apart, the queries and the keys are contiguous, and so they are turned in place.
    if hasattr(layer, "qkv"):
        projections = list(zip(layer.qkv.weight.chunk(3), layer.qkv.bias.chunk(3), strict=True))
    else:
        projections = [(linear.weight, linear.bias) for linear in (layer.q, layer.k, layer.v)]

    def attend(normed: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            torch.addmm(bias, normed, weight.T).view(1, len(normed), layer.num_heads, -1).transpose(1, 2)
            for weight, bias in projections
        )
        query, key = liger_rope(query, key, *(part.float()[None] for part in position_embeddings))
        sequences = {"cu_seq_lens_q": cu_seqlens, "max_length_q": max_seqlen}
        return attention(layer, query, key, value, **sequences, scaling=layer.scaling)[0].reshape_as(normed)

    return _block(hidden, block.norm1, attend, layer.proj, block.norm2, block.mlp)
