"""The processor of a composed model, whose frames all have one size and whose connector decides the tokens."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vidllm.config import SamplingConfig
from vidllm.config.schema import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from vidllm.data.annotations.media_tags import TAG
from vidllm.data.media.frame_sampling import Sampling, evenly
from vidllm.data.media.read import Video, blank_frames
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.processor import (
    HeaderReader,
    MediaReader,
    Processor,
    SizeEstimate,
    VideoSize,
    clip_seconds,
    refuse_reserved,
    widen,
)
from vidllm.data.processing.tokenization import ChatFormat, without_tags
from vidllm.errors import BadSample
from vidllm.types import (
    Example,
    FrameGroup,
    Media,
    Message,
    Resize,
    Sample,
    VisualInput,
    VisualTokenLayout,
)


class Span(NamedTuple):
    """An unbroken run of visual tokens."""

    groups: list[FrameGroup]
    offsets: np.ndarray
    """Where in the run each of the groups' tokens goes; -1 for one that is unused."""


class ComposedProcessor(Processor):
    """Gives each frame group the tokens of the connector's layout. An image is a video of one frame."""

    def __init__(
        self,
        chat: ChatFormat,
        layout: VisualTokenLayout,
        resize: Resize,
        video: SamplingConfig,
        max_tokens: int | None = None,
    ) -> None:
        self.chat, self.layout, self.resize, self.max_tokens = chat, layout, resize, max_tokens
        self._size, self._timestamps = (resize.height, resize.width), video.timestamps
        self.frames_per_group = layout.frames_per_group
        self.video = video
        self.states_times = video.timestamps
        most = video.num_frames or video.max_frames or DEFAULT_MAX_FRAMES
        if video.max_tokens:
            most = min(most, layout.frames_within(video.max_tokens - layout.num_separator_tokens))
        self.sampling = Sampling(video.fps or DEFAULT_FPS, most, layout.frames_per_group, bool(video.num_frames))

    def __call__(self, sample: Sample, read: MediaReader) -> Example:
        self.check(sample)
        limit, per_group = self.max_tokens or sys.maxsize, self.layout.frames_per_group
        groups = max(self.largest_video().frames // per_group, 1)
        whole = None
        while True:
            sampling = replace(self.sampling, max_frames=groups * per_group)
            inputs = self._visual_inputs(videos := [read(media, sampling, self.resize) for media in sample.media])
            example = self.encode(sample, inputs)
            whole = whole or example
            if len(example.input_ids) <= limit:
                return self.within_limit(example, whole)
            if all(len(visual.times) <= per_group for visual in inputs if visual.kind == "video"):
                shorter = self._shorter(inputs, videos)
                return self.within_limit(self.encode(sample, shorter) if shorter else example, whole)
            groups = self._groups_that_fit(sample, inputs, limit)

    def read(self, media: Sequence[Media], read: MediaReader) -> tuple[VisualInput, ...]:
        for medium in media:
            self.require_times(medium)
        return self._visual_inputs([read(medium, self.sampling, self.resize) for medium in media])

    def encode(self, sample: Sample, inputs: Sequence[VisualInput], prompt: bool = False) -> Example:
        # The chat template sees one SPAN for each unbroken run of visual tokens, which is then widened to the run.
        messages, spans = self._write_spans(sample.messages, inputs)
        tokens = self.chat.encode(messages, prompt, sample.tools, enough=None if prompt else self.max_tokens)
        ids, labels, starts = widen(tokens, [span.offsets.max() + 1 for span in spans], self.max_tokens)
        positions = [np.where(s.offsets < 0, -1, start + s.offsets) for s, start in zip(spans, starts, strict=True)]
        return Example(
            sample=sample,
            input_ids=ids,
            labels=labels,
            position_ids=np.arange(len(ids)),
            visual_inputs=tuple(inputs),
            frame_groups=tuple(group for span in spans for group in span.groups),
            visual_positions=np.concatenate([np.empty(0, np.int64), *positions]),
            group_sizes=np.array([len(s.offsets) // len(s.groups) for s in spans for _ in s.groups], np.int64),
            removed=tokens.removed,
        )

    def estimate_size(self, sample: Sample, read_header: HeaderReader) -> SizeEstimate:
        if sample.error:
            raise BadSample(sample.error)
        inputs, known, fps = [], True, self.sampling.fps
        images = sum(media.kind == "image" for media in sample.media)
        for media in sample.media:
            whole = media.duration or media.end or read_header(media, fps, False).duration
            known &= whole is not None
            seconds = self.sampling.max_frames / fps if whole is None else clip_seconds(media, whole)
            if seconds:
                times = self.sampling.moments(seconds)
                inputs.append(VisualInput("video", blank_frames(len(times)), times, seconds))
            else:
                inputs.append(self._estimated_image(media, read_header, images))
        example = self.encode(sample, inputs)
        kept = min((self.max_tokens or sys.maxsize) / len(example.input_ids), 1)
        tokens, of_media = len(example.input_ids), int((example.visual_positions >= 0).sum())
        return SizeEstimate(round(example.num_frames * kept), round(tokens * kept), known, round(of_media * kept))

    def largest_video(self) -> VideoSize:
        frames = min(self.sampling.max_frames, self.layout.frames_within(self.max_tokens or sys.maxsize))
        return VideoSize(frames, *self._size, frames // self.layout.frames_per_group * self.layout.tokens_per_group)

    def settings_within(self, tokens: int) -> SamplingConfig:
        per_group = self.layout.tokens_per_group
        with_times = per_group + self._timestamps * len(self.chat.token_ids("\n100.5s:"))
        return self.video.model_copy(update={"max_tokens": max(tokens * per_group // with_times, 1)})

    def describe(self) -> str:
        if self.sampling.is_fixed:
            return f"Each video gives {self.sampling.max_frames:,} frames, evenly spaced."
        return f"Videos are sampled at {self.sampling.fps:g} fps, up to {self.sampling.max_frames:,} frames."

    def probe(self) -> tuple[np.ndarray, VisualInput]:
        frames = np.random.default_rng(0).integers(0, 256, (2, *self._size, 3), np.uint8)
        return frames, VisualInput("video", frames, np.zeros(2), duration=0)  # With no duration it gets no timestamps.

    def _visual_inputs(self, videos: Sequence[Video]) -> tuple[VisualInput, ...]:
        return tuple(video.as_input() for video in videos)

    def _shorter(self, inputs: Sequence[VisualInput], videos: Sequence[Video]) -> tuple[VisualInput, ...] | None:
        """Return the inputs with smaller images, if there is a way to make those smaller."""
        return None

    def _estimated_image(self, media: Media, read_header: HeaderReader, images: int) -> VisualInput:
        return VisualInput("image", blank_frames(1), np.zeros(1), 0)

    def _write_spans(
        self, messages: Sequence[Message], inputs: Sequence[VisualInput]
    ) -> tuple[list[Message], list[Span]]:
        """Return the messages with SPANs in place of their media tags, and what each SPAN stands for."""
        written: list[Message] = []
        spans: list[Span] = []
        shown = range(0)
        for message in messages:
            refuse_reserved(message)
            role, text = message.role, message.content
            if role == "assistant":
                written.append(message)
                continue
            if TAG in text:
                shown = range(shown.stop, shown.stop + text.count(TAG))
            elif self.layout.per_question and role == "user":
                text = f"{TAG}\n" * len(shown) + text
            question, (content, *rest) = without_tags(text), text.split(TAG)
            for index, following in zip(shown, rest, strict=False):
                visual, own_spans = self._spans(inputs[index], index, question)
                spans += own_spans
                content += visual + following
            written.append(message._replace(content=content))
        return written, spans

    def _spans(self, visual: VisualInput, index: int, question: str) -> tuple[str, list[Span]]:
        """Return the text that replaces a medium's tag, and what each SPAN in it stands for."""
        count, per_group = len(visual.times), self.layout.frames_per_group
        # A still image fills its clip by repeating.
        frames = np.minimum(np.arange(-(-count // per_group) * per_group), count - 1).reshape(-1, per_group)
        groups = [FrameGroup(index, tuple(own), question) for own in frames.tolist()]
        if not self._timestamps or not visual.duration:
            return SPAN, [self._span(groups)]
        stamps = [f"{t[0]:.1f}s" if per_group == 1 else f"{t[0]:.1f}-{t[-1]:.1f}s" for t in visual.times[frames]]
        return "\n".join(f"{stamp}:{SPAN}" for stamp in stamps), [self._span([group]) for group in groups]

    def _span(self, groups: list[FrameGroup]) -> Span:
        per_group, separators = self.layout.tokens_per_group, self.layout.num_separator_tokens
        offsets = per_group * np.arange(len(groups))[:, None] + np.arange(per_group + separators)
        offsets[:-1, per_group:] = -1  # Only the last group's separators are used.
        return Span(groups, offsets.ravel())

    def _groups_that_fit(self, sample: Sample, inputs: Sequence[VisualInput], limit: int) -> int:
        """Return the largest number of frame groups for each video with which the sample fits, or 1."""
        per_group = self.layout.frames_per_group
        low, high = 1, max(len(visual.times) for visual in inputs if visual.kind == "video") // per_group - 1
        while low < high:
            middle = (low + high + 1) // 2
            fits = len(self.encode(sample, [_thin(visual, middle * per_group) for visual in inputs]).input_ids) <= limit
            low, high = (middle, high) if fits else (low, middle - 1)
        return low


def _thin(visual: VisualInput, count: int) -> VisualInput:
    """Return a video with about the times that reading only `count` frames would give."""
    if visual.kind == "image" or count >= len(visual.times):
        return visual
    return replace(visual, pixels=blank_frames(count), times=visual.times[evenly(len(visual.times), count)])
