"""Read a folder of media as records: with a folder for each class, or with no labels."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vidllm.data.media.file_names import SOUND_SUFFIXES, VIDEO_SUFFIXES, is_image, is_sound, natural_order
from vidllm.errors import VidllmError, format_list

MAX_FILES = 5_000_000
_MOST_CLASSES_ASKED = 50
_VIDEOS = (
    *VIDEO_SUFFIXES,
    *(".vob", ".asf", ".m2v", ".m2t", ".dv", ".dav", ".y4m", ".rm", ".rmvb", ".f4v", ".3g2", ".divx", ".ogm", ".qt"),
    *(".mod", ".tod", ".mjpeg", ".mjpg", ".nut", ".264", ".265", ".h265"),
)
# They are meant as samples, so each is reported as a bad one unless Pillow has a plug-in for it.
_RARE_IMAGES = (".heic", ".heif", ".jxl", ".dng")
_NOT_DATA = re.compile(r"\..*|__macosx|__pycache__|@eadir|@__thumb|#recycle|\$recycle\.bin|thumbs\.db|desktop\.ini")
_THUMBNAIL_FOLDER = re.compile(r"_?(thumb(nail)?s?|previews?|posters?|covers?)")
_SPLITS = {
    "train": re.compile(r"train(ing)?([ _-]?(set|data))?", re.IGNORECASE),
    "eval": re.compile(r"(val|valid|validation|dev|eval)([ _-]?(set|data))?", re.IGNORECASE),
    "test": re.compile(r"test(ing)?([ _-]?(set|data))?", re.IGNORECASE),
}


class Folder(NamedTuple):
    """What a folder of media holds."""

    records: list[dict[str, str]]
    notes: list[str]
    """Warnings that name what is no sample."""


def read_folder(folder: Path, has_classes: bool, has_stills: bool = False, format_2: bool = False) -> Folder:
    """Return a record for each video or image. With `has_classes`, its `label` is the first folder on its path.

    An image is a sample in a class's folder, or without classes in the folder itself. Deeper folders of images are
    videos. With `has_stills`, the folders inside an unlabelled one are read as classes' are.
    """
    records = []
    passed_over: list[Path] = []
    depth = int(has_classes or has_stills)
    for path in _format_2_media(folder, depth) if format_2 else _samples(folder, depth, has_classes, passed_over):
        if has_classes and len(path.parts) == 1:
            raise VidllmError(f"{folder / path} is in no class's folder. Move it into one, or out of {folder}.")
        record = record_of(path)
        if has_classes:
            record["label"] = path.parts[0] if format_2 else unicodedata.normalize("NFC", path.parts[0])
        records.append(record)
        if len(records) > MAX_FILES:
            raise VidllmError(f"{folder} holds over {MAX_FILES:,} videos and images. List them in a file.")
    if has_classes and not format_2:
        _check_classes(folder, records, passed_over)
    note = f"Not all that {folder} holds is a sample. These are passed over: {format_list(passed_over)}."
    if any(is_sound(path.name) for path in passed_over):
        note += " Beside videos or images, sound files are samples only if an annotation file lists them."
    return Folder(records, [note] if passed_over else [])


def record_of(path: Path) -> dict[str, str]:
    """Return the record of a video, an image or a sound, by its path inside its folder."""
    if is_sound(path.name):
        return {"id": str(path), "audio": str(path)}
    return {"id": str(path), "image" if _is_still(path.name) else "video": str(path)}


def is_media_file(path: Path) -> bool:
    """Say whether a path is that of a file with a video's, an image's or a sound's suffix."""
    return (path.name.lower().endswith(_VIDEOS + SOUND_SUFFIXES) or _is_still(path.name)) and path.is_file()


def has_media(folder: Path) -> bool:
    """Say whether there is a video or an image anywhere below a folder."""
    return any(_samples(folder, 1, False, []))


def has_media_in_folders(folder: Path) -> bool:
    """Say whether there is a video or an image in the folders below a folder."""
    return any(len(path.parts) > 1 for path in _samples(folder, 1, False, []))


def split_folders(folder: Path) -> dict[str, Path]:
    """If a folder holds splits and not classes, return those of `train`, `eval` and `test` that it has."""
    inside = [path for path in sorted(folder.iterdir()) if path.is_dir() and not _is_hidden(path.name)]
    found = {split: path for path in inside for split, name in _SPLITS.items() if name.fullmatch(path.name)}
    return found if len(found) >= min(len(inside), 2) else {}  # A train may be one class of vehicle.


