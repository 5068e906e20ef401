"""The media of a pretrained model. Its own processor, transformers', is asked which frames, sizes and text to use."""

import copy
import hashlib
import json
import math
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from transformers.image_utils import SizeDict
from transformers.video_utils import VideoMetadata

from vidllm.config import SamplingConfig
from vidllm.config.video import DEFAULT_FPS
from vidllm.data.media import frame_archive
from vidllm.data.media.planning import USUAL_SIZE, MediaInfo, Sampling, evenly, stated_rate
from vidllm.data.media.resizing import check_size, resize_with_torch
from vidllm.data.processing.chat_template import SPAN, MediaPrompt
from vidllm.data.processing.media_format import UNLIMITED, Drafting, MediaFormat, VideoSize, WrittenMedium
from vidllm.data.processing.tokenization import ChatFormat, with_spans
from vidllm.errors import BadSample, pluralize
from vidllm.types import (
    Example,
    FrameGroup,
    FramePlan,
    Media,
    Message,
    Normalization,
    PictureSize,
    Resize,
    Sample,
    TorchResize,
    VisualInput,
)

NOISE_FPS = 2
_ANY_CLIP_FPS = 1000
_PIXEL_SETTINGS = (
    *("size", "resample", "patch_size", "merge_size", "min_frames", "cap_pixels_per_frame", "max_image_size"),
    *("do_image_splitting", "min_patches", "max_patches", "max_soft_tokens"),
)


@contextmanager
def _refusing_as_bad_sample() -> Iterator[None]:
    try:
        yield
    except (ValueError, ZeroDivisionError) as error:
        raise BadSample(f"the model's processor refuses its media: {str(error).rstrip('.')}.") from None


