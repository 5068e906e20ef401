"""Turn one record into a Sample, or into a preference pair in any of the forms in which those are published."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vidllm.data.annotations.audit import Audit
from vidllm.data.annotations.record import MAX_RECORD_CHARACTERS, Record, field_name, is_blank, parse_list
from vidllm.data.annotations.records.field_mapping import FieldMapping, Pairs
from vidllm.data.annotations.records.media import SourceOptions, named_media, read_media
from vidllm.data.annotations.records.messages import is_conversation, read_turns, which_field
from vidllm.data.annotations.records.rl_forms import add_usual_fields
from vidllm.data.annotations.records.sounds import place_sounds
from vidllm.data.annotations.records.tools import read_tools
from vidllm.errors import BadSample, NoMedia
from vidllm.types import TAG, Media, Message, Sample, place_media
from vidllm.types.samples import SOUND_TAG

_PLACEHOLDER = re.compile("<bbox>|<ref-object>")
PAIR_FIELDS = {
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected_messages", "rejected_response", "rejected"),
    "rejected_video": ("rejected_videos", "rejected_video"),
    "rejected_image": ("rejected_images", "rejected_image"),
    "rejected_audio": ("rejected_audios", "rejected_audio"),
    "rejected_start": ("rejected_start",),
    "rejected_end": ("rejected_end",),
}
"""The fields that are read where a source names none."""


def to_samples(
    raw: Any, default_id: str | int, location: str, source_options: SourceOptions, audit: Audit
) -> Iterator[Sample]:
    """Yield a record's sample: none if the source excludes it, and several if the source has `for_each`."""
    audit.note_present(raw)
    for entry, expanded in source_options.mapping.expand(raw):
        yield to_sample(expanded, default_id, location + entry, source_options, audit)


def to_sample(
    raw: Any, default_id: str | int, location: str, source_options: SourceOptions, audit: Audit | None = None
) -> Sample:
    """Return a record's sample. If the record cannot be used, or is a `BadSample`, the sample's `error` says why."""
    if not isinstance(raw, dict):
        problem = str(raw) if isinstance(raw, BadSample) else f"it is {raw!r:.40}, not an object."
        return Sample(default_id, location, source_options.source, error=problem)
    record = Record(raw, source_options.mapping.hidden)
    id_ = default_id
    source = source_options.source
    try:
        if source_options.run.has_rewards:
            source_options = replace(source_options, mapping=add_usual_fields(record, source_options.mapping))
        if (given := source_options.mapping.read(record, "id")) is not None:
            id_ = given if isinstance(given, str | int) else str(given)
        source = str(record.first(("vidllm_source",)) or source)
        sample = _read_pair(record, source_options, Sample(id_, location, source))
        original = record.first(("vidllm_record",))
        if source_options.run.has_rewards:
            sample = replace(sample, record=json.dumps(original) if isinstance(original, dict) else record.as_json())
        packed = record.first(("vidllm_fields",))
        if kept := source_options.run.kept_fields:
            known = packed if isinstance(packed, dict) else {}
            values = ((name, known.get(name, record.get(field_name(name)))) for name in kept)
            sample = replace(
                sample, fields=tuple((name, str(value).strip()) for name, value in values if not is_blank(value))
            )
    except BadSample as error:
        sample = Sample(id_, location, source, error=str(error))
        if audit and isinstance(error, NoMedia):
            audit.note_without_media(record, sample)
    if audit:
        audit.note(record, sample)
    return sample


def _read_pair(record: Record, source_options: SourceOptions, empty: Sample) -> Sample:
    """Return the record's conversation, with the rejected one if the source is read as pairs."""

    def read(mapping: FieldMapping) -> Sample:
        options = source_options if mapping is source_options.mapping else replace(source_options, mapping=mapping)
        return Sample(empty.id, empty.location, empty.source, *_read(record, options), tools=read_tools(record))

    pairs = source_options.run.pairs
    mapping = chosen_mapping(record, source_options.mapping, pairs)
    chosen = read(mapping)
    if pairs != "unread" and (other := rejected_mapping(record, mapping)):
        try:
            return as_pair(chosen, read(other), record)
        except BadSample as error:
            raise BadSample(f"in its rejected conversation, {error}") from None
    if pairs == "required":
        raise BadSample(f"it has no rejected answer, which the objective needs. {which_field(record, 'rejected')}")
    return chosen


