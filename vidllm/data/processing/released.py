"""The processor of a released model. It asks transformers' own processor which frames, sizes and prompt to use."""

import hashlib
import json
import re
import sys
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from vidllm.config import SamplingConfig
from vidllm.config.schema import DEFAULT_FPS
from vidllm.data.annotations.media_tags import TAG
from vidllm.data.media.frame_sampling import Sampling, SamplingRule, Timeline
from vidllm.data.media.read import blank_frames, lacks_times
from vidllm.data.media.resizing import FrameResizer, ResizeRule, TorchResize
from vidllm.data.processing.chat_template import SPAN, MediaPrompt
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
from vidllm.data.processing.stock_pixels import normalization_of
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample
from vidllm.types import Example, FrameGroup, Media, Message, Resize, Sample, VisualInput

PROBE_FPS = 2
_PIXEL_SETTINGS = (
    *("size", "resample", "patch_size", "merge_size", "min_frames", "cap_pixels_per_frame", "max_image_size"),
    *("do_image_splitting", "min_patches", "max_patches"),
)
ANY_CLIP_FPS = 1000
_UNLIMITED = sys.maxsize
_MOST_FRAMES = 1_000_000  # For estimates, whatever a header claims.
_USUAL_SIZE, _USUAL_RATE = (1080, 1920), 30  # Of a video whose header is not known.


@contextmanager
def _refusing_as_bad_sample() -> Iterator[None]:
    try:
        yield
    except (ValueError, ZeroDivisionError) as error:
        raise BadSample(f"the model's processor refuses its media: {str(error).rstrip('.')}.") from None


