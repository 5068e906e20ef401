"""Move a row's small arrays to the device."""

import numpy as np
import torch


def to_device(array: np.ndarray, beside: torch.Tensor) -> torch.Tensor:
    """Copy to the other tensor's device without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(beside.device, non_blocking=True) if beside.is_cuda else tensor
