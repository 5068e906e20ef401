"""Find the conversation in a record, in any of the forms that people use."""

import math
import re
from itertools import pairwise
from typing import Any

from vidllm.data.annotations.record import Record, Repeated, is_blank, parse_list
from vidllm.data.annotations.records.field_mapping import DEFAULT_FIELDS, FieldMapping
from vidllm.data.annotations.records.json_answers import as_json, is_json_answer
from vidllm.data.annotations.records.options import Listing, letter_of, read_options
from vidllm.data.annotations.records.tools import are_objects, read_tool_calls, tools_as_json, with_usual_tool_turns
from vidllm.errors import BadSample, NoMedia, format_list
from vidllm.types import Message, Role

_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "ai", "chatgpt"), "assistant"),
    "tool": "tool",
}
_WEIGHTS = ("weight", "loss", "loss_scale", "train")
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}


Inline = list[tuple[str, Any, Record]]
"""The media in typed content: each one's kind, its path if it has one there, and its part."""


def as_flag(value: Any) -> bool | None:
    """Return what 0, 1, false or true means, also as a table's text. None for any other value."""
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def read_turns(record: Record, mapping: FieldMapping, caption_prompt: str | None) -> tuple[list[Message], Inline]:
    """Return a record's messages, and the media that stand inside them.

    `caption_prompt` is the question for a caption, or None if the record has no media to ask it about.
    """
    reader = _TurnReader(record, mapping)
    system = mapping.read(record, "system")
    messages = [Message("system", reader.text(system, "system"))] if system else []
    name = mapping.name_of(record, "conversation")
    asks_anew = "question" in mapping.fields or "prompt" in mapping.templates
    if name and ("conversation" in mapping.fields or not asks_anew):
        messages += reader.conversation(name, parse_list(record.get(name)))
        if mapping.sets("answer") and (answer := mapping.read(record, "answer")) is not None:
            if "rejected" in mapping.replaced:
                messages = _without_answer(messages, whole_round=isinstance(answer, list))
            elif messages and messages[-1].role == "assistant":
                raise BadSample(f"its {name} ends with an answer already, so the source's answer has no place.")
            messages += reader.answer(answer, mapping.fields.get("answer", "answer"))
        elif mapping.has_rewards and (reference := _reference_beside(messages, record)):
            messages = _without_answer(messages, whole_round=False) + reader.answer(record.get(reference), reference)
    else:
        messages += reader.question_and_answer(caption_prompt)
    is_answered = any(message.is_trained_on for message in messages) and messages[-1].role == "assistant"
    is_prompt = mapping.may_lack_answers and not is_answered
    if mapping.is_unlabelled or is_prompt:  # An answer that a record has is not shown to the model.
        messages = [message._replace(learn=False) for message in _without_answer(messages, whole_round=False)]
        if not any(message.role == "user" for message in messages):
            raise BadSample("it has no user turn to answer. Check the roles of its turns.")
        return reader.with_options(messages), reader.inline
    messages = reader.with_options(messages)

    answers = [turn for turn, message in enumerate(messages) if message.is_trained_on]
    if not answers and any(message.role == "assistant" and message.content.strip() for message in messages):
        raise BadSample("every answer in it has a weight of 0, so it has nothing to learn.")
    if not answers and record.fields and all(map(_describes_a_data_set, record.fields.values())):
        raise BadSample("this is a dataset_info.json, which only lists data sets. Name the file of one, its file_name.")
    if not answers:
        raise BadSample(f"it has no answer to learn. {which_field(record, 'answer')}")
    if not any(message.role == "user" for message in messages[: answers[-1]]):
        raise BadSample("it has no user turn before an answer. Check the order and the roles of its turns.")
    return messages, reader.inline


def is_conversation(value: Any) -> bool:
    """Say whether a value is a list of turns that begins with a prompt, and not with an answer."""
    turns = parse_list(value)
    if not _are_turns(turns):
        return False
    return _ROLES.get(str(Record(turns[0]).first(("role", "from"))).strip().lower()) in ("system", "user")


