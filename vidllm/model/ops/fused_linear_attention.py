"""Linear attention's three operations by fla-core's Triton kernels, each on many sequences at once."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from vidllm.compat.fla import refuses_backward
from vidllm.compat.torch import to_device
from vidllm.model.ops.linear_attention import Kernels

log = logging.getLogger(__name__)


class FusedKernels(Kernels):
    """fla-core compiles and tunes each kernel on its first call, and keeps the results in Triton's cache."""

    def convolve(self, layer: Any, mixed: torch.Tensor, lengths: tuple[int, ...]) -> torch.Tensor:
        from fla.modules.causal_conv1d import causal_conv1d

        weight = layer.conv1d.weight.squeeze(1)
        bounds = _bounds(lengths, mixed.device)
        return causal_conv1d(mixed[None], weight, activation=layer.activation, **bounds)[0].squeeze(0)

    def recur(
        self, inputs: Sequence[torch.Tensor], lengths: tuple[int, ...], first: torch.Tensor | None, keeps: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        outputs, last = chunk_gated_delta_rule(
            *(tensor[None] for tensor in inputs),
            initial_state=first,
            output_final_state=keeps,
            use_qk_l2norm_in_kernel=True,
            **_bounds(lengths, inputs[0].device),
        )
        return outputs.squeeze(0), last

    def normalise(self, layer: Any, outputs: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        from fla.modules.norm.fused_norm_gate import rms_norm_gated

        return rms_norm_gated(outputs, gate, layer.norm.weight, None, eps=layer.norm.variance_epsilon)


def can_fuse(activation: str, dtype: torch.dtype) -> bool:
    """Say whether training on this machine's GPU takes the fused kernels."""
    return _suits_them(activation, dtype) and not _obstacle()


def kernels_for_training(activation: str, dtype: torch.dtype) -> Kernels:
    """Return the fused kernels for a GPU if they apply. If they would but for this machine, say what gives them."""
    if not _suits_them(activation, dtype):
        return Kernels()
    if obstacle := _obstacle():
        log.warning(f"Linear attention takes the slower plain path, since {obstacle} gives the fused one.")
        return Kernels()
    log.info("Linear attention runs in fused kernels. On a new machine the first step takes minutes to tune them.")
    return FusedKernels()


def _suits_them(activation: str, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and activation == "silu"


def _obstacle() -> str | None:
    """Return what keeps this machine from the fused kernels, and what would mend that."""
    if not find_spec("fla"):
        return "fla-core is missing. `pip install fla-core`"
    if refuses_backward():
        return (
            "this Triton can give fla-core wrong gradients on this GPU. "
            "torch 2.12.1 or later, with Triton 3.7.1 or later,"
        )
    return None


@lru_cache(maxsize=8)
def _bounds(lengths: tuple[int, ...], device: torch.device) -> dict[str, torch.Tensor]:
    """Return where the sequences end. fla-core knows tensors by identity, so all layers share its indices."""
    ends = np.array(list(accumulate(lengths, initial=0)), np.int64)
    return {"cu_seqlens": to_device(ends, device), "cu_seqlens_cpu": torch.from_numpy(ends)}
