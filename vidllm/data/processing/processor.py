"""Turn a sample into an example: plan its media, write its prompt and give each token its position."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress

import numpy as np

from vidllm.config import DataConfig, SamplingConfig
from vidllm.data.media.file_names import lacks_times
from vidllm.data.media.planning import MediaInfo, Probe
from vidllm.data.processing.chat_template import RESERVED, SPAN, MediaPrompt
from vidllm.data.processing.media_format import UNLIMITED, Drafting, MediaFormat, VideoSize, WrittenMedium
from vidllm.data.processing.sound_format import SoundFormat
from vidllm.data.processing.token_limit import within_limit
from vidllm.data.processing.tokenization import ChatFormat, Tokens, without_tags
from vidllm.errors import BadSample, VidllmError
from vidllm.types import (
    IGNORE_INDEX,
    TAG,
    Example,
    FramePlan,
    Media,
    Message,
    Overrides,
    Sample,
    VisualInput,
)


class Processor:
    """The processor of every model. What differs between families is in the `MediaFormat` that it is given.

    It decodes nothing: its examples have plans, and `vidllm.pipeline.media_loader` adds pixels and positions.
    """

    def __init__(
        self,
        chat: ChatFormat,
        make_format: Callable[[SamplingConfig], MediaFormat],
        video: SamplingConfig,
        max_tokens: int | None,
        sound: SoundFormat | None = None,
    ) -> None:
        self.chat = chat
        self.sound = sound
        """None for a model that does not hear."""
        self.max_tokens = max_tokens
        """The limit for a training example, if there is one."""
        self.format = make_format(video)
        """For media that have no settings of their own."""
        self._asked = video
        settings = self.format.video.kept()
        self.format_with = lru_cache(1024)(lambda pairs: make_format(SamplingConfig(**dict(pairs)).over(settings)))
        """Gives the format with some `Overrides`."""

    def format_of(self, media: Media) -> MediaFormat:
        """Return the format with a medium's own settings."""
        try:
            return self.format_with(media.overrides) if media.overrides else self.format
        except VidllmError as error:
            raise BadSample(f"with its own video settings, {error}") from None

    def hears(self, media: Media) -> bool:
        """Say whether a video's sound is taken, if it has any."""
        return self.sound is not None and self.format_of(media).video.sound is not False

    def as_shown(self, media: Media, plan: FramePlan) -> FramePlan:
        """Return a plan with the times and the duration that the prompt states."""
        is_clip = plan.clip_seconds and (media.start or media.end is not None)
        if not is_clip or self.format_of(media).video.times_from == "video":
            return plan
        times = tuple(round(max(time - (media.start or 0), 0), 6) for time in plan.times)
        return replace(plan, times=times, duration=plan.clip_seconds)

    def largest_video(self, overrides: Overrides) -> VideoSize:
        """Return the largest video that these settings allow. With sound, a long enough one fills any limit."""
        media_format = self.format_with(overrides)
        video = media_format.largest_video()
        is_heard = self.sound and media_format.video.sound is not False
        return video._replace(tokens=max(video.tokens, self.max_tokens or 0)) if is_heard else video

    def is_lowered(self, overrides: Overrides | None) -> bool:
        """Say whether the run's settings, or these in their place, were lowered so that a video fits into the limit."""
        if not overrides:
            return self.format.video.max_tokens != self._asked.max_tokens
        asked = dict(overrides).get("max_tokens", self.format.video.max_tokens)
        return self.format_with(overrides).video.max_tokens != asked

    def describe(self, data: DataConfig) -> list[str]:
        """Say which frames the run takes, and each source that has its own settings. Raise for ones that it refuses."""
        lowered = f" That is less than asked, to fit into data.max_sample_tokens ({self.max_tokens or 0:,})."
        lines = [self.describe_format(self.format) + lowered * self.is_lowered(None)]
        for split in ("train", "eval"):
            for number, source in enumerate(getattr(data, split)):
                if overrides := source.video.overrides:
                    try:
                        line = self.describe_format(self.format_with(overrides)) + lowered * self.is_lowered(overrides)
                    except VidllmError as error:
                        raise VidllmError(f"data.{split}.{number}: {error}") from None
                    lines.append(f"data.{split}.{number}.video: {line}")
        return lines

    def describe_format(self, media_format: MediaFormat) -> str:
        """Say which frames one of its formats takes, and whether it takes their sound."""
        heard = " Their sound is left out." if media_format.video.sound is False else " Their sound is heard, whole."
        return media_format.describe() + heard * bool(self.sound)

    def check(self, sample: Sample) -> None:
        """Raise `BadSample` if a sample cannot be used, as far as that shows without reading its media."""
        if sample.error:
            raise BadSample(sample.error)
        if self.chat.format_2:
            return
        for media in sample.media:
            has_sound_file = media.kind == "sound" or (media.track and self.format_of(media).video.sound is not False)
            if has_sound_file and not self.sound:
                raise BadSample(
                    "it has audio, which this model cannot hear. Set model.audio_tower in training, or leave the "
                    "sound out: in an annotation file, list that field under `ignore`."
                )
            needs = {
                "it has a start or an end": bool(media.start) or media.end is not None,
                "its sound must last as long as they do": has_sound_file,
                "the model's prompt states their times": self.format_of(media).states_times,
            }
            need = next((reason for reason, holds in needs.items() if holds), None)
            if need and lacks_times(media):
                raise BadSample(
                    f"the rate of its frames is not known, and {need}. Give `frame_rate`, in frames a second, in the "
                    "source or the record."
                )
        placeholders = self.chat.template.placeholders
        prompts = "\n".join(message.content for message in sample.messages if message.role != "assistant")
        for placeholder in placeholders.marks.values() if placeholders and sample.media else ():
            if placeholder in prompts.replace(TAG, ""):
                raise BadSample(
                    f"its text has the model's own placeholder {placeholder}. Write <video> or <image> in its place, "
                    "without the marks around it."
                )

    def plan(self, sample: Sample, probe: Probe) -> Example:
        """Return a sample's example, of at most `max_tokens`. If need be, its media shrink."""
        attempts = self.attempts(sample, probe)
        example = within_limit(attempts[-1], attempts[0], self.max_tokens, self.chat.format_2)
        if not self.chat.format_2:
            self.format.check_example(example, probe)
        return example

    def attempts(self, sample: Sample, probe: Probe) -> list[Example]:
        """Return the example with its media whole, and the ever shorter ones that follow until one fits."""
        self.check(sample)
        examples = []
        for example in self.format.attempts(_Draft(self, sample, list(map(probe, sample.media)))):
            examples.append(example)
            if len(example.input_ids) <= (self.max_tokens or UNLIMITED):
                break
        return examples

    def encode(self, sample: Sample, inputs: Sequence[VisualInput]) -> Example:
        """Return the example for a sample whose media are loaded. A prompt's ends where the answer begins."""
        return self.with_positions(self.lay_out(sample, inputs))

    def with_positions(self, example: Example) -> Example:
        """Return an example with its position ids. They can take long, so no attempt or estimate has them."""
        inputs = np.repeat([group.input for group in example.frame_groups], example.group_sizes)
        owners = np.full(len(example.input_ids) + 1, -1)
        owners[example.visual_positions] = inputs  # Unused tokens go to the spare place at the end.
        plans = [visual.plan for visual in example.visual_inputs[: owners.max() + 1]]
        is_placed = np.array([self.format.places_sound or not plan.sound for plan in plans], bool)
        numbers = np.append(np.where(is_placed, is_placed.cumsum() - 1, -1), -1)
        position_ids = self.format.position_ids(
            list(compress(plans, is_placed)), numbers[owners[:-1]], example.input_ids
        )
        two_way = _frame_spans(example) if self.format.is_two_way else ()
        return replace(example, position_ids=position_ids, two_way=two_way)

    def lay_out(self, sample: Sample, inputs: Sequence[VisualInput]) -> Example:
        """Return what `encode` does, without position ids."""
        messages, written = self._write_media(sample, inputs)
        enough = self.max_tokens if sample.has_answer else None
        prompts = []
        if placeholders := self.chat.template.placeholders:
            kinds = (placeholders.part_type(inputs[medium.groups[0].input].plan.kind) for medium in written)
            prompts = [MediaPrompt(kind, medium.text) for kind, medium in zip(kinds, written, strict=True)]
            enough = enough and enough + sum(len(medium.text) for medium in written)  # To shrink, they must be reached.
        tokens = self.chat.encode(messages, not sample.has_answer, sample.tools, enough, prompts)
        lengths = [length for medium in written for length in medium.run_lengths]
        input_ids, labels, is_visual = expand_placeholders(tokens, lengths, self.max_tokens)

        positions = [np.empty(0, np.int64)]
        remaining = np.flatnonzero(is_visual)
        for medium in written:
            places, remaining = np.split(remaining, [sum(medium.run_lengths)])
            positions.append(np.where(medium.offsets < 0, -1, places[medium.offsets]))
        sizes = [size for medium in written for size in medium.group_sizes]
        return Example(
            sample=sample,
            input_ids=input_ids,
            labels=labels,
            position_ids=np.empty(0, np.int64),
            visual_inputs=tuple(inputs),
            frame_groups=tuple(group for medium in written for group in medium.groups),
            visual_positions=np.concatenate(positions),
            group_sizes=np.array(sizes, np.int64),
            removed=tokens.removed,
        )

    def _write_media(self, sample: Sample, inputs: Sequence[VisualInput]) -> tuple[list[Message], list[WrittenMedium]]:
        """Return the messages with their tags replaced, and what stands for each tag."""
        messages = []
        written = []
        shown = range(0)
        places = [index for index, visual in enumerate(inputs) if not visual.plan.is_track]
        for message in sample.messages:
            refuse_reserved(message)
            if message.role == "assistant":
                messages.append(message)
                continue
            text = message.content
            if TAG in text:
                shown = range(shown.stop, shown.stop + text.count(TAG))
            elif self.format.per_question and message.role == "user":
                text = f"{TAG}\n" * len(shown) + text
            content, *rest = text.split(TAG)
            for number, following in zip(shown, rest, strict=False):
                medium = self._write(sample.media[number], inputs, places[number], without_tags(text))
                written.append(medium)
                # A template with placeholders of its own says where in the turn the medium's text goes.
                content += (SPAN if self.chat.template.placeholders else medium.text) + following
            messages.append(message._replace(content=content))
        return messages, written

    def _write(self, media: Media, inputs: Sequence[VisualInput], index: int, question: str) -> WrittenMedium:
        """Return what stands for the input with this index, and for its track if that follows it."""
        plan = inputs[index].plan
        if self.sound and plan.sound:
            return self.sound.write(plan, index)
        media_format = self.format_of(media)
        written = media_format.write(self.as_shown(media, plan), index, question)
        number = sum(earlier.plan.kind == plan.kind for earlier in inputs[:index])
        written = written._replace(text=media_format.label(plan, number) + written.text)
        if self.sound and index + 1 < len(inputs) and inputs[index + 1].plan.is_track:
            return self.sound.joined(written, plan, self.sound.write(inputs[index + 1].plan, index + 1))
        return written


