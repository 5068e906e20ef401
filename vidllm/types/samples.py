"""A conversation, whatever file it came from."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from vidllm.types.media import Media

Role = Literal["system", "user", "assistant", "tool"]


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
        """The text of its last answer."""
        return self.messages[self.answer_turn].content.strip()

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
