"""Whisper's encoder, which gives hearing to a model that has none."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import torch
from torch import nn
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.tensors import load_model, read_config, write_tensors
from vidllm.audio.tower import AudioTower, log_mel
from vidllm.errors import VidllmError
from vidllm.types import SAMPLE_RATE

STACKED = 5
"""So many of its 50 outputs a second stand side by side in one feature."""
SAMPLES_PER_TOKEN = STACKED * SAMPLE_RATE // 50
_WINDOWS_AT_ONCE = 8


def count_tokens(samples: int) -> int:
    """Return how many features a sound has: ten a second."""
    return -(-samples // SAMPLES_PER_TOKEN)


def read_settings(ref: WeightsRef) -> tuple[WhisperConfig, WhisperFeatureExtractor]:
    """Return a Whisper model's config and its feature extractor."""
    folder = ref.files(weights=False)
    config = read_config(folder)
    if not isinstance(config, WhisperConfig):
        raise VidllmError(
            f"model.audio_tower is a {config.model_type} model. Name a Whisper model, such as openai/whisper-small."
        )
    # The encoder's two convolutions halve the 100 frames of a second.
    return config, WhisperFeatureExtractor(config.num_mel_bins, chunk_length=config.max_source_positions // 50)


class WhisperTower(AudioTower):
    """Takes a sound in windows of 30 seconds, and fills the last with silence, as Whisper was trained."""

    def __init__(self, ref: WeightsRef, dtype: torch.dtype) -> None:
        super().__init__()
        config, self._extractor = read_settings(ref)
        self.encoder = load_model(WhisperEncoder, ref.files(), config, dtype, {r"(model\.)?encoder\.": ""})

    def forward(self, waveforms: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        length = self._extractor.n_samples
        by_sound = [waveform.split(length) for waveform in waveforms]
        windows = (window for of_sound in by_sound for window in of_sound)
        encoded: list[torch.Tensor] = []
        while chunk := list(islice(windows, _WINDOWS_AT_ONCE)):
            spectra = [log_mel(nn.functional.pad(w, (0, length - len(w))), self._extractor) for w in chunk]
            states = self.encoder(torch.stack(spectra).to(self.encoder.dtype)).last_hidden_state
            stacked = states.reshape(len(chunk), -1, STACKED * states.shape[-1])
            encoded += [rows[: count_tokens(len(window))].clone() for rows, window in zip(stacked, chunk, strict=True)]
        remaining = iter(encoded)
        return [torch.cat(list(islice(remaining, len(of_sound)))) for of_sound in by_sound]

    def save(self, folder: Path) -> None:
        """Write a folder that it can be loaded from, with no network."""
        write_tensors(folder, self.state_dict().items())
        self.encoder.config.save_pretrained(folder)
