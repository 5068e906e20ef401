"""Find the chosen and the rejected conversation of a preference pair, in the forms in which pairs are published."""

from dataclasses import replace

from vidllm.data.annotations.record import Record, is_blank
from vidllm.data.annotations.records.field_mapping import FieldMapping, Pairs
from vidllm.data.annotations.records.messages import is_conversation
from vidllm.errors import BadSample
from vidllm.types import Message, Sample

PAIR_FIELDS = {
    "chosen": ("chosen", "chosen_response"),
    "rejected": ("rejected_messages", "rejected_response", "rejected"),
    "rejected_video": ("rejected_videos", "rejected_video"),
    "rejected_image": ("rejected_images", "rejected_image"),
    "rejected_start": ("rejected_start",),
    "rejected_end": ("rejected_end",),
}
"""The fields that are read where a source names none."""


def chosen_mapping(record: Record, mapping: FieldMapping, pairs: Pairs) -> FieldMapping:
    """Return the mapping that reads a record's chosen conversation, or its only one."""
    if "chosen" in mapping.fields:
        return mapping.with_fields(**_answer_in(record, mapping.fields["chosen"]))
    name = pairs != "unread" and "answer" not in mapping.fields and record.find(PAIR_FIELDS["chosen"])
    return mapping.with_fields(**_answer_in(record, name)) if name else mapping


def rejected_mapping(record: Record, chosen: FieldMapping) -> FieldMapping | None:
    """Return the mapping that reads a record's rejected conversation, if it has one. That keeps what is not named."""
    fields: dict[str, str | None] = {}
    for role in ("video", "image", "start", "end"):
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
    if isinstance(value := record.peek(name), bool):
        raise BadSample(f"its {name} is {str(value).lower()}, but a pair needs both its answers in one record.")
    return {"conversation": name, "answer": None} if is_conversation(value) else {"answer": name}


def _scored_from(first: int, messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Make the answers before this turn context. The last always counts, as only the video may differ."""
    first = min(first, max(turn for turn, message in enumerate(messages) if message.is_trained_on))
    return tuple(m._replace(learn=False) if turn < first and m.is_trained_on else m for turn, m in enumerate(messages))
