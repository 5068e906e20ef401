"""Several towers on the same frames, as one whose features are theirs side by side."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from vidllm.vision.tower import Preprocessing, Tower

PART = "tower-{}"
"""The folder of each tower, inside the one that they are saved in together."""


def largest(preprocessings: Sequence[Preprocessing]) -> Preprocessing:
    """Return the preprocessing of joined towers. All see the same part of a frame, so that their grids line up."""
    return max(preprocessings, key=lambda preprocessing: preprocessing.resize.height)


class JoinedTower(Tower):
    """Each tower gets the frames at its own size and normalisation. Their grids are resized to the first one's."""

    def __init__(self, towers: Sequence[Tower]) -> None:
        super().__init__()
        self._towers = list(towers)
        self.towers = nn.ModuleList(towers)
        self.preprocessing = largest([tower.preprocessing for tower in towers])
        self.patches = towers[0].patches
        self.width = sum(tower.width for tower in towers)
        self.blocks = [block for tower in towers for block in tower.blocks]
        self.window = math.lcm(*(tower.window for tower in towers))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        frames = pixels.flatten(0, -4)
        features = []
        for tower in self._towers:
            own = self._for_tower(frames, tower.preprocessing)
            features.append(self._on_first_grid(tower(own.unflatten(0, pixels.shape[:2]) if tower.window > 1 else own)))
        return torch.cat(features, -1)

    def _for_tower(self, frames: torch.Tensor, own: Preprocessing) -> torch.Tensor:
        given = self.preprocessing
        if own == given:
            return frames
        size = own.resize.height, own.resize.width
        resized = frames.float()
        if size != frames.shape[2:]:
            resized = F.interpolate(resized, size, mode="bilinear", antialias=True)
        ratio = own.rescale / given.rescale
        channels = zip(resized.unbind(1), given.mean, given.std, own.mean, own.std, strict=True)
        changed = [
            ((values * std + mean) * ratio - own_mean) / own_std for values, mean, std, own_mean, own_std in channels
        ]
        return torch.stack(changed, 1).to(frames.dtype)

    def _on_first_grid(self, features: torch.Tensor) -> torch.Tensor:
        if features.shape[1] == self.patches:
            return features
        grid = features.mT.unflatten(2, (math.isqrt(features.shape[1]), -1)).float()
        grid = F.interpolate(grid, math.isqrt(self.patches), mode="bilinear", antialias=True)
        return grid.flatten(2).mT.to(features.dtype)

    def save(self, folder: Path) -> None:
        for number, tower in enumerate(self._towers, 1):
            tower.save(folder / PART.format(number))

    def to_transformers(self) -> None:
        return None

    def compile_kernels(self) -> None:
        if self.window == 1:  # Else the chunks have many lengths.
            for tower in self._towers:
                tower.compile_kernels()

    def hidden_elements(self) -> float:
        return max(tower.hidden_elements() for tower in self._towers)

    def frame_flops(self, height: int, width: int) -> float:
        return sum(tower.frame_flops(height, width) for tower in self._towers)
