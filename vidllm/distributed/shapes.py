"""The shapes of weights, whether or not ZeRO-3 has partitioned them. Nothing here imports DeepSpeed."""

import math

import torch
from torch import nn


def full_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's shape, or the one that it had before ZeRO-3 partitioned it."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def count_weights(module: nn.Module) -> int:
    """Return the number of a module's weights, whether or not they are partitioned."""
    return sum(math.prod(full_shape(parameter)) for parameter in module.parameters())
