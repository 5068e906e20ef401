"""What the rest of vidllm needs from a vision encoder, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidllm.artifacts.hub import WeightsRef
from vidllm.errors import VidllmError
from vidllm.types import Resize


@dataclass(frozen=True)
class Preprocessing:
    """How frames are resized and normalised for a tower."""

    resize: Resize
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255


@dataclass(frozen=True)
class TowerSource:
    """Where a tower is stored: as a model of its own, or inside a larger one."""

    weights: WeightsRef
    key_map: Mapping[str, str] | None = None
    """Inside a larger model: patterns for the start of its weights' names, and what replaces each."""
    has_video_processor: bool = False
    """Whether the model's video processor says how to preprocess frames, and not its image processor."""


class Tower(nn.Module, ABC):
    """A vision encoder, cut off at the layer whose patch features the connector takes."""

    preprocessing: Preprocessing
    width: int
    """The width of its features."""
    patches: int
    """The number of features for a frame of the size that `preprocessing` gives."""
    blocks: list[nn.Module]
    """The layers that run, up to the selected one."""

    @abstractmethod
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map normalised pixels [frames, 3, height, width] to patch features [frames, patches, width]."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write a folder that `load_tower` reads with no network."""

    @abstractmethod
    def to_transformers(self) -> Any | None:
        """Return the equal transformers CLIP or SigLIP vision model, if there is one."""

    def as_stock(self) -> Any | None:
        """Return `to_transformers()`, whose name this was in the first release."""
        return self.to_transformers()


def layers_to_run(layer: int, depth: int) -> int:
    """Return how many layers it takes to reach hidden state `layer`. State 0 is the embedding."""
    if not -depth - 1 <= layer <= depth:
        raise VidllmError(
            f"model.tower_layer is {layer}, but the tower has {depth} layers. Use {-depth - 1} to {depth}."
        )
    return layer % (depth + 1)
