"""Turn messages into tokens by the model's own chat template, and find the tokens to train on."""

import copy
import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import pre_tokenizers

from vidllm.data.annotations.media_tags import ANY_TAG, TAG
from vidllm.data.processing.answers import find_answers, removed_text
from vidllm.data.processing.chat_template import BREAK, SPAN, STAND_IN, ChatTemplate, MediaPrompt, Placeholders
from vidllm.errors import BadSample, VidllmError
from vidllm.types import Message

_PROBE = [Message("user", "a"), Message("assistant", "b")]
# Some templates write an empty thought into every answer, which does not make its tags turn markers.
_ABOUT_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_SPARE_TOKENS = 256


class Tokens(NamedTuple):
    """A conversation's token ids, and which of them are trained on."""

    ids: np.ndarray
    labelled: np.ndarray  # bool
    spans: np.ndarray  # bool; True at each SPAN
    removed: str = ""  # some of the text that the template leaves out


class ChatFormat:
    """A tokenizer with its chat template, which turns messages into token ids and labels.

    It labels each answer and its end-of-turn token with any template, which need not mark the answers itself.
    """

    def __init__(
        self,
        tokenizer: Any,
        arguments: Mapping[str, Any] | None = None,
        embeddings: int | None = None,
        placeholders: Placeholders | None = None,
    ) -> None:
        """`arguments` go to the template. `embeddings` is how many tokens the LLM has an embedding for."""
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, arguments or {}, placeholders)
        self._embeddings = embeddings
        self._splitter = _private_copy(tokenizer)
        self._span_id = self._splitter.convert_tokens_to_ids(SPAN)
        self._control_ids = {*tokenizer.added_tokens_decoder, *tokenizer.all_special_ids} - {tokenizer.unk_token_id}
        self._control_ids.add(tokenizer.eos_token_id)
        self._lock = threading.Lock()
        self._markers: re.Pattern[str] | None = None
        try:
            asked, opened = (self.template.render(_PROBE[:1], prompt=prompt) for prompt in (False, True))
            self._opening = opened.removeprefix(asked) if opened.startswith(asked) else ""
            probe = self.encode(_PROBE)
        except BadSample as error:
            raise VidllmError(f"The LLM's chat template cannot be used: {error} Set model.chat_template.") from None
        self.end_of_turn = int(probe.ids[probe.labelled][-1])
        markers = self._find_markers()
        self._marker_ids = set(markers.values())
        self._markers = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a generated answer: the template's end of turn, and the tokenizer's end of sequence."""
        return [id_ for id_ in dict.fromkeys([self.end_of_turn, self.tokenizer.eos_token_id]) if id_ is not None]

    def encode(
        self,
        messages: Sequence[Message],
        prompt: bool = False,
        tools: str = "",
        enough: int | None = None,
        media: Sequence[MediaPrompt] = (),
    ) -> Tokens:
        """Return a conversation's tokens. With `prompt`, open an assistant's turn at the end and label nothing.

        With `enough`, a very long text is tokenised only to a little past that many tokens. With `media`, each SPAN is
        the next of them.
        """
        messages, tools = [self._escaped(message) for message in messages], self._escape(tools)
        render = partial(self.template.render, media=media)
        text = render(messages, tools, prompt)
        if not media and text.count(SPAN) != sum(message.content.count(SPAN) for message in messages):
            raise BadSample("the chat template drops or repeats a turn that holds media.")
        ids, starts, ends, reached = self._tokenize(text, enough)
        spans, labelled = ids == self._span_id, np.zeros(len(ids), bool)
        ids = np.where(spans, 0, ids)
        if self._embeddings and (largest := int(ids.max(initial=0))) >= self._embeddings:
            raise BadSample(f"it has the token {self.tokenizer.decode([largest])}, for which the LLM has no embedding.")
        if prompt:
            return Tokens(ids, labelled, spans)
        answers, previous_end = find_answers(messages, text, lambda other: render(other, tools)), 0
        for turn, message in enumerate(messages):
            if message.is_trained_on and turn not in answers:
                raise BadSample("the chat template leaves an answer out.")
            start, end = answers.get(turn, (previous_end, previous_end))
            if message.is_trained_on and start < reached:
                first = int(np.searchsorted(ends, self._first_generated(message, text, previous_end, start), "right"))
                last = self._end_of_turn(text, end, ids, starts, ends)
                if last is None and reached == len(text):
                    raise BadSample("no end-of-turn token follows an answer, so the model would never learn to stop.")
                labelled[first : len(ids) if last is None else last + 1] = True
            previous_end = end
        removed = removed_text(messages, text, answers)
        if tools and not removed and render(messages) == text:
            removed = "the list of tools"
        return Tokens(ids, labelled, spans, removed)

    def decode(self, ids: Iterable[int], strip: bool = True) -> str:
        """Return generated text without turn markers. Other special tokens, such as box markers, stay."""
        text = self.tokenizer.decode([id_ for id_ in ids if id_ not in self._marker_ids])
        return text.strip() if strip else text

    def answer_text(self, messages: Sequence[Message]) -> str:
        """Return the last answer as the template writes it."""
        text = self.template.render(messages)
        start, end = find_answers(messages, text, self.template.render).get(len(messages) - 1, (0, 0))
        return text[start:end]

    def _first_generated(self, answer: Message, text: str, previous_end: int, start: int) -> int:
        """A model that reasons must write all that follows the generation prompt, even an opening `<think>`."""
        reasons = answer.reasoning_content or "</think>" in answer.content or self.template.arguments
        opened = text.rfind(self._opening, previous_end, start) if reasons and self._opening else -1
        after = start if opened < 0 else opened + len(self._opening)
        return after if text[after:start].strip() else start

    def _end_of_turn(self, text: str, end: int, ids: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> int | None:
        last = int(np.searchsorted(starts, end))
        if last and ends[last - 1] > end and ids[last - 1] in self._control_ids:  # A tool call may have its own.
            return last - 1
        while last < len(ids) and ids[last] not in self._control_ids and not text[end : ends[last]].strip():
            last += 1
        return last if last < len(ids) and ids[last] in self._control_ids else None

    def _tokenize(self, text: str, enough: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
        """Return the ids, where each token starts and ends, and how much of the text they cover."""
        length = min(8 * (enough + _SPARE_TOKENS), len(text)) if enough else len(text)
        while True:
            with self._lock:
                encoded = self._splitter(
                    text[:length], add_special_tokens=False, return_offsets_mapping=True, verbose=False
                )
            if not enough or length == len(text) or len(encoded["input_ids"]) > enough + _SPARE_TOKENS:
                break
            length = min(2 * length, len(text))
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T.copy()
        return np.array(encoded["input_ids"], np.int64), starts, ends, length

    def _find_markers(self) -> dict[str, int]:
        """Return the tokens that open and close turns or stand for media, which no user's text may turn into."""
        history = ""
        for opening in ([], [Message("system", "s")]):
            with suppress(BadSample):  # Some templates take no system prompt.
                history += self.template.render([*opening, *_PROBE, Message("user", STAND_IN)]).partition(STAND_IN)[0]
        tokenizer = self.tokenizer
        ids = {*self._tokenize(history)[0].tolist(), self.end_of_turn}
        ids |= {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        markers = {
            token.content: id_
            for id_, token in tokenizer.added_tokens_decoder.items()
            if (id_ in ids or ANY_TAG.fullmatch(token.content))
            and len(token.content.strip()) > 1
            and not token.content.isalnum()
            and not _ABOUT_REASONING.search(token.content)
        }
        media = ["<video>", "<image>"] if self.template.wants_parts else []
        if placeholders := self.template.placeholders:
            media += [placeholders.video, placeholders.image]
        return dict.fromkeys(media, -1) | markers

    def _escaped(self, message: Message) -> Message:
        texts = {key: self._escape(getattr(message, key)) for key in ("content", "reasoning_content", "tool_use")}
        return message._replace(**texts)  # type: ignore[arg-type]

    def _escape(self, text: str) -> str:
        """Break each marker before its first letter, where most tokenizers split a text in any case."""
        if not self._markers:
            return text
        return self._markers.sub(lambda found: re.sub(r"^(\W+(?=\w)|.)", rf"\1{BREAK}", found[0]), text)


def _private_copy(tokenizer: Any) -> Any:
    """Return a tokenizer that drops BREAK, and splits around SPAN as an exported one does around its `<video>`."""
    private = copy.deepcopy(tokenizer)
    private.add_tokens([SPAN], special_tokens=True)
    backend = private.backend_tokenizer
    steps = [pre_tokenizers.Split(BREAK, "removed"), backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([step for step in steps if step is not None])
    return private


def without_tags(text: str) -> str:
    """Return a text without its media tags."""
    return text.replace(TAG, "").strip()
