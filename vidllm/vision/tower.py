"""What the rest of vidllm needs from a vision encoder, whichever library it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from vidllm.artifacts.hub import WeightsRef
from vidllm.errors import VidllmError
from vidllm.types import Normalization, Resize


@dataclass(frozen=True)
class Preprocessing:
    """How frames are resized and normalised for a tower."""

    resize: Resize
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rescale: float = 1 / 255

    @property
    def normalization(self) -> Normalization:
        """The mean, the standard deviation and the scale, as one value."""
        return Normalization(self.mean, self.std, self.rescale)


class TowerSize(NamedTuple):
    """How large a tower is, for estimates of memory."""

    weights: int
    layers: float
    hidden_elements: float
    """The size of a layer's output, for a frame of the usual size."""
    frames_per_feature: int = 1
    window: int = 1
    takes_any_size: bool = False


@dataclass(frozen=True)
class TowerSource:
    """Where a tower is stored: as a model of its own, or inside a larger one."""

    weights: WeightsRef
    key_map: Mapping[str, str] | None = None
    """Inside a larger model: patterns for the start of its weights' names, and what replaces each."""
    has_video_processor: bool = False
    """Whether the model's video processor says how to preprocess frames, and not its image processor."""
    clip_frames: int = 1
    """How many frames the connector takes together."""
    is_joined: bool = False
    """Whether its features stand beside those of other towers."""


class Timing(NamedTuple):
    """How a tower goes through a video's frames."""

    window: int = 1
    """So many frames in a row attend to each other."""
    frames_per_feature: int = 1


class Tower(nn.Module, ABC):
    """A vision encoder, cut off at the layer whose patch features the connector takes."""

    preprocessing: Preprocessing
    width: int
    """The width of its features."""
    patches: int
    """The number of features for a frame of the size that `preprocessing` gives."""
    blocks: list[nn.Module]
    """The layers that run, up to the selected one."""
    frames_per_feature: int = 1
    """How many frames in a row make one row of features. A video's last frame is repeated to fill them."""
    window: int = 1
    """How many frames in a row attend to each other. With several, `forward` takes a batch of such clips."""
    takes_any_size: bool = False
    """Whether each video has a size of its own. `preprocessing` then has a typical one."""

    @abstractmethod
    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        """Map normalised pixels [frames, 3, height, width] to patch features [frames, patches, width]."""

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write a folder that `load_tower` reads with no network."""

    @abstractmethod
    def to_transformers(self) -> Any | None:
        """Return the equal transformers CLIP or SigLIP vision model, if there is one."""

    def pieces(self, pixels: torch.Tensor, tile_limit: int | None) -> list[torch.Tensor] | None:
        """Return what a tower that slices its frames makes of [frames, height, width, 3], from 0 to 255.

        Each entry has the pieces of one size in that form. `forward` then takes the list, with each normalised.
        """
        return None

    def compile_kernels(self) -> None:
        """Make the tower faster on a GPU, at the cost of a slow first call."""
        for block in self.blocks:
            block.compile(dynamic=False)

    def hidden_elements(self) -> float:
        """Return the size of a layer's output, for a frame of the usual size."""
        return self.patches * self.width

    def frame_flops(self, height: int, width: int) -> float:
        """Return the FLOPs of the forward pass for one frame."""
        return 2 * self.patches * self.block_weights + 4 * len(self.blocks) * self.patches**2 * self.width

    @cached_property
    def block_weights(self) -> int:
        """The number of weights in the layers that run."""
        return sum(parameter.numel() for block in self.blocks for parameter in block.parameters())


def layers_to_run(layer: int, depth: int) -> int:
    """Return how many layers it takes to reach hidden state `layer`. State 0 is the embedding."""
    if not -depth - 1 <= layer <= depth:
        raise VidllmError(
            f"model.tower_layer is {layer}, but the tower has {depth} layers. Use {-depth - 1} to {depth}."
        )
    return layer % (depth + 1)
