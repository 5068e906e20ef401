"""LLaVA-OneVision's connector. At stride 2 it computes what transformers' LlavaOnevision does for video."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from vidllm.config import MlpConfig
from vidllm.model.connectors.base import Connector, ConnectorDims, from_grid
from vidllm.types import FrameGroup, VisualTokenLayout


class Mlp(Connector):
    """Two linear layers over pooled patches, and a learned newline token after each video."""

    config_class = MlpConfig

    def __init__(self, config: MlpConfig, dims: ConnectorDims) -> None:
        super().__init__()
        self.dims, self.stride = dims, config.stride
        self.side = math.ceil(dims.side / config.stride)
        self.layout = VisualTokenLayout(tokens_per_group=self.side**2, num_separator_tokens=1)
        self.linear_1 = nn.Linear(dims.vision_dim, dims.llm_dim)
        self.linear_2 = nn.Linear(dims.llm_dim, dims.llm_dim)
        self.newline = nn.Parameter(torch.randn(dims.llm_dim) / math.sqrt(dims.llm_dim))

    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        grid = self.dims.to_grid(F.gelu(self.linear_1(features[:, 0])))
        # Pooling commutes with linear_2, so doing it first is the same function on fewer tokens.
        if self.stride == 2:
            grid = F.interpolate(grid, size=(self.side, self.side), mode="bilinear")
        elif self.stride > 2:  # Bilinear resizing would ignore most patches.
            grid = F.adaptive_avg_pool2d(grid, self.side)
        tokens = self.linear_2(from_grid(grid))  # [frames, side * side, hidden]
        return torch.cat([tokens, self.newline.expand(len(tokens), 1, -1)], dim=1)
