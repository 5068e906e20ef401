"""The media of a composed model, whose frames all have one size and whose connector decides the tokens."""

import bisect
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vidllm.config import SamplingConfig
from vidllm.config.video import DEFAULT_FPS, DEFAULT_MAX_FRAMES
from vidllm.data.media import frame_archive
from vidllm.data.media.planning import MediaInfo, Sampling, evenly
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.media_format import UNLIMITED, Drafting, MediaFormat, VideoSize, WrittenMedium
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import VidllmError
from vidllm.types import Example, FrameGroup, FramePlan, Media, Resize, VisualInput, VisualTokenLayout


class ComposedFormat(MediaFormat):
    """Gives each frame group the tokens of the connector's layout. An image is a video of one frame."""

    needs_size = False

    def __init__(
        self,
        chat: ChatFormat,
        layout: VisualTokenLayout,
        resize: Resize,
        video: SamplingConfig,
        max_tokens: int | None,
        window: int = 1,
        frames_per_feature: int = 1,
    ) -> None:
        """The last two are the tower's. The connector's layout counts its rows of features, and not frames."""
        layout = replace(layout, frames_per_group=layout.frames_per_group * frames_per_feature)
        self.window = window
        self.frames_per_feature = frames_per_feature
        self._chat = chat
        self._layout = layout
        self.max_tokens = max_tokens
        self.video = video
        self.usual_size = resize
        self.frames_per_group = layout.frames_per_group
        self.per_question = layout.per_question
        self.states_times = video.timestamps
        most = video.num_frames or video.max_frames or DEFAULT_MAX_FRAMES
        if most < layout.frames_per_group:
            raise VidllmError(
                f"{'video.num_frames' if video.num_frames else 'video.max_frames'} is {most}, less than one clip of "
                f"{layout.frames_per_group} frames. Raise it, or lower the connector's frames per clip, such as "
                "model.connector.clip_frames."
            )
        if video.max_tokens:
            most = min(most, layout.frames_within(video.max_tokens - layout.num_separator_tokens))
        self.sampling = Sampling(video.fps or DEFAULT_FPS, most, layout.frames_per_group, bool(video.num_frames))
        self.fps = self.sampling.fps
        self.packing = frame_archive.describe(self.sampling, resize)

    def plan(self, media: Media, info: MediaInfo, budget: int = UNLIMITED, is_only_image: bool = True) -> FramePlan:
        sampling = self._sampling_within(budget)
        frame_archive.require_enough(info, sampling, self.usual_size)
        return info.plan_evenly(media, sampling, self.usual_size)

    def write(self, plan: FramePlan, index: int, question: str) -> WrittenMedium:
        per_group = self.frames_per_group
        count = math.ceil(plan.num_frames / per_group)
        # A still image fills its clip by repeating.
        frames = np.minimum(np.arange(count * per_group), plan.num_frames - 1).reshape(count, per_group)
        rows = frames[:, :: self.frames_per_feature] // self.frames_per_feature
        groups = [FrameGroup(index, tuple(group), question) for group in rows.tolist()]
        tokens = self._layout.tokens_per_group
        with_separators = tokens + self._layout.num_separator_tokens
        if self.states_times and plan.duration:
            times = np.array(plan.times)[frames]
            stamps = [f"{t[0]:.1f}s" if per_group == 1 else f"{t[0]:.1f}-{t[-1]:.1f}s" for t in times]
            text = "\n".join(f"{stamp}:{SPAN}" for stamp in stamps)
            return WrittenMedium(text, [with_separators] * count, groups, np.arange(count * with_separators))
        offsets = tokens * np.arange(count)[:, None] + np.arange(with_separators)
        offsets[:-1, tokens:] = -1  # Only the last group's separators are used.
        return WrittenMedium(SPAN, [int(offsets.max()) + 1], groups, offsets.ravel())

    def attempts(self, draft: Drafting) -> Iterator[Example]:
        """All videos keep the same number of frame groups: the most that fit."""
        budget = UNLIMITED
        while budget:
            example = draft.within(budget)
            yield example
            plans = [visual.plan for visual in example.visual_inputs]
            budget = self._groups_that_fit(draft, plans) * self._layout.tokens_per_group

    def largest_video(self) -> VideoSize:
        frames = min(self.sampling.max_frames, self._layout.frames_within(self.max_tokens or UNLIMITED))
        tokens = frames // self.frames_per_group * self._layout.tokens_per_group
        return VideoSize(frames, self.usual_size.height, self.usual_size.width, tokens)

    def settings_within(self, tokens: int) -> SamplingConfig:
        per_group = self._layout.tokens_per_group
        with_times = per_group + self.states_times * len(self._chat.token_ids("\n100.5s:"))
        return self.video.model_copy(update={"max_tokens": max(tokens * per_group // with_times, 1)})

    def describe(self) -> str:
        if self.sampling.is_fixed:
            return f"Each video gives {self.sampling.max_frames:,} frames, evenly spaced."
        return f"Videos are sampled at {self.sampling.fps:g} fps, up to {self.sampling.max_frames:,} frames."

    def noise_video(self) -> tuple[np.ndarray, VisualInput]:
        size = self.usual_size.height, self.usual_size.width
        frames = np.random.default_rng(0).integers(0, 256, (2, *size, 3), np.uint8)
        return frames, VisualInput(FramePlan(times=(0, 0), size=size), frames)  # With no duration it has no timestamps.

    def server_options(self, has_own_processor: bool) -> dict[str, dict[str, Any]]:
        return {} if self.states_times else self.vllm_with_even_frames()

    def _sampling_within(self, budget: int) -> Sampling:
        frames = min(self.largest_video().frames, self._layout.frames_within(budget))
        return replace(self.sampling, max_frames=frames - frames % self.frames_per_group)

    def _groups_that_fit(self, draft: Drafting, plans: Sequence[FramePlan]) -> int:
        """Return how many frame groups each video may keep: the most that fit, or 1. It is 0 if none has more."""
        most = max((plan.num_frames for plan in plans if plan.duration), default=0) // self.frames_per_group - 1
        if most < 1:
            return 0

        def is_too_long(groups: int) -> bool:
            thinned = (_thinned(plan, groups * self.frames_per_group) for plan in plans)
            return len(draft.with_plans(thinned).input_ids) > (self.max_tokens or UNLIMITED)

        return max(bisect.bisect(range(1, most + 1), False, key=is_too_long), 1)


def _thinned(plan: FramePlan, count: int) -> FramePlan:
    """Return a plan with about the times that one for only `count` frames would have."""
    if not plan.duration or count >= plan.num_frames:
        return plan
    return replace(plan, times=tuple(plan.times[index] for index in evenly(plan.num_frames, count)))
