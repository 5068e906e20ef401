"""Render messages with a model's own Jinja chat template, keeping each video where its tag stands."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from jinja2 import TemplateError

from vidllm.errors import BadSample, VidllmError
from vidllm.types import ANY_TAG, Message

# Unicode reserves these noncharacters for a program's own use.
SPAN = "\ufdd0"
"""Stands in a message where a run of visual tokens goes."""
STAND_IN = "\ufdd1"
"""Takes the place of a text, to show where a template puts it."""
ANCHOR = "\ufdd2"
"""Marks the same place in two renderings of a conversation."""
BREAK = "\ufdd3"
"""Stands inside a turn marker that is part of a user's text, so that the tokenizer does not recognise it."""
RESERVED = re.compile(f"[{SPAN}{STAND_IN}{ANCHOR}{BREAK}]")

DEFAULT_ARGUMENTS = {"enable_thinking": False}
# Templates are always told this date, so that prompts are the same every day. Llama 3 has it as its default.
_DATE = "".join(f" | replace('%{code}', '{datetime(2024, 7, 26):%{code}}')" for code in "YymdeBbAajHIMSpFT")
_FIXED_DATE = f"{{%- macro strftime_now(layout) -%}}{{{{ layout{_DATE} }}}}{{%- endmacro %}}\n"
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class MediaPrompt(NamedTuple):
    """What a model's own processor writes for one video or image, with a SPAN for each run of visual tokens."""

    kind: str
    text: str


class Placeholders(NamedTuple):
    """How a pretrained model's chat template marks media, which it takes as typed parts."""

    video: str
    image: str
    video_wrapper: tuple[str, str] = ("", "")
    """What the template writes around a video, and the processor leaves out."""
    video_template: str | None = None
    """The template that the processor swaps in for a conversation that has a video."""
    audio: str | None = None
    """Without it, a sound stands where an image would."""

    @property
    def marks(self) -> dict[str, str]:
        """The placeholder for each type of part."""
        return {"video": self.video, "image": self.image} | ({"audio": self.audio} if self.audio else {})

    def part_type(self, kind: str) -> str:
        """Return the type of the part that stands for a planned medium of this kind."""
        return kind if kind != "sound" else "audio" if self.audio else "image"

    def unwrapped(self, text: str) -> str:
        """Return a rendered text without what the template writes around each video."""
        return text.replace(self.video.join(self.video_wrapper), self.video)


