"""Recognise, mostly by its value, an unread field without which a sample is surely wrong.

Each fault is the end of a sentence about such records, and then the config lines that would mend them.
"""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from vidllm.data.annotations.record import field_name, parse_list
from vidllm.data.annotations.records.field_mapping import DEFAULT_FIELDS
from vidllm.data.annotations.records.messages import as_flag
from vidllm.data.annotations.records.options import options_by_letter
from vidllm.data.media.file_names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, find_file, has_images, is_image
from vidllm.data.storage import is_url
from vidllm.types import Sample

_MEDIA = (*VIDEO_SUFFIXES, *IMAGE_SUFFIXES, ".heic", ".heif", ".jxl", ".npy", ".npz")
_CHOICE = re.compile(
    r"(?:.*<answer>)?\W*(?i:(?:the )?(?:\w+ )?(?:answer|option|choice)\b(?: is)?\W*)?"
    r"(?:([A-Za-z](?:[, ]+[A-Z])*)|(\d\d?)(?:\.0)?)\W*(?:</answer>)?",
    re.DOTALL,
)
_LETTERED = re.compile(r"(?<!\S)\(?(?:A[.):]|a\))\s?\S.{0,1000}?\s\(?(?:B[.):]|b\))\s?\S", re.DOTALL)
_SERIES = re.compile(r"(.*?[_\W]|.*\D(?=\d)|(?:option|choice|opt|ans|answer)|)([a-z]|\d)")
_CALLED_OPTIONS = re.compile(r"option|choice|candidate|^a\d?$", re.IGNORECASE)
_CALLED_TAGS = re.compile(r"tag|keyword|object|topic|categor|caption", re.IGNORECASE)
_ASKS_FOR_NUMBER = re.compile(r"\bhow (many|much|long|old|often)|count|number|\brate\b|score|\d", re.IGNORECASE)
_CALLED_A_WEIGHT = re.compile(r"(^|_)(weight|loss|train(ing|able)?|learn)(_|$)")
_CALLED_A_VERDICT = re.compile(r"^(is_)?(label|kto_tag|desirable|correct|accepted|chosen|preferred|good|valid|keep)$")
_CALLED_A_MASK = re.compile(r"^(is_)?(mask(ed)?|skip|ignored?|rejected|undesirable|bad|no_(loss|train))$")
_FILES_LISTED = 50_000
_VALUES_TRIED = 20


def faults(unread: Sequence[tuple[str, Any]], sample: Sample) -> Iterator[str]:
    """Yield the faults that the record alone shows."""
    for path, value in unread:
        if _forbids_learning(path, value, sample):
            way = {"fields": {"turn_weight": path.partition(".")[2]}} if "." in path else {"exclude": {path: value}}
            advice = f"To honour it, add to the source:\n{_lines(way)}"
            if path.count(".") > 1 or ("." in path and as_flag(value)):
                advice = "Give such turns a weight of 0 in its place. "
            yield f"have {path}: {value}, which marks an answer as not to be trained on. {advice}{_or_ignore(path)}"
        elif (
            sample.has_answer
            and sample.messages[-1].role == "user"
            and field_name(path) in (*DEFAULT_FIELDS["answer"], "chosen")
        ):
            lines = _lines({"fields": {"answer": path}})
            yield f"end with a question, whose answer is in {path}. Add to the source:\n{lines}{_or_ignore(path)}"


def possible_verdicts(unread: Sequence[tuple[str, Any]]) -> Iterator[tuple[str, str]]:
    """Yield each field that could say whether the answer is a good one, with "0", "1" or "other" as its value."""
    for path, value in unread:
        if _CALLED_A_VERDICT.search(field_name(path)):
            text = str(value).strip().removesuffix(".0")
            yield path, text if text in ("0", "1") else "other"


def are_verdicts(answers: Mapping[str, Set[str]]) -> bool:
    """Say whether a field's 0 marks bad answers, given the answers of each value. A class's number has one answer."""
    if "0" not in answers or "other" in answers:
        return False
    return "1" not in answers or len(answers["0"]) > 1 or len(answers["1"]) > 1 or answers["0"] == answers["1"]


