"""The loss of each labelled token, without ever holding all their logits."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from vidllm.types import IGNORE_INDEX


def token_losses(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=IGNORE_INDEX, reduction="none")


class TiledHead:
    """Makes the LLM's head return losses in place of logits.

    The tiles run inside the head's one call, so their number makes no collective call and may differ between ranks.
    """

    def __init__(self, head: Any, tile: int, fused: bool) -> None:
        self._logits, self._tile = head.forward, tile
        # Compiled, it is one kernel each way, and makes no fp32 copy of the logits.
        self._losses: Callable[..., torch.Tensor] = torch.compile(token_losses, dynamic=True) if fused else token_losses
        self._targets: torch.Tensor | None = None
        head.forward = self._forward

    @contextmanager
    def against(self, targets: torch.Tensor) -> Iterator[None]:
        self._targets = targets
        try:
            yield
        finally:
            self._targets = None

    def _forward(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._targets is None:
            return self._logits(hidden)
        tiles = list(zip(hidden[0].split(self._tile), self._targets.split(self._tile), strict=True))
        recompute = len(tiles) > 1 and torch.is_grad_enabled()
        run = partial(checkpoint, self._one_tile, use_reentrant=False) if recompute else self._one_tile
        return torch.cat([run(*tile) for tile in tiles])[None]

    def _one_tile(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self._losses(self._logits(hidden), targets)
