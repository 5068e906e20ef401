"""Run any connector over a micro-batch in chunks, so that its activations do not grow with the video."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vidllm.model.connectors.base import Connector
from vidllm.types import FrameGroup, MicroBatch


class ChunkedConnector(nn.Module):
    """Calls a connector on a few frame groups at a time, and recomputes the calls in backward if there are several.

    It is a ZeRO-3 leaf: the connector's weights are fetched once for all chunks. So the number of chunks makes no
    collective call, and may differ between ranks.
    """

    dummy_features: torch.Tensor

    def __init__(self, connector: Connector, dummy_features: torch.Tensor, chunk_frames: int) -> None:
        """`dummy_features` are one frame group's, [frames, patches, vision_dim], for a micro-batch of text alone."""
        super().__init__()
        self.connector = connector
        self.chunk_frames = chunk_frames
        self.register_buffer("dummy_features", dummy_features, persistent=False)

    def forward(self, anchor: torch.Tensor, features: Sequence[torch.Tensor], batch: MicroBatch) -> torch.Tensor:
        """Return [visual tokens, llm_dim], in the order of `batch.visual_positions`.

        DeepSpeed reduces a leaf's gradients when its inputs get theirs. Frozen features get none, so `anchor`, a zero
        that requires a gradient, stands in for them.
        """
        if not batch.frame_groups:  # The connector still runs: a weight that gets a gradient on one rank must on all.
            dummy = FrameGroup(0, tuple(range(len(self.dummy_features))))
            return self._connect(self.dummy_features.unbind(), [dummy])[:0] + anchor
        frames = [of_input.unbind() for of_input in features]
        chunks = list(self._chunks(batch.frame_groups, features))
        tokens = []
        recompute = len(chunks) > 1 and torch.is_grad_enabled()
        for groups in chunks:
            inputs = [frames[group.input][frame] for group in groups for frame in group.frames], groups
            output = checkpoint(self._connect, *inputs, use_reentrant=False) if recompute else self._connect(*inputs)
            tokens.append(output)
        return torch.cat(tokens) + anchor

    def _chunks(self, groups: Sequence[FrameGroup], features: Sequence[torch.Tensor]) -> Iterator[list[FrameGroup]]:
        """Yield runs of groups that have one shape, cut evenly into chunks of about `chunk_frames` frames."""
        shapes = groupby(groups, lambda group: (len(group.frames), features[group.input].shape[1:], group.tiles))
        for (frames, *_), same in shapes:
            run = list(same)
            count = min(-(-len(run) * frames // self.chunk_frames), len(run))
            yield from (run[part[0] : part[-1] + 1] for part in np.array_split(np.arange(len(run)), count))

    def _connect(self, frames: Sequence[torch.Tensor], groups: Sequence[FrameGroup]) -> torch.Tensor:
        features = torch.stack(list(frames)).unflatten(0, (len(groups), -1))
        return self.connector(features, groups).flatten(0, 1).to(features.dtype)
