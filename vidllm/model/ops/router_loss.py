"""The load-balancing loss of a mixture of experts, for each sample on its own, so that packing does not change it."""

import sys
from collections.abc import Callable, Sequence

import torch
from transformers import PreTrainedModel


def load_balancing_function(llm_class: type[PreTrainedModel]) -> Callable[..., torch.Tensor] | None:
    """Return the function that transformers has for this architecture, if it has one."""
    return getattr(sys.modules[llm_class.__module__], "load_balancing_loss_func", None)


def router_losses(llm: PreTrainedModel, router_logits: Sequence[torch.Tensor], lengths: Sequence[int]) -> torch.Tensor:
    """Return [sequences], from router logits [tokens, experts] for each layer."""
    function = load_balancing_function(type(llm))
    assert function is not None
    sequences = zip(*(logits.flatten(0, -2).float().split(list(lengths)) for logits in router_logits), strict=True)
    return torch.stack([function(own, own[0].shape[-1], llm.num_experts_per_tok) for own in sequences])