def _read(record: Record, source_options: SourceOptions) -> tuple[tuple[Message, ...], tuple[Media, ...]]:
    named, subject = named_media(record, source_options.mapping)
    messages, inline = read_turns(
        record, source_options.mapping, subject and (source_options.config.caption_prompt or f"Describe the {subject}.")
    )
    if sum(len(message.content) + len(message.reasoning_content) for message in messages) > MAX_RECORD_CHARACTERS:
        raise BadSample(f"its text is over {MAX_RECORD_CHARACTERS:,} characters long.")
    if instruction := source_options.config.instruction:
        messages = _with_instruction(messages, instruction)
    videos, images, sounds = read_media(named, inline, record, source_options)
    if sounds and not videos and not images and source_options.run.is_unlabelled:
        messages = _asked_about_sound(messages, source_options.config.question)
    placed, media = place_media(messages, videos, images)
    if sounds or any(kind == "audio" for kind, *_ in inline):
        placed, media = place_sounds(placed, media, sounds)
    elif any(SOUND_TAG in message.content for message in placed if message.role != "assistant"):
        record.notes.append(f"have an {SOUND_TAG} tag but no sound file, so the tag is trained on as text.")
    if not source_options.mapping.format_2:
        _refuse_placeholders(record, placed)
    last = Sample(0, "", "", placed).answer_turn
    if any(TAG in message.content and message.role != "assistant" for message in placed[last:]):
        raise BadSample("a video or image comes after its last answer, where it affects no loss. Move its tag.")
    return placed, media


def _asked_about_sound(messages: list[Message], question: str | None) -> list[Message]:
    """Return the messages with a sound's tag in the source's question, where a trained task has TAG for any medium."""
    if not question:
        return messages
    asked = question.strip()
    return [turn._replace(content=turn.content.replace(asked, asked.replace(TAG, SOUND_TAG))) for turn in messages]


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    answered = messages[: Sample(0, "", "", tuple(messages)).answer_turn]
    turn = max(turn for turn, message in enumerate(answered) if message.role == "user")
    asked = messages[turn]._replace(content=f"{messages[turn].content.rstrip()}\n{instruction.strip()}")
    return [*messages[:turn], asked, *messages[turn + 1 :]]


def _refuse_placeholders(record: Record, messages: tuple[Message, ...]) -> None:
    """Refuse the placeholders that ms-swift fills in from a record's `objects`, in each model's own way."""
    objects = parse_list(record.peek("objects"))
    found = _PLACEHOLDER.search("\n".join(message.content for message in messages))
    if found and objects and re.search(r"\b(bbox|ref)\b", str(objects)):
        raise BadSample(
            f"its text has ms-swift's placeholder {found[0]}, which would be trained on as it stands. Write the "
            "names and boxes of its `objects` into the text, in the model's own form."
        )


def chosen_mapping(record: Record, mapping: FieldMapping, pairs: Pairs) -> FieldMapping:
    """Return the mapping that reads a record's chosen conversation, or its only one."""
    if "chosen" in mapping.fields:
        return mapping.with_fields(**_answer_in(record, mapping.fields["chosen"]))
    name = pairs != "unread" and "answer" not in mapping.fields and record.find(PAIR_FIELDS["chosen"])
    return mapping.with_fields(**_answer_in(record, name)) if name else mapping


def rejected_mapping(record: Record, chosen: FieldMapping) -> FieldMapping | None:
    """Return the mapping that reads a record's rejected conversation, if it has one. That keeps what is not named."""
    fields: dict[str, str | None] = {}
    for role in ("video", "image", "audio", "start", "end"):
        if name := _find(record, chosen, f"rejected_{role}"):
            fields[role] = name
    if name := _find(record, chosen, "rejected"):
        fields |= _answer_in(record, name) | {"rejected": name}
    return chosen.with_fields(**fields) if fields else None


def as_pair(chosen: Sample, rejected: Sample, record: Record) -> Sample:
    """Return the pair, in which the answers before the first turn that differs are only context."""
    pairs = list(zip(chosen.messages, rejected.messages, strict=False))
    first = next((turn for turn, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
    if (chosen.messages, chosen.media) == (rejected.messages, rejected.media):
        record.notes.append("have the same chosen and rejected answer, so there is no preference to learn from them.")
    rejected = replace(rejected, messages=_scored_from(first, rejected.messages), is_rejected=True)
    return replace(chosen, messages=_scored_from(first, chosen.messages), rejected=rejected)


def _find(record: Record, mapping: FieldMapping, role: str) -> str | None:
    name = mapping.fields.get(role) or record.find(PAIR_FIELDS[role])
    return name if name and not is_blank(record.peek(name)) else None


def _answer_in(record: Record, name: str) -> dict[str, str | None]:
    value = record.peek(name)
    if isinstance(value, bool):
        raise BadSample(f"its {name} is {str(value).lower()}, but a pair needs both its answers in one record.")
    return {"conversation": name, "answer": None} if is_conversation(value) else {"answer": name}


def _scored_from(first: int, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Make the answers before this turn context. The last always counts, as only the video may differ."""
    first = min(first, max(turn for turn, message in enumerate(messages) if message.is_trained_on))
    return tuple(m._replace(learn=False) if turn < first and m.is_trained_on else m for turn, m in enumerate(messages))
