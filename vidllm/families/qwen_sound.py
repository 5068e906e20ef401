"""The sound encoder of Qwen's Omni models."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from vidllm.audio.tower import AudioTower, log_mel
from vidllm.compat.transformers import omni_sound_arguments, set_attention_implementation
from vidllm.model.ops.frame_attention import FRAME_ATTENTION

_WINDOWS_IN_A_PART = 16
"""How many of the windows within which the encoder attends make one part of a long sound."""
_FRAMES_IN_A_CALL = 12_800
"""Parts share a call up to this size. For a few seconds of sound, the kernels take longer to launch than to run."""


class OmniAudioTower(AudioTower):
    """The sound encoder without its last linear layers. It never waits for the GPU."""

    def __init__(
        self,
        model: PreTrainedModel,
        connector_names: Sequence[str],
        extractor: Any,
        pads: bool,
        count_tokens: Callable[[int], int],
    ) -> None:
        """With `pads`, silence follows a sound, so that its last samples have a frame of the spectrogram too.

        `count_tokens` gives the features for so many frames.
        """
        super().__init__()
        self.audio_tower = model
        self._extractor = extractor
        self._pads = pads
        self._count_tokens = count_tokens
        self._window = getattr(model.config, "n_window_infer", 2 * model.config.n_window)
        for name in connector_names:
            setattr(model, name, nn.Identity())
        set_attention_implementation(model, FRAME_ATTENTION)

    def forward(self, waveforms: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        by_sound = list(map(self._parts, waveforms))
        encoded = chain.from_iterable(map(self._encode, self._calls(chain(*by_sound))))
        return [torch.cat(list(islice(encoded, len(parts)))) for parts in by_sound]

    def _parts(self, waveform: torch.Tensor) -> Sequence[torch.Tensor]:
        """Return the spectrogram, whose floor depends on the whole sound, in parts. The last takes what is left."""
        padded = nn.functional.pad(waveform, (0, self._pads * self._extractor.n_fft))
        frames = count_spectrogram_frames(self._extractor, self._pads, len(waveform))
        size = _WINDOWS_IN_A_PART * self._window
        return log_mel(padded, self._extractor)[:, :frames].tensor_split([*range(size, frames - size + 1, size)], 1)

    def _calls(self, parts: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """Group the parts. A very short one goes alone, as Qwen3-Omni would hear the padding that others give it."""
        call: list[torch.Tensor] = []
        for part in parts:
            lengths = [one.shape[1] for one in (*call, part)]
            if call and (sum(lengths) > _FRAMES_IN_A_CALL or min(lengths) < 2 * self.audio_tower.n_window):
                yield call
                call = []
            call.append(part)
        if call:
            yield call

    def _encode(self, parts: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        lengths = [part.shape[1] for part in parts]
        spectrogram = torch.cat(list(parts), 1).to(self.audio_tower.dtype)
        output = self.audio_tower(**omni_sound_arguments(self.audio_tower, spectrogram, lengths))
        return output.last_hidden_state.split(list(map(self._count_tokens, lengths)))


def count_spectrogram_frames(extractor: Any, pads: bool, samples: int) -> int:
    """Return how many frames the spectrogram of so many samples has."""
    return (samples + pads * (extractor.hop_length - 1)) // extractor.hop_length