def verdict_fault(path: str) -> str:
    """Return the message for answers that a 0 marks as bad."""
    lines = _lines({"exclude": {path: 0}})
    return (
        f"have a {path} that is 0 or 1, and a 0 marks an answer as not to be trained on. To honour it, add to the "
        f"source:\n{lines}{_or_ignore(path)}"
    )


def possible_options(unread: Mapping[str, Any], sample: Sample) -> Iterator[list[str]]:
    """Yield each field or series of fields that the answer could choose from, if it is a letter or a number."""
    choice = _CHOICE.fullmatch(sample.answer[-200:]) if sample.has_answer else None
    if not choice:
        return
    prompt = "\n".join(message.content for message in sample.messages[: sample.answer_turn])
    for names, texts in _lists(unread):
        shown = _LETTERED.search(prompt[-10_000:]) or all(text.casefold() in prompt.casefold() for text in texts)
        if choice[1]:
            fits = ord(choice[1][0].upper()) - ord("A") < len(texts) and (choice[1] not in texts or choice[1].isupper())
        else:
            is_a_count = choice[2] in texts or (
                _ASKS_FOR_NUMBER.search(prompt) and not _CALLED_OPTIONS.search(names[0])
            )
            fits = int(choice[2]) <= len(texts) and not is_a_count
        if fits and not shown:
            yield names


def are_options(names: Sequence[str], fitting: int, having: int) -> bool:
    """Say whether these fields hold options, given how many of the records that have them fit their answer.

    A list of tags fits an answer now and then. Options fit most of the records that have them.
    """
    return 2 * fitting > having or _CALLED_OPTIONS.search(names[0]) is not None


def options_fault(names: Sequence[str]) -> str:
    """Return the message for options that the prompt lacks, with the settings that would add them."""
    lines = _lines({"fields": {"options": list(names) if len(names) > 1 else names[0]}})
    return (
        "have a letter or a number as their answer, but the options to choose from are not in the prompt. Add to the "
        f"source:\n{lines}A number also needs `answer_is: index_from_0` or `answer_is: index_from_1`. "
        + _or_ignore(*names)
    )


def suffix_fault(path: str, text: str) -> str | None:
    """Return the fault of a record without media, if this text of it has the suffix of a media file."""
    name = PurePosixPath(text.partition("?")[0] if is_url(text) else text).name.lower()
    # A .ts in a text-only record is more likely TypeScript, and a sentence may end with a file's name.
    if not name.endswith(_MEDIA) or name.endswith((".ts", ".mts")) or name.count(" ") > 3:
        return None
    return _media_fault(path, is_image(name) and not re.search("frame|video", path.lower()))


def media_faults(values: Mapping[str, Mapping[str, str]], root: str) -> Iterator[str]:
    """Look under the media root for the files that these fields name without a suffix. Values map to their places."""
    files = cache(lambda: _files_by_stem(root))
    for name, places in values.items() if not is_url(root) else ():
        for number, value in enumerate(places):
            found = files().get(value) if "/" not in value else None
            if (found is None or "/" in found) and (number < _VALUES_TRIED or "/" in value):
                direct = find_file(str(Path(root, value)))
                is_folder = direct is not None and Path(direct).is_dir()
                if direct and (_holds_frames(name, value, direct) if is_folder else direct.lower().endswith(_MEDIA)):
                    found = os.path.relpath(direct, root)
            found = found or files().get(f"v_{value}")  # As ActivityNet's files are called.
            before = (found or "").rpartition(value)[0]
            if found and (
                not before or len(value) >= 5 or re.search("video|image|clip", name.lower())
            ):  # A 1.png is common.
                fault = _media_fault(name, is_image(found), before)
                yield f"Some records (the first at {places[value]}, for {found}) {fault}"
                break


def _holds_frames(name: str, value: str, folder: str) -> bool:
    """Say whether a field names a folder of frames. A `split` may well name a folder of images too."""
    return ("/" in value or re.search("vid|clip|frame", name.lower()) is not None) and has_images(folder)


