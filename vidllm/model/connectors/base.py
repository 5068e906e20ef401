"""What a connector must fit."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class ConnectorDims:
    patches: int
    vision_dim: int
    """Of the tower's features."""
    llm_dim: int
    """Of the LLM."""
    source: Path | None = None

    @property
    def side(self) -> int:
        return math.isqrt(self.patches)

    def to_grid(self, features: torch.Tensor) -> torch.Tensor:
        """View [frames, patches, width] as [frames, width, side, side]. It stays channels-last, which pools fast."""
        return features.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)


def from_grid(grid: torch.Tensor) -> torch.Tensor:
    return grid.permute(0, 2, 3, 1).flatten(1, 2)
