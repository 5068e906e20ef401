"""The interface of a processor, which turns a Sample into an Example, and what all processors share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vidllm.config import SamplingConfig
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Header, Video, lacks_times
from vidllm.data.media.resizing import ResizeRule
from vidllm.data.processing.chat_template import RESERVED
from vidllm.data.processing.tokenization import ChatFormat, Tokens
from vidllm.errors import BadSample
from vidllm.types import IGNORE_INDEX, Example, Media, Message, Resize, Sample, VisualInput

_LEAST_KEPT = 1 / 8
"""Media that a long text leaves less of than this no longer show what the text is about."""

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
    video: SamplingConfig
    """The settings in force, which a trained model keeps."""
    states_times = False
    """Whether the prompt says when each frame appears."""

    @abstractmethod
    def __call__(self, sample: Sample, read: MediaReader) -> Example:
        """Return a training example of at most `max_tokens`. If need be, its media shrink."""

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
    def settings_within(self, tokens: int) -> SamplingConfig:
        """Return settings under which no video takes more than so many tokens."""

    @abstractmethod
    def describe(self) -> str:
        """Return a sentence that says which frames are taken."""

    @abstractmethod
    def probe(self) -> tuple[np.ndarray, VisualInput]:
        """Return a few frames of noise for checking an export, and the input that they become."""

    def check(self, sample: Sample) -> None:
        """Raise `BadSample` if a sample cannot be used, as far as that shows without decoding."""
        if sample.error:
            raise BadSample(sample.error)
        for media in sample.media:
            self.require_times(media)

    def require_times(self, media: Media) -> None:
        """Raise `BadSample` if a medium's frames need times, and have none."""
        has_bounds = bool(media.start) or media.end is not None
        if (self.states_times or has_bounds) and not self.chat.format_2 and lacks_times(media):
            need = "it has a start or an end" if has_bounds else "the model's prompt states their times"
            raise BadSample(
                f"the rate of its frames is not known, and {need}. Give `frame_rate`, in frames a second, in the "
                "source or the record."
            )

    def within_limit(self, example: Example, whole: Example) -> Example:
        """Return an example whose media have shrunk from those of `whole`, if that has left it fit to train on."""
        limit = self.max_tokens
        if limit and len(example.input_ids) > limit:
            if self.chat.format_2:
                return _truncate(example, limit)
            raise BadSample(
                f"it has at least {len(example.input_ids):,} tokens even with the fewest frames, and cutting it to "
                f"{limit:,} would lose the end of its answer. Raise data.max_sample_tokens."
            )
        kept, had = (int((own.visual_positions >= 0).sum()) for own in (example, whole))
        is_crowded_out = limit and 2 * (len(example.input_ids) - kept) > limit
        if is_crowded_out and kept < _LEAST_KEPT * had and not self.chat.format_2:
            raise BadSample(
                f"its text leaves its media only {kept:,} of their {had:,} tokens. Raise data.max_sample_tokens."
            )
        return replace(example, is_shrunk=len(example.input_ids) < len(whole.input_ids) or whole.is_shrunk)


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


def _truncate(example: Example, limit: int) -> Example:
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