def _media_fault(path: str, is_image: bool, before: str = "") -> str:
    kind = "image" if is_image else "video"
    if path.startswith("key."):
        return f"have no media but the member {path.upper()}, which vidllm cannot read. Convert it. {_or_ignore(path)}"
    variable = path if re.fullmatch(r"[A-Za-z_][\w.]*", path) else f"record[{path!r}]"
    way = {"templates": {kind: f"{before}{{{{ {variable} }}}}"}} if before else {"fields": {kind: path}}
    return (
        f"have no video or image, though their {path} names a media file. Add to the source:\n{_lines(way)}"
        + _or_ignore(path)
    )


def _lines(settings: dict[str, Any]) -> str:
    return "".join(f"  {key}: {as_yaml(value)}\n" for key, value in settings.items())


def _or_ignore(*paths: str) -> str:
    return f"Or, if the samples are right as they are, add `ignore: {as_yaml(list(paths))}`."


def as_yaml(value: Any) -> str:
    """Return a value as a user would write it in a config."""
    return yaml.safe_dump(value, default_flow_style=True, width=1 << 30, allow_unicode=True).strip()


def _forbids_learning(path: str, value: Any, sample: Sample) -> bool:
    flag = as_flag(value)
    name = field_name(path).rpartition(".")[2]
    if flag is None:
        return False
    if flag:
        return _CALLED_A_MASK.search(name) is not None and str(value).lower() == "true"
    if _CALLED_A_WEIGHT.search(name):
        return True
    # A label of 0 is a class, and so is a label of false beside the answer "no".
    says_no = re.match(r"\W*(no|false|incorrect|0)\b", sample.messages[-1].content, re.IGNORECASE)
    return _CALLED_A_VERDICT.search(name) is not None and str(value).lower() == "false" and not says_no


def short_texts(fields: Mapping[str, Any], within: str = "") -> Iterator[tuple[str, str]]:
    """Yield the short texts and whole numbers in these fields: of a list the first, and of an object all."""
    for name, value in fields.items():
        value = parse_list(value)
        value = value[0] if isinstance(value, list) and value else value
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, dict) and within.count(".") < 3:
            yield from short_texts({str(key): inner for key, inner in value.items()}, f"{within}{name}.")
        elif type(value) in (str, int) and (text := str(value).strip()).isprintable() and 0 < len(text) < 250:
            yield within + name, text


def _lists(unread: Mapping[str, Any], within: str = "") -> Iterator[tuple[list[str], list[str]]]:
    """Yield the fields and the texts of each list: in one field, or in a series such as a0, a1 or A, B."""
    series: dict[str, dict[str, str]] = {}
    for name, value in unread.items():
        value = parse_list(value)
        path = f"{within}{name}"
        texts = list((options_by_letter(value) or {}).values()) if _may_be_options(str(name), value) else []
        if len(texts) > 1:
            yield [path], texts
        elif isinstance(value, dict) and within.count(".") < 2:
            yield from _lists(value, f"{path}.")
        elif isinstance(value, str | int | float) and (found := _SERIES.fullmatch(field_name(name))):
            series.setdefault(found[1], {})[path] = str(value)
    for members in series.values():
        names = sorted(members)
        if len(names) > 1 and names[0][-1] in "aA01" and ord(names[1][-1]) == ord(names[0][-1]) + 1:
            yield names, [members[name] for name in names]


def _may_be_options(name: str, value: Any) -> bool:
    if _CALLED_OPTIONS.search(name):
        return True
    if isinstance(value, str):
        return _LETTERED.match(value[:2000]) is not None
    if isinstance(value, dict):
        return all(len(str(key)) == 1 for key in value)
    return isinstance(value, list) and all(isinstance(one, str) for one in value) and not _CALLED_TAGS.search(name)


def _files_by_stem(root: str) -> dict[str, str]:
    """Map the media files under a folder to their paths from it, nearest first and up to a limit."""
    found: dict[str, str] = {}
    folders = deque([""])
    listed = 0
    while folders and listed < _FILES_LISTED:
        folder = folders.popleft()
        with suppress(OSError), os.scandir(Path(root, folder)) as entries:
            for entry in entries:
                listed = listed + 1
                if listed > _FILES_LISTED:
                    break
                if entry.name.lower().endswith(_MEDIA):
                    found.setdefault(entry.name.rpartition(".")[0], folder + entry.name)
                elif folder.count("/") < 2 and not entry.name.startswith(".") and entry.is_dir():
                    folders.append(f"{folder}{entry.name}/")
    return found
