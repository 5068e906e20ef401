"""Plan all the conversations in which one sample is trained."""

from dataclasses import replace

from vidllm.data.annotations.records.media_tags import TAG
from vidllm.data.media.planning import Probe
from vidllm.data.processing.processor import Processor
from vidllm.errors import BadSample
from vidllm.types import Example, Sample

Conversations = tuple[Example, ...]
"""A sample's example, and for a preference pair then the rejected one.

Each is followed by the examples of its earlier answers, if the chat template lets only the last be trained on.
"""


def plan_conversations(processor: Processor, sample: Sample, probe: Probe) -> Conversations:
    """Return a sample's examples. If one of a pair is bad, the whole pair is."""
    chosen = tuple(processor.plan(part, probe) for part in split_answers(processor, sample))
    if not sample.rejected:
        return chosen
    try:
        rejected = tuple(processor.plan(part, probe) for part in split_answers(processor, sample.rejected))
    except BadSample as error:
        raise BadSample(f"in its rejected conversation, {error}") from None
    if _clips(sample) != _clips(sample.rejected):
        return chosen + rejected
    # Otherwise the longer answer would be told by its fewer frames.
    smallest = min(chosen[0], rejected[0], key=lambda example: len(example.visual_positions))
    return tuple(_with_media_of(processor, example, smallest) for example in chosen + rejected)


def split_answers(processor: Processor, sample: Sample) -> list[Sample]:
    """Return the conversation itself, or one for each answer if the chat template needs that."""
    if sample.error:
        raise BadSample(sample.error)
    parts = []
    for number, messages in enumerate(processor.chat.split(sample.messages, sample.tools)):
        shown = sum(message.content.count(TAG) for message in messages if message.role != "assistant")
        parts.append(replace(sample, messages=messages, media=sample.media[:shown], is_earlier_answer=number > 0))
    return parts


def _clips(sample: Sample) -> list[object]:
    return [(media.key, media.overrides) for media in sample.media]


def _with_media_of(processor: Processor, example: Example, other: Example) -> Example:
    inputs = other.visual_inputs[: len(example.visual_inputs)]
    is_same = [visual.plan for visual in example.visual_inputs] == [visual.plan for visual in inputs]
    if is_same or example.sample.is_earlier_answer:
        return example
    return processor.within_limit(processor.encode(example.sample, inputs), example)