class ChatTemplate:
    """A tokenizer's chat template with its arguments."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any], placeholders: Placeholders | None = None) -> None:
        if not tokenizer.chat_template:
            raise VidllmError("model.llm has no chat template. Use an instruct model, or set model.chat_template.")
        self._tokenizer = tokenizer
        self.text = tokenizer.chat_template
        self.arguments = dict(arguments)
        self.placeholders = placeholders
        if self.mentions("strftime_now") and _FIXED_DATE not in self.text:
            self.text = _FIXED_DATE + self.text
        keys = (key for key in _REASONING_KEYS if re.search(rf"""\.{key}\b|['"]{key}['"]""", self.text))
        self._reasoning_key = next(keys, _REASONING_KEYS[0])
        self.wants_parts = STAND_IN not in self._try(STAND_IN)
        """Whether it takes content only as a list of typed parts, as LLaVA-OneVision's does."""
        before = {"type": "text", "text": ANCHOR}
        video = {"type": "video"}
        after = {"type": "text", "text": STAND_IN}
        self._keeps_order = self._order([before, video, after]) == [ANCHOR, SPAN, STAND_IN]
        self._writes_videos_first = self._order([video, after]) == [SPAN, STAND_IN]

    def render(
        self,
        messages: Sequence[Message],
        tools: str = "",
        prompt: bool = False,
        media: Sequence[MediaPrompt] = (),
        **arguments: Any,
    ) -> str:
        """Return the conversation's text. With `prompt`, it ends where an assistant's turn begins.

        With `media`, each SPAN of the messages is the next of them, and gets its text.
        """
        media = media[: sum(message.content.count(SPAN) for message in messages)]
        kinds = (medium.kind for medium in media) if media else None
        turns = [self._turn(message, kinds) for message in messages]
        try:
            text = self._apply(turns, tools, prompt, arguments)
        except BadSample:
            if media and not self._try([{"type": "text", "text": STAND_IN}]):
                raise BadSample(
                    "the model's chat template takes only text. Put the pretrained model's chat_template.json or "
                    "chat_template.jinja into its folder, or name one as model.chat_template."
                ) from None
            if not (functions := [call.get("function") for turn in turns for call in turn.get("tool_calls", [])]):
                raise
            for function in functions:  # DeepSeek's template takes a call's arguments as JSON text.
                if isinstance(function, dict):
                    function["arguments"] = json.dumps(function.get("arguments"), ensure_ascii=False)
            text = self._apply(turns, tools, prompt, arguments)
        if media:
            return self._with_media(text, media)
        return ANY_TAG.sub(SPAN, text) if self.wants_parts else text

    def mentions(self, name: str) -> bool:
        """Say whether the template's text has this name in it."""
        return re.search(rf"\b{re.escape(name)}\b", self.text) is not None

    def with_defaults(self, preamble: str = "") -> str:
        """Return the template's text for an export: with training's arguments as its defaults, and then `preamble`."""
        used = {name: value for name, value in (DEFAULT_ARGUMENTS | self.arguments).items() if self.mentions(name)}
        opening = "".join(f"{{%- set {name} = {name} | default({value!r}) %}}\n" for name, value in used.items())
        return opening + preamble + self.text.removeprefix(opening + preamble)

    def _turn(self, message: Message, kinds: Iterator[str] | None) -> dict[str, Any]:
        turn: dict[str, Any] = {"role": message.role, "content": message.content}
        if kinds and SPAN in message.content:  # The template decides whether a line break follows a medium.
            pieces = filter(None, re.split(f"({SPAN})\n?", message.content))
            turn["content"] = [{"type": next(kinds)} if p == SPAN else {"type": "text", "text": p} for p in pieces]
        elif self.wants_parts:
            turn["content"] = self._parts(message.content)
        if message.reasoning_content:
            turn[self._reasoning_key] = message.reasoning_content
        return turn | json.loads(message.tool_use) if message.tool_use else turn

    def _with_media(self, text: str, media: Sequence[MediaPrompt]) -> str:
        assert self.placeholders is not None
        marks = self.placeholders.marks
        pieces = re.split(f"({'|'.join(map(re.escape, marks.values()))})", self.placeholders.unwrapped(text))
        if pieces[1::2] != [marks[medium.kind] for medium in media]:
            wanted = " and ".join(f"{mark} for each {kind}" for kind, mark in marks.items())
            raise BadSample(f"the chat template does not write {wanted}.")
        pieces[1::2] = [medium.text for medium in media]
        return "".join(pieces)

    def _parts(self, text: str) -> list[dict[str, str]]:
        """Return a text as typed parts. A video is a part of its own only where the template keeps its place."""
        opening = re.match(f"(?:{SPAN}\n?)*" if self._writes_videos_first else "", text)
        assert opening is not None
        split = len(text) if self._keeps_order else opening.end()
        pieces = re.split(f"({SPAN})\n?", text[:split])
        parts = [{"type": "video"} if piece == SPAN else {"type": "text", "text": piece} for piece in pieces if piece]
        return [*parts, {"type": "text", "text": text[split:]}] if split < len(text) else parts

    def _apply(self, turns: list[dict[str, Any]], tools: str, prompt: bool, arguments: Mapping[str, Any]) -> str:
        given = DEFAULT_ARGUMENTS | self.arguments | dict(arguments) | {"chat_template": self.text}
        if self.placeholders and self.placeholders.video_template and any(map(_has_video, turns)):
            given["chat_template"] = self.placeholders.video_template
            turns = [turn | {"content": _as_parts(turn["content"])} for turn in turns]
        given |= {"tools": json.loads(tools)} if tools else {}
        try:
            return self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompt, **given)
        except (TemplateError, TypeError, ValueError, LookupError) as error:
            raise BadSample(f"the chat template refuses it: {str(error).rstrip('.')}.") from None

    def _try(self, content: Any) -> str:
        try:
            return self._apply([{"role": "user", "content": content}], "", False, {})
        except BadSample:
            return ""

    def _order(self, parts: list[dict[str, str]]) -> list[str]:
        return RESERVED.findall(ANY_TAG.sub(SPAN, self._try(parts))) if self.wants_parts else []


def _as_parts(content: Any) -> list[dict[str, str]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _has_video(turn: Mapping[str, Any]) -> bool:
    return any(part["type"] == "video" for part in _as_parts(turn["content"]))
