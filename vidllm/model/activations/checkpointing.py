"""Run the decoder layers under an activation policy: checkpointed, in tiles, or with their inputs on the CPU.

transformers and DeepSpeed have their own ways to do this, but those checkpoint outside the ZeRO-3 hooks and copy on the
compute stream. Here all of it happens inside a layer's `forward`, so it makes no call of ZeRO's, and each rank or
sequence group may have its own policy for each micro-batch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vidllm.compat import patched
from vidllm.model.activations.offload import ActivationOffloader
from vidllm.model.activations.policy import ActivationPolicy
from vidllm.model.ops.attention import KeptAttention

Forward = Callable[..., Any]


@contextmanager
def apply_activation_checkpointing(
    layers: Sequence[nn.Module], policy: ActivationPolicy, device: torch.device, used_positions: torch.Tensor | None
) -> Iterator[None]:
    """Apply a policy to the forward pass inside the block. With `used_positions`, the last MLP runs only on those.

    The layers are as before once the block ends. Each checkpoint holds the function that recomputes it, with the policy
    and the positions bound in, so other forward passes may come before this one's backward.
    """
    offloader = ActivationOffloader() if policy.offloaded_layers and device.type == "cuda" else None
    with ExitStack() as stack:
        for index, layer in enumerate(layers):
            forward: Forward = layer.forward
            positions = used_positions if index == len(layers) - 1 else None
            if policy.mlp_tile_tokens or positions is not None:
                mlp = layer.get_submodule("mlp")
                mlp_forward = _PartialMlp(mlp.forward, policy.mlp_tile_tokens, positions, _norms_its_mlp(layer))
                forward = partial(_with_mlp, forward, mlp, mlp_forward)
            if index < policy.kept_attention_layers and torch.is_grad_enabled():
                forward = partial(_checkpointed_but_attention, forward)
            elif index < policy.checkpointed_layers and torch.is_grad_enabled():
                forward = partial(_checkpointed, forward, offloader, index < policy.offloaded_layers)
            if forward != layer.forward:
                stack.enter_context(patched(layer, "forward", forward))
        if offloader:
            stack.callback(offloader.finish_forward)
        yield


def _checkpointed(
    forward: Forward,
    offloader: ActivationOffloader | None,
    offload: bool,
    hidden: torch.Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if offloader:
        offloader.wait_for_copy()
    with offloader.offload(hidden) if offloader and offload else nullcontext():
        return checkpoint(forward, hidden, *args, use_reentrant=False, **kwargs)


def _checkpointed_but_attention(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    kept = KeptAttention()
    contexts = nullcontext(), patched(kept, "is_recomputing", True)
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: contexts, kept_attention=kept, **kwargs)


def _norms_its_mlp(layer: nn.Module) -> bool:
    return hasattr(layer, "post_mlp_layernorm") or hasattr(layer, "post_feedforward_layernorm")


def _with_mlp(forward: Forward, mlp: nn.Module, mlp_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    with patched(mlp, "forward", mlp_forward):
        return forward(*args, **kwargs)


class _PartialMlp:
    """One layer's MLP for one forward pass, on some of the positions at a time. Each tile is a checkpoint itself."""

    def __init__(
        self, forward: Forward, tile_tokens: int | None, positions: torch.Tensor | None, is_normed: bool
    ) -> None:
        """With `is_normed`, backward needs the MLP's output too."""
        self._is_normed = is_normed
        self._forward = forward
        self._tile_tokens = tile_tokens
        self._positions = positions
        self._has_run = False

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        if self._positions is None:
            return self._in_tiles(hidden)
        used = self._in_tiles(hidden.index_select(1, self._positions))
        return torch.zeros_like(hidden).index_copy_(1, self._positions, used)  # Nothing reads the others' outputs.

    def _in_tiles(self, hidden: torch.Tensor) -> torch.Tensor:
        if not self._tile_tokens or hidden.shape[1] <= self._tile_tokens:
            return self._forward(hidden)
        # A second call is the layer's recomputation, of which backward reads only the tiles' inputs.
        forward = nn.Identity() if self._has_run and not self._is_normed else self._forward
        self._has_run = True
        run = partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
        return torch.cat([run(part) for part in hidden.split(self._tile_tokens, dim=1)], dim=1)