def class_question(records: list[dict[str, str]]) -> str:
    """Return a question whose answer is one of these records' labels."""
    classes = sorted({record["label"] for record in records}, key=natural_order)
    listed = f" Answer with one of: {', '.join(classes)}." if len(classes) <= _MOST_CLASSES_ASKED else ""
    is_heard = any("audio" in record for record in records)
    return ("What is this sound?" if is_heard else "What does this show?") + listed


def _check_classes(folder: Path, records: list[dict[str, str]], passed_over: list[Path]) -> None:
    if splits := split_folders(folder):
        raise VidllmError(
            f"{folder} has the folders {format_list(path.name for path in splits.values())}, which are splits and not "
            f"classes. Name one of them as the source, such as {next(iter(splits.values()))}."
        )
    paths = [Path(record["id"]) for record in records]
    classes = {path.parts[0] for path in paths}
    if lost := next((path for path in passed_over if len(path.parts) > 1 and path.parts[0] not in classes), None):
        raise VidllmError(
            f"The class {lost.parts[0]} has no video or image that vidllm knows, but only files such as "
            f"{folder / lost}. Convert them, or move that folder out of {folder}."
        )
    if len(classes) == 1 and len({path.parts[1] for path in paths}) > 1 and all(len(path.parts) > 2 for path in paths):
        raise VidllmError(f"{folder} has one class alone, with folders in it. Name {folder / classes.pop()}.")


def _samples(folder: Path, image_depth: int, has_classes: bool, passed_over: list[Path]) -> Iterator[Path]:
    """Yield the videos and images, or in a folder that has none the sounds."""
    path = None
    for path in _media(folder, image_depth, has_classes, passed_over):
        yield path
    if path is None:
        sounds = [other for other in passed_over if is_sound(other.name)]
        passed_over[:] = [other for other in passed_over if not is_sound(other.name)]
        yield from sounds


def _media(folder: Path, image_depth: int, has_classes: bool, passed_over: list[Path]) -> Iterator[Path]:
    """Yield the samples' paths, and add all that is visible and no sample to `passed_over`."""
    seen = set()
    for place, folders, files in os.walk(folder, followlinks=True, onerror=_refuse_unreadable):
        inside = Path(place).relative_to(folder)
        real = os.path.realpath(place)
        is_class = has_classes and len(inside.parts) == 1
        if real in seen or (not is_class and _THUMBNAIL_FOLDER.fullmatch(inside.name.lower())):
            folders.clear()  # Links may go round in a circle.
            passed_over.append(inside)
            continue
        seen.add(real)
        folders[:] = sorted((name for name in folders if not _is_hidden(name)), key=natural_order)
        names = sorted((name for name in files if not _is_hidden(name)), key=natural_order)
        videos = [name for name in names if name.lower().endswith(_VIDEOS)]
        images = _without_thumbnails(list(filter(_is_still, names)), videos)
        yield from (inside / name for name in videos)
        if len(inside.parts) > image_depth:
            yield from [inside] if images else []
        elif inside.parts or not has_classes:
            yield from (inside / name for name in images)
        else:
            images = []
        taken = {*videos, *images}
        if inside.parts or not has_classes:  # A class folder's root may hold anything.
            passed_over += [inside / name for name in names if name not in taken]
        passed_over += [inside] if is_class and not names and not folders else []


def _without_thumbnails(images: list[str], videos: list[str]) -> list[str]:
    """Return the images that are samples. Beside videos they must outnumber those, and have other names."""
    stems = {*videos, *(name.rpartition(".")[0] for name in videos)}
    others = [name for name in images if name.rpartition(".")[0] not in stems]
    return others if len(others) > len(videos) else []


def _is_still(name: str) -> bool:
    return is_image(name) or name.lower().endswith(_RARE_IMAGES)


def _is_hidden(name: str) -> bool:
    return _NOT_DATA.fullmatch(name.lower()) is not None


def _refuse_unreadable(error: OSError) -> None:
    raise VidllmError(f"Cannot list {error.filename}: {error.strerror}.")


def _format_2_media(folder: Path, image_depth: int) -> Iterator[Path]:
    """Yield the samples that a run of format 2 had. What this gives never changes."""
    seen = set()
    for place, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(place)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted((name for name in folders if not name.startswith((".", "__"))), key=natural_order)
        inside = Path(place).relative_to(folder)
        names = sorted((name for name in files if name[0] != "."), key=natural_order)
        videos = [name for name in names if name.lower().endswith(VIDEO_SUFFIXES)]
        yield from (inside / name for name in videos)
        images = [] if videos else list(filter(is_image, names))
        if len(inside.parts) == image_depth:
            yield from (inside / name for name in images)
        elif images and len(inside.parts) > image_depth:
            yield inside
