"""Turn messages into tokens by the model's own chat template, and find the tokens to train on."""

import copy
import os.path
import re
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError

from vidllm.data.tags import ANY_TAG, TAG
from vidllm.errors import BadSample, VidllmError
from vidllm.types import Message

SPAN = "<|vidllm visual span|>"
"""Stands in a message where a run of visual tokens goes."""
_STAND_IN = "\ue000"


class Tokens(NamedTuple):
    ids: np.ndarray
    labelled: np.ndarray  # bool
    spans: np.ndarray  # bool; True at each SPAN


class ChatFormat:
    """Labels each answer and its end-of-turn token, with any template: it need not mark the answers itself."""

    def __init__(self, tokenizer: Any) -> None:
        if not tokenizer.chat_template:
            raise VidllmError("model.llm has no chat template. Use an instruct model, or set model.chat_template.")
        self.tokenizer = tokenizer
        # SPAN is a token of a private copy, so that text splits around it as it does around a stock model's <video>.
        self._splitter = copy.deepcopy(tokenizer)
        self._splitter.add_tokens([SPAN], special_tokens=True)
        self._span_id = self._splitter.convert_tokens_to_ids(SPAN)
        self._control_ids = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids} - {tokenizer.unk_token_id}
        self._control_ids.add(tokenizer.eos_token_id)
        self._lock = threading.Lock()
        self.wants_parts = False
        """Whether the template takes content only as a list of typed parts, as a stock LlavaOnevision's does."""
        try:
            self.wants_parts = not self._shows_text()
            probe = self.encode([Message("user", "a"), Message("assistant", "b")])
        except BadSample as error:
            raise VidllmError(f"The LLM's chat template cannot be used: {error} Set model.chat_template.") from None
        self.end_of_turn = int(probe.ids[probe.labelled][-1])

    def encode(self, messages: Sequence[Message], prompt: bool = False) -> Tokens:
        """With `prompt`, open an assistant's turn at the end and label nothing."""
        text = self._render(messages, prompt)
        with self._lock:
            encoded = self._splitter(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = np.array(encoded["input_ids"], np.int64)
        starts, ends = np.array(encoded["offset_mapping"]).T
        labelled = np.zeros(len(ids), bool)
        for turn in (turn for turn, message in enumerate(messages) if message.role == "assistant" and not prompt):
            start, end = self._find_answer(messages, turn, text)
            first = int(np.searchsorted(ends, start, side="right"))
            last = int(np.searchsorted(starts, end))
            while last < len(ids) and ids[last] not in self._control_ids and not text[end : ends[last]].strip():
                last += 1
            if last == len(ids) or ids[last] not in self._control_ids:
                raise BadSample("no end-of-turn token follows an answer, so the model would never learn to stop.")
            labelled[first : last + 1] = True
        spans = ids == self._span_id
        if spans.sum() != sum(message.content.count(SPAN) for message in messages):
            raise BadSample("the chat template drops or repeats a turn that holds media.")
        return Tokens(np.where(spans, 0, ids), labelled, spans)

    def decode(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def _find_answer(self, messages: Sequence[Message], turn: int, text: str) -> tuple[int, int]:
        """An answer is whatever changes when it is replaced. That holds for templates that trim or rewrite it too."""
        other = self._render([*messages[:turn], Message("assistant", _STAND_IN), *messages[turn + 1 :]])
        if other == text:
            raise BadSample("the chat template leaves an answer out.")
        start = len(os.path.commonprefix([text, other]))
        return start, len(text) - len(os.path.commonprefix([text[start:][::-1], other[start:][::-1]]))

    def _render(self, messages: Sequence[Message], prompt: bool = False) -> str:
        turns = [{"role": role, "content": _parts(text) if self.wants_parts else text} for role, text in messages]
        try:
            text = self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=prompt, enable_thinking=False
            )
        except (TemplateError, TypeError) as error:
            raise BadSample(f"the chat template refuses it: {str(error).rstrip('.')}.") from None
        return ANY_TAG.sub(SPAN, text) if self.wants_parts else text

    def _shows_text(self) -> bool:
        try:
            return _STAND_IN in self._render([Message("user", _STAND_IN)])
        except BadSample:
            return False


def _parts(text: str) -> list[dict[str, str]]:
    """Such a template writes its own tag for each video, and its own line break after it."""
    pieces = re.split(f"({re.escape(SPAN)})\n?", text)
    return [{"type": "video"} if piece == SPAN else {"type": "text", "text": piece} for piece in pieces if piece]


def without_tags(text: str) -> str:
    return text.replace(TAG, "").strip()