class PretrainedFormat(MediaFormat):
    """Gives the token ids, positions and pixels that transformers' processor does. A family fills in the rest.

    A budget here counts the text around a medium's frames too.
    """

    is_told_rate = False
    """Whether transformers' processor takes the rate of the sampled frames as `fps`, and not from their metadata."""

    def __init__(
        self,
        chat: ChatFormat,
        hf_processor: Any,
        config: Any,
        usual_size: Resize,
        video: SamplingConfig,
        max_tokens: int | None,
        format_2: bool,
    ) -> None:
        """`config` is the whole model's. With `format_2`, frames are picked and sized as for a model of that format."""
        self._chat = chat
        self._max_tokens = max_tokens
        self.hf_processor = copy.copy(hf_processor)
        self.hf_videos = self.hf_processor.video_processor = copy.deepcopy(hf_processor.video_processor)
        self.hf_images = hf_processor.image_processor
        self.config = config
        self.usual_size = usual_size
        self.video = video
        self.format_2 = format_2
        limits = video
        if video.num_frames:  # At such a rate a processor takes that many.
            limits = video.model_copy(update={"fps": _ANY_CLIP_FPS, "max_frames": video.num_frames})
        self.fps, most = self.configure(limits)
        is_fixed = bool(video.num_frames)
        self.sampling = Sampling(DEFAULT_FPS if is_fixed else self.fps or DEFAULT_FPS, most, is_fixed=is_fixed)
        is_set = limits.fps is not None or (limits.max_frames is not None and self.fps is not None)
        self.picks_frames = not (format_2 and is_set)
        """Whether transformers' processor picks the frames, and not vidllm's own rule."""
        self._video_limit = (format_2 and video.max_tokens) or UNLIMITED  # Otherwise that processor sees to it.
        self.packing = {"rule": self._describe_pixels(limits)}
        tokens = map(re.escape, {hf_processor.image_token, hf_processor.video_token})
        self._runs = re.compile("({})".format("|".join(f"(?:{token})++" for token in tokens)))
        self._text_per_group = (self._text_length(4) - self._text_length(2)) // 2
        self._text_per_video = self._text_length(2) - 2 * self._text_per_group - self._prompt_length("")

    # What a family provides.

    @abstractmethod
    def configure(self, limits: SamplingConfig) -> tuple[float | None, int]:
        """Give `hf_videos` the run's settings. Return the rate, if there is one, and the most frames."""

    @abstractmethod
    def frame_resize(self, frames: int, height: int, width: int, most_tokens: int) -> TorchResize:
        """Return how to resize a video's frames. If it can, each frame group gets at most `most_tokens`."""

    @abstractmethod
    def tokens_per_group(self, height: int, width: int) -> int:
        """Return the tokens of one frame group, or of one tile, of this size."""

    @abstractmethod
    def plan_image(self, whole: FramePlan, most_tokens: int) -> FramePlan:
        """Return the size and the tiles that `cut_image` will give. If it can, the image gets at most `most_tokens`."""

    @abstractmethod
    def hf_inputs(self, plan: FramePlan) -> dict[str, Any]:
        """Return as much of transformers' processed inputs as its processor needs to write this medium's text."""

    def sampling_arguments(self, count: int, rate: float) -> dict[str, Any]:
        """Return what `sample_frames` must be told for a video of so many frames at this rate."""
        return {"fps": self.fps}

    def sampling_code(self) -> str:
        """Return `sampling_arguments` as the code on a model card."""
        return "fps=processor.video_processor.fps"

    def processor_arguments(self) -> dict[str, Any]:
        """Return what transformers' processor must be told, beside the frames, to treat them as training does."""
        return {}

    def track_arguments(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return what transformers' processor and its model must be told of a video's sound, beside the samples."""
        return {}, {}

    # What all families share.

    @_refusing_as_bad_sample()
    def plan(self, media: Media, info: MediaInfo, budget: int = UNLIMITED, is_only_image: bool = True) -> FramePlan:
        frame_archive.require_rule(info, self.packing["rule"])
        if not info.timeline.duration:
            image = self.plan_image(info.plan_image(media), budget)
            return replace(image, normalization=normalization_of(self.hf_images))
        most = self._frames_within(budget, 1, 1)
        while True:  # Fewer frames may each be larger.
            plan = self._plan_video(media, info, budget, most)
            most = self._frames_within(budget, *plan.size)
            if plan.num_frames <= most:
                return plan

    def write(self, plan: FramePlan, index: int, question: str) -> WrittenMedium:
        write = self.hf_processor.replace_video_token if plan.duration else self.hf_processor.replace_image_token
        # At a rate of 1 a frame's index is its real time, which also holds for a video of varying rate.
        metadata = VideoMetadata(plan.num_frames, 1, duration=round(plan.duration, 3))
        metadata.frames_indices = list(plan.times)
        text = write(self.hf_inputs(plan) | {"video_metadata": [metadata]}, 0)
        parts = self._runs.split(text)
        lengths = [run.count(run[: run.index(">") + 1]) for run in parts[1::2]]
        groups = [FrameGroup(index, (row,)) for row in range(self.count_groups(plan.num_frames))]
        return WrittenMedium(SPAN.join(parts[::2]), lengths, groups, np.arange(sum(lengths)))

    def attempts(self, draft: Drafting) -> Iterator[Example]:
        """The media share the room that the text leaves, and the largest give way first."""
        if not self.format_2:  # That had no such first try, and its shards have no such frames.
            yield draft.within(UNLIMITED)
        limit = self._max_tokens or UNLIMITED
        room = max(limit - self._text_tokens(draft.sample), 1) if draft.sample.media else 1
        budget = room
        earlier_costs = None
        while True:
            example = draft.within(budget)
            yield example
            if budget == 1:
                return
            costs = [self._cost(visual.plan) for visual in example.visual_inputs]
            left = max(room - int(example.is_sound.sum()), 1)  # Sound never shrinks.
            ceiling = budget // 2 if costs == earlier_costs else budget - 1  # Some media cannot shrink.
            share = _fair_share(costs, sum(costs) * left // (left + len(example.input_ids) - limit))
            budget = max(min(share, ceiling), 1)
            earlier_costs = costs

    def largest_video(self) -> VideoSize:
        # Sizes are rounded down, which costs small frames the most. So a shorter video may have more tokens.
        infos = map(MediaInfo.guess, np.geomspace(self.sampling.max_frames / self.sampling.fps + 1, 1, 24))
        plans = (self.plan(Media("video", ()), info, self._max_tokens or UNLIMITED) for info in infos)
        plan = max(plans, key=self._cost)
        return VideoSize(plan.num_frames, *plan.size, self._cost(plan))

    def settings_within(self, tokens: int) -> SamplingConfig:
        most = self.sampling.max_frames
        smallest = self.frame_resize(most, *USUAL_SIZE[:2], most_tokens=0).sizes[-1]
        cost = self.tokens_per_group(*smallest) + self._text_per_group
        groups = max(min((tokens - self._text_per_video) // cost, self.count_groups(most)), 1)
        changes = {"max_tokens": max(tokens - self._text_per_video - groups * self._text_per_group, 1)}
        if groups < self.count_groups(most):
            changes["num_frames" if self.video.num_frames else "max_frames"] = groups * self.frames_per_group
        return self.video.model_copy(update=changes)

    def describe(self) -> str:
        amount = f"at {self.fps:g} fps, up" if self.fps and not self.sampling.is_fixed else "evenly,"
        tokens = f" and {self.video.max_tokens:,} tokens" if self.video.max_tokens else ""
        chooser = "the model's own processor" if self.picks_frames else "vidllm"
        most = self.sampling.max_frames
        return f"Videos are sampled {amount} to {pluralize(most, 'frame')}{tokens}. The frames are picked by {chooser}."

    def noise_video(self) -> tuple[np.ndarray, VisualInput]:
        count = 2 * self.frames_per_group
        frames = np.random.default_rng(0).integers(0, 256, (count, 90, 120, 3), np.uint8)
        resize = self.frame_resize(count, 90, 120, UNLIMITED)  # An export's processor knows nothing of budgets.
        plan = MediaInfo.guess(count / NOISE_FPS, rate=NOISE_FPS).plan_all(Media("video", ()), count, resize)
        return frames, VisualInput(plan, np.stack([resize_with_torch(frame, resize) for frame in frames]))

    def count_groups(self, frames: int) -> int:
        """Return how many frame groups so many frames make."""
        return -(-frames // self.frames_per_group)

    def _plan_video(self, media: Media, info: MediaInfo, budget: int, most: int) -> FramePlan:
        if info.kind == "archive":
            stored = info.plan_all(media, most)
            # Its frames are sized already, and only a longer prompt than that at packing can shrink them again.
            resize = self._resize_within(budget, stored.num_frames, info.size)
            is_smaller = budget != UNLIMITED and math.prod(resize.sizes[-1]) < math.prod(stored.size)
            return info.plan_all(media, most, resize) if is_smaller else stored
        timeline = info.timeline_at(media, self.sampling.fps)
        if not self.picks_frames:
            chosen = replace(self.sampling, max_frames=most).choose(timeline, media.start, media.end)
            return info.plan(media, timeline, chosen, self._resize_within(budget, len(chosen), info.size))
        frames = timeline.frames_of(media.start, media.end)
        begin, stop = timeline.bounds(media.start, media.end)
        rate = stated_rate(len(frames), stop - begin, self.format_2, timeline.starts[frames[-1]] - begin)
        is_sampled_already = info.kind == "frames" and not media.frame_rate and not self.format_2
        chosen = np.arange(len(frames)) if is_sampled_already else self._hf_indices(len(frames), rate)
        chosen = frames.start + (chosen if len(chosen) <= most else evenly(len(frames), most))
        plan = info.plan(media, timeline, chosen, self._resize_within(budget, len(chosen), info.size))
        if self.format_2 or info.kind == "frames" or media.start or media.end is not None:
            return plan
        # transformers and the servers time a whole file's frames by its average rate.
        average = stated_rate(len(timeline.starts), timeline.duration, format_2=False)
        return replace(plan, times=tuple((chosen / average).tolist()))

    def _hf_indices(self, count: int, rate: float) -> np.ndarray:
        if count <= self.frames_per_group:
            return np.arange(count)
        metadata = VideoMetadata(count, rate, duration=count / rate)
        chosen = self.hf_videos.sample_frames(metadata, **self.sampling_arguments(count, rate))
        chosen = np.asarray(chosen).clip(0, count - 1)
        return chosen if self.format_2 else chosen[: self.sampling.max_frames]  # Rounding can add one.

    def _resize_within(self, budget: int, frames: int, size: PictureSize) -> TorchResize:
        width = size.shown_width if self.format_2 else size.width  # transformers takes all pixels for square.
        check_size(width, size.height)
        groups = self.count_groups(frames)
        most = min(budget // groups - self._text_per_group, self._video_limit // groups)
        return self.frame_resize(frames, size.height, width, most)

    def _frames_within(self, budget: int, height: int, width: int) -> int:
        """Return how many frames of this size a video may have, but at least one group's."""
        tokens = max(self.tokens_per_group(height, width), 1)
        groups = min(budget // (tokens + self._text_per_group), self._video_limit // tokens)
        return min(max(groups, 1) * self.frames_per_group, self.sampling.max_frames)

    def _cost(self, plan: FramePlan) -> int:
        text = self._text_per_group if plan.duration else 0
        return self.count_groups(plan.num_frames) * (self.tokens_per_group(*plan.size) + text)

    def _text_length(self, groups: int) -> int:
        """Return the tokens of text in a prompt with a video of so many frame groups."""
        frames = groups * self.frames_per_group
        size = self.frame_resize(frames, 90, 120, UNLIMITED).sizes[-1]
        written = self.write(FramePlan(times=(0.0,) * frames, size=size, duration=1), 0, "")
        return self._prompt_length(written.text) - len(written.run_lengths)

    def _prompt_length(self, video: str) -> int:
        return len(self._chat.encode([Message("user", SPAN)], prompt=True, media=[MediaPrompt("video", video)]).ids)

    def _text_tokens(self, sample: Sample) -> int:
        """Return the tokens that a sample has without its media."""
        media = [MediaPrompt("video", "")] * len(sample.media)
        messages = list(map(with_spans, sample.messages))
        return len(self._chat.encode(messages, not sample.has_answer, sample.tools, self._max_tokens, media).ids)

    def _describe_pixels(self, limits: SamplingConfig) -> str:
        """Say all that decides the pixels of videos and images. Shards hold this text, so it must never change."""
        stored = [_pixel_settings(self.hf_videos), _pixel_settings(self.hf_images)]
        digest = hashlib.sha256(json.dumps([stored, self.fps, self.sampling.max_frames], sort_keys=True).encode())
        settings = {f"video.{key}": getattr(limits, key) for key in ("fps", "max_frames", "max_tokens")}
        settings["data.max_sample_tokens"] = self._max_tokens
        listed = ", ".join(f"{key}={'null' if value is None else value}" for key, value in settings.items())
        rule = "" if self.format_2 else ", by its own rule"
        return f"the processor {digest.hexdigest()[:8]} of a {self.config.model_type} model, with {listed}{rule}"


def _pixel_settings(hf_processor: Any) -> dict[str, Any]:
    values = {key: getattr(hf_processor, key, None) for key in _PIXEL_SETTINGS}
    return {key: dict(value) if isinstance(value, SizeDict) else value for key, value in values.items() if value}


def process_image(hf_images: Any, pixels: np.ndarray, **options: Any) -> np.ndarray:
    """Return the tiles that transformers' image processor makes of an image [height, width, 3], left as bytes."""
    raw = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
    return as_frames(hf_images([Image.fromarray(pixels)], **raw, **options)["pixel_values"])


def _fair_share(costs: Sequence[int], total: int) -> int:
    """Return the highest cap under which the costs sum to at most `total`."""
    for smaller, cost in enumerate(sorted(costs)):
        share = total // (len(costs) - smaller)
        if cost > share:
            return share
        total -= cost
    return max(costs)


def normalization_of(hf_processor: Any) -> Normalization:
    """Return how one of transformers' image or video processors normalises pixels."""
    mean, std = (hf_processor.image_mean, hf_processor.image_std) if hf_processor.do_normalize else ((0,) * 3, (1,) * 3)
    return Normalization(tuple(mean), tuple(std), hf_processor.rescale_factor if hf_processor.do_rescale else 1)


def as_frames(pixel_values: Any) -> np.ndarray:
    """Return torch's [..., 3, height, width] as uint8 [frames, height, width, 3]."""
    return pixel_values.flatten(0, -4).permute(0, 2, 3, 1).byte().numpy()
