"""Turn a Sample into an Example: read its media, write its prompt and give each visual token its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from vidllm.config import SamplingConfig
from vidllm.data.annotations.media_tags import TAG
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Video
from vidllm.data.processing.chat_template import RESERVED, SPAN
from vidllm.data.processing.tokenization import ChatFormat, without_tags
from vidllm.errors import BadSample
from vidllm.types import IGNORE_INDEX, Example, Media, Message, Resize, Sample, VisualTokenLayout

MediaReader = Callable[[Media, Sampling, Resize], Video]


class SizeEstimate(NamedTuple):
    frames: int
    tokens: int
    known: bool
    """If not, a video counts as a long one."""


class _Span(NamedTuple):
    """An unbroken run of visual tokens."""

    units: np.ndarray
    question: str


@dataclass(frozen=True)
class Processor:
    chat: ChatFormat
    layout: VisualTokenLayout
    resize: Resize
    video: SamplingConfig
    max_tokens: int

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.video.fps, self.video.max_frames, self.layout.frames_per_group)

    def __call__(self, sample: Sample, read: MediaReader) -> Example:
        """Make a training example of at most `max_tokens`. Frames go first, evenly, and then the end of the text."""
        if sample.error:
            raise BadSample(sample.error)
        per_group = self.layout.frames_per_group
        units = max(min(self.video.max_frames, self.layout.frames_within(self.max_tokens)) // per_group, 1)
        while True:
            sampling = replace(self.sampling, max_frames=units * per_group)
            videos = [read(media, sampling, self.resize) for media in sample.media]
            example = self.encode(sample, videos)
            if len(example.ids) <= self.max_tokens or all(len(video.times) <= per_group for video in videos):
                break
            units = self._groups_that_fit(sample, videos)
        if len(example.ids) > self.max_tokens:
            example = self._cut(example)
        return example

    def estimate_size(self, sample: Sample, duration_of: Callable[[Media, float], float | None]) -> SizeEstimate:
        """Work out an example's size without decoding. It only guides the dealing, so it may be a little off."""
        if sample.error:
            raise BadSample(sample.error)
        videos, known = [], True
        for media in sample.media:
            whole = media.duration or media.end or duration_of(media, self.video.fps)
            known &= whole is not None
            seconds = self.video.max_frames / self.video.fps
            if whole is not None:
                seconds = max(min(whole, media.end or whole) - (media.start or 0), 0)
            videos.append(Video(np.empty(0), self.sampling.moments(seconds) if seconds else np.zeros(1), seconds))
        frames, tokens = sum(len(video.times) for video in videos), len(self.encode(sample, videos).ids)
        kept = min(self.max_tokens / tokens, 1)
        return SizeEstimate(round(frames * kept), round(tokens * kept), known)

    def encode(self, sample: Sample, videos: Sequence[Video], prompt: bool = False) -> Example:
        """Lay out a sample whose media are read. With `prompt`, it ends where the model should answer."""
        messages, spans = self._write_spans(sample.messages, videos)
        tokens = self.chat.encode(messages, prompt, sample.tools, enough=0 if prompt else self.max_tokens)
        if tokens.spans.sum() < len(spans):
            raise BadSample(
                f"it has over {self.max_tokens:,} tokens of text before a video. Raise data.max_sample_tokens."
            )
        per_group, closing = self.layout.tokens_per_group, self.layout.num_separator_tokens
        widths = np.ones(len(tokens.ids), np.int64)
        widths[tokens.spans] = [len(span.units) * per_group + closing for span in spans]
        slots = [np.empty((0, per_group + closing), np.int64)]
        for span, start in zip(spans, (np.cumsum(widths) - widths)[tokens.spans], strict=True):
            places = start + per_group * np.arange(len(span.units))[:, None] + np.arange(per_group + closing)
            places[:-1, per_group:] = -1
            slots.append(places)
        return Example(
            sample=sample,
            ids=np.repeat(tokens.ids, widths),
            labels=np.repeat(np.where(tokens.labelled, tokens.ids, IGNORE_INDEX), widths),
            frames=tuple(video.frames for video in videos),
            times=tuple(video.times for video in videos),
            durations=tuple(video.duration for video in videos),
            units=np.concatenate([np.empty((0, self.layout.frames_per_group), np.int64), *(s.units for s in spans)]),
            slots=np.concatenate(slots),
            questions=tuple(span.question for span in spans for _ in span.units),
            removed=tokens.removed,
        )

    def _write_spans(self, messages: Sequence[Message], videos: Sequence[Video]) -> tuple[list[Message], list[_Span]]:
        first_frames = np.cumsum([0, *(len(video.times) for video in videos)])
        written: list[Message] = []
        spans: list[_Span] = []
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
                visual, groups = self._describe(videos[index])
                spans += [_Span(first_frames[index] + units, question) for units in groups]
                content += visual + following
            written.append(message._replace(content=content))
        return written, spans

    def _describe(self, video: Video) -> tuple[str, list[np.ndarray]]:
        """Return the text that replaces a video's tag, and the units of each SPAN in it."""
        count, per_group = len(video.times), self.layout.frames_per_group
        # A still image fills its clip by repeating.
        units = np.minimum(np.arange(-(-count // per_group) * per_group), count - 1).reshape(-1, per_group)
        if not self.video.timestamps or not video.duration:
            return SPAN, [units]
        times = video.times[units]
        stamps = [f"{unit[0]:.1f}s" if per_group == 1 else f"{unit[0]:.1f}-{unit[-1]:.1f}s" for unit in times]
        return "\n".join(f"{stamp}:{SPAN}" for stamp in stamps), list(units[:, None])

    def _groups_that_fit(self, sample: Sample, videos: Sequence[Video]) -> int:
        """Find the largest limit on each video's units that makes the sample fit, or 1."""
        per_group = self.layout.frames_per_group
        low, high = 1, max(len(video.times) for video in videos) // per_group - 1
        while low < high:
            middle = (low + high + 1) // 2
            thinned = [_thin(video, middle * per_group) for video in videos]
            fits = len(self.encode(sample, thinned).ids) <= self.max_tokens
            low, high = (middle, high) if fits else (low, middle - 1)
        return low

    def _cut(self, example: Example) -> Example:
        cut = replace(example, ids=example.ids[: self.max_tokens], labels=example.labels[: self.max_tokens])
        if not cut.labelled or example.slots.max(initial=0) >= self.max_tokens:
            lost = "media" if cut.labelled else "answer"
            raise BadSample(
                f"it has at least {len(example.ids):,} tokens even with the fewest frames, and cutting it to "
                f"{self.max_tokens:,} would lose its {lost}. Raise data.max_sample_tokens."
            )
        return cut


def _thin(video: Video, count: int) -> Video:
    """A stand-in with the length and about the times that reading `count` frames would give."""
    count = min(count, len(video.times))
    return replace(video, times=video.times[((np.arange(count) + 0.5) * len(video.times) / count).astype(int)])
