"""How a source's records become samples: the usual field names, and the source's own settings."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

from vidllm.config import SourceConfig
from vidllm.data.annotations.record import Record, field_name, is_blank, parse_list
from vidllm.data.annotations.records.templates import Template
from vidllm.errors import BadSample

DEFAULT_FIELDS = {
    "video": ("videos", "video", "video_path", "video_file"),
    "image": ("images", "image", "image_path"),
    "audio": ("audios", "audio"),
    "file": ("file_name", "filename", "file", "path"),
    "conversation": ("messages", "conversations", "conversation"),
    "question": ("question", "query", "prompt", "instruction", "q"),
    "answer": ("answer", "response", "completion", "output", "a"),
    "caption": ("caption", "text", "description"),
    "label": ("label", "class"),
    "system": ("system", "system_prompt"),
    "start": ("start", "start_time"),
    "end": ("end", "end_time"),
    "id": ("id",),
}
"""The fields that are read where a source names none. The list is closed: any other field is reported."""
# What a template takes over by using its field. A `start` that is written into the answer is not a clip bound.
_TAKEN_BY = {
    "prompt": ("start", "end", "system"),
    "answer": ("start", "end"),
    "video": ("image", "file"),
    "image": ("video", "file"),
    "audio": ("file",),
}


Pairs = Literal["unread", "optional", "required"]


class ReadOptions(NamedTuple):
    """The part of reading a source that the run decides, and not the source."""

    pairs: Pairs = "unread"
    """Whether its records are read as preference pairs."""
    kept_fields: tuple[str, ...] = ()
    """Fields that each sample keeps."""
    is_unlabelled: bool = False
    """Whether its records are only to be answered, and so need no answer of their own."""
    has_stills: bool = False
    """Whether the folders inside an unlabelled folder hold separate images, as classes do, and not frames."""
    format: int | None = None
    """For a run that began by format 3 and so kept no index: the format whose reading of records it needs."""
    question: str | None = None
    """For a folder of classes that has no question of its own: the one that the model is trained on."""
    may_lack_answers: bool = False
    """Whether a record without an answer is a prompt, and not a bad sample."""
    has_rewards: bool = False
    """Whether its records may have the forms that are published for reinforcement learning, and keep all fields."""

    @property
    def format_2(self) -> bool:
        """Whether the run began by format 2."""
        return self.format in (1, 2)


class FieldMapping:
    """A source's `fields`, `templates`, `ignore`, `exclude` and `for_each`, ready to apply to its records."""

    def __init__(
        self,
        config: SourceConfig,
        key: str,
        options: ReadOptions,
        has_json_lists: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`has_json_lists` says whether some record has a list in a field that can only be meant as JSON."""
        self.format_2 = options.format_2
        self.reads_json = options.format is None
        self.reads_sound = options.format is None
        self.has_json_lists = has_json_lists
        self.fields = {role: field_name(name) for role, name in config.fields if isinstance(name, str)}
        self.question = config.question
        self.is_unlabelled = options.is_unlabelled
        self.may_lack_answers = options.may_lack_answers
        self.has_rewards = options.has_rewards
        self.options = [field_name(name) for name in config.fields.options]
        self.answer_is = config.answer_is
        self.templates = {
            role: Template(text, f"{key}.templates.{role}", not self.reads_json)
            for role, text in config.templates
            if text
        }
        self.for_each = [field_name(name) for name in config.for_each]
        self._exclude = {field_name(name): _as_texts(values) for name, values in config.exclude.items()}
        self.named = {*(self.fields[role] for role in self.fields.keys() - {"turn_weight"}), *self.options}
        """The fields that the records should have."""
        in_templates = set(chain.from_iterable(template.fields for template in self.templates.values()))
        self.columns = self.named | in_templates | {*self.for_each}
        if (
            self.question or self.is_unlabelled or self.may_lack_answers
        ):  # The media may then be a table's only usual column.
            self.columns |= {*DEFAULT_FIELDS["video"], *DEFAULT_FIELDS["file"], *DEFAULT_FIELDS["image"]}
            self.columns |= {*DEFAULT_FIELDS["audio"]} if self.reads_sound else set()
        """The fields by which a table's header can be told."""
        self.hidden = {*map(field_name, config.ignore), *(self.named - {self.fields.get("id")})}
        """The fields that do not have their usual meaning."""
        for role, template in self.templates.items():
            self.hidden |= template.fields & {name for part in _TAKEN_BY.get(role, ()) for name in DEFAULT_FIELDS[part]}
        self.named |= {*self.for_each, *self._exclude}
        self.consumed = {*self.for_each, *self._exclude, *([field_name(config.join.by)] if config.join else [])}
        """The fields that have done their work before a record is read."""
        self.replaced: set[str] = set()
        """The parts whose fields take the place of what the conversation itself has, as a rejected answer does."""

    def with_fields(self, **fields: str | None) -> "FieldMapping":
        """Return a copy that reads some parts of the sample from other fields, or with None from the usual ones."""
        other = copy.copy(self)
        other.fields = {role: name for role, name in (self.fields | fields).items() if name}
        other.templates = {r: t for r, t in self.templates.items() if r not in fields or r == "answer"}
        other.replaced = self.replaced | fields.keys()
        return other

    def sets(self, role: str) -> bool:
        """Say whether the source says where this part of a sample comes from."""
        return role in self.fields or role in self.templates

    def name_of(self, record: Record, role: str) -> str | None:
        """Return the field that holds this part of the sample, without reading it."""
        return self.fields.get(role) or record.find(DEFAULT_FIELDS[role])

    def read(self, record: Record, role: str) -> Any:
        """Return this part of the sample, from its template, its named field or a usual one. Blank is None."""
        if template := self.templates.get(role):
            return template.render(record.get).strip() or None
        name = self.name_of(record, role)
        return None if name is None or is_blank(value := record.get(name)) else value

    def expand(self, raw: Any) -> Iterator[tuple[str, Any]]:
        """Yield the records that one stands for, by `for_each` and `exclude`, each with what sets its place apart."""
        if not isinstance(raw, dict) or not (self.for_each or self._exclude):
            yield "", raw
            return
        record = Record(raw)
        if self._is_excluded(record):
            return
        lists = [parse_list(record.peek(name)) for name in self.for_each]
        if not any(isinstance(entries, list) and entries for entries in lists):
            yield "", raw
        elif not all(isinstance(entries, list) and len(entries) == len(lists[0]) for entries in lists):
            yield "", BadSample(f"its {' and '.join(self.for_each)} are not lists of one length, as for_each needs.")
        else:
            for number, entries in enumerate(zip(*lists, strict=True), 1):
                fields = {name: value for name, value in record.fields.items() if name not in self.for_each}
                for name, entry in zip(self.for_each, entries, strict=True):
                    fields |= Record(entry).fields if isinstance(entry, dict) else {name: entry}
                if not self._is_excluded(Record(fields)):
                    yield f" ({self.for_each[0]} {number})", fields

    def _is_excluded(self, record: Record) -> bool:
        return any(_as_text(record.peek(name)) in values for name, values in self._exclude.items())


def _as_texts(values: Any) -> set[str]:
    return set(map(_as_text, values if isinstance(values, list) else [values]))


def _as_text(value: Any) -> str:
    """Return a value as a table would have it, so that false equals FALSE and 0 equals 0.0."""
    return "" if value is None else str(value).strip().lower().removesuffix(".0")