def _reference_beside(messages: list[Message], record: Record) -> str | None:
    """Return the field that has the right answer to a conversation's last question, if its turns do not."""
    is_answered = bool(messages) and messages[-1].role == "assistant"
    return record.find(("solution",) if is_answered else ("solution", "answer"))


def _without_answer(messages: list[Message], whole_round: bool) -> list[Message]:
    """Drop the answer that ends a conversation, or with `whole_round` all that follows its last question."""
    if whole_round:
        return messages[: max((turn for turn, message in enumerate(messages, 1) if message.role == "user"), default=0)]
    return messages[:-1] if messages and messages[-1].role == "assistant" else messages


def which_field(record: Record, role: str) -> str:
    """Return advice on naming the field that holds a part of the sample."""
    advice = (
        f"Its fields are {format_list(record.fields, 15)}. If one is the {role}, name it: `fields: {{{role}: NAME}}`."
    )
    lists = [name for name, value in record.fields.items() if are_objects(value)]
    if role == "answer" and lists and not record.find(DEFAULT_FIELDS["conversation"]):
        advice += f" If each entry of a list is a sample, say so, as in `for_each: {lists[-1]}`."
    return advice


class _TurnReader:
    """Reads the turns of one record, and collects the media that stand in them."""

    def __init__(self, record: Record, mapping: FieldMapping) -> None:
        self._record = record
        self._mapping = mapping
        self.inline: Inline = []
        self._options = read_options(record, mapping.options) if mapping.options else []
        self._listing = Listing("\n".join(option.line for option in self._options))

    def conversation(self, name: str, turns: Any) -> list[Message]:
        if not isinstance(turns, list):
            raise BadSample("its conversation is not a list of turns.")
        turns = turns if self._mapping.format_2 else with_usual_tool_turns(turns)
        return [message for number, turn in enumerate(turns, 1) for message in self._turn(name, turn, number)]

    def answer(self, value: Any, name: str) -> list[Message]:
        """Read a field that holds an answer: as text, as JSON, as a turn or as a list of turns."""
        if self._is_json(value, name):
            if _is_list_of_texts(value) and not self._mapping.sets("answer"):
                self._record.notes.append(
                    f"have a list of texts as their answer, which is trained on as one JSON list. If that is right, "
                    f"say: `fields: {{answer: {name}}}`. If they are alternatives, add `for_each: {name}`."
                )
            return [Message("assistant", self.text(as_json(value), name))]
        if isinstance(value, dict) or _are_turns(value):
            messages = self.conversation(name, value if isinstance(value, list) else [value])
            if not self._mapping.format_2 and any(a.role == b.role == "assistant" for a, b in pairwise(messages)):
                raise BadSample(
                    f"its {name} has {len(messages)} answers in a row, where one belongs. For the first, add "
                    f"`fields: {{{self._role_of(name)}: {name}.0}}`."
                )
            return messages
        return [] if value is None else [Message("assistant", self._one_text(value, name, self._record))]

    def question_and_answer(self, caption_prompt: str | None) -> list[Message]:
        record = self._record
        mapping = self._mapping
        asked = mapping.name_of(record, "question")
        said = self._answer_field()
        options = self._options

        def value_of(name: str) -> Any:
            """In a template, these names stand for the parts of the sample, whichever fields hold them."""
            if name == "options" and mapping.options:
                return self._listing
            if name == "letter" and options and said:
                return letter_of(record.get(said), options, mapping.answer_is)
            return record.get({"question": asked, "answer": said}.get(name) or name)

        answer = value_of("answer") if said and "answer" not in mapping.templates else None
        if answer == [] and self._is_json(answer, said or ""):
            answer = as_json(answer)
        if mapping.is_unlabelled:
            answer = None
        elif "answer" in mapping.templates:
            answer = mapping.templates["answer"].render(value_of)
        elif "answer" not in mapping.fields and isinstance(answer, str) and _is_list_of_texts(parse_list(answer)):
            record.notes.append(
                f"have a list written as text as their answer, which is trained on as it is. If that is right, say: "
                f"`fields: {{answer: {said}}}`. For a sample of each entry, add `for_each: {said}`."
            )
        if is_blank(answer) and not (mapping.is_unlabelled or mapping.may_lack_answers):
            return []

        question = value_of("question") if asked and "prompt" not in mapping.templates else None
        if "prompt" in mapping.templates:
            question = mapping.templates["prompt"].render(value_of).strip()
        elif _are_turns(question):  # TRL's prompt.
            return self.conversation(asked or "", question) + self.answer(answer, said or "answer")
        if is_blank(question) and mapping.question:
            if caption_prompt is None:
                raise NoMedia(f"it has no video or image to ask about. {which_field(record, 'video')}")
            question = mapping.question
        if is_blank(question):
            if is_blank(answer) or (said in DEFAULT_FIELDS["label"] and not mapping.sets("answer")):
                way = "--prompt" if mapping.is_unlabelled else "`question: TEXT` in the source"
                raise BadSample(f"it has no question. Give one for all records, with {way}.")
            is_caption = said in DEFAULT_FIELDS["caption"] or mapping.sets("answer")
            if not is_caption or "question" in mapping.fields or "prompt" in mapping.templates or options:
                raise BadSample(f"it has an answer but no question. {which_field(record, 'question')}")
            if caption_prompt is None:
                raise NoMedia(f"it has a caption but no video or image. {which_field(record, 'video')}")
            question = caption_prompt
        history = self._history()
        prompt = self._one_text(question, asked or "question", record)
        if "prompt" not in mapping.templates and "instruction" in record.fields and (more := record.first(("input",))):
            prompt += f"\n{self._one_text(more, 'input', record)}"  # Alpaca's.
        return [*history, Message("user", prompt), *self.answer(answer, said or "answer")]

    def with_options(self, messages: list[Message]) -> list[Message]:
        """Put the options after the last question, unless it has them, and make its answer a letter."""
        mapping = self._mapping
        roles = [message.role for message in messages]
        said = max((turn for turn, role in enumerate(roles) if role == "assistant"), default=0)
        is_prompt = not any(message.is_trained_on for message in messages)
        is_prompt = mapping.is_unlabelled or (is_prompt and mapping.may_lack_answers)
        said = len(messages) if is_prompt else said
        asked = max((turn for turn in range(said) if roles[turn] == "user"), default=None)
        if not self._options or asked is None:
            return messages
        question = messages[asked].content
        is_written = "prompt" in mapping.templates and "options" in mapping.templates["prompt"].fields
        if not is_written and not all(option.line in question for option in self._options):
            messages[asked] = messages[asked]._replace(content=f"{question}\n{self._listing}")
        answer = "" if is_prompt else messages[said].content
        if "answer" not in mapping.templates and answer.strip():
            messages[said] = messages[said]._replace(
                content=letter_of(answer, self._options, mapping.answer_is) or answer
            )
        return messages

    def text(self, content: Any, name: str, owner: Record | None = None) -> str:
        if isinstance(content, list):
            return self._join_parts(content, name, owner or self._record)
        if isinstance(content, dict | Repeated | None) or (isinstance(content, float) and math.isnan(content)):
            raise BadSample(f"its {name} is {str(content)[:60]}, not text.")
        try:  # Parquet may keep text as bytes.
            return (content if isinstance(content, bytes) else str(content).encode()).decode()
        except UnicodeEncodeError:
            raise BadSample("its text holds half of a Unicode character.") from None
        except UnicodeDecodeError:
            raise BadSample(f"its {name} is bytes that are not UTF-8 text.") from None

    def _is_json(self, value: Any, name: str) -> bool:
        """Say whether a field's value is an answer in JSON. A list of captions or of preferred answers never is."""
        mapping = self._mapping
        if not mapping.reads_json or mapping.options or not isinstance(value, dict | list):
            return False
        if isinstance(value, dict):
            return is_json_answer(value)
        if name in DEFAULT_FIELDS["caption"] or (self._role_of(name) != "answer" and _is_list_of_texts(value)):
            return False
        return is_json_answer(value) or (len(value) < 2 and not _are_turns(value) and mapping.has_json_lists(name))

    def _answer_field(self) -> str | None:
        record = self._record
        mapping = self._mapping
        if "answer" in mapping.fields:
            return mapping.fields["answer"]
        # Beside a `b`, an `a` is the first option, unless it answers a `q`.
        is_option = "b" in record.fields and ("q" not in record.fields or "c" in record.fields)
        usual = [name for name in DEFAULT_FIELDS["answer"] if name != "a" or not is_option]
        if said := record.find(usual):
            return said
        for name in (*usual, *DEFAULT_FIELDS["label"]):
            if record.fields.get(name) == [] and name not in mapping.hidden and self._is_json([], name):
                return name
        caption = record.find(DEFAULT_FIELDS["caption"])
        if caption and mapping.name_of(record, "question") and "answer" not in mapping.templates:
            if record.fields.keys() & set(DEFAULT_FIELDS["answer"]):
                return None
            record.notes.append(
                f"have a question but no answer, so their {caption} is used as the answer. If that is right, say "
                f"so: `fields: {{answer: {caption}}}`."
            )
        # A label beside a question of its own may be the index of an option, or a verdict.
        return caption or (None if mapping.name_of(record, "question") else record.find(DEFAULT_FIELDS["label"]))

    def _history(self) -> list[Message]:
        history = parse_list(self._record.first(("history",)) or [])
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise BadSample("its history is not a list of [question, answer] pairs.")
        return self.conversation("history", [{"human": asked, "assistant": said} for asked, said in history])

    def _turn(self, name: str, raw: Any, number: int) -> list[Message]:
        if not isinstance(raw, dict):
            raise BadSample(f"turn {number} is not an object with a role and content.")
        turn = self._record.inner(name, raw)
        for asked, said in [("human", "assistant"), ("question", "answer"), ("q", "a")]:
            if asked in turn.fields and said in turn.fields:
                text = turn.first(("system",))
                opening = [Message("system", self.text(text, "system", turn))] if text else []
                question = Message("user", self.text(turn.get(asked), asked, turn))
                return [*opening, question, self._assistant(turn, said, number)]
        given = turn.first(("role", "from"))
        if (role := _ROLES.get(str(given).strip().lower())) is None:
            raise BadSample(f"turn {number} has the role {given!r}. The roles are {', '.join(_ROLES)}.")
        content = next((key for key in ("content", "value", "text") if turn.fields.get(key) is not None), None)
        if role == "assistant" and (content or turn.find(("tool_calls",))):
            return [self._assistant(turn, content, number)]
        if content is None:
            raise BadSample(f"turn {number} has no content.")
        for key in [key for key, value in turn.fields.items() if as_flag(value) is not None]:
            # Only answers are trained on, whatever the flags of other turns say.
            turn.get(key)
        origin = {key: turn.get(key) for key in ("tool_call_id", "name") if role == "tool" and turn.find((key,))}
        return [Message(role, self.text(turn.get(content), content, turn), tool_use=tools_as_json(origin))]

    def _assistant(self, turn: Record, content: str | None, number: int) -> Message:
        value = turn.get(content) if content else ""
        is_json = self._mapping.reads_json and not _is_list_of_texts(value) and is_json_answer(value)
        text = self._one_text(as_json(value) if is_json else value, content or "content", turn)
        reasoning = self.text(turn.first(("reasoning_content",)) or "", "reasoning_content", turn)
        calls = read_tool_calls(turn.first(("tool_calls",)), number)
        learn = self._is_to_be_learnt(turn, number)
        if learn and not text.strip() and not calls:
            turn.notes.append("have an empty answer, which is shown to the model but not trained on.")
        return Message("assistant", text, learn, reasoning, tools_as_json({"tool_calls": calls} if calls else {}))

    def _is_to_be_learnt(self, turn: Record, number: int) -> bool:
        message = self._mapping.fields.get("turn_weight")
        names = [message] if message else [name for name in _WEIGHTS if turn.find((name,))]
        weights = {name: weight for name in names if not is_blank(weight := turn.get(name))}
        for name, weight in weights.items():
            if as_flag(weight) is None:
                raise BadSample(
                    f"turn {number} has a {name} of {weight!r:.20}, but an answer is either trained on (1) or not (0). "
                    f"To learn every answer alike, add `ignore: [{turn.path_of(name)}]`."
                )
        return all(map(as_flag, weights.values()))

    def _one_text(self, content: Any, name: str, owner: Record) -> str:
        """Return one text. A list is refused as alternatives, unless it is a turn's pieces with spaces between."""
        if not isinstance(content, list) or len(content) < 2 or any(isinstance(part, dict) for part in content):
            return self.text(content, name, owner)
        problem = f"its {owner.path_of(name)} is a list of {len(content)}, where one text belongs."
        if owner is self._record:
            role = self._role_of(name)
            ways = f"For a sample of each, add `for_each: {name}`; for the first, `fields: {{{role}: {name}.0}}`"
            if role in ("question", "answer"):
                template = role.replace("question", "prompt") + f": \"{{{{ {name} | join(', ') }}}}\""
                ways += f"; or for all together, `templates: {{{template}}}`"
            raise BadSample(f"{problem} {ways}.")
        if _is_list_of_texts(content) and all(re.search(r"\s", a[-1:] + b[:1]) for a, b in pairwise(content)):
            return self.text(content, name, owner)
        raise BadSample(f"{problem} Keep one of them, or give them as typed parts.")

    def _role_of(self, name: str) -> str:
        """Return the key under `fields` that would name this field."""
        fields = self._mapping.fields
        if name in (*DEFAULT_FIELDS["question"], fields.get("question")):
            return "question"
        if name == fields.get("rejected"):
            return "rejected"
        return "chosen" if name == fields.get("chosen") or name.startswith("chosen") else "answer"

    def _join_parts(self, parts: list[Any], name: str, owner: Record) -> str:
        """Return typed parts as text. A medium becomes its tag and a line break, as in an export's template."""
        pieces = []
        after_medium = False
        for raw in parts:
            kind, piece = self._part(owner.inner(name, raw)) if isinstance(raw, dict) else ("text", self._bare(raw))
            pieces.append("\n" * (after_medium and not piece.startswith("\n")) + piece)
            after_medium = kind != "text"
        return "".join(pieces)

    def _part(self, part: Record) -> tuple[str, str]:
        kind = str(part.get("type")).lower().removesuffix("_url")
        if kind == "text":
            return kind, self._bare(part.get("text"))
        if kind not in ("video", "image") and not (kind == "audio" and self._mapping.reads_sound):
            raise BadSample(f"a turn has content of type {kind!r}. The types are text, video, image and audio.")
        self.inline.append((kind, part.first((kind, f"{kind}_url", "path", "url")), part))
        return kind, f"<{kind}>"

    def _bare(self, text: Any) -> str:
        if isinstance(text, list):
            raise BadSample(f"a part of a turn is {text!r:.60}, not text.")
        return self.text(text, "text")


def _describes_a_data_set(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"file_name", "hf_hub_url", "ms_hub_url", "script_url"})


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(isinstance(entry, str) for entry in value)


def _are_turns(value: Any) -> bool:
    return are_objects(value) and not any("type" in entry and "role" not in entry for entry in value)
