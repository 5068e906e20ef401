"""DeepStack: Qwen3-VL adds features from inside its tower to the visual tokens after each of its first layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from vidllm.compat import patched


@contextmanager
def adding_deepstack(
    layers: Sequence[nn.Module], additions: Sequence[torch.Tensor], positions: torch.Tensor
) -> Iterator[None]:
    """In the block's first forward pass, add each [visual tokens, llm_dim] to its layer's output, at these positions.

    Positions count through all sequences of the pass. transformers takes a mask, for which the host would wait.
    """
    with ExitStack() as stack:
        for layer, addition in zip(layers, additions, strict=False):
            stack.enter_context(patched(layer, "forward", partial(_add_once, layer.forward, [addition], positions)))
        yield


def _add_once(
    forward: Callable[..., torch.Tensor],
    waiting: list[torch.Tensor],
    positions: torch.Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> torch.Tensor:
    hidden = forward(*args, **kwargs)
    return hidden.flatten(0, 1).index_add(0, positions, waiting.pop()).view_as(hidden) if waiting else hidden
