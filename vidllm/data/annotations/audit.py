"""Account for every field of a source: name those that are not read, and refuse where that makes samples wrong."""

import re
from typing import Any

from pydantic import BaseModel

from vidllm.config.objectives import PAIRS_SETTING
from vidllm.data.annotations import unread_fields
from vidllm.data.annotations.record import Record, field_name
from vidllm.data.annotations.records.field_mapping import FieldMapping
from vidllm.data.storage import is_url
from vidllm.errors import pluralize
from vidllm.types import Sample

MAX_FIELDS = 500
_VALUES_KEPT = 1000


class Finding(BaseModel):
    """Something that holds for some of a source's records."""

    location: str
    """Of the first such record."""
    count: int = 0


class Findings(BaseModel):
    """What reading a source showed. It is kept beside the index."""

    unread: dict[str, Finding] = {}
    notes: dict[str, Finding] = {}
    """What may be wrong, each as the end of a sentence about such records."""
    faults: dict[str, Finding] = {}
    """What is surely wrong, likewise."""
    possible_options: dict[str, Finding] = {}
    """Lists that an answer could be an index into, by their fields' names joined with line breaks."""
    possible_media: dict[str, dict[str, str]] = {}
    """For records without media, some values of each unread field, with their places."""
    possible_verdicts: dict[str, dict[str, set[str]]] = {}
    """For each unread field such as `label`, a few of its values, each with up to two of its records' answers."""
    present: set[str] = set()
    """Which of the fields that the source names were seen."""
    has_media: bool = False


class Audit:
    """The collector of a source's findings, such as unread fields, while it is indexed."""

    def __init__(self, mapping: FieldMapping) -> None:
        self._mapping = mapping
        self.findings = Findings()

    def note_present(self, raw: Any) -> None:
        """Record which of the fields that the source's settings name are in this record."""
        if isinstance(raw, dict) and (missing := self._mapping.named - self.findings.present):
            record = Record(raw)
            self.findings.present |= {
                name for name in missing if name in record.fields or record.peek(name) is not None
            }

    def note(self, record: Record, sample: Sample) -> None:
        """Record a record's unread fields, and what they suggest is wrong with its sample."""
        found = self.findings
        self.note_present(record.fields)
        found.has_media |= bool(sample.media)
        if sample.error:  # Its reading stopped early, and it is reported in any case.
            return
        for note in dict.fromkeys(record.notes):
            _count(found.notes, note, sample)
        if not sample.media:
            self.note_without_media(record, sample)
        fields = [(name, value) for name, value in record.unread() if field_name(name) not in self._mapping.consumed]
        if not fields:
            return
        unread = dict(fields)
        for name in unread:
            _count(found.unread, name, sample)
        for fault in dict.fromkeys(unread_fields.faults(fields, sample)):
            _count(found.faults, fault, sample)
        for name, value in unread_fields.possible_verdicts(fields):
            answers = found.possible_verdicts.setdefault(name, {}).setdefault(value, set())
            answers.update([sample.messages[-1].content[:200] * sample.has_answer] if len(answers) < 2 else [])
        for names in unread_fields.possible_options(unread, sample):
            _count(found.possible_options, "\n".join(names), sample)

    def note_without_media(self, record: Record, sample: Sample) -> None:
        """Record the texts of a record that has no media, in case one of them names a media file."""
        found = self.findings
        unread = dict(record.unread())
        # An id may be all that names the video. A short number names a file by chance.
        if "id" not in self._mapping.fields and record.find(("id",)) and not re.fullmatch(r"\d{0,4}", str(sample.id)):
            unread["id"] = sample.id
        for name, text in unread_fields.short_texts(unread):
            if name != "id" and (fault := unread_fields.suffix_fault(name, text)):
                _count(found.faults, fault, sample)
            elif name in found.possible_media or len(found.possible_media) < MAX_FIELDS:
                values = found.possible_media.setdefault(name, {})
                if len(values) < _VALUES_KEPT and not is_url(text):
                    values.setdefault(text, sample.location)


def refusals(findings: Findings, mapping: FieldMapping, media_root: str) -> list[str]:
    """Return why the source's samples would surely be wrong, each with the config lines that would fix it."""
    found = [_about(finding, fault) for fault, finding in findings.faults.items()]
    for joined, finding in findings.possible_options.items():
        names = joined.split("\n")
        if unread_fields.are_options(names, finding.count, findings.unread.get(names[0], finding).count):
            found.append(_about(finding, unread_fields.options_fault(names)))
    for name, answers in findings.possible_verdicts.items():
        if name in findings.unread and unread_fields.are_verdicts(answers):
            found.append(_about(findings.unread[name], unread_fields.verdict_fault(name)))
    # Beside samples with media, a text-only one may have the id of the video that it was written about.
    values = {name: texts for name, texts in findings.possible_media.items() if name != "id" or not findings.has_media}
    found += unread_fields.media_faults(values, media_root)
    for kind in ("video", "image"):
        if kind in mapping.fields and mapping.fields[kind] not in findings.present and not findings.has_media:
            found.append(f"fields.{kind} is {mapping.fields[kind]}, but no record has such a field.")
    return found


def warnings(findings: Findings, mapping: FieldMapping) -> list[str]:
    """Return what may be wrong with the source, apart from its unread fields."""
    absent = [
        f"No record has the field {name}, which the source names." for name in sorted(mapping.named - findings.present)
    ]
    return absent + [_about(finding, note) for note, finding in findings.notes.items()]


def unread_warning(key: str, names: list[str]) -> str:
    """Name each unread field once, in the line that would silence the warning."""
    hints = {
        r"start|begin|(\b|_)end|time|span|segment|bound": " If some are clip bounds, the whole video is used.",
        r"reject|negative": f" A rejected answer is trained on only with {PAIRS_SETTING}.",
        r"fps$|frames$": " To sample a video by such a field, name it as `fields.fps` or `fields.num_frames`.",
    }
    return (
        f"{key} has {pluralize(len(names), 'field')} that no sample uses."
        + "".join(hint for pattern, hint in hints.items() if any(re.search(pattern, name.lower()) for name in names))
        + " Name what the samples need under `fields` or `templates`, and list the rest in the source:\n"
        + f"  ignore: {unread_fields.as_yaml(names)}"
    )


def _count(findings: dict[str, Finding], key: str, sample: Sample) -> None:
    if key in findings:
        findings[key].count += 1
    elif len(findings) < MAX_FIELDS:
        findings[key] = Finding(location=sample.location, count=1)


def _about(finding: Finding, predicate: str) -> str:
    return f"Some records ({finding.count:,}, the first at {finding.location}) {predicate}"
