"""Find the conversation in an annotation row, in any of the dialects that people use."""

import math
from typing import Any, Literal

from vidllm.errors import BadSample, a_few
from vidllm.types import Message

Role = Literal["system", "user", "assistant"]
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
}
CONVERSATION = ("messages", "conversations", "conversation")
QUESTION = ("question", "query", "prompt", "instruction", "q")
ANSWER = ("answer", "response", "completion", "output", "a")
CAPTION = ("caption", "text", "description")

Inline = list[tuple[str, Any]]
"""Media that typed content names in place: the kind, and the path."""


def first(row: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the first of these fields that is not blank. Tables have every column in every row."""
    return next((row[key] for key in keys if row.get(key) not in (None, "", [])), None)


def read_turns(row: dict[str, Any], caption_prompt: str) -> tuple[list[Message], Inline]:
    inline: Inline = []
    turns = first(row, CONVERSATION) or _from_columns(row, caption_prompt)
    if not isinstance(turns, list):
        raise BadSample("its conversation is not a list of turns.")
    if first(row, ("system", "system_prompt")):
        turns = [{"role": "system", "content": first(row, ("system", "system_prompt"))}, *turns]
    messages = [message for number, turn in enumerate(turns, 1) for message in _messages(turn, number, inline)]
    answers = [turn for turn, (role, text) in enumerate(messages) if role == "assistant" and text.strip()]
    if not answers:
        raise BadSample(f"it has no answer to learn. Its fields are {a_few(row, 10)}.")
    if not any(role == "user" for role, _ in messages[: answers[-1]]):
        raise BadSample("it has no user turn before an answer. Check the order and the roles of its turns.")
    return messages, inline


def _from_columns(row: dict[str, Any], caption_prompt: str) -> list[Any]:
    question, answer = first(row, QUESTION), first(row, ANSWER)
    if isinstance(question, list) and isinstance(answer, list):  # TRL's prompt and completion.
        return question + answer
    if answer is None and (caption := first(row, CAPTION)) is not None:
        question, answer = question or caption_prompt, caption
    if answer is None:
        return []
    if question is None:
        raise BadSample(f"it has an answer but no question. Its fields are {a_few(row, 10)}.")
    if "instruction" in row and row.get("input"):  # Alpaca's.
        question = f"{question}\n{row['input']}"
    history = row.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadSample("its history is not a list of [question, answer] pairs.")
    return [{"human": asked, "assistant": said} for asked, said in [*history, (question, answer)]]


def _messages(turn: Any, number: int, inline: Inline) -> list[Message]:
    if not isinstance(turn, dict):
        raise BadSample(f"turn {number} is not an object with a role and content.")
    turn = {str(key).strip().lower(): value for key, value in turn.items()}
    if turn.get("loss") is False or turn.get("loss_scale") not in (None, 1):
        raise BadSample(f"turn {number} sets its own loss weight, but vidllm trains on every answer alike.")
    if "human" in turn and "assistant" in turn:
        return [Message("user", _text(turn["human"], inline)), Message("assistant", _text(turn["assistant"], inline))]
    name = first(turn, ("role", "from"))
    if (role := _ROLES.get(str(name).strip().lower())) is None:
        raise BadSample(f"turn {number} has the role {name!r}. The roles are {', '.join(_ROLES)}.")
    content = next((turn[key] for key in ("content", "value", "text") if turn.get(key) is not None), None)
    if content is None:
        raise BadSample(f"turn {number} has no content.")
    return [Message(role, _text(content, inline))]


def _text(content: Any, inline: Inline) -> str:
    if isinstance(content, list):
        return _join_parts(content, inline)
    if isinstance(content, dict) or content is None or (isinstance(content, float) and math.isnan(content)):
        raise BadSample(f"a turn's content is {str(content)[:60]}, not text.")
    try:
        return str(content).encode().decode()
    except UnicodeEncodeError:
        raise BadSample("its text holds half of a Unicode character.") from None


def _join_parts(parts: list[Any], inline: Inline) -> str:
    """A medium becomes its tag, and a line break follows unless one is there. An export's template does the same."""
    text, after_medium = "", False
    for part in parts:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        kind = str(part.get("type")).lower().removesuffix("_url") if isinstance(part, dict) else None
        if kind == "text":
            piece = _text(part.get("text"), [])
        elif kind in ("video", "image"):
            piece, named = f"<{kind}>", first(part, (kind, f"{kind}_url", "path", "url"))
            if named is not None:
                inline.append((kind, named))
        else:
            raise BadSample(f"a turn has content of type {kind!r}. The types are text, video and image.")
        text += "\n" * (after_medium and not piece.startswith("\n")) + piece
        after_medium = kind != "text"
    return text
