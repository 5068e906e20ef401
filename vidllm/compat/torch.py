"""Patches and private attributes of torch, and helpers for its tensors."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed import Store, distributed_c10d

from vidllm.compat import patched

_HAS_TRITON = find_spec("triton") is not None


def linear_gelu(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Return a linear layer's output after GELU. On a GPU that is the tanh form, inside the product's kernel."""
    return torch._addmm_activation(bias, inputs, weight.T, use_gelu=True)


@cache
def multiprocessors(device: torch.device) -> int:
    """Return how many streaming multiprocessors a GPU has."""
    return torch.cuda.get_device_properties(device).multi_processor_count


def suits_hopper_kernels(tensor: torch.Tensor) -> bool:
    """Say whether a tensor is in 16 bits and on a Hopper GPU, which is what several Triton kernels are tuned for."""
    is_hopper = tensor.is_cuda and torch.cuda.get_device_capability(tensor.device)[0] == 9
    return is_hopper and tensor.itemsize == 2 and _HAS_TRITON


def add_each(totals: Sequence[torch.Tensor | None], terms: Sequence[torch.Tensor]) -> None:
    """Add each term to its total in place, in a few kernels for all."""
    if terms:
        torch._foreach_add_(list(totals), list(terms))  # type: ignore[arg-type]


def norm_of_all(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return the norm of all the tensors' values in fp32, in a few kernels and with no copy."""
    return torch.stack(torch._foreach_norm(list(tensors), dtype=torch.float32)).norm()


def collectives_begun(group: Any) -> int:
    """Return how many collectives this rank has begun in a process group."""
    return group._get_sequence_number_for_group()


def default_store() -> Store:
    """Return the key-value store through which the ranks of the default process group met."""
    return distributed_c10d._get_default_store()


@contextmanager
def default_group_timeout(timeout: timedelta) -> Iterator[None]:
    """Set the timeout of the process groups that are made without one. torch's own is 10 minutes on NCCL."""
    with (
        patched(distributed_c10d, "default_pg_timeout", timeout),
        patched(distributed_c10d, "default_pg_nccl_timeout", timeout),
    ):
        yield


def folder_with_plain_lock(extension: str) -> Path | None:
    """Return where a native extension is built, if torch guards that with a file that outlives a killed build."""
    from torch.utils import cpp_extension  # Slow to import.

    if not hasattr(cpp_extension, "FileBaton"):  # Later versions of torch use a real lock.
        return None
    return Path(cpp_extension._get_build_directory(extension, verbose=False))


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Return the array as a tensor on the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def full_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """Return a tensor's shape, or the one that it had before ZeRO-3 partitioned it."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def count_weights(module: nn.Module) -> int:
    """Return the number of a module's weights, whether or not they are partitioned."""
    return sum(math.prod(full_shape(parameter)) for parameter in module.parameters())
