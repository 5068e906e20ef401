"""What a family decides about media: which frames it takes, how they stand in the prompt, and how they shrink."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from vidllm.config import SamplingConfig
from vidllm.data.media.planning import MediaInfo, Probe, Sampling
from vidllm.types import Example, FrameGroup, FramePlan, Media, Resize, Sample, VisualInput

UNLIMITED = sys.maxsize


class VideoSize(NamedTuple):
    """How large a video is once it is sampled and resized."""

    frames: int
    height: int
    width: int
    tokens: int
    """With the text that a pretrained model writes between frames."""


class WrittenMedium(NamedTuple):
    """A video, an image or a sound as it stands in a prompt."""

    text: str
    """With a SPAN for each unbroken run of visual tokens."""
    run_lengths: Sequence[int]
    groups: Sequence[FrameGroup]
    offsets: np.ndarray
    """Where each of the groups' tokens goes, counted through the runs; -1 for one that is unused."""
    sizes: Sequence[int] = ()
    """How many of the offsets each group has, if they differ in that."""

    @property
    def group_sizes(self) -> Sequence[int]:
        """How many of the offsets each group has."""
        return self.sizes or [len(self.offsets) // len(self.groups)] * len(self.groups)


class Drafting(Protocol):
    """Makes examples of one sample, whose media are planned and not decoded."""

    sample: Sample

    def within(self, budget: int) -> Example:
        """Return the example in which each medium takes at most so many tokens, if it can."""

    def with_plans(self, plans: Iterable[FramePlan]) -> Example:
        """Return the example with these plans."""


class MediaFormat(ABC):
    """One model's way with media, under one choice of `video` settings."""

    video: SamplingConfig
    """The settings in force, which a trained model keeps."""
    sampling: Sampling
    """The rate and the most frames that those come to."""
    fps: float | None
    """None if a video's length does not matter."""
    usual_size: Resize
    packing: dict[str, Any]
    """All that decides the pixels, as frame archives record it."""
    frames_per_group = 1
    """How many frames of a video the connector takes together."""
    frames_per_feature = 1
    """How many frames make one row of the tower's features."""
    window = 1
    """How many frames in a row the tower must get together."""
    states_times = False
    """Whether the prompt says when each frame appears."""
    per_question = False
    """Whether each user turn needs visual tokens of its own."""
    needs_size = True
    """Whether a medium's size affects its tokens."""
    is_two_way = False
    """Whether the tokens of a frame group see each other both ways, in the layers with a sliding window."""
    places_sound = False
    """Whether `position_ids` knows of sound. Otherwise a sound's tokens count as text there."""

    @abstractmethod
    def plan(self, media: Media, info: MediaInfo, budget: int = UNLIMITED, is_only_image: bool = True) -> FramePlan:
        """Return which frames to take, and at what size, so that they take at most `budget` tokens if they can."""

    @abstractmethod
    def write(self, plan: FramePlan, index: int, question: str) -> WrittenMedium:
        """Return what replaces the tag of an example's medium with this index, in a turn with this text."""

    @abstractmethod
    def attempts(self, draft: Drafting) -> Iterator[Example]:
        """Yield a sample's example, and then ever shorter ones for as long as the last is refused as too long."""

    @abstractmethod
    def largest_video(self) -> VideoSize:
        """Return the size of the largest video that the settings allow."""

    @abstractmethod
    def settings_within(self, tokens: int) -> SamplingConfig:
        """Return settings under which no video takes more than so many tokens."""

    @abstractmethod
    def describe(self) -> str:
        """Return a sentence that says which frames are taken."""

    @abstractmethod
    def noise_video(self) -> tuple[np.ndarray, VisualInput]:
        """Return a few frames of noise for checking an export, and the input that they become."""

    def label(self, plan: FramePlan, number: int) -> str:
        """Return the text before a medium that has so many of its kind before it in the sample."""
        return ""

    def cut_image(self, pixels: np.ndarray, plan: FramePlan) -> np.ndarray:
        """Return an image's planned frames or tiles, from the one frame that the decoder gave."""
        return pixels

    def position_ids(self, plans: Sequence[FramePlan], owners: np.ndarray, input_ids: np.ndarray) -> np.ndarray:
        """Return the positions. `owners` has the index of the plan that each token shows, or -1 for text."""
        return np.arange(len(owners))

    def check_example(self, example: Example, probe: Probe) -> None:  # noqa: B027
        """Raise `BadSample` if the text does not go with the media as they are planned."""

    def server_options(self, has_own_processor: bool) -> dict[str, dict[str, Any]]:
        """Return the options with which each server that can do so gives the model its frames, for a model card."""
        return {}

    def vllm_with_even_frames(self) -> dict[str, dict[str, Any]]:
        """Return `server_options` for vLLM alone, which then takes as many frames by its own spacing."""
        rate = {"fps": self.fps} if self.fps and not self.sampling.is_fixed else {}
        return {"vLLM": {"--media-io-kwargs": {"video": {"num_frames": self.sampling.max_frames} | rate}}}

    def explicit_settings(self) -> SamplingConfig:
        """Return `video` with the model's own defaults filled in."""
        settings = self.video.kept()
        if not settings.num_frames:
            settings.fps = self.fps
            settings.max_frames = self.sampling.max_frames
        return settings
