"""Run the decoder layers in as little memory as a row needs: recomputed, in tiles, with their inputs on the host.

All of it happens inside a layer's `forward`, and so inside its ZeRO-3 hooks. No count here makes a collective call,
so each rank may decide for itself, row by row.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from vidllm.model.activations.offload import ActivationOffloader
from vidllm.model.activations.policy import ActivationPolicy

Forward = Callable[..., Any]


class Layers:
    def __init__(self, layers: Sequence[Any], tileable: bool) -> None:
        self._policy, self._depth = ActivationPolicy(), len(layers)
        self._predictors: torch.Tensor | None = None
        self._offloader: ActivationOffloader | None = None
        for index, layer in enumerate(layers):
            layer.forward = partial(self._layer, index, layer.forward)
            if tileable:
                layer.mlp.forward = partial(self._mlp, index, layer.mlp.forward)

    @contextmanager
    def row(self, policy: ActivationPolicy, logit_positions: torch.Tensor | None) -> Iterator[None]:
        """The forward pass of a row, of which only `predictors` are used, or with None all positions.

        The choice stays in force afterwards, for recomputing in backward.
        """
        self._policy, self._predictors = policy, logit_positions
        if policy.offloaded_layers and not self._offloader and logit_positions is not None and logit_positions.is_cuda:
            self._offloader = ActivationOffloader()
        try:
            yield
        finally:
            if self._offloader:
                self._offloader.end_row()

    def _layer(self, index: int, forward: Forward, hidden: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if index >= self._policy.checkpointed_layers or not torch.is_grad_enabled():
            return forward(hidden, *args, **kwargs)
        if self._offloader:
            self._offloader.wait_for_copy()
        with (
            self._offloader.offload(hidden)
            if self._offloader and index < self._policy.offloaded_layers
            else nullcontext()
        ):
            return checkpoint(forward, hidden, *args, use_reentrant=False, **kwargs)

    def _mlp(self, index: int, forward: Forward, hidden: torch.Tensor) -> torch.Tensor:
        if index == self._depth - 1 and self._predictors is not None:  # Nothing reads the other positions' outputs.
            used = self._tiled(forward, hidden.index_select(1, self._predictors))
            return torch.zeros_like(hidden).index_copy_(1, self._predictors, used)
        return self._tiled(forward, hidden)

    def _tiled(self, forward: Forward, hidden: torch.Tensor) -> torch.Tensor:
        tile = self._policy.mlp_tile
        if not tile or hidden.shape[1] <= tile:
            return forward(hidden)
        run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
        return torch.cat([run(part) for part in hidden.split(tile, dim=1)], dim=1)