@dataclass
class _Draft(Drafting):
    processor: Processor
    sample: Sample
    infos: Sequence[MediaInfo]

    def within(self, budget: int) -> Example:
        is_only_image = sum(not info.timeline.duration for info in self.infos) == 1
        plans = []
        sound = self.processor.sound
        for media, info in zip(self.sample.media, self.infos, strict=True):
            if sound and media.kind == "sound":
                plans.append(sound.plan(media, info))
                continue
            media_format = self.processor.format_of(media)
            plan = media_format.plan(media, info, budget, is_only_image)
            plans.append(info.augmented(plan, media, media_format.sampling.fps))
            if sound and self.processor.hears(media) and (track := sound.plan_track(media, info, plan)):
                plans.append(track)
        return self.with_plans(plans)

    def with_plans(self, plans: Iterable[FramePlan]) -> Example:
        return self.processor.lay_out(self.sample, list(map(VisualInput, plans)))


def refuse_reserved(message: Message) -> None:
    """Raise `BadSample` if a message holds a character that vidllm uses as a mark."""
    if reserved := RESERVED.search(message.content + message.reasoning_content + message.tool_use):
        raise BadSample(f"its text holds the noncharacter U+{ord(reserved[0]):X}, which is reserved. Remove it.")


def expand_placeholders(
    tokens: Tokens, lengths: Sequence[int], limit: int | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Repeat each SPAN to the length of its run. Return the ids, the labels, and which tokens are visual."""
    if tokens.spans.sum() < len(lengths):
        raise BadSample(f"it has over {limit:,} tokens of text before a video. Raise data.max_sample_tokens.")
    widths = np.ones(len(tokens.ids), np.int64)
    widths[tokens.spans] = lengths
    labels = np.where(tokens.labelled, tokens.ids, IGNORE_INDEX)
    return np.repeat(tokens.ids, widths), np.repeat(labels, widths), np.repeat(tokens.spans, widths)


def _frame_spans(example: Example) -> tuple[tuple[int, int], ...]:
    """Return where the tokens of each frame group start and end."""
    by_group = zip(example.frame_groups, np.split(example.visual_positions, example.group_sizes.cumsum()), strict=False)
    seen = (places for group, places in by_group if not example.visual_inputs[group.input].plan.sound)
    return tuple((int(places[0]), int(places[-1]) + 1) for places in seen)
