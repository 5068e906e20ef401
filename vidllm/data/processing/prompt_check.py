"""Check a model's tokenizer and chat template against the data, before any training."""

from collections.abc import Iterable, Iterator

from vidllm.data.processing.processor import Processor
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample, VidllmError, pluralize
from vidllm.types import Sample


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
                processor.chat.encode(messages, tools=sample.tools, enough=processor.max_tokens)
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
