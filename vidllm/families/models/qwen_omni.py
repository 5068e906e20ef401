"""Qwen2.5-Omni and Qwen3-Omni: Qwen-VL models that hear, with sound and frames in the order of their time.

The thinker trains. The talker and the vocoder only make speech, and an export has them as they were.
"""

import copy
import sys
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.image_utils import SizeDict

from vidllm.audio.tower import AudioTower
from vidllm.compat.transformers import omni_track_arguments
from vidllm.config import SamplingConfig
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.media_format import WrittenMedium
from vidllm.data.processing.pretrained import PretrainedFormat
from vidllm.data.processing.sound_format import SoundFormat
from vidllm.families.base import Part
from vidllm.families.hearing import Hearing
from vidllm.families.models.qwen2_vl import Qwen2Vl, Qwen2VlFormat, Qwen25VlFormat
from vidllm.families.models.qwen3_vl import adding_deepstack
from vidllm.families.pretrained import PretrainedFamily
from vidllm.families.qwen_sound import OmniAudioTower, count_spectrogram_frames
from vidllm.families.qwen_vision import Mergers
from vidllm.model.connectors.base import Connector
from vidllm.model.traits import LlmTraits
from vidllm.types import FrameGroup, FramePlan

_PAIR_TOKENS = 128, 768
"""The fewest and the most that their processors give a pair of frames."""


def seconds_per_pair(plan: FramePlan) -> float:
    """Return how long each pair of a video's frames lasts, by the true rate of those that are taken."""
    return 2 / (plan.num_frames / plan.clip_seconds) if plan.clip_seconds else 1


