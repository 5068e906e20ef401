"""Run any connector over a row in chunks, so that its activations do not grow with the video."""

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vidllm.model.ops.transfer import to_device
from vidllm.types import MicroBatch


class ChunkedConnector(nn.Module):
    """A ZeRO-3 leaf: the connector's weights are fetched once for all chunks, and stay while those are recomputed."""

    def __init__(self, connector: Any) -> None:
        super().__init__()
        self.connector = connector

    def forward(self, anchor: torch.Tensor, features: torch.Tensor, row: MicroBatch, chunks: int) -> torch.Tensor:
        """Return [units, tokens, hidden].

        DeepSpeed reduces a leaf's gradients when its inputs get theirs. Frozen features get none, so `anchor`, a zero
        that wants one, stands in for them.
        """
        tokens = []
        for part in np.array_split(np.arange(len(row.units)), chunks):
            if len(part):
                units, questions = row.units[part], row.questions[part[0] : part[-1] + 1]
                frames = features[units.min() : units.max() + 1]
            else:  # Text-only rows run the connector too: a weight that gets a gradient on one rank must on all.
                units, questions = np.zeros((1, row.units.shape[1]), np.int64), ("",)
                frames = features.new_zeros(1, *features.shape[1:])
            inputs = frames, to_device(units - units.min(), features), questions
            recompute = chunks > 1 and torch.is_grad_enabled()
            output = checkpoint(self._connect, *inputs, use_reentrant=False) if recompute else self._connect(*inputs)
            tokens.append(output[: len(part)])
        return torch.cat(tokens) + anchor

    def _connect(self, frames: torch.Tensor, units: torch.Tensor, questions: tuple[str, ...]) -> torch.Tensor:
        return self.connector(frames[units], questions)


def connector_calls(row: MicroBatch, frames_per_call: int) -> int:
    """Return the `chunks` that this row needs."""
    return max(-(-row.units.size // frames_per_call), 1)
