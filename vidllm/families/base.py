"""What the rest of vidllm needs to know of a family of models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.config import SamplingConfig
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.model.connectors.base import Connector, ConnectorDims
from vidllm.vision.tower import Preprocessing, Tower, TowerSource

CHECKED_POSITIONS = 8
"""On how many of a prompt's last positions an export's logits are compared."""


class ModelFamily(Protocol):
    """Builds the parts of the model that a spec describes, and prepares its inputs.

    Making one reads configs and the tokenizer. No weight is read until a method asks for it.
    """

    spec: ModelSpec
    llm_config: PreTrainedConfig
    chat: ChatFormat
    preprocessing: Preprocessing
    dims: ConnectorDims

    def __init__(self, spec: ModelSpec) -> None: ...

    @classmethod
    def tower_source(cls, weights: WeightsRef) -> TowerSource:
        """Return how the tower is stored in these files."""

    def processor(self, video: SamplingConfig, max_tokens: int | None = None) -> Processor:
        """Return what turns samples into this model's token ids, positions and pixels."""

    def load_tower(self, dtype: torch.dtype) -> Tower:
        """Return the pretrained tower, frozen and on the CPU."""

    def new_connector(self) -> Connector:
        """Return a connector whose weights are yet to be loaded."""

    def connector_weights(self, seed: int) -> Mapping[str, torch.Tensor]:
        """Return the connector's weights: the saved ones, or new ones that depend on the seed alone."""

    def empty_llm(self, dtype: torch.dtype) -> PreTrainedModel:
        """Return an LLM whose weights are yet to be loaded. Under `zero.Init` it is partitioned as it is built."""

    def load_llm(self, dtype: torch.dtype) -> PreTrainedModel:
        """Return the pretrained LLM on the CPU, with the adapters of earlier stages merged in, and without its own."""


class ReleasedFamily(ModelFamily, Protocol):
    """A family that transformers has a class for. Its models can be started from, and exported to."""

    @classmethod
    def describe_pretrained(cls, weights: WeightsRef, config: Mapping[str, Any]) -> Manifest:
        """Return the manifest for a model as transformers stores it, from the content of its config.json."""

    @classmethod
    def export(cls, model: ModelFamily, manifest: Manifest, folder: Path) -> Manifest:
        """Write a model in this family's transformers format, or raise `UnsupportedModel` and write nothing."""

    @classmethod
    def transformers_logits(cls, folder: Path, dtype: torch.dtype, frames: np.ndarray, question: str) -> torch.Tensor:
        """Return the logits [CHECKED_POSITIONS, vocabulary] that transformers alone gives for an export."""


class UnsupportedModel(Exception):
    """A transformers class cannot express the model. The message says why."""
