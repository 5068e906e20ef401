"""Find where a job starts: at the beginning, or from the checkpoint in its folder, if it may resume that."""

import shutil
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vidllm.artifacts.atomic import commit_folder, link_or_copy
from vidllm.artifacts.checkpoints import OPTIMIZER_FOLDER, find_damage, list_checkpoints, newest_intact
from vidllm.artifacts.hub import TRAINED_MEDIA
from vidllm.artifacts.manifest import MANIFEST, START, START_MARK, Manifest, ModelSpec
from vidllm.config import Config
from vidllm.config.changes import forbidden_changes, recorded_config
from vidllm.config.loading import public_settings
from vidllm.data.dataset import Dataset
from vidllm.data.history import has_format_2_frames, trained_media
from vidllm.data.index_cache import INDEX_VERSION
from vidllm.data.splits import History
from vidllm.distributed import collectives
from vidllm.errors import VidllmError
from vidllm.families.defaults import resolve_run, resumed_config
from vidllm.families.spec import first_spec, open_parent, read_template, resolve_model_spec, resume_model
from vidllm.training.checkpoint.state import RunData, TrainState
from vidllm.training.optim import LRSchedule

_FORMAT_OF_INDEX = {1: 2, 2: 2, 3: 2, 4: 3}
"""Runs up to format 3 may have no copy of their index, so their records are read as they were then."""


class SavedRun(NamedTuple):
    """The checkpoint that a job would resume from."""

    folder: Path
    spec: ModelSpec
    state: TrainState


class StartingPoint(NamedTuple):
    """The model and the state with which a job starts."""

    config: Config
    """With what `model.init_from` decides filled in."""
    spec: ModelSpec
    state: TrainState


def find_saved_run(run: Path) -> SavedRun | None:
    """Collective. Return the run's newest intact checkpoint, if any. The ranks share the work of checking its files."""

    def damage(folder: Path) -> list[str]:
        problems = find_damage(folder, _needs_optimizer(folder), collectives.rank(), collectives.world_size())
        return list(chain.from_iterable(collectives.all_gather_object(problems, "checking a checkpoint")))

    folder = newest_intact(collectives.run_on_rank0(lambda: list_checkpoints(run), "listing checkpoints"), damage)
    return SavedRun(folder, Manifest.read(folder).model, TrainState.read(folder)) if folder else None


def history_of(config: Config, saved: SavedRun | None) -> History:
    """Collective. Return what the run's checkpoint, or else its earlier stage, has settled about its data."""
    if not saved:
        return History(collectives.run_on_rank0(lambda: _trained_before(config), "the earlier stage"))
    recorded = (saved.folder / TRAINED_MEDIA).is_file()
    trained = collectives.run_on_rank0(lambda: trained_media(saved.folder if recorded else None), "the trained videos")
    held_out = np.frombuffer(bytes.fromhex(saved.state.held_out), np.uint8) if saved.state.held_out else None
    return History(trained, True, held_out, _FORMAT_OF_INDEX.get(saved.state.index_version), run=config.output_dir)


def starting_point(config: Config, saved: SavedRun | None, steps: int, data: RunData) -> StartingPoint:
    """Collective. Return where the job starts, or refuse to resume another run."""
    find = partial(_resumed, config, saved) if saved else partial(_new, config, data.groups.dataset)
    found, spec, start = collectives.run_on_rank0(find, "finding the models")
    # Each rank keeps its own config, and takes from rank 0's what the model has decided.
    config = resumed_config(config, spec, found)
    state = TrainState(
        steps=steps,
        data=data.groups.fingerprint,
        start=start,
        chat_template=read_template(config.model),
        config=public_settings(config),
        index_version=INDEX_VERSION,
        held_out=None if data.splits.held_out is None else data.splits.held_out.tobytes().hex(),
    )
    if saved:
        _check_unchanged(saved.folder, saved.state, state)
        state.step = saved.state.step
        state.guards = saved.state.guards
        state.index_version = saved.state.index_version
    return StartingPoint(config, spec, state)


def first_model(config: Config, state: TrainState, now: ModelSpec) -> ModelSpec:
    """Collective. Return the model that a resumed run had at step 0, from the weights that it began with."""

    def find() -> ModelSpec:
        try:
            first = first_spec(config, now)
        except VidllmError as error:
            raise VidllmError(f"It needs the weights that the run began with. {error}") from None
        pins = {ref.name: ref.revision for ref in now.weight_refs() if ref.revision}  # The hub may have moved on.
        first = first.map_weights(lambda ref: ref.model_copy(update={"revision": pins.get(ref.name, ref.revision)}))
        if _identities(first) != state.start:
            raise VidllmError("The weights that the run began with have changed. Put them back.")
        return first

    return collectives.run_on_rank0(find, "finding the model of step 0")


