"""How much more of a device's memory this process can count on."""

import math

import torch

from vidllm.model.activations.policy import MEMORY_FRACTION


def free_memory(device: torch.device) -> float:
    """Return bytes, within `train.gpu_memory` and beside other processes. It does not wait for the GPU."""
    if device.type != "cuda":
        return math.inf
    cap = torch.cuda.get_per_process_memory_fraction() * torch.cuda.get_device_properties().total_memory
    available = min(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(), cap)
    return MEMORY_FRACTION * available - torch.cuda.memory_allocated()
