"""Keep the checkpoint that a run starts from, since the run that wrote it may prune it."""

import os
import shutil
from pathlib import Path

from vidllm.artifacts.atomic import commit_folder
from vidllm.artifacts.checkpoints import OPTIMIZER_FOLDER
from vidllm.artifacts.manifest import MANIFEST, START, START_MARK, Manifest, ModelSpec
from vidllm.errors import VidllmError


def keep_start(parent: Manifest | None, spec: ModelSpec, run: Path) -> ModelSpec:
    """Link a parent checkpoint's weights into a new run's folder, and return the spec that refers to them there."""
    kept = run / START
    if parent and parent.folder and parent.folder.resolve().is_relative_to(kept.resolve()):
        return spec
    if (kept / START_MARK).exists():  # Of a job that ended before its first checkpoint.
        shutil.rmtree(kept)
    if not parent or not parent.folder or parent.kind != "checkpoint":
        return spec
    if kept.exists():
        raise VidllmError(f"A run keeps the checkpoint that it starts from as {kept}, which exists. Rename that.")
    source, partial = parent.folder.absolute(), run / f".{START}.partial"
    earlier = source.resolve().parent / START  # What the parent's own run has kept.

    def moved(model: ModelSpec, target: Path) -> ModelSpec:
        return model.moved(source, target).moved(earlier, target / START)

    try:
        shutil.rmtree(partial, ignore_errors=True)
        skipped = shutil.ignore_patterns(OPTIMIZER_FOLDER, MANIFEST)
        shutil.copytree(source, partial, ignore=skipped, copy_function=_link_or_copy)
        if moved(parent.model, partial) != parent.model.moved(source, partial):
            shutil.copytree(earlier, partial / START, ignore=skipped, copy_function=_link_or_copy)
        parent.model_copy(update={"model": moved(parent.model, partial)}).write(partial)
        (partial / START_MARK).touch()
        commit_folder(partial, kept)
    except OSError as error:
        raise VidllmError(f"Cannot keep {source} as {kept}: {error}.") from None
    return moved(spec, kept)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # They are on different file systems, or on one without links.
        shutil.copy(source, target)
