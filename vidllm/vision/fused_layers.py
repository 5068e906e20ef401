"""Layers that the fused towers share. They have no backward pass."""

from typing import Any

import torch


def linear(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Apply a linear layer. While ZeRO-3 is at work, DeepSpeed replaces `F.linear` with a slower one."""
    return torch.addmm(layer.bias, hidden, layer.weight.T)


def norm(layer: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Apply a layer norm, or one of transformers' RMS norms."""
    from liger_kernel.transformers.functional import liger_layer_norm, liger_rms_norm  # Needs Triton, and so a GPU.

    if isinstance(layer, torch.nn.LayerNorm):
        return liger_layer_norm(hidden, layer.weight, layer.bias, layer.eps)
    return liger_rms_norm(hidden, layer.weight, layer.variance_epsilon)