def _trained_before(config: Config) -> np.ndarray:
    parent = open_parent(config.model)
    return trained_media(parent.folder if parent else None)


def _identities(spec: ModelSpec) -> list[str]:
    return [ref.digest or ref.revision or ref.name for ref in spec.weight_refs()]


def _needs_optimizer(folder: Path) -> bool:
    """Say whether a missing optimizer is damage. A checkpoint that ends its run may have had it deleted."""
    try:
        state = TrainState.read(folder)
    except (OSError, ValueError):
        return True
    return state.step != state.steps or (folder / OPTIMIZER_FOLDER).exists()


def _new(config: Config, dataset: Dataset) -> tuple[Config, ModelSpec, list[str]]:
    """Return a new run's resolved config and its model, with what identifies the weights that it starts from."""
    resolved, family = resolve_run(config, has_format_2_frames(dataset))
    spec = keep_start(open_parent(config.model), family.spec, config.output_dir)
    spec.check()
    return resolved, spec, _identities(spec)


def _resumed(config: Config, saved: SavedRun) -> tuple[Config, ModelSpec, list[str]]:
    """Return the same for a run that resumes. Its first weights are looked at again only if they have moved."""
    recorded = recorded_config(saved.state.config)
    first = None
    start = saved.state.start
    if _moved_sources(recorded, config):
        first = resolve_model_spec(config.model, config.train.lr.llm is not None)
        start = _identities(first)
    spec = resume_model(saved.spec, config.model, first)
    spec.check()
    return recorded, spec, start


def _check_unchanged(folder: Path, saved: TrainState, now: TrainState) -> None:
    """Refuse a job whose steps would not be those of the unbroken run."""
    before = recorded_config(saved.config)
    after = recorded_config(now.config)
    changes = forbidden_changes(before, after) + (_moved_sources(before, after) if saved.start != now.start else [])
    if saved.chat_template != now.chat_template:
        changes.append("the text of model.chat_template has changed")
    if saved.data != now.data:
        changes.append("the samples or weights of data.train have changed")
    old = LRSchedule(before.train, saved.steps)
    new = LRSchedule(after.train, now.steps)
    if not changes and (old.warmup != new.warmup or (saved.steps != now.steps and after.train.schedule != "constant")):
        changes.append(
            f"the schedule had train.steps {saved.steps} and train.warmup {old.warmup}, "
            f"and now has {now.steps} and {new.warmup}"
        )
    if now.steps > saved.step and saved.guards.drawn != saved.step * before.train.batch_size:
        changes.append("its last step was a short one that ended train.epochs, so a longer run would skip samples")
    if changes:
        raise VidllmError(
            f"{folder.parent} holds a run with other settings:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"To continue it, undo that. To start a new run from its weights, set model.init_from={folder} "
            "and another output_dir."
        )


def _moved_sources(before: Config, after: Config) -> list[str]:
    """Describe the changes to the settings that say where the first weights were."""
    pairs = {"model.init_from": (before.model.init_from, after.model.init_from)}
    if source := before.model.connector.pretrained_source():
        pairs[f"model.connector.{source[0]}"] = source[1], getattr(after.model.connector, source[0], None)
    return [f"{key} was {old} and is now {new}" for key, (old, new) in pairs.items() if old != new]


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
    source = parent.folder.absolute()
    partial = run / f".{START}.partial"
    earlier = source.resolve().parent / START  # What the parent's own run has kept.

    def moved(model: ModelSpec, target: Path) -> ModelSpec:
        return model.moved(source, target).moved(earlier, target / START)

    try:
        shutil.rmtree(partial, ignore_errors=True)
        skipped = shutil.ignore_patterns(OPTIMIZER_FOLDER, MANIFEST)
        shutil.copytree(source, partial, ignore=skipped, copy_function=link_or_copy)
        if moved(parent.model, partial) != parent.model.moved(source, partial):
            shutil.copytree(earlier, partial / START, ignore=skipped, copy_function=link_or_copy)
        parent.model_copy(update={"model": moved(parent.model, partial)}).write(partial)
        (partial / START_MARK).touch()
        commit_folder(partial, kept)
    except OSError as error:
        raise VidllmError(f"Cannot keep {source} as {kept}: {error}.") from None
    return moved(spec, kept)
