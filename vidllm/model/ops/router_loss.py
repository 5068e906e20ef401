"""The load-balancing loss of a mixture of experts, for each sample on its own, so that packing does not change it."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from vidllm.errors import VidllmError


class RouterLoss:
    """Applies the function that transformers has for the LLM's architecture."""

    def __init__(self, llm: Any) -> None:
        self._function: Any = getattr(sys.modules[type(llm).__module__], "load_balancing_loss_func", None)
        self._top_k = getattr(llm, "num_experts_per_tok", None)
        if self._function is None or self._top_k is None:
            raise VidllmError(
                f"train.router_aux_loss is set, but transformers has no load-balancing loss for "
                f"{llm.config.model_type} models. Remove the setting."
            )

    def __call__(self, router_logits: Sequence[torch.Tensor], lengths: Sequence[int]) -> torch.Tensor:
        """Return the sum over a row's samples. `router_logits` has [tokens, experts] for each layer."""
        samples = zip(*(logits.flatten(0, -2).float().split(list(lengths)) for logits in router_logits), strict=True)
        return torch.stack([self._function(own, own[0].shape[-1], self._top_k) for own in samples]).sum()
