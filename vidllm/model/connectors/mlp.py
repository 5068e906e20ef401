"""LLaVA-OneVision's connector. At stride 2 it computes what transformers' LlavaOnevision does for video."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from vidllm.config import MlpConfig
from vidllm.model.connectors.base import Connector, ConnectorDims, from_grid
from vidllm.types import FrameGroup, ImageTiles, VisualTokenLayout


class Mlp(Connector):
    """Two linear layers over pooled patches, and a learned newline token after each video."""

    config_class = MlpConfig

    def __init__(self, config: MlpConfig, dims: ConnectorDims) -> None:
        super().__init__()
        self.dims = dims
        self.stride = config.stride
        self.side = math.ceil(dims.side / config.stride)
        self.layout = VisualTokenLayout(tokens_per_group=self.side**2, num_separator_tokens=1)
        self.linear_1 = nn.Linear(dims.vision_dim, dims.llm_dim)
        self.linear_2 = nn.Linear(dims.llm_dim, dims.llm_dim)
        self.newline = nn.Parameter(torch.randn(dims.llm_dim) / math.sqrt(dims.llm_dim))

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        if tiles := groups[0].tiles:
            images = self.linear_2(F.gelu(self.linear_1(features)))
            return torch.stack([join_tiles(image, self.newline, tiles) for image in images])
        grid = self.dims.to_grid(F.gelu(self.linear_1(features[:, 0])))
        # Pooling commutes with linear_2, so doing it first is the same function on fewer tokens.
        if self.stride == 2:
            grid = F.interpolate(grid, size=(self.side, self.side), mode="bilinear")
        elif self.stride > 2:  # Bilinear resizing would ignore most patches.
            grid = F.adaptive_avg_pool2d(grid, self.side)
        tokens = self.linear_2(from_grid(grid))  # [frames, side * side, hidden]
        return torch.cat([tokens, self.newline.expand(len(tokens), 1, -1)], dim=1)


def join_tiles(tokens: torch.Tensor, newline: torch.Tensor, tiles: ImageTiles) -> torch.Tensor:
    """Return an AnyRes image's [tokens, width], from [1 + tiles, patches, width] for the whole image and its tiles.

    The tiles form one grid, which loses its padding and gets a newline after each row.
    """
    from transformers.models.llava_onevision.modeling_llava_onevision import unpad_image  # Slow to import.

    if not tiles.rows:
        return torch.cat([tokens[0], newline[None]])
    side = math.isqrt(tokens.shape[1])
    grid = tokens[1:].view(tiles.rows, tiles.columns, side, side, -1).permute(4, 0, 2, 1, 3).flatten(3).flatten(1, 2)
    grid = unpad_image(grid, (tiles.height, tiles.width))  # [width, rows, columns]
    ratio = math.sqrt(grid[0].numel() / (tiles.most_kept * side**2))
    if ratio > 1.1:
        grid = F.interpolate(grid[None], [int(size // ratio) for size in grid.shape[1:]], mode="bilinear")[0]
    rows = torch.cat([grid.permute(1, 2, 0), newline.expand(grid.shape[1], 1, -1)], dim=1)
    return torch.cat([tokens[0], rows.flatten(0, 1)])
