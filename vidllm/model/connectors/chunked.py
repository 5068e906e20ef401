"""Run any connector over a micro-batch in chunks, so that its activations do not grow with the video."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from vidllm.compat.torch import to_device
from vidllm.model.connectors.base import Connector
from vidllm.types import FrameGroup, MicroBatch

SOUND = "sound"
"""The name under which the connector of a model that hears holds the one for sound."""


class ChunkedConnector(nn.Module):
    """Calls a connector on a few frame groups at a time, and recomputes the calls in backward if there are several.

    It is a ZeRO-3 leaf: the connector's weights are fetched once for all chunks. So the number of chunks makes no
    collective call, and may differ between ranks.
    """

    dummy_features: torch.Tensor
    dummy_sound: torch.Tensor | None

    def __init__(
        self,
        connector: Connector,
        dummy_features: torch.Tensor,
        chunk_frames: int,
        dummy_sound: torch.Tensor | None = None,
    ) -> None:
        """The dummies stand in for absent media. They are [frames, patches, vision_dim] and [1, the sound's width]."""
        super().__init__()
        self.connector = connector
        self.chunk_frames = chunk_frames
        self.register_buffer("dummy_features", dummy_features, persistent=False)
        self.register_buffer("dummy_sound", dummy_sound, persistent=False)

    def forward(self, anchor: torch.Tensor, features: Sequence[torch.Tensor], batch: MicroBatch) -> torch.Tensor:
        """Return [visual tokens, llm_dim], in the order of `batch.visual_positions`.

        DeepSpeed reduces a leaf's gradients when its inputs get theirs. Frozen features get none, so `anchor`, a zero
        that requires a gradient, stands in for them.

        Each connector runs in every call, and in this order: a weight that gets a gradient on one rank must on all.
        """
        sounds = [group for group in batch.frame_groups if batch.visual_inputs[group.input].plan.sound]
        others = [group for group in batch.frame_groups if not batch.visual_inputs[group.input].plan.sound]
        tokens = self._seen(others, features)
        if self.dummy_sound is not None:
            rows = [features[group.input][group.frames[0] : group.frames[-1] + 1] for group in sounds]
            heard = self.connector.get_submodule(SOUND)(torch.cat([self.dummy_sound, *rows]))[1:]
            # DeepStack adds nothing to a sound's tokens.
            tokens = torch.cat([tokens, nn.functional.pad(heard, (0, tokens.shape[1] - heard.shape[1]))])
            order = batch.is_sound.argsort(kind="stable").argsort()
            tokens = tokens.index_select(0, to_device(order, tokens.device))
        return tokens + anchor

    def _seen(self, groups: Sequence[FrameGroup], features: Sequence[torch.Tensor]) -> torch.Tensor:
        if not groups:
            dummy = FrameGroup(0, tuple(range(len(self.dummy_features))))
            return self._connect(self.dummy_features.unbind(), [dummy])[:0]
        frames = {index: features[index].unbind() for index in dict.fromkeys(group.input for group in groups)}
        chunks = list(self._chunks(groups, features))
        tokens = []
        recompute = len(chunks) > 1 and torch.is_grad_enabled()
        for chunk in chunks:
            inputs = [frames[group.input][frame] for group in chunk for frame in group.frames], chunk
            output = checkpoint(self._connect, *inputs, use_reentrant=False) if recompute else self._connect(*inputs)
            tokens.append(output)
        return torch.cat(tokens)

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
