"""Turn messages into tokens by the model's own chat template, and find the tokens to train on."""

import copy
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tokenizers import pre_tokenizers

from vidllm.data.processing.answers import Span, find_answers, is_in, reasoning_of, removed_text, without_reasoning
from vidllm.data.processing.chat_template import BREAK, SPAN, STAND_IN, ChatTemplate, MediaPrompt, Placeholders
from vidllm.errors import BadSample, VidllmError
from vidllm.types import ANY_TAG, TAG, Message

_PROBE = [Message("user", "a"), Message("assistant", "b")]
# Some templates write an empty thought into every answer, which does not make its tags turn markers.
_ABOUT_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_SPARE_TOKENS = 256
_CONTEXT_CHARACTERS = 48


class Tokens(NamedTuple):
    """A conversation's token ids, and which of them are trained on."""

    ids: np.ndarray
    labelled: np.ndarray  # bool
    spans: np.ndarray  # bool; True at each SPAN
    removed: str = ""  # some of the text that the template leaves out


class ChatFormat:
    """A tokenizer with its chat template, which turns messages into token ids and labels.

    With any template, it labels all that generation would have to write after its prompt, up to the end of the turn.
    """

    def __init__(
        self,
        tokenizer: Any,
        arguments: Mapping[str, Any] | None = None,
        embeddings: int | None = None,
        placeholders: Placeholders | None = None,
        format_2: bool = False,
    ) -> None:
        """`arguments` go to the template. `embeddings` is how many tokens the LLM has an embedding for.

        With `format_2`, answers are labelled as in a run that began by that format.
        """
        self.format_2 = format_2
        self.tokenizer = tokenizer
        self.template = ChatTemplate(tokenizer, arguments or {}, placeholders)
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
        self.marker_ids = set(markers.values())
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
        messages = [self._escaped(message) for message in messages]
        tools = self._escape(tools)
        render = partial(self.template.render, media=media)
        text = render(messages, tools, prompt)
        if not media and text.count(SPAN) != sum(message.content.count(SPAN) for message in messages):
            raise BadSample("the chat template drops or repeats a turn that holds media.")
        answers = {} if prompt else find_answers(messages, text, lambda other: render(other, tools))
        if not prompt and any(m.is_trained_on and turn not in answers for turn, m in enumerate(messages)):
            raise BadSample("the chat template leaves an answer out.")
        lacks_tools = bool(tools) and not prompt and render(messages) == text
        prompt_end = None
        if not prompt and not self.format_2 and messages[-1].is_trained_on:
            generation = render(messages[:-1], tools, True)
            text, answers, prompt_end = self._after_prompt(generation, messages, text, answers)
        ids, starts, ends, reached = self._tokenize(text, enough)
        spans = ids == self._span_id
        labelled = np.zeros(len(ids), bool)
        ids = np.where(spans, 0, ids)
        if self._embeddings and (largest := int(ids.max(initial=0))) >= self._embeddings:
            raise BadSample(f"it has the token {self.tokenizer.decode([largest])}, for which the LLM has no embedding.")
        if prompt:
            return Tokens(ids, labelled, spans)
        for start, end in self._generated(messages, text, answers, prompt_end):
            if start < reached:
                first = int(np.searchsorted(ends, start, "right"))
                last = self._end_of_turn(text, end, ids, starts, ends)
                if last is None and reached == len(text):
                    raise BadSample("no end-of-turn token follows an answer, so the model would never learn to stop.")
                labelled[first : len(ids) if last is None else last + 1] = True
        return Tokens(ids, labelled, spans, self._removed(messages, text, answers) or lacks_tools * "the list of tools")

    def split(self, messages: Sequence[Message], tools: str = "") -> list[tuple[Message, ...]]:
        """Return the conversations in which to train a conversation's answers, beginning with the last answer's.

        That is the conversation itself, unless the template writes an answer otherwise once later turns follow it.
        """
        trained = [turn for turn, message in enumerate(messages) if message.is_trained_on and turn]  # Not a greeting.
        earlier = [turn for turn in trained if turn < len(messages) - 1]
        if self.format_2 or not earlier or self._keeps_answers(messages, earlier, tools):
            return [tuple(messages)]
        context = [message._replace(learn=False) if message.role == "assistant" else message for message in messages]
        return [(*context[:turn], messages[turn]) for turn in reversed(trained)]

    @property
    def opens_thought(self) -> bool:
        """Whether the prompt ends inside the reasoning, so that an answer has none until it writes `</think>`."""
        return "<think>" in self._opening.rpartition("</think>")[2]

    @property
    def closes_thought(self) -> bool:
        """Whether the prompt has an empty reasoning already, as a template writes when thinking is off."""
        return "</think>" in self._opening and not self.opens_thought

    def token_ids(self, text: str) -> list[int]:
        """Return the tokens of a part of an answer."""
        return self._tokenize(self._escape(text))[0].tolist()

    def decode(self, ids: Iterable[int], strip: bool = True) -> str:
        """Return generated text without turn markers. Other special tokens, such as box markers, stay."""
        text = self.tokenizer.decode([id_ for id_ in ids if id_ not in self.marker_ids])
        return text.strip() if strip else text

    def answer_text(self, messages: Sequence[Message]) -> str:
        """Return the last answer as the template writes it."""
        text = self.template.render(messages)
        start, end = find_answers(messages, text, self.template.render).get(len(messages) - 1, (0, 0))
        return text[start:end]

    def _after_prompt(
        self, prompt: str, messages: Sequence[Message], text: str, answers: dict[int, Span]
    ) -> tuple[str, dict[int, Span], int]:
        """Return a text in which the last answer follows this prompt, where its answers stand, and the prompt's end."""
        last = len(messages) - 1
        start, end = answers[last]
        if not text.startswith(prompt) or len(prompt) > end:
            rest = self._opening_for(messages[last], prompt, text[:start], text[start:end])
            text = prompt + rest + text[end:]
            start = len(prompt)
            end = len(prompt) + len(rest)
            answers = {}
        if not self._tokens_part_at(text, len(prompt)):
            text = f"{prompt}{BREAK}{text[len(prompt) :]}"
            end = end + 1
            start += start >= len(prompt)
        return text, answers | {last: (start, end)}, len(prompt)

    def _opening_for(self, message: Message, prompt: str, before: str, answer: str) -> str:
        """Return an answer as it must continue a prompt that the template does not write before it."""
        if reasoning_of(message) and "</think>" in self._opening:
            switch = "enable_thinking" if self.template.mentions("enable_thinking") else "thinking"
            raise BadSample(
                "its answer has reasoning, but the prompt for generating closes the thought before the answer begins. "
                f"Set model.chat_template_kwargs.{switch}=true, or remove the reasoning."
            )
        if self.opens_thought:
            answer = answer.removeprefix("<think>").lstrip("\n")
            return answer if "</think>" in answer else f"\n</think>\n\n{answer}"
        if "</think>" in answer and "<think>" not in answer and before.rstrip().endswith("<think>"):
            return before[before.rindex("<think>") :] + answer
        return " " * (before.endswith(" ") and not prompt[-1:].isspace()) + answer

    def _keeps_answers(self, messages: Sequence[Message], earlier: Sequence[int], tools: str) -> bool:
        """Say whether these answers follow their generation prompts in the whole text. One of each kind is tried."""
        messages = [self._escaped(with_spans(message)) for message in messages]
        kinds = {
            (
                bool(reasoning_of(messages[turn])),
                bool(messages[turn].tool_use),
                messages[turn].content[:1].isspace(),
            ): turn
            for turn in reversed(earlier)
        }
        text = self.template.render(messages, tools)
        for turn in {*kinds.values(), earlier[-1]}:
            prompt = self.template.render(messages[:turn], tools, prompt=True)
            if not text.startswith(prompt) or not self._tokens_part_at(text, len(prompt)):
                return False
            answer = text[len(prompt) :].partition(self.tokenizer.decode([self.end_of_turn]))[0]
            if not is_in(reasoning_of(messages[turn]), answer):
                return False
        return True

    def _tokens_part_at(self, text: str, place: int) -> bool:
        """Say whether the text before a place has the tokens that it would have if it ended there."""
        start = max(place - _CONTEXT_CHARACTERS, 0)
        alone = self._tokenize(text[start:place])[0]
        return np.array_equal(alone, self._tokenize(text[start : place + _CONTEXT_CHARACTERS])[0][: len(alone)])

    def _generated(
        self, messages: Sequence[Message], text: str, answers: dict[int, Span], prompt_end: int | None
    ) -> Iterator[Span]:
        """Yield what generation would write for each trained answer. `prompt_end` is that of the last turn's prompt."""
        last = len(messages) - 1
        gap = "" if prompt_end is None else text[prompt_end : answers[last][0]]
        previous_end = 0
        for turn, (start, end) in sorted(answers.items()):
            opened = text.rfind(self._opening, previous_end, start) if self._opening else -1
            after = start if opened < 0 else opened + len(self._opening)
            if self.format_2:
                message = messages[turn]
                reasons = message.reasoning_content or "</think>" in message.content or self.template.arguments
                after = after if reasons and text[after:start].strip() else start
            elif turn == last and prompt_end is not None:
                after = prompt_end
            elif opened < 0 and text.endswith(gap, 0, start):
                after = start - len(gap)
            if messages[turn].is_trained_on:
                yield after, end
            previous_end = end

    def _removed(self, messages: Sequence[Message], text: str, answers: dict[int, Span]) -> str:
        """Describe the first text that the template leaves out. A part of a trained answer is an error."""
        if not self.format_2:  # Generation does not see the reasoning of earlier turns either.
            messages = [without_reasoning(m) if m.role == "assistant" and not m.learn else m for m in messages]
        lost = removed_text(messages, text, answers)
        for turn in sorted(lost):
            if messages[turn].is_trained_on and not self.format_2:
                raise BadSample(
                    f"the chat template removes {lost[turn]}, which is to be trained on. Set model.chat_template to "
                    "one that writes it, or remove it from the data."
                )
        return lost[min(lost)] if lost else ""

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
            media += placeholders.marks.values()
        return dict.fromkeys(media, -1) | markers

    def _escaped(self, message: Message) -> Message:
        texts = {key: self._escape(getattr(message, key)) for key in ("content", "reasoning_content", "tool_use")}
        return message._replace(**texts)  # type: ignore[arg-type]

    def _escape(self, text: str) -> str:
        """Break each marker before its first letter, where most tokenizers split a text in any case."""
        if not self._markers:
            return text
        return self._markers.sub(lambda found: re.sub(r"^(\W+(?=\w)|.)", rf"\1{BREAK}", found[0]), text)


def with_spans(message: Message) -> Message:
    """Return a message with a SPAN for each media tag. In an answer, a tag is text."""
    return message if message.role == "assistant" else message._replace(content=message.content.replace(TAG, SPAN))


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
