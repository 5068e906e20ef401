"""The load-balancing loss of a mixture of experts, for each sample on its own, so that packing does not change it."""

import sys
from collections.abc import Callable, Iterable

import torch
from transformers import PreTrainedModel


def load_balancing_function(llm_class: type[PreTrainedModel]) -> Callable[..., torch.Tensor] | None:
    """Return the function that transformers has for this architecture, if it has one."""
    return getattr(sys.modules[llm_class.__module__], "load_balancing_loss_func", None)


def router_losses(llm: PreTrainedModel, conversations: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return [conversations], from each one's router logits [tokens, layers, experts]."""
    function = load_balancing_function(type(llm))
    assert function is not None
    return torch.stack([function(own.unbind(1), own.shape[-1], llm.num_experts_per_tok) for own in conversations])