class OmniFormat(Qwen2VlFormat):
    """Qwen2-VL's pictures, whose positions in time are on the clock by which the sound's tokens count."""

    places_sound = True
    is_told_rate = True
    rounds_positions: ClassVar[bool]
    shares_marks: ClassVar[bool]
    """Whether the two marks that open a video with sound have one position, as the two that close it then do."""

    def configure(self, limits: SamplingConfig) -> tuple[float, int]:
        shortest, longest = (tokens * self._token_side**2 for tokens in _PAIR_TOKENS)
        if self.hf_videos.size["longest_edge"] > longest:  # That is the size for images, which shares its file.
            self.hf_videos.size = SizeDict(shortest_edge=shortest, longest_edge=longest)
        return super().configure(limits)

    def write(self, plan: FramePlan, index: int, question: str) -> WrittenMedium:
        groups = [FrameGroup(index, (row,)) for row in range(self.count_groups(plan.num_frames))]
        tokens = len(groups) * self.tokens_per_group(*plan.size)
        return WrittenMedium(SPAN, [tokens], groups, np.arange(tokens))

    def position_ids(self, plans: Sequence[FramePlan], owners: np.ndarray, input_ids: np.ndarray) -> np.ndarray:
        """Return [3, tokens]. Unlike transformers' own function, it takes silent videos beside others."""
        positions = np.zeros((3, len(owners)), np.float32)
        done = 0
        following = np.float32(0)
        for index, plan in enumerate(plans):
            if plan.is_track:
                continue
            streams = [index, index + 1] if any(other.is_track for other in plans[index + 1 :][:1]) else [index]
            first, last = np.flatnonzero(np.isin(owners, streams))[[0, -1]]
            shared = int(self.shares_marks and len(streams) > 1)
            positions[:, done:first] = following + np.minimum(np.arange(first - done), first - done - 1 - shared)
            for stream in streams:
                tokens = owners == stream
                positions[:, tokens] = positions[0, first - 1] + 1 + self._offsets(plans[stream], tokens.sum())
            following = positions[:, last].max() + 1
            done = last + 1 + shared
            positions[:, last + 1 : done] = following
        positions[:, done:] = following + np.arange(len(owners) - done)
        return positions.astype(np.int64 if self.rounds_positions else np.float64)

    def processor_arguments(self) -> dict[str, Any]:
        return {"size": dict(self.hf_videos.size), "position_id_per_seconds": self.config.position_id_per_seconds}

    def track_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return omni_track_arguments(self.hf_processor), {"use_audio_in_video": True}

    def server_options(self, has_own_processor: bool) -> dict[str, dict[str, Any]]:
        return {}

    def _offsets(self, plan: FramePlan, tokens: int) -> np.ndarray:
        """Return a stream's positions from its start, computed in fp32 as transformers does."""
        if plan.sound:
            return np.arange(tokens, dtype=np.float32)
        rows, columns = (side // self._token_side for side in plan.size)
        grid = np.indices((self.count_groups(plan.num_frames), rows, columns), np.float32).reshape(3, -1)
        times = grid[0] * np.float32(seconds_per_pair(plan)) * np.float32(self.config.position_id_per_seconds)
        return np.stack([np.floor(times) if self.rounds_positions else times, *grid[1:]])


class Qwen25OmniFormat(OmniFormat, Qwen25VlFormat):
    """Qwen2.5-Omni's."""

    rounds_positions = True
    shares_marks = True


class Qwen3OmniFormat(OmniFormat):
    """Qwen3-Omni's."""

    rounds_positions = False
    shares_marks = False


@dataclass(frozen=True, kw_only=True)
class InterleavedSound(SoundFormat):
    """Writes a video's frames and its sound as one run, in which they take turns. Frames come first on a tie."""

    marks: tuple[str, str]
    positions_per_second: float
    positions_per_turn: int | None
    """How much time the two get in each of their turns. Without it, each token goes by its own time."""

    def joined(self, video: WrittenMedium, frames: FramePlan, track: WrittenMedium) -> WrittenMedium:
        pairs = np.arange(len(video.groups)).repeat(video.group_sizes)
        times = [pairs * seconds_per_pair(frames) * self.positions_per_second, track.offsets]
        order = np.concatenate(list(map(self._turns, times))).argsort(kind="stable")
        groups = [*video.groups, *track.groups]
        sizes = [*video.group_sizes, *track.group_sizes]
        return WrittenMedium(SPAN.join(self.marks), [len(order)], groups, order.argsort(), sizes)

    def _turns(self, times: np.ndarray) -> np.ndarray:
        """Return each token's turn. As in transformers' processor, a token is at most one turn after the last."""
        if not self.positions_per_turn:
            return times
        numbers = np.arange(len(times))
        return numbers + np.minimum.accumulate(times // self.positions_per_turn - numbers)


class Qwen25Omni(Qwen2Vl):
    """Qwen2.5-Omni: Qwen2.5-VL's tower and LLM, with 25 tokens for a second of sound."""

    model_type = "qwen2_5_omni"
    title = "Qwen2.5-Omni"
    section = "thinker_config"
    format_class: ClassVar[type[PretrainedFormat]] = Qwen25OmniFormat
    class_prefix = "Qwen2_5Omni"
    merger_class_name = "Qwen2_5OmniPatchMerger"
    sound_connector_parent = "audio_tower."
    sound_connector_names: ClassVar[tuple[str, ...]] = ("proj",)
    pads_sound = True

    @property
    def vision_class_name(self) -> str:  # type: ignore[override]
        """The name of transformers' class for the tower."""
        return f"{self.class_prefix}VisionEncoder"

    @property
    def hearing(self) -> Hearing:
        config = self.config
        processor = self.hf_processor
        extractor = processor.feature_extractor
        sound = InterleavedSound(
            lambda samples: self._sound_tokens(count_spectrogram_frames(extractor, self.pads_sound, samples)),
            marks=(processor.audio_bos_token, processor.audio_eos_token),
            positions_per_second=config.position_id_per_seconds,
            positions_per_turn=self._positions_per_turn(),
        )

        def new_tower() -> AudioTower:
            model = self._modeling(f"{self.class_prefix}AudioEncoder")(copy.deepcopy(config.audio_config))
            return OmniAudioTower(model, self.sound_connector_names, extractor, self.pads_sound, self._sound_tokens)

        return self._own_hearing(sound, config.audio_config.d_model, new_tower)

    def new_connector(self) -> Connector:
        connector = self._new_mergers()
        connector.sound = nn.Sequential(OrderedDict(zip(self.sound_connector_names, self._sound_layers(), strict=True)))
        return connector

    def media_format(self, video: SamplingConfig, max_tokens: int | None) -> PretrainedFormat:
        return PretrainedFamily.media_format(self, video, max_tokens)

    def stored_name(self, part: Part, name: str) -> str:
        stored = super().stored_name(part, name)
        if hasattr(sys.modules[self.model_class.__module__], f"{self.class_prefix}ThinkerModel"):
            return stored
        return name if part == "llm" else stored.removeprefix("model.")  # Older thinkers hold their parts directly.

    def _positions_per_turn(self) -> int | None:
        return int(self.config.seconds_per_chunk * self.config.position_id_per_seconds)

    def _new_mergers(self) -> Connector:
        return super().new_connector()

    def _sound_layers(self) -> list[nn.Module]:
        return [nn.Linear(self.config.audio_config.d_model, self.dims.llm_dim)]

    def _sound_tokens(self, frames: int) -> int:
        return (frames + 1) // 4

    def _llm_traits(self, config: PreTrainedConfig) -> LlmTraits:
        layers = len(getattr(self.config.vision_config, "deepstack_visual_indexes", ()))
        decoder = self._modeling(f"{self.class_prefix}ThinkerTextModel")
        return LlmTraits(config, self.llm_like, layers, adding_deepstack if layers else None, decoder)


class Qwen3Omni(Qwen25Omni):
    """Qwen3-Omni: the tower and the LLM of Qwen3-VL's mixture of experts, with 13 tokens for a second of sound."""

    model_type = "qwen3_omni_moe"
    title = "Qwen3-Omni"
    llm_like = "qwen3_moe"
    format_class = Qwen3OmniFormat
    class_prefix = "Qwen3OmniMoe"
    connector_names = ("merger", "merger_list")
    sound_connector_names = ("proj1", "act", "proj2")
    pads_sound = False

    def _positions_per_turn(self) -> None:
        return None

    def _new_mergers(self) -> Connector:
        merger = self._modeling(f"{self.class_prefix}VisionPatchMerger")
        config = self.config.vision_config
        deepstack = [merger(config, use_postshuffle_norm=True) for _ in range(self.llm_traits.extra_inputs)]
        return Mergers(merger(config), deepstack, self._tower_width, self.dims, "merger_list")

    def _sound_layers(self) -> list[nn.Module]:
        config = self.config.audio_config
        return [nn.Linear(config.d_model, config.d_model), ACT2FN[config.activation_function], *super()._sound_layers()]

    def _sound_tokens(self, frames: int) -> int:
        """Three convolutions each halve the frames of a second, rounding up."""
        second = 2 * self.config.audio_config.n_window
        return frames // second * -(-second // 8) + -(-(frames % second) // 8)
