"""The interface of a processor, which turns a Sample into an Example, and what all processors share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Header, Video
from vidllm.data.media.resizing import ResizeRule
from vidllm.data.processing.chat_template import RESERVED
from vidllm.data.processing.tokenization import ChatFormat, Tokens
from vidllm.errors import BadSample
from vidllm.types import IGNORE_INDEX, Example, Media, Message, Resize, Sample, VisualInput

MediaReader = Callable[[Media, Sampling, Resize | ResizeRule], Video]
Prepare = Callable[[Sample, MediaReader], Example]
"""A processor itself, or one that looks in the cache first."""
HeaderReader = Callable[[Media, float, bool], Header]


class SizeEstimate(NamedTuple):
    """About how large a sample's example will be."""

    frames: float
    """The tower's work, in frames of its usual size."""
    tokens: int
    known: bool
    """Whether every video's duration is known. If not, that video counts as a long one."""
    media_tokens: int
    """How many of the tokens its media take."""


class VideoSize(NamedTuple):
    """How large a video is once it is sampled and resized."""

    frames: int
    height: int
    width: int
    tokens: int
    """With the text that a released model writes between frames."""


class Processor(ABC):
    """Turns a sample into an example: reads its media, writes its prompt and gives each token its position."""

    chat: ChatFormat
    sampling: Sampling
    """Which frames are taken from a video, unless the sample is too long for them."""
    resize: Resize | ResizeRule
    max_tokens: int | None
    """The limit for a training example, if there is one."""
    frames_per_group = 1
    """How many frames of a video the connector takes together."""
    frames_per_feature = 1
    """How many frames make one row of the tower's features."""

    @abstractmethod
    def __call__(self, sample: Sample, read: MediaReader) -> Example:
        """Return a training example of at most `max_tokens`. Its media shrink first, and then its text is cut."""

    @abstractmethod
    def read(self, media: Sequence[Media], read: MediaReader) -> tuple[VisualInput, ...]:
        """Return the media of one conversation as the tower takes them, whatever the conversation's length."""

    @abstractmethod
    def encode(self, sample: Sample, inputs: Sequence[VisualInput], prompt: bool = False) -> Example:
        """Return the example for a sample whose media are read. With `prompt`, it ends where the answer begins."""

    @abstractmethod
    def estimate_size(self, sample: Sample, read_header: HeaderReader) -> SizeEstimate:
        """Return an example's size without decoding. It only guides load balancing, so it may be a little off."""

    @abstractmethod
    def largest_video(self) -> VideoSize:
        """Return the size of the largest video that the settings allow."""

    @abstractmethod
    def describe(self) -> str:
        """Return a sentence that says which frames are taken."""

    @abstractmethod
    def probe(self) -> tuple[np.ndarray, VisualInput]:
        """Return a few frames of noise for checking an export, and the input that they become."""


def refuse_reserved(message: Message) -> None:
    """Raise `BadSample` if a message holds a character that vidllm uses as a mark."""
    if reserved := RESERVED.search(message.content + message.reasoning_content + message.tool_use):
        raise BadSample(f"its text holds the noncharacter U+{ord(reserved[0]):X}, which is reserved. Remove it.")


def widen(tokens: Tokens, runs: Sequence[int], limit: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Widen each SPAN to its run of visual tokens. Return the ids, the labels and where each run starts."""
    if tokens.spans.sum() < len(runs):
        raise BadSample(f"it has over {limit:,} tokens of text before a video. Raise data.max_sample_tokens.")
    widths = np.ones(len(tokens.ids), np.int64)
    widths[tokens.spans] = runs
    labels = np.where(tokens.labelled, tokens.ids, IGNORE_INDEX)
    return np.repeat(tokens.ids, widths), np.repeat(labels, widths), (np.cumsum(widths) - widths)[tokens.spans]


def clip_seconds(media: Media, duration: float) -> float:
    """Return the length of the part of a video that its bounds select."""
    return max(min(duration, media.end or duration) - (media.start or 0), 0)


def truncate(example: Example, limit: int) -> Example:
    """Return the example without the end of its text. One that would lose media or all its labels is bad."""
    cut = replace(
        example,
        input_ids=example.input_ids[:limit],
        labels=example.labels[:limit],
        position_ids=example.position_ids[..., :limit],
    )
    if not cut.num_label_tokens or example.visual_positions.max(initial=0) >= limit:
        lost = "media" if cut.num_label_tokens else "answer"
        raise BadSample(
            f"it has at least {len(example.input_ids):,} tokens even with the fewest frames, and cutting it to "
            f"{limit:,} would lose its {lost}. Raise data.max_sample_tokens."
        )
    return cut
