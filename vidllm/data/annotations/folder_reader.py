"""Read a folder of media as records: with a folder for each class, or with no labels."""

import os
from collections.abc import Iterator
from pathlib import Path

from vidllm.data.media.file_names import VIDEO_SUFFIXES, is_image, natural_order
from vidllm.errors import VidllmError

MAX_FILES = 5_000_000
_MOST_CLASSES_ASKED = 50


def read_folder(folder: Path, has_classes: bool) -> list[dict[str, str]]:
    """Return a record for each video or image. With `has_classes`, its `label` is the first folder on its path.

    An image is a sample where it lies directly in the folder or in a class's. Deeper folders of images are videos.
    """
    records = []
    for path in _media(folder, image_depth=int(has_classes)):
        record = {"id": str(path), "image" if is_image(path.name) else "video": str(path)}
        if has_classes and len(path.parts) == 1:
            raise VidllmError(f"{folder / path} is in no class's folder. Move it into one, or out of {folder}.")
        records.append(record | {"label": path.parts[0]} if has_classes else record)
        if len(records) > MAX_FILES:
            raise VidllmError(f"{folder} holds over {MAX_FILES:,} videos and images. List them in a file.")
    return records


def has_media(folder: Path) -> bool:
    """Say whether there is a video or an image anywhere below a folder."""
    return any(_media(folder, image_depth=1))


def class_question(labels: list[str]) -> str:
    """Return a question whose answer is one of these labels."""
    classes = sorted(set(labels), key=natural_order)
    listed = f" Answer with one of: {', '.join(classes)}." if len(classes) <= _MOST_CLASSES_ASKED else ""
    return f"What does this show?{listed}"


def _media(folder: Path, image_depth: int) -> Iterator[Path]:
    seen = set()
    for place, folders, files in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(place)) in seen:  # Links may go round in a circle.
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted((name for name in folders if not name.startswith((".", "__"))), key=natural_order)
        inside, names = Path(place).relative_to(folder), sorted((f for f in files if f[0] != "."), key=natural_order)
        videos = [name for name in names if name.lower().endswith(VIDEO_SUFFIXES)]
        yield from (inside / name for name in videos)
        images = [] if videos else list(filter(is_image, names))  # Beside videos they are thumbnails.
        if len(inside.parts) == image_depth:
            yield from (inside / name for name in images)
        elif images and len(inside.parts) > image_depth:
            yield inside
