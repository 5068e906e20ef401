"""What the rest of vidllm needs from a vision encoder, whichever library it comes from."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidllm.errors import VidllmError
from vidllm.types import Resize


@dataclass(frozen=True)
class Preprocessing:
    resize: Resize
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255


class Tower(nn.Module, ABC):
    preprocessing: Preprocessing
    width: int
    patches: int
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
    """Hidden state 0 is the embedding, so state `layer` is reached after that many layers."""
    if not -depth - 1 <= layer <= depth:
        raise VidllmError(
            f"model.tower_layer is {layer}, but the tower has {depth} layers. Use {-depth - 1} to {depth}."
        )
    return layer % (depth + 1)
