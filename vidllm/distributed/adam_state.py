"""Adam's state by parameter name, as checkpoints store it where it is not sharded."""

from collections.abc import Iterator, Mapping

import torch

MOMENTS = ("exp_avg", "exp_avg_sq")


def named_adam_state(
    optimizer: torch.optim.Optimizer, masters: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each fp32 master weight as `NAME/fp32`, and its moments likewise. Before the first step they are zeros."""
    for name, master in masters.items():
        state = optimizer.state.get(master, {})
        yield f"{name}/fp32", master.detach()
        for key in MOMENTS:
            yield f"{name}/{key}", state[key] if key in state else torch.zeros_like(master)
