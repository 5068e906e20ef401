"""Find where a job starts: at the beginning, or from the checkpoint in its folder, if it may resume that."""

from itertools import chain
from pathlib import Path
from typing import NamedTuple

from vidllm.artifacts.checkpoints import OPTIMIZER_FOLDER, find_damage, list_checkpoints, newest_intact
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.config import Config
from vidllm.config.changes import forbidden_changes, recorded_config
from vidllm.config.loading import public_settings
from vidllm.data.index_cache import INDEX_VERSION
from vidllm.distributed import collectives
from vidllm.errors import VidllmError
from vidllm.families.resolve import read_template, resolve_model_spec, resolved_config, resume_model
from vidllm.training.checkpoint.state import TrainState
from vidllm.training.optim import LRSchedule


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
        own = find_damage(folder, _needs_optimizer(folder), collectives.rank(), collectives.world_size())
        return list(chain.from_iterable(collectives.all_gather_object(own, "checking a checkpoint")))

    folder = newest_intact(collectives.run_on_rank0(lambda: list_checkpoints(run), "listing checkpoints"), damage)
    return SavedRun(folder, Manifest.read(folder).model, TrainState.read(folder)) if folder else None


def starting_point(config: Config, saved: SavedRun | None, steps: int, data: str) -> StartingPoint:
    """Collective. Return where the job starts, or refuse to resume another run. `data` is the data's fingerprint."""
    spec, start = collectives.run_on_rank0(lambda: _model_spec(config, saved), "finding the models")
    config = resolved_config(config, spec)
    template, settings = read_template(config.model), public_settings(config)
    state = TrainState(
        steps=steps, data=data, start=start, chat_template=template, config=settings, index_version=INDEX_VERSION
    )
    if saved:
        _check_unchanged(saved.folder, saved.state, state)
        state.step, state.guards, state.index_version = saved.state.step, saved.state.guards, saved.state.index_version
    return StartingPoint(config, spec, state)


def first_model(config: Config, state: TrainState) -> ModelSpec:
    """Collective. Return the model that a resumed run had at step 0, from the weights that it began with."""

    def find() -> ModelSpec:
        why = "This job has pairs that DPO's reference, the model at step 0, has not scored yet"
        try:
            first = resolve_model_spec(config.model, config.train.lr.llm is not None)
        except VidllmError as error:
            raise VidllmError(f"{why}, so it needs the weights that the run began with. {error}") from None
        if _identities(first) != state.start:
            raise VidllmError(f"{why}, but the weights that the run began with have changed. Put them back.")
        return first

    return collectives.run_on_rank0(find, "finding the model of step 0")


def _identities(spec: ModelSpec) -> list[str]:
    return [ref.digest or ref.revision or ref.name for ref in spec.weight_refs()]


def _needs_optimizer(folder: Path) -> bool:
    """A checkpoint that ends its run may have had its optimizer deleted, which is not damage."""
    try:
        state = TrainState.read(folder)
    except (OSError, ValueError):
        return True
    return state.step != state.steps or (folder / OPTIMIZER_FOLDER).exists()


def _model_spec(config: Config, saved: SavedRun | None) -> tuple[ModelSpec, list[str]]:
    """Also return what identifies the weights that the run starts from. They are looked at again only if they moved."""
    first, start = None, saved.state.start if saved else []
    if not saved or _moved_sources(recorded_config(saved.state.config), config):
        first = resolve_model_spec(config.model, config.train.lr.llm is not None)
        start = _identities(first)
    spec = resume_model(saved.spec, config.model, first) if saved else first
    assert spec is not None
    spec.check()
    return spec, start


def _check_unchanged(folder: Path, saved: TrainState, now: TrainState) -> None:
    """Refuse a job whose steps would not be those of the unbroken run."""
    before, after = recorded_config(saved.config), recorded_config(now.config)
    changes = forbidden_changes(before, after) + (_moved_sources(before, after) if saved.start != now.start else [])
    if saved.chat_template != now.chat_template:
        changes.append("the text of model.chat_template has changed")
    if saved.data != now.data:
        changes.append("the samples or weights of data.train have changed")
    old, new = (LRSchedule(before.train, saved.steps), LRSchedule(after.train, now.steps))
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
