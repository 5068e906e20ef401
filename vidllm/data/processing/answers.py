"""Find the answers in a rendered conversation, and the text that the chat template has left out of it."""

import json
import os.path
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate, groupby, zip_longest

from vidllm.data.processing.chat_template import ANCHOR, BREAK, SPAN, STAND_IN
from vidllm.errors import BadSample
from vidllm.types import Message

Render = Callable[[Sequence[Message]], str]
Span = tuple[int, int]

_STAND_IN = Message("assistant", STAND_IN)
_ANCHORS = re.compile(f"(?<=[{ANCHOR}{SPAN}])")
_LETTER = re.compile(r"\S")
_PIECES = re.compile(f"</?think>|{SPAN}")


def find_answers(messages: Sequence[Message], text: str, render: Render) -> dict[int, Span]:
    """Return where each answer stands in `text`, by its turn's number. One that the template leaves out is absent.

    An answer is whatever changes when it is replaced, which holds for templates that trim or rewrite it too.
    """
    turns = [turn for turn, message in enumerate(messages) if message.role == "assistant"]
    with suppress(BadSample):  # A template may refuse a tool's turn once the call before it is replaced.
        if len(turns) > 1 and (found := _all_at_once(messages, text, render)) is not None:
            return found
    return {turn: span for turn in turns if (span := _one_answer(messages, turn, text, render))}


def removed_text(messages: Sequence[Message], text: str, answers: dict[int, Span]) -> dict[int, str]:
    """Describe, by turn, the text that is not in the conversation's rendering. A lost tool call is an error."""
    following = len(text)
    lost = {}
    ends = list(accumulate((answers.get(turn, (0, 0))[1] for turn in range(len(messages))), max))
    for turn, message in reversed(list(enumerate(messages))):
        start, end = answers.get(turn) or ((0, len(text)) if message.role == "system" else (ends[turn], following))
        following = start if turn in answers else following
        shown = text[max(start - 2, 0) : end + 2]
        if message.tool_use and not _shows_tool_calls(message, shown):
            raise BadSample("the chat template does not write tool calls. Set model.chat_template to one that does.")
        for kind, written in [("text", message.content), ("reasoning_content", message.reasoning_content)]:
            if piece := next((piece for piece in _PIECES.split(written) if not is_in(piece.strip(), shown)), None):
                lost[turn] = f"the {kind} {piece.strip().replace(BREAK, '')!r:.60} of turn {turn + 1}"
    return lost


def reasoning_of(message: Message) -> str:
    """Return an answer's reasoning, whether it is a field of its own or a part of its text."""
    thought = message.content.rpartition("</think>")[0].rpartition("<think>")[2]
    return (message.reasoning_content or thought).strip()


def without_reasoning(message: Message) -> Message:
    """Return an answer as templates that drop reasoning write it."""
    return message._replace(content=message.content.rpartition("</think>")[2], reasoning_content="")


def _one_answer(messages: Sequence[Message], turn: int, text: str, render: Render) -> Span | None:
    if messages[turn].tool_use:  # How the later turns are written depends on the call, so they are left out.
        so_far = render(messages[: turn + 1])
        start, end = _difference(so_far, render([*messages[:turn], _STAND_IN]))
        if text.startswith(so_far[:end]):
            return start, end
        raise BadSample("the chat template rewrites a tool call once later turns follow, so it cannot be labelled.")
    other = render([*messages[:turn], _STAND_IN, *messages[turn + 1 :]])
    return None if other == text else _difference(text, other)


def _all_at_once(messages: Sequence[Message], text: str, render: Render) -> dict[int, Span] | None:
    """Replace all answers in one rendering, which keeps the time linear. None if the template defeats that.

    A mark in each of the other turns cuts both renderings into the same windows, with one replaced answer in each.
    """
    anchored = [_with_anchor(message) for message in messages]
    windows = _ANCHORS.split(render(anchored))
    plain = [window.removesuffix(ANCHOR) for window in windows]
    if "".join(plain) != text:
        return None
    starts = [0, *accumulate(map(len, plain))]
    runs = groupby(enumerate(anchored), key=lambda pair: ANCHOR in pair[1].content or SPAN in pair[1].content)
    neighbours = [[turn for turn, message in run if message.role == "assistant"] for _, run in runs]
    found = {}
    for chosen in zip_longest(*neighbours):  # Answers with no mark between them take turns.
        turns = dict.fromkeys(turn for turn in chosen if turn is not None)
        others = _ANCHORS.split(render([_STAND_IN if turn in turns else m for turn, m in enumerate(anchored)]))
        changed = [number for number, (one, other) in enumerate(zip(windows, others, strict=False)) if one != other]
        if len(others) != len(windows) or [others[number].count(STAND_IN) for number in changed] != [1] * len(turns):
            return None
        for turn, number in zip(turns, changed, strict=True):
            start, end = _difference(windows[number], others[number])
            found[turn] = starts[number] + start, starts[number] + end
    return found


def _with_anchor(message: Message) -> Message:
    """Return a prompt with a mark in its middle, since templates trim a text and look at its ends."""
    content = message.content
    letter = _LETTER.search(content, len(content) // 2) or _LETTER.search(content)
    if message.role == "assistant" or SPAN in content or not letter:
        return message
    return message._replace(content=content[: letter.end()] + ANCHOR + content[letter.end() :])


def _difference(text: str, other: str) -> Span:
    start = len(os.path.commonprefix([text, other]))
    return start, len(text) - len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))


def is_in(piece: str, shown: str) -> bool:
    """Say whether a piece of text is shown. A template may change its white space, or write it as JSON."""
    if piece in shown:
        return True
    squeezed = "".join(shown.split())
    return any("".join(form.split()) in squeezed for form in (piece, json.dumps(piece, ensure_ascii=False)[1:-1]))


def _shows_tool_calls(message: Message, shown: str) -> bool:
    functions = (call.get("function", call) for call in json.loads(message.tool_use).get("tool_calls", []))
    rest = shown.replace(message.content.strip(), "", 1)
    return all(str(function.get("name", "")) in rest for function in functions if isinstance(function, dict))
