"""A model's second stream: its sound encoder, that encoder's connector, and how sound stands in its prompts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

import torch
from torch import nn
from transformers.initialization import no_init_weights
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import ModelSpec
from vidllm.artifacts.tensors import assign_weights, read_tensors
from vidllm.audio import whisper
from vidllm.audio.tower import AudioTower
from vidllm.data.processing.sound_format import SoundFormat
from vidllm.families import source_weights
from vidllm.model.connectors.chunked import SOUND


class Hearing(ABC):
    """Builds the encoder with which a model hears."""

    format: SoundFormat
    width: int
    """Of the encoder's features."""

    @abstractmethod
    def load_tower(self, dtype: torch.dtype) -> AudioTower:
        """Return the frozen encoder on the CPU."""

    @abstractmethod
    def count_tower_weights(self) -> int:
        """Return how large the encoder is, without reading it."""


class OwnHearing(Hearing):
    """That of a pretrained model with a sound encoder. The family's connector holds the one for sound."""

    def __init__(
        self, spec: ModelSpec, sound_format: SoundFormat, width: int, new_tower: Callable[[], AudioTower], names: str
    ) -> None:
        """`new_tower` gives an encoder without weights. Their `names` in the whole model begin as this pattern says."""
        self._spec = spec
        self._new_tower = new_tower
        self._names = names
        self.format = sound_format
        self.width = width

    def load_tower(self, dtype: torch.dtype) -> AudioTower:
        with no_init_weights():
            tower = self._new_tower()
        assign_weights(tower, source_weights.read(self._spec, self._names), dtype, self._spec.origins["llm"].name)
        tower = tower if tower.state_dict() else tower.to(dtype)  # Others have tables that must stay in fp32.
        return tower.eval().requires_grad_(False)

    def count_tower_weights(self) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in self._new_tower().parameters())


class WhisperHearing(Hearing):
    """What `model.audio_tower` adds: Whisper's encoder, and two linear layers."""

    def __init__(self, tower: WeightsRef, connector: WeightsRef | None, llm_dim: int) -> None:
        self._tower = tower
        self._connector = connector
        self._llm_dim = llm_dim
        self._config = whisper.read_settings(tower)[0]
        self.format = SoundFormat(whisper.count_tokens)
        self.width = whisper.STACKED * self._config.d_model

    def load_tower(self, dtype: torch.dtype) -> whisper.WhisperTower:
        return whisper.WhisperTower(self._tower, dtype).eval().requires_grad_(False)

    def count_tower_weights(self) -> int:
        with torch.device("meta"):
            return WhisperEncoder(self._config).num_parameters()

    def new_connector(self) -> nn.Module:
        """Return the module that maps features [tokens, width] to the LLM's [tokens, llm_dim], one by one."""
        return nn.Sequential(nn.Linear(self.width, self._llm_dim), nn.GELU(), nn.Linear(self._llm_dim, self._llm_dim))

    def saved_connector(self) -> Mapping[str, torch.Tensor] | None:
        """Return that module's weights, or None if it has not trained yet."""
        return read_tensors(self._connector.files(), {rf"{SOUND}\.": ""}) if self._connector else None
