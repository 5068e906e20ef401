"""The terms of a loss: each target token's log-probability, in tiles, and the routers' load-balancing loss."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from vidllm.types import IGNORE_INDEX

COMPILED_LOGITS = 1 << 25
"""From so many logits on, the loss is compiled. For fewer, that would save less memory than it takes time."""
_SCORED_LOGITS = 1 << 24
"""How many logits a `Score` gets at a time. It may keep a dozen copies of them in fp32."""
Score = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Maps logits [tokens, vocabulary], their targets and their indices among the label tokens to a value for each."""


def capped(logits: torch.Tensor, cap: float | None) -> torch.Tensor:
    """Return logits that are softly held within a cap, if there is one, as Gemma's are."""
    return (logits / cap).tanh() * cap if cap else logits


def token_log_probs(logits: torch.Tensor, target_ids: torch.Tensor, cap: float | None = None) -> torch.Tensor:
    """Return [tokens] in fp32, from logits [tokens, vocabulary]. A target of IGNORE_INDEX gives 0."""
    return -F.cross_entropy(capped(logits, cap).float(), target_ids, ignore_index=IGNORE_INDEX, reduction="none")


def chunked_log_probs(
    head: Callable[[torch.Tensor], torch.Tensor],
    hidden: torch.Tensor,
    *,
    target_ids: torch.Tensor,
    tile_tokens: int,
    compiled: bool,
    cap: float | None = None,
) -> torch.Tensor:
    """Return [tokens] from hidden states [tokens, hidden], with the logits of `tile_tokens` at a time."""

    def one_tile(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = head(states)
        is_compiled = compiled and logits.numel() >= COMPILED_LOGITS
        return (_compiled_log_probs() if is_compiled else token_log_probs)(logits, targets, cap)

    return in_tiles(one_tile, tile_tokens, hidden, target_ids)


def token_scores(score: Score, logits: torch.Tensor, target_ids: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """Return what `score` gives, a few tokens at a time."""
    return in_tiles(score, max(_SCORED_LOGITS // logits.shape[1], 1), logits, target_ids, indices)


def in_tiles(function: Callable[..., torch.Tensor], tile_tokens: int, *tensors: torch.Tensor) -> torch.Tensor:
    """Apply a function to so many rows of the tensors at a time. With several tiles, backward computes each again."""
    tiles = list(zip(*(tensor.split(tile_tokens) for tensor in tensors), strict=True))
    recompute = len(tiles) > 1 and torch.is_grad_enabled()
    run = partial(checkpoint, function, use_reentrant=False) if recompute else function
    return torch.cat([run(*tile) for tile in tiles])


@cache
def _compiled_log_probs() -> Callable[..., torch.Tensor]:
    """Compiled, it is one kernel each way, and makes no fp32 copy of the logits."""
    return torch.compile(token_log_probs, dynamic=True)


def load_balancing_function(llm_class: type[PreTrainedModel]) -> Callable[..., torch.Tensor] | None:
    """Return the function that transformers has for this architecture, if it has one."""
    return getattr(sys.modules[llm_class.__module__], "load_balancing_loss_func", None)


def router_losses(llm: PreTrainedModel, conversations: Iterable[torch.Tensor]) -> torch.Tensor:
    """Return [conversations], from each one's router logits [tokens, layers, experts]."""
    function = load_balancing_function(type(llm))
    assert function is not None
    return torch.stack(
        [function(logits.unbind(1), logits.shape[-1], llm.num_experts_per_tok) for logits in conversations]
    )
