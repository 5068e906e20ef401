"""The interface of a connector, and the sizes that it must fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeVar

import torch
from torch import nn

from vidllm.artifacts.hub import WeightsRef
from vidllm.config import ConnectorConfig
from vidllm.errors import VidllmError
from vidllm.plugins import CONNECTORS, RegisteredConnector
from vidllm.types import FrameGroup, VisualTokenLayout


@dataclass(frozen=True)
class ConnectorDims:
    """The sizes on either side of a connector."""

    patches: int
    """The tower's features for one frame. They form a square grid."""
    vision_dim: int
    llm_dim: int
    source: Path | None = None
    """For a connector with pretrained weights: a folder with the config and tokenizer of their model."""

    @property
    def side(self) -> int:
        """The number of patches along each side of the grid."""
        return math.isqrt(self.patches)

    def to_grid(self, features: torch.Tensor) -> torch.Tensor:
        """View [frames, patches, width] as [frames, width, side, side]. It stays channels-last, which pools fast."""
        return features.unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)


def from_grid(grid: torch.Tensor) -> torch.Tensor:
    """View [frames, width, rows, columns] as [frames, rows * columns, width]."""
    return grid.permute(0, 2, 3, 1).flatten(1, 2)


class Connector(nn.Module, ABC):
    """The module that turns a tower's features into the LLM's visual tokens. It is built as `Class(config, dims)`.

    Every call must use every trainable parameter, whatever the data: under ZeRO, ranks that differ in that hang or mix
    up their gradients. Each frame group's tokens must depend on that group alone, since chunks may cut anywhere.
    """

    config_class: ClassVar[type[ConnectorConfig]] = ConnectorConfig
    """The class of its settings, which are the keys under `model.connector`."""
    layout: VisualTokenLayout
    """How many tokens it makes of how many frames."""

    @abstractmethod
    def forward(self, features: torch.Tensor, groups: Sequence[FrameGroup]) -> torch.Tensor:
        """Map features [groups, frames_per_group, patches, vision_dim] to tokens [groups, tokens, llm_dim].

        A group's tokens are `tokens_per_group`, followed by `num_separator_tokens`.
        """

    def use_fused_kernels(self) -> None:
        """Compute the same in a faster way from now on, if there is one. It is called on a GPU."""

    def pretrained_weights(self, source: WeightsRef) -> Mapping[str, torch.Tensor]:
        """Return the weights that a new connector takes from its pretrained source, by this module's names."""
        return {}

    def save_source(self, folder: Path) -> None:
        """Write the files that `__init__` reads from `dims.source`, so that a saved model does not need the source."""


ConnectorClass = TypeVar("ConnectorClass", bound=type[Connector])


def register_connector(name: str) -> Callable[[ConnectorClass], ConnectorClass]:
    """Return a class decorator that makes a subclass of `Connector` available as `model.connector: {type: NAME}`."""
    CONNECTORS.check_name(name)

    def register(connector: ConnectorClass) -> ConnectorClass:
        if not hasattr(connector, "config_class"):
            raise VidllmError(f"The {name} connector must be a subclass of vidllm.Connector.")
        if not hasattr(connector.config_class, "pretrained_setting"):
            raise VidllmError(f"The {name} connector's config_class must be a subclass of vidllm.ConnectorConfig.")
        CONNECTORS.add(name, RegisteredConnector(connector, connector.config_class))
        return connector

    return register
