"""Turn a Sample into an Example."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vidllm.config import SamplingConfig
from vidllm.data.annotations.media_tags import TAG
from vidllm.data.media.frame_sampling import Sampling, Timeline
from vidllm.data.media.read import Video
from vidllm.data.processing.chat_template import RESERVED, SPAN
from vidllm.data.processing.tokenization import ChatFormat, without_tags
from vidllm.errors import BadSample
from vidllm.types import (
    IGNORE_INDEX,
    Example,
    FrameGroup,
    Media,
    Message,
    Resize,
    Sample,
    VisualInput,
    VisualTokenLayout,
)

MediaReader = Callable[[Media, Sampling, Resize], Video]


class SizeEstimate(NamedTuple):
    """About how large a sample's example will be."""

    frames: int
    tokens: int
    known: bool
    """Whether every video's duration is known. If not, that video counts as a long one."""


class _Sequence(NamedTuple):
    """The part of an example that follows from the frames' times, without their pixels."""

    input_ids: np.ndarray
    labels: np.ndarray
    frame_groups: tuple[FrameGroup, ...]
    visual_positions: np.ndarray
    removed: str


@dataclass(frozen=True)
class Processor:
    """Turns a sample into an example: reads its media, writes its prompt and gives each visual token its position."""

    chat: ChatFormat
    layout: VisualTokenLayout
    resize: Resize
    video: SamplingConfig
    max_tokens: int | None = None
    """The limit for a training example, if there is one."""

    @property
    def sampling(self) -> Sampling:
        """Which frames are taken from a video, unless the sample is too long for them."""
        return Sampling(self.video.fps, self.video.max_frames, self.layout.frames_per_group)

    def __call__(self, sample: Sample, read: MediaReader) -> Example:
        """Return a training example of at most `max_tokens`. Frames go first, evenly, and then the end of the text."""
        if sample.error:
            raise BadSample(sample.error)
        limit, per_group = self.max_tokens or sys.maxsize, self.layout.frames_per_group
        groups = max(min(self.video.max_frames, self.layout.frames_within(limit)) // per_group, 1)
        while True:
            sampling = replace(self.sampling, max_frames=groups * per_group)
            videos = [read(media, sampling, self.resize) for media in sample.media]
            example = self.encode(sample, [self.visual_input(video) for video in videos])
            if len(example.input_ids) <= limit:
                return example
            if all(len(video.times) <= per_group for video in videos):
                return _truncate(example, limit)
            groups = self._groups_that_fit(sample, [Timeline(video.times, video.duration) for video in videos], limit)

    def visual_input(self, video: Video) -> VisualInput:
        """Return a decoded video or image as the tower takes it."""
        return VisualInput("video" if video.duration else "image", video.frames, video.times, video.duration)

    def encode(self, sample: Sample, inputs: Sequence[VisualInput], prompt: bool = False) -> Example:
        """Return the example for a sample whose media are read. With `prompt`, it ends where the answer begins."""
        sequence = self._tokenize(sample, [Timeline(visual.times, visual.duration) for visual in inputs], prompt)
        positions = np.arange(len(sequence.input_ids))
        return Example(sample=sample, position_ids=positions, visual_inputs=tuple(inputs), **sequence._asdict())

    def estimate_size(self, sample: Sample, duration_of: Callable[[Media, float], float | None]) -> SizeEstimate:
        """Return an example's size without decoding. It only guides load balancing, so it may be a little off."""
        if sample.error:
            raise BadSample(sample.error)
        timelines, known = [], True
        for media in sample.media:
            whole = media.duration or media.end or duration_of(media, self.video.fps)
            known &= whole is not None
            seconds = self.video.max_frames / self.video.fps
            if whole is not None:
                seconds = max(min(whole, media.end or whole) - (media.start or 0), 0)
            timelines.append(Timeline(self.sampling.moments(seconds) if seconds else np.zeros(1), seconds))
        frames = sum(len(timeline.starts) for timeline in timelines)
        tokens = len(self._tokenize(sample, timelines).input_ids)
        kept = min((self.max_tokens or tokens) / tokens, 1)
        return SizeEstimate(round(frames * kept), round(tokens * kept), known)

    def _tokenize(self, sample: Sample, timelines: Sequence[Timeline], prompt: bool = False) -> _Sequence:
        """The chat template sees one SPAN for each unbroken run of visual tokens, which is then widened to the run."""
        messages, spans = self._write_spans(sample.messages, timelines)
        tokens = self.chat.encode(messages, prompt, sample.tools, enough=None if prompt else self.max_tokens)
        if tokens.spans.sum() < len(spans):
            raise BadSample(
                f"it has over {self.max_tokens:,} tokens of text before a video. Raise data.max_sample_tokens."
            )
        per_group, separators = self.layout.tokens_per_group, self.layout.num_separator_tokens
        widths = np.ones(len(tokens.ids), np.int64)
        widths[tokens.spans] = [len(span) * per_group + separators for span in spans]
        visual_positions = [np.empty(0, np.int64)]
        for span, start in zip(spans, (np.cumsum(widths) - widths)[tokens.spans], strict=True):
            positions = start + per_group * np.arange(len(span))[:, None] + np.arange(per_group + separators)
            positions[:-1, per_group:] = -1  # Only the last group's separators are used.
            visual_positions.append(positions.ravel())
        return _Sequence(
            input_ids=np.repeat(tokens.ids, widths),
            labels=np.repeat(np.where(tokens.labelled, tokens.ids, IGNORE_INDEX), widths),
            frame_groups=tuple(group for span in spans for group in span),
            visual_positions=np.concatenate(visual_positions),
            removed=tokens.removed,
        )

    def _write_spans(
        self, messages: Sequence[Message], timelines: Sequence[Timeline]
    ) -> tuple[list[Message], list[list[FrameGroup]]]:
        """Return the messages with SPANs in place of their media tags, and the frame groups of each SPAN."""
        written: list[Message] = []
        spans: list[list[FrameGroup]] = []
        shown = range(0)
        for message in messages:
            role, text = message.role, message.content
            if reserved := RESERVED.search(text + message.reasoning_content + message.tool_use):
                raise BadSample(
                    f"its text holds the noncharacter U+{ord(reserved[0]):X}, which is reserved. Remove it."
                )
            if role == "assistant":
                written.append(message)
                continue
            if TAG in text:
                shown = range(shown.stop, shown.stop + text.count(TAG))
            elif self.layout.per_question and role == "user":
                text = f"{TAG}\n" * len(shown) + text
            question, (content, *rest) = without_tags(text), text.split(TAG)
            for index, following in zip(shown, rest, strict=False):
                visual, own_spans = self._describe(timelines[index])
                spans += [[FrameGroup(index, tuple(frames), question) for frames in s.tolist()] for s in own_spans]
                content += visual + following
            written.append(message._replace(content=content))
        return written, spans

    def _describe(self, timeline: Timeline) -> tuple[str, list[np.ndarray]]:
        """Return the text that replaces a video's tag, and for each SPAN in it the frames, as [groups, frames]."""
        count, per_group = len(timeline.starts), self.layout.frames_per_group
        # A still image fills its clip by repeating.
        groups = np.minimum(np.arange(-(-count // per_group) * per_group), count - 1).reshape(-1, per_group)
        if not self.video.timestamps or not timeline.duration:
            return SPAN, [groups]
        stamps = [f"{t[0]:.1f}s" if per_group == 1 else f"{t[0]:.1f}-{t[-1]:.1f}s" for t in timeline.starts[groups]]
        return "\n".join(f"{stamp}:{SPAN}" for stamp in stamps), list(groups[:, None])

    def _groups_that_fit(self, sample: Sample, timelines: Sequence[Timeline], limit: int) -> int:
        """Return the largest number of frame groups for each video with which the sample fits, or 1."""
        per_group = self.layout.frames_per_group
        low, high = 1, max(len(timeline.starts) for timeline in timelines) // per_group - 1
        while low < high:
            middle = (low + high + 1) // 2
            thinned = [_thin(timeline, middle * per_group) for timeline in timelines]
            fits = len(self._tokenize(sample, thinned).input_ids) <= limit
            low, high = (middle, high) if fits else (low, middle - 1)
        return low


def _truncate(example: Example, limit: int) -> Example:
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


def _thin(timeline: Timeline, count: int) -> Timeline:
    """Return about the times that reading only `count` frames would give."""
    times, count = timeline.starts, min(count, len(timeline.starts))
    return timeline._replace(starts=times[((np.arange(count) + 0.5) * len(times) / count).astype(int)])
