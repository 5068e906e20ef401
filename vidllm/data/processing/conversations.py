"""Plan all the conversations in which a sample is trained, and say what the chat template does wrong with them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from vidllm.data.media.planning import Probe
from vidllm.data.processing.processor import Processor
from vidllm.data.processing.token_limit import within_limit
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample, VidllmError, pluralize
from vidllm.types import TAG, Example, Sample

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
    shrunk = processor.lay_out(example.sample, inputs)
    return within_limit(shrunk, example, processor.max_tokens, processor.chat.format_2)


def prompt_warnings(chat: ChatFormat) -> Iterator[str]:
    """Yield what is wrong with the template's arguments."""
    for name in chat.template.arguments:
        if not chat.template.mentions(name):
            yield f"model.chat_template_kwargs.{name} has no effect: the chat template does not use that name."


def require_trainable(processor: Processor, samples: Iterable[Sample]) -> None:
    """Raise a `VidllmError` if the processor would drop all of these samples, whatever their media show."""
    reasons = []
    for sample in (sample for sample in samples if not sample.error):
        try:
            processor.check(sample)
            for messages in processor.chat.split(sample.messages, sample.tools)[:1]:
                processor.chat.encode(messages, not sample.has_answer, sample.tools, processor.max_tokens)
            return
        except BadSample as error:
            reasons.append(f"{sample.location}: {error}")
    if reasons:
        raise VidllmError(f"{reasons[0]} None of {pluralize(len(reasons), 'sample')} tried can be used.")


def removal_warning(location: str, removed: str) -> str:
    """Return the warning that the chat template removes this text from a sample."""
    return (
        f"The chat template removes {removed} in {location}, so the model never sees it. To keep such text, set "
        "model.chat_template to a template that writes it."
    )
