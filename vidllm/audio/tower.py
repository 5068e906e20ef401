"""What the rest of vidllm needs from a sound encoder, and the spectrogram that most of them take."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from vidllm.compat.torch import to_device

_FULL_SCALE = 32768
_FRAMES_AT_ONCE = 30_000


class AudioTower(nn.Module, ABC):
    """A frozen sound encoder, up to its connector."""

    @abstractmethod
    def forward(self, waveforms: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Map each [samples], from -1 to 1, to its features [tokens, width]. Its work's memory has a bound."""

    @torch.no_grad()
    def encode(self, sounds: Sequence[np.ndarray]) -> list[torch.Tensor]:
        """Return the features of each sound, given as int16 samples."""
        device = next(chain(self.parameters(), self.buffers())).device
        return self([to_device(np.array(samples), device) / _FULL_SCALE for samples in sounds])


def log_mel(waveform: torch.Tensor, extractor: Any) -> torch.Tensor:
    """Return the [bins, frames] that a `WhisperFeatureExtractor` gives, on the waveform's device and in fp32."""
    window = torch.hann_window(extractor.n_fft, device=waveform.device)
    filters = to_device(extractor.mel_filters.astype(np.float32), waveform.device)
    padded = nn.functional.pad(waveform[None], (extractor.n_fft // 2,) * 2, "reflect")[0]
    frames = padded.unfold(0, extractor.n_fft, extractor.hop_length)[:-1]
    powers = [torch.fft.rfft(part * window).abs().square() @ filters for part in frames.split(_FRAMES_AT_ONCE)]
    levels = torch.cat(powers).clamp(min=1e-10).log10().T
    return (levels.maximum(levels.max() - 8) + 4) / 4