class ReleasedProcessor(Processor):
    """Gives the token ids, positions and pixels that the model's own processor does. A family fills in the rest.

    A *budget* here is the most tokens that one video or image may take, with the text around its frames.
    """

    resize: ResizeRule

    def __init__(
        self,
        chat: ChatFormat,
        stock: Any,
        config: Any,
        usual_size: Resize,
        video: SamplingConfig,
        max_tokens: int | None,
        format_2: bool,
    ) -> None:
        """`stock` is transformers' processor, which gets the `video` settings, and `config` its model's config.

        With `format_2`, frames are picked and sized as for a model of that format.
        """
        self.chat, self.stock, self.video, self.max_tokens = chat, stock, video, max_tokens
        self.config = config
        self.format_2 = format_2
        self._usual_pixels = usual_size.height * usual_size.width
        if video.num_frames:  # At such a rate a processor takes that many.
            self._limits = video.model_copy(update={"fps": ANY_CLIP_FPS, "max_frames": video.num_frames})
        else:
            self._limits = video
        self.fps, most = self._configure(stock.video_processor, self._limits)
        is_set = self._limits.fps is not None or (self._limits.max_frames is not None and self.fps is not None)
        is_fixed = bool(video.num_frames)
        fps = DEFAULT_FPS if is_fixed else self.fps or DEFAULT_FPS
        if format_2 and is_set:
            self.sampling = Sampling(fps, most, is_fixed=is_fixed)
        else:
            self.sampling = SamplingRule(fps, most, is_fixed=is_fixed, rule=self._own_indices, format_2=format_2)
        self.resize = ResizeRule(
            partial(self._resize_within, _UNLIMITED), self._describe_settings(), takes_coded_width=not format_2
        )
        tokens = map(re.escape, {stock.image_token, stock.video_token})
        self._runs = re.compile("|".join(f"(?:{token})+" for token in tokens))
        short, long = (self._text_length(groups) for groups in (2, 4))
        self._text_per_group = (long - short) // 2
        bare = self.chat.encode([Message("user", SPAN)], prompt=True, media=[MediaPrompt("video", "")])
        self._text_per_video = short - 2 * self._text_per_group - len(bare.ids)

    # What a family provides.

    @abstractmethod
    def _configure(self, videos: Any, limits: SamplingConfig) -> tuple[float | None, int]:
        """Give transformers' video processor the run's settings. Return the rate, if any, and the most frames."""

    @abstractmethod
    def _frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        """Return how to resize a video's frames. If it can, each frame group gets at most `most_tokens`."""

    @abstractmethod
    def _tokens_per_group(self, height: int, width: int) -> int:
        """Return the tokens of one frame group, or of one tile, of this size."""

    @abstractmethod
    def _image(self, pixels: np.ndarray, most_tokens: int) -> VisualInput:
        """Return an image [height, width, 3] resized or cut into tiles. If it can, it gets at most `most_tokens`."""

    @abstractmethod
    def _image_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Return the number of tiles, and their height and width, that `_image` gives without a limit."""

    @abstractmethod
    def _stock_inputs(self, visual: VisualInput) -> dict[str, Any]:
        """Return as much of transformers' processed inputs as its processor needs to write this medium's text."""

    def sampling_arguments(self, count: int, rate: float) -> dict[str, Any]:
        """Return what the processor's `sample_frames` must be told for a video of so many frames at this rate."""
        return {"fps": self.fps}

    def _check_coordinates(self, example: Example) -> None:
        """Raise `BadSample` if the text has places in pixels that do not hold for the resized media."""

    def _position_ids(self, inputs: Sequence[VisualInput], owners: np.ndarray) -> np.ndarray:
        """Return the positions. `owners` has the index of the input that each token shows, or -1 for text."""
        return np.arange(len(owners))

    # What all families share.

    def __call__(self, sample: Sample, read: MediaReader) -> Example:
        self.check(sample)
        limit, before = self.max_tokens or _UNLIMITED, None
        room = budget = max(limit - self._text_tokens(sample), 1) if sample.media else 1
        # The media as they will be served. Format 2 has no such first try, and its shards no such frames.
        whole = None if self.format_2 else self.encode(sample, self.read(sample.media, read))
        example = whole
        while example is None or len(example.input_ids) > limit:
            inputs = [self._read(media, read, budget) for media in sample.media]
            example = self.encode(sample, inputs)
            excess = len(example.input_ids) - limit
            if excess <= 0 or budget == 1:
                break
            costs = [self._cost(visual.pixels.shape, visual.kind == "video") for visual in inputs]
            ceiling = budget // 2 if costs == before else budget - 1  # Some media cannot shrink.
            share = _fair_share(costs, sum(costs) * room // (room + excess))
            budget, before = max(min(share, ceiling), 1), costs
        example = self.within_limit(example, whole or example)
        if not self.chat.format_2:
            self._check_coordinates(example)
        return example

    def check(self, sample: Sample) -> None:
        super().check(sample)
        prompts = [message.content for message in sample.messages if message.role != "assistant"]
        found = self._runs.search("\n".join(prompts).replace(TAG, "")) if sample.media else None
        if found and not self.chat.format_2:
            raise BadSample(
                f"its text has the model's own placeholder {found[0]:.40}. Write <video> or <image> in its place, "
                "without the marks around it."
            )

    def read(self, media: Sequence[Media], read: MediaReader) -> tuple[VisualInput, ...]:
        for medium in media:
            self.require_times(medium)
        return tuple(self._read(medium, read, _UNLIMITED) for medium in media)

    def encode(self, sample: Sample, inputs: Sequence[VisualInput], prompt: bool = False) -> Example:
        messages = _with_spans(sample.messages)
        shown = inputs[: sum(message.content.count(SPAN) for message in messages)]  # A prompt may end before some.
        written = [self._write(visual) for visual in shown]
        enough, media = None if prompt else self.max_tokens, [own for own, _ in written]
        enough = enough and enough + sum(len(own.text) for own in media)  # The media must be reached, to be shrunk.
        tokens = self.chat.encode(messages, prompt, sample.tools, enough, media)
        runs = [(index, length) for index, (_, lengths) in enumerate(written) for length in lengths]
        ids, labels, starts = widen(tokens, [length for _, length in runs], self.max_tokens)
        owners = np.full(len(ids), -1)
        for (index, length), start in zip(runs, starts, strict=True):
            owners[start : start + length] = index
        rows = [range(self._groups(len(visual.pixels))) for visual in shown]
        sizes = [sum(lengths) // len(own) for (_, lengths), own in zip(written, rows, strict=True)]
        return Example(
            sample=sample,
            input_ids=ids,
            labels=labels,
            position_ids=self._position_ids(shown, owners),
            visual_inputs=tuple(inputs),
            frame_groups=tuple(FrameGroup(index, (row,)) for index, own in enumerate(rows) for row in own),
            visual_positions=np.flatnonzero(owners >= 0),
            group_sizes=np.repeat(sizes, list(map(len, rows))).astype(np.int64),
            removed=tokens.removed,
        )

    @_refusing_as_bad_sample()
    def estimate_size(self, sample: Sample, read_header: HeaderReader) -> SizeEstimate:
        if sample.error:
            raise BadSample(sample.error)
        pixels, tokens, known, text = 0, 0, True, self._text_tokens(sample)
        for media in sample.media:
            header = read_header(media, self.sampling.fps, True)
            whole, size = media.duration or media.end or header.duration, header.size or _USUAL_SIZE
            known &= whole is not None and header.size is not None
            seconds = self.sampling.max_frames / self.sampling.fps if whole is None else clip_seconds(media, whole)
            rate = header.rate or _USUAL_RATE
            frames, height, width = self._video_size(seconds, rate, *size)[:3] if seconds else self._image_shape(*size)
            pixels += self._groups(frames) * self.frames_per_group * height * width
            tokens += self._cost((frames, height, width), seconds > 0) + (self._text_per_video if seconds else 0)
        kept = min((self.max_tokens or _UNLIMITED) / (text + tokens), 1)
        frames_worth = pixels * kept / self._usual_pixels
        return SizeEstimate(frames_worth, round((text + tokens) * kept), known, round(tokens * kept))

    def largest_video(self) -> VideoSize:
        # Sizes are rounded down, which costs small frames the most. So a shorter video may have more tokens.
        lengths = np.geomspace(self.sampling.max_frames / self.sampling.fps + 1, 1, 24)
        return max(
            (self._video_size(seconds, _USUAL_RATE, *_USUAL_SIZE) for seconds in lengths), key=lambda v: v.tokens
        )

    def settings_within(self, tokens: int) -> SamplingConfig:
        most = self.sampling.max_frames
        smallest = self._frame_resize(most, *_USUAL_SIZE, most_tokens=0).sizes[-1]
        cost = self._tokens_per_group(*smallest) + self._text_per_group
        groups = max(min((tokens - self._text_per_video) // cost, self._groups(most)), 1)
        changes = {"max_tokens": max(tokens - self._text_per_video - groups * self._text_per_group, 1)}
        if groups < self._groups(most):
            changes["num_frames" if self.video.num_frames else "max_frames"] = groups * self.frames_per_group
        return self.video.model_copy(update=changes)

    def describe(self) -> str:
        most = f"{self.sampling.max_frames:,}"
        amount = (
            f"at {self.fps:g} fps, up to {most} frames"
            if self.fps and not self.sampling.is_fixed
            else f"evenly, to {most} frames"
        )
        chooser = "the model's own processor" if isinstance(self.sampling, SamplingRule) else "vidllm"
        tokens = f" and {self.video.max_tokens:,} tokens" if self.video.max_tokens else ""
        return f"Videos are sampled {amount}{tokens}. The frames are picked by {chooser}."

    def probe(self) -> tuple[np.ndarray, VisualInput]:
        frames = np.random.default_rng(0).integers(0, 256, (4, 90, 120, 3), np.uint8)
        # An export's processor knows nothing of budgets.
        resized = FrameResizer(ResizeRule(partial(self._frame_resize, most_tokens=_UNLIMITED), ""), len(frames))
        pixels, seconds = np.stack([resized(Image.fromarray(frame)) for frame in frames]), len(frames) / PROBE_FPS
        return frames, VisualInput("video", pixels, np.arange(len(frames)) / PROBE_FPS, seconds, seconds)

    @_refusing_as_bad_sample()
    def _read(self, media: Media, read: MediaReader, budget: int) -> VisualInput:
        limit = None if budget == _UNLIMITED else budget
        resize = replace(self.resize, rule=partial(self._resize_within, budget), token_limit=limit)
        frames = self._frames_within(budget, 1, 1)
        sampling = self.sampling
        if not self.format_2 and lacks_times(media):  # A list of frames has been sampled already.
            sampling = replace(sampling, rule=_all_frames)  # type: ignore[call-arg]
        while True:
            video = read(media, replace(sampling, max_frames=frames), resize)
            if not video.duration:
                image = self._image(video.frames[0], budget)
                return replace(image, normalization=normalization_of(self.stock.image_processor))
            frames = self._frames_within(budget, *video.frames.shape[1:3])
            if len(video.times) <= frames:
                return video.as_input(clip_seconds(media, video.duration))

    def _video_size(self, seconds: float, rate: float, height: int, width: int) -> VideoSize:
        budget, count = self.max_tokens or _UNLIMITED, min(max(round(seconds * rate), 1), _MOST_FRAMES)
        frames = len(self.sampling.choose(Timeline(np.arange(count) * seconds / count, seconds)))
        height, width = self._resize_within(budget, frames, height, width).sizes[-1]
        frames = min(frames, self._frames_within(budget, height, width))
        return VideoSize(frames, height, width, self._cost((frames, height, width), is_video=True))

    def _own_indices(self, count: int, rate: float) -> np.ndarray:
        if count <= self.frames_per_group:
            return np.arange(count)
        metadata = VideoMetadata(count, rate, duration=count / rate)
        chosen = self.stock.video_processor.sample_frames(metadata, **self.sampling_arguments(count, rate))
        chosen = np.asarray(chosen).clip(0, count - 1)
        return chosen if self.format_2 else chosen[: self.sampling.max_frames]  # Rounding can add one.

    def _resize_within(self, budget: int, frames: int, height: int, width: int) -> TorchResize:
        groups = self._groups(frames)
        most = min(budget // groups - self._text_per_group, self._own_token_limit // groups)
        return self._frame_resize(frames, height, width, most)

    def _frames_within(self, budget: int, height: int, width: int) -> int:
        """Return how many frames of this size a video may have, but at least one group's."""
        tokens = max(self._tokens_per_group(height, width), 1)
        groups = min(budget // (tokens + self._text_per_group), self._own_token_limit // tokens)
        return min(max(groups, 1) * self.frames_per_group, self.sampling.max_frames)

    @property
    def _own_token_limit(self) -> int:
        """`video.max_tokens` is left to transformers' processor, except for a model of format 2."""
        return (self.format_2 and self.video.max_tokens) or _UNLIMITED

    def _groups(self, frames: int) -> int:
        return -(-frames // self.frames_per_group)

    def _cost(self, shape: Sequence[int], is_video: bool) -> int:
        frames, height, width, *_ = shape
        return self._groups(frames) * (self._tokens_per_group(height, width) + is_video * self._text_per_group)

    def _write(self, visual: VisualInput) -> tuple[MediaPrompt, list[int]]:
        """Return a medium's text, and the length of each run of visual tokens in it."""
        write = self.stock.replace_video_token if visual.kind == "video" else self.stock.replace_image_token
        # At a rate of 1 a frame's index is its real time, which also holds for a video of varying rate.
        metadata = VideoMetadata(len(visual.times), 1, duration=round(visual.duration, 3))
        metadata.frames_indices = visual.times.tolist()
        text = write(self._stock_inputs(visual) | {"video_metadata": [metadata]}, 0)
        lengths = [run.count(run[: run.index(">") + 1]) for run in self._runs.findall(text)]
        return MediaPrompt(visual.kind, self._runs.sub(SPAN, text)), lengths

    def _text_length(self, groups: int) -> int:
        """Return the tokens of text in a video of so many frame groups."""
        frames = groups * self.frames_per_group
        size = self._frame_resize(frames, 90, 120, _UNLIMITED).sizes[-1]
        prompt, runs = self._write(VisualInput("video", blank_frames(frames, *size), np.zeros(frames), 1, 1))
        return len(self.chat.encode([Message("user", SPAN)], prompt=True, media=[prompt]).ids) - len(runs)

    def _text_tokens(self, sample: Sample) -> int:
        """Return the tokens that a sample has without its media."""
        media = [MediaPrompt("video", "")] * len(sample.media)
        return len(self.chat.encode(_with_spans(sample.messages), False, sample.tools, self.max_tokens, media).ids)

    def _describe_settings(self) -> str:
        """Say all that decides the pixels of videos and images, for packed shards and the cache."""
        stored = [
            {
                key: dict(value) if isinstance(value, SizeDict) else value
                for key in _PIXEL_SETTINGS
                if (value := getattr(own, key, None))
            }
            for own in (self.stock.video_processor, self.stock.image_processor)
        ]
        digest = hashlib.sha256(json.dumps([stored, self.fps, self.sampling.max_frames], sort_keys=True).encode())
        settings = {f"video.{key}": getattr(self._limits, key) for key in ("fps", "max_frames", "max_tokens")}
        settings["data.max_sample_tokens"] = self.max_tokens
        listed = ", ".join(f"{key}={'null' if value is None else value}" for key, value in settings.items())
        rule = "" if self.format_2 else ", by its own rule"
        return f"the processor {digest.hexdigest()[:8]} of a {self.config.model_type} model, with {listed}{rule}"


def _all_frames(count: int, rate: float) -> np.ndarray:
    return np.arange(count)


def _with_spans(messages: Sequence[Message]) -> list[Message]:
    for message in messages:
        refuse_reserved(message)
    return [m if m.role == "assistant" else m._replace(content=m.content.replace(TAG, SPAN)) for m in messages]


def _fair_share(costs: Sequence[int], total: int) -> int:
    """Return the highest cap under which the costs sum to at most `total`."""
    for smaller, cost in enumerate(sorted(costs)):
        if cost > (share := total // (len(costs) - smaller)):
            return share
        total -= cost
    return max(costs)
