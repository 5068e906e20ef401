"""The user's cache folder, and the notes in it of where the models are that exports refer to without a path."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from vidllm.artifacts.hub import WeightsRef, digest


def cache_folder() -> Path:
    """Return the folder for indexes and downloaded shards."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vidllm"
    return Path(os.environ.get("VIDLLM_CACHE") or default)


def without_place(ref: WeightsRef) -> WeightsRef:
    """Return a reference that has only the last part of its path. This machine keeps a note of the rest."""
    if ref.revision or "/" not in ref.name:
        return ref
    if ref.digest:
        with suppress(OSError):
            _note(ref.digest).parent.mkdir(parents=True, exist_ok=True)
            _note(ref.digest).write_bytes(os.fsencode(ref.name))
    return ref.model_copy(update={"name": re.sub("(^|:)/.*/", r"\1", ref.name)})


def with_place(ref: WeightsRef, export: Path) -> WeightsRef:
    """Return the reference that `without_place` was given: by the note, or else by its name beside the export."""
    if not ref.digest or "/" in ref.name:
        return ref
    beside = export.absolute().parent / ref.name
    places = (place for place in (*_noted(ref.digest), beside) if place.exists() and digest(place) == ref.digest)
    return ref.model_copy(update={"name": str(next(places, beside))})


def moved_along(ref: WeightsRef, checkpoint: Path) -> WeightsRef:
    """Return where weights are now that have moved together with a run, as when a project's folder is renamed."""
    if not ref.digest or not (old := Path(ref.name)).is_absolute() or old.exists():
        return ref
    endings = [Path(*old.parts[start:]) for start in range(len(old.parts) - 1, 0, -1)]
    places = (folder / ending for folder in checkpoint.absolute().parents for ending in endings)
    found = next((place for place in places if os.path.exists(place) and digest(place) == ref.digest), old)  # noqa: PTH110
    return ref.model_copy(update={"name": str(found)})


def _note(key: str) -> Path:
    return cache_folder() / "places" / Path(key).name


def _noted(key: str) -> Iterator[Path]:
    with suppress(OSError):
        yield Path(os.fsdecode(_note(key).read_bytes()))
