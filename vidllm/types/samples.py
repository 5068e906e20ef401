"""A conversation, whatever file it came from, and how its tags stand for its media."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeVar

from vidllm.errors import BadSample, NoMedia, pluralize
from vidllm.types.media import Media

Role = Literal["system", "user", "assistant", "tool"]
T = TypeVar("T")
Lines = list[dict[str, Any]]
"""An evaluation's predictions."""
TAG = "<video>"
SOUND_TAG = "<audio>"
ANY_TAG = re.compile("<video>|<image>")


class Message(NamedTuple):
    """One turn of a conversation."""

    role: Role
    content: str
    learn: bool = True
    """False for an answer with a weight of 0."""
    reasoning_content: str = ""
    tool_use: str = ""
    """A JSON object with an answer's `tool_calls`, or with the `tool_call_id` and `name` of a tool's turn."""

    @property
    def is_trained_on(self) -> bool:
        """Whether the loss is computed on this turn."""
        return self.role == "assistant" and self.learn and bool(self.content.strip() or self.tool_use)


@dataclass(frozen=True)
class Sample:
    """A conversation, whatever file it came from. Its prompts hold one `<video>` tag for each of `media`.

    One that has no answer to train on is a prompt, for the model to answer.
    """

    id: str | int
    location: str
    """Where a user finds it, such as `train.jsonl:812`."""
    source: str
    messages: tuple[Message, ...] = ()
    media: tuple[Media, ...] = ()
    error: str | None = None
    """Why its annotation cannot be used. Such a sample keeps its place in the data's order, and is dropped there."""
    tools: str = ""
    """A JSON list of the tools that the model may call."""
    rejected: "Sample | None" = None
    """In a preference pair, the conversation that this one is preferred to."""
    is_rejected: bool = False
    fields: tuple[tuple[str, str], ...] = ()
    """Those of the record's fields that the run holds out by or reports by, as text."""
    is_earlier_answer: bool = False
    """Whether this is the start of a conversation, up to an answer that cannot be trained along with the last one."""
    record: str = ""
    """In a run with rewards, all of its record's fields, as a JSON object."""
    number: int = field(default=-1, compare=False)
    """Its index in its dataset. Both conversations of a pair have the same."""

    @property
    def has_answer(self) -> bool:
        """Whether the loss is computed on some of its turns."""
        return any(message.is_trained_on for message in self.messages)

    @property
    def answer_turn(self) -> int:
        """The index of its last answer, or in a prompt of the turn that the model is to write."""
        trained = (turn for turn, message in enumerate(self.messages) if message.is_trained_on)
        return max(trained, default=len(self.messages))

    @property
    def question(self) -> str:
        """The last user turn before `answer_turn`."""
        return next(message.content for message in self.messages[self.answer_turn :: -1] if message.role == "user")

    @property
    def answer(self) -> str:
        """The text of its last answer, which in a prompt is empty."""
        return self.messages[self.answer_turn].content.strip() if self.has_answer else ""

    def as_prompt(self) -> "Sample":
        """Return the conversation up to its last answer, with the earlier ones as context."""
        asked = tuple(message._replace(learn=False) for message in self.messages[: self.answer_turn])
        return replace(self, messages=asked, rejected=None)


@dataclass(frozen=True)
class Prediction:
    """A generated answer, with all that a scorer needs to judge it."""

    text: str
    reference: str
    question: str
    """The last user turn before the answer."""
    sample: Sample
    answer: str = ""
    """The text without its reasoning and markup, as the built-in scores read it. Empty if the reasoning was cut off."""
    length: int = 0
    """How many tokens it has, with its end of turn."""
    probabilities: dict[str, float] = field(default_factory=dict, hash=False)
    """In an evaluation, each class's or option's."""

    @property
    def fields(self) -> dict[str, Any]:
        """In a run with rewards, the fields of the record, with the names and the values that its file has."""
        return json.loads(self.sample.record or "{}")


def place_media(
    messages: Sequence[Message], videos: Sequence[T], images: Sequence[T]
) -> tuple[tuple[Message, ...], tuple[T, ...]]:
    """Return the messages with one TAG for each medium, and the media in that order. In answers, tags are text."""
    tags = [tag for message in messages if message.role != "assistant" for tag in ANY_TAG.findall(message.content)]
    media = [*videos, *images]
    if not tags and media:
        first = next((index for index, message in enumerate(messages) if message.role == "user"), None)
        if first is None:
            raise BadSample("it has media but no user turn to put them in.")
        opened = messages[first]._replace(content=f"{TAG}\n" * len(media) + messages[first].content)
        return (*messages[:first], opened, *messages[first + 1 :]), tuple(media)
    if videos and images:
        _require(tags.count("<video>"), "<video>", len(videos), "video")
        _require(tags.count("<image>"), "<image>", len(images), "image")
        waiting = {"<video>": iter(videos), "<image>": iter(images)}
        media = [next(waiting[tag]) for tag in tags]
    elif tags:  # LLaVA writes <image> for a video too.
        _require(len(tags), tags[0], len(media), "image" if images else "video")
    unified = (m if m.role == "assistant" else m._replace(content=ANY_TAG.sub(TAG, m.content)) for m in messages)
    return tuple(unified), tuple(media)


def _require(tags: int, tag: str, media: int, kind: str) -> None:
    if tags != media:
        way_out = "Add a path or remove a tag." if tags > media else "Add a tag or remove a path."
        if not media:
            way_out += f" If a field holds the path, name it: `fields: {{{kind}: NAME}}`."
        raise (BadSample if media else NoMedia)(
            f"{pluralize(tags, tag + ' tag')} but {pluralize(media, kind)}. {way_out}"
        )
