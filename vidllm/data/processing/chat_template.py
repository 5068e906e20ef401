"""Render messages with a model's own Jinja chat template, keeping each video where its tag stands."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from vidllm.data.annotations.media_tags import ANY_TAG
from vidllm.errors import BadSample, VidllmError
from vidllm.types import Message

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


class ChatTemplate:
    """A tokenizer's chat template with its arguments."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any]) -> None:
        if not tokenizer.chat_template:
            raise VidllmError("model.llm has no chat template. Use an instruct model, or set model.chat_template.")
        self._tokenizer, self.text, self.arguments = tokenizer, tokenizer.chat_template, dict(arguments)
        if self.mentions("strftime_now") and _FIXED_DATE not in self.text:
            self.text = _FIXED_DATE + self.text
        keys = (key for key in _REASONING_KEYS if re.search(rf"""\.{key}\b|['"]{key}['"]""", self.text))
        self._reasoning_key = next(keys, _REASONING_KEYS[0])
        self.wants_parts = STAND_IN not in self._try(STAND_IN)
        """Whether it takes content only as a list of typed parts, as LLaVA-OneVision's does."""
        before, video, after = {"type": "text", "text": ANCHOR}, {"type": "video"}, {"type": "text", "text": STAND_IN}
        self._keeps_order = self._order([before, video, after]) == [ANCHOR, SPAN, STAND_IN]
        self._writes_videos_first = self._order([video, after]) == [SPAN, STAND_IN]

    def render(self, messages: Sequence[Message], tools: str = "", prompt: bool = False, **arguments: Any) -> str:
        """Return the conversation's text. With `prompt`, it ends where an assistant's turn begins."""
        turns = [self._turn(message) for message in messages]
        try:
            text = self._apply(turns, tools, prompt, arguments)
        except BadSample:
            if not (functions := [call.get("function") for turn in turns for call in turn.get("tool_calls", [])]):
                raise
            for function in functions:  # DeepSeek's template takes a call's arguments as JSON text.
                if isinstance(function, dict):
                    function["arguments"] = json.dumps(function.get("arguments"), ensure_ascii=False)
            text = self._apply(turns, tools, prompt, arguments)
        return ANY_TAG.sub(SPAN, text) if self.wants_parts else text

    def mentions(self, name: str) -> bool:
        """Say whether the template's text has this name in it."""
        return re.search(rf"\b{re.escape(name)}\b", self.text) is not None

    def _turn(self, message: Message) -> dict[str, Any]:
        turn = {"role": message.role, "content": self._parts(message.content) if self.wants_parts else message.content}
        if message.reasoning_content:
            turn[self._reasoning_key] = message.reasoning_content
        return turn | json.loads(message.tool_use) if message.tool_use else turn

    def _parts(self, text: str) -> list[dict[str, str]]:
        """A video is a part of its own, after which the template breaks the line, only where it would stay in place."""
        opening = re.match(f"(?:{SPAN}\n?)*" if self._writes_videos_first else "", text)
        assert opening is not None
        split = len(text) if self._keeps_order else opening.end()
        pieces = re.split(f"({SPAN})\n?", text[:split])
        parts = [{"type": "video"} if piece == SPAN else {"type": "text", "text": piece} for piece in pieces if piece]
        return [*parts, {"type": "text", "text": text[split:]}] if split < len(text) else parts

    def _apply(self, turns: list[dict[str, Any]], tools: str, prompt: bool, arguments: Mapping[str, Any]) -> str:
        given = DEFAULT_ARGUMENTS | self.arguments | dict(arguments) | {"chat_template": self.text}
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
