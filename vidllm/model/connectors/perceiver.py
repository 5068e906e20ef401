"""Apollo's connector: project each clip's patches, then let a few learned latents read them."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from vidllm.config import PerceiverConfig
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.types import FrameGroup, VisualTokenLayout

HEAD_WIDTH = 64


class Perceiver(Connector):
    """A perceiver resampler: a fixed number of tokens for each clip of a few frames."""

    config_class = PerceiverConfig

    def __init__(self, config: PerceiverConfig, dims: ConnectorDims) -> None:
        super().__init__()
        hidden = dims.llm_dim
        self.layout = VisualTokenLayout(tokens_per_group=config.tokens, frames_per_group=config.clip_frames)
        self.project = nn.Sequential(nn.Linear(dims.vision_dim, hidden), nn.GELU(), nn.Linear(hidden, hidden))
        # Attention sees a set; this is all that tells it the order of a clip's frames.
        self.frame_positions = nn.Parameter(torch.randn(config.clip_frames, 1, hidden) * 0.2)
        self.latents = nn.Parameter(torch.randn(config.tokens, hidden) * 0.2)
        self.blocks = nn.ModuleList(_Block(hidden, config.heads) for _ in range(config.layers))
        self.out = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, hidden))

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        patches = (self.project(features) + self.frame_positions).flatten(1, 2)  # [clips, frames * patches, hidden]
        latents = self.latents.repeat(len(patches), 1, 1)
        for block in self.blocks:
            latents = block(latents, patches)
        return self.out(latents)


class _Block(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.norm_latents = nn.LayerNorm(hidden)
        self.norm_patches = nn.LayerNorm(hidden)
        self.query = nn.Linear(hidden, heads * HEAD_WIDTH, bias=False)
        self.key_value = nn.Linear(hidden, 2 * heads * HEAD_WIDTH, bias=False)
        self.output = nn.Linear(heads * HEAD_WIDTH, hidden, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden)
        )

    def forward(self, latents: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        normed = self.norm_latents(latents)
        key, value = self.key_value(torch.cat([self.norm_patches(patches), normed], dim=1)).chunk(2, dim=-1)
        heads = (part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in (self.query(normed), key, value))
        latents = latents + self.output(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
        return latents + self.mlp(latents)
