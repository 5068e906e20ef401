"""Check, before any training, that the prompt at inference will be the one that the model is trained on."""

import os.path
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vidllm.data.annotations.media_tags import TAG
from vidllm.data.processing.chat_template import SPAN
from vidllm.data.processing.tokenization import ChatFormat
from vidllm.errors import BadSample
from vidllm.types import Message, Sample

_SWITCHES = ("enable_thinking", "thinking")
_SHOWN = 60
_LONGEST_PROBE = 100_000


def prompt_warnings(chat: ChatFormat, samples: Iterable[Sample]) -> Iterator[str]:
    """Yield what is wrong with the template's arguments, and the first difference that these samples show."""
    for name in chat.template.arguments:
        if not chat.template.mentions(name):
            yield f"model.chat_template_kwargs.{name} has no effect: the chat template does not use that name."
    probes = [s for s in samples if not s.error and sum(len(m.content) for m in s.messages) < _LONGEST_PROBE]
    if probes and not any(sample.messages[0].role == "system" for sample in probes):  # Users add one at inference.
        messages = (Message("system", "Be brief."), *probes[0].messages)
        probes.append(replace(probes[0], location=f"{probes[0].location} with a system prompt", messages=messages))
    for sample in probes:
        with suppress(BadSample):  # It is dropped, with its reason, when its turn comes.
            if difference := _difference(chat, sample):
                yield difference
                return


def removal_warning(location: str, removed: str) -> str:
    """Return the warning that the chat template removes this text from a sample."""
    return (
        f"The chat template removes {removed} in {location}, so the model never sees it. To keep such text, set "
        "model.chat_template to a template that writes it. Many keep only the last answer's reasoning."
    )


def _difference(chat: ChatFormat, sample: Sample) -> str | None:
    last = max(turn for turn, message in enumerate(sample.messages) if message.is_trained_on)
    messages = [
        m if m.role == "assistant" else m._replace(content=m.content.replace(TAG, SPAN)) for m in sample.messages
    ]

    def texts(**arguments: Any) -> tuple[str, str]:
        trained = chat.template.render(messages[: last + 1], sample.tools, **arguments)
        prompt = chat.template.render(messages[:last], sample.tools, prompt=True, **arguments)
        return trained.replace(SPAN, TAG), prompt.replace(SPAN, TAG)

    trained, prompt = texts()
    if trained.startswith(prompt):
        return None
    way_out = "To remove the difference, set model.chat_template to a template that writes both alike."
    for name in filter(chat.template.mentions, _SWITCHES):
        for value in (True, False):
            if str.startswith(*texts(**{name: value})):
                way_out = f"For samples like this one, set model.chat_template_kwargs.{name}={str(value).lower()}."
    at = len(os.path.commonprefix([trained, prompt]))
    return (
        f"The prompt for generating is not the start of the training text, in {sample.location}. After "
        f"{trained[max(at - _SHOWN // 2, 0) : at]!r}, training has {trained[at : at + _SHOWN]!r}, but generation has "
        f"{prompt[at : at + _SHOWN]!r}. {way_out}"
    )
