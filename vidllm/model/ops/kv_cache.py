"""Attention in plain torch, and the keys and values that a rank of a sequence group keeps while it generates."""

from collections import deque
from collections.abc import Sequence

import torch


def plain_attention(
    parts: Sequence[torch.Tensor], mask: torch.Tensor | None, scaling: float | None, softcap: float | None
) -> torch.Tensor:
    """Attend with all scores in memory. Query, key, value and the output are [tokens, heads, head width]."""
    query, key, value = parts
    scores = torch.einsum("qhgw,khw->hgqk", query.unflatten(1, (key.shape[1], -1)), key)
    scores = scores.float() * (scaling or query.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return torch.einsum("hgqk,khw->qhgw", scores.softmax(-1).to(value.dtype), value).flatten(1, 2)


class KVCache:
    """The keys and values of this rank's heads, for each attention call of a forward pass and each prompt."""

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = list(lengths)
        self._calls: deque[list[tuple[torch.Tensor, torch.Tensor]]] = deque()
        self.has_prompts = False
        """Whether the prompts' pass is over, so that each further pass has one new token for each prompt."""

    def add_prompts(self, key: torch.Tensor, value: torch.Tensor) -> None:
        """Keep one call's keys and values. They are copied, since they share their memory with the queries."""
        self._calls.append(list(zip(key.clone().split(self._lengths), value.clone().split(self._lengths), strict=True)))

    def attend(
        self, parts: Sequence[torch.Tensor], scaling: float | None, softcap: float | None, window: int | None
    ) -> torch.Tensor:
        """Add a token to each prompt, and return their attention output."""
        query, key, value = (part.split(1) for part in parts)
        earlier = zip(self._calls.popleft(), key, value, strict=True)
        self._calls.append([(torch.cat([keys, k]), torch.cat([values, v])) for (keys, values), k, v in earlier])
        seen = slice(-window, None) if window else slice(None)
        each = zip(query, self._calls[-1], strict=True)
        return torch.cat([plain_attention([q, k[seen], v[seen]], None, scaling, softcap) for q, (k, v) in each])
