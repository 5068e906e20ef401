"""Prepare conversations about the same media, each as it would be alone, but with each medium decoded only once."""

from dataclasses import dataclass, replace

from vidllm.data.annotations.media_tags import TAG
from vidllm.data.media.frame_sampling import Sampling
from vidllm.data.media.read import Video
from vidllm.data.media.resizing import ResizeRule, TorchResize
from vidllm.data.processing.processor import MediaReader, Prepare, Processor
from vidllm.errors import BadSample
from vidllm.types import Example, Media, Resize, Sample, VisualInput

Conversations = tuple[Example, ...]
"""A sample's example, and for a preference pair then the rejected one.

Each is followed by the examples of its earlier answers, if the chat template lets only the last be trained on.
"""


class SharedMedia:
    """Prepares the samples of one group. Where they arrive at the same frames, they get the same `VisualInput`.

    They need not: a sample that is too long loses frames or resolution, by the length of its own text.
    """

    def __init__(self, processor: Processor, prepare: Prepare) -> None:
        self._processor, self._prepare = processor, prepare
        self._reads: dict[object, list[_Read]] = {}
        self._errors: dict[object, BadSample] = {}
        self._inputs: dict[object, VisualInput] = {}

    def __call__(self, sample: Sample, read: MediaReader) -> Conversations:
        """Return a sample's examples. If one of a pair is bad, the whole pair is."""
        chosen = self._examples(sample, read)
        if not sample.rejected:
            return chosen
        try:
            rejected = self._examples(sample.rejected, read)
        except BadSample as error:
            raise BadSample(f"in its rejected conversation, {error}") from None
        if [media.key for media in sample.media] != [media.key for media in sample.rejected.media]:
            return chosen + rejected
        # Otherwise the longer answer would be told by its fewer frames.
        smallest = min(chosen[0], rejected[0], key=lambda example: len(example.visual_positions))
        return tuple(self._with_media_of(own, smallest) for own in chosen + rejected)

    def _examples(self, sample: Sample, read: MediaReader) -> Conversations:
        if sample.error:
            raise BadSample(sample.error)
        examples = []
        for number, messages in enumerate(self._processor.chat.split(sample.messages, sample.tools)):
            shown = sum(message.content.count(TAG) for message in messages if message.role != "assistant")
            part = replace(sample, messages=messages, media=sample.media[:shown], is_earlier_answer=number > 0)
            examples.append(self._example(sample if messages == sample.messages else part, read))
        return tuple(examples)

    def _example(self, sample: Sample, read: MediaReader) -> Example:
        example = self._prepare(sample, lambda *request: self._read(read, *request))
        inputs = (
            self._inputs.setdefault((media.key, visual.pixels.shape, visual.times.tobytes(), visual.tiles), visual)
            for media, visual in zip(sample.media, example.visual_inputs, strict=True)
        )
        return replace(example, visual_inputs=tuple(inputs))

    def _with_media_of(self, example: Example, other: Example) -> Example:
        inputs = other.visual_inputs[: len(example.visual_inputs)]
        if example.visual_inputs == inputs or example.sample.is_earlier_answer:
            return example
        return self._processor.within_limit(self._processor.encode(example.sample, inputs), example)

    def _read(self, read: MediaReader, media: Media, sampling: Sampling, resize: Resize | ResizeRule) -> Video:
        if error := self._errors.get(media.key):  # A video that hangs its decoder should do so only once.
            raise error
        earlier = self._reads.setdefault(media.key, [])
        if same := next((own for own in earlier if own.serves(sampling, resize)), None):
            return same.video
        sizes: dict[tuple[int, int, int], Resize | TorchResize] = {}

        def recording(*shape: int) -> Resize | TorchResize:
            assert isinstance(resize, ResizeRule)
            frames, height, width = shape
            return sizes.setdefault((frames, height, width), resize.rule(frames, height, width))

        try:
            video = read(media, sampling, replace(resize, rule=recording) if isinstance(resize, ResizeRule) else resize)
        except BadSample as error:
            self._errors[media.key] = error
            raise
        earlier.append(_Read(sampling, resize, sizes, video))
        return video


def prepare_alone(processor: Processor, sample: Sample, read: MediaReader) -> Conversations:
    """Return the examples of a sample that is in no group."""
    return SharedMedia(processor, processor)(sample, read)


@dataclass(frozen=True)
class _Read:
    sampling: Sampling
    resize: Resize | ResizeRule
    sizes: dict[tuple[int, int, int], Resize | TorchResize]
    """What a `ResizeRule` was asked, and what it answered."""
    video: Video

    def serves(self, sampling: Sampling, resize: Resize | ResizeRule) -> bool:
        """Say whether another read would give the same video. It may have other limits, if those do not bind."""
        frames = len(self.video.times)
        binds = frames + sampling.clip_frames > self.sampling.max_frames or frames > sampling.max_frames
        if sampling != (self.sampling if binds else replace(self.sampling, max_frames=sampling.max_frames)):
            return False
        if isinstance(resize, ResizeRule):
            return all(resize.rule(*shape) == size for shape, size in self.sizes.items())
        return resize == self.resize
