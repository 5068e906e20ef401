"""Find where a job starts: anew, or from the checkpoint in its folder, if it may continue that."""

from pathlib import Path
from typing import NamedTuple

from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.config import Config
from vidllm.config.changes import forbidden_changes, recorded_config
from vidllm.data.index_cache import INDEX_VERSION
from vidllm.distributed import collectives
from vidllm.errors import VidllmError
from vidllm.families.resolve import read_template, resolve_model_spec, resolved_config, resume_model
from vidllm.training.checkpoint.save import TrainState
from vidllm.training.optim import LRSchedule


class StartingPoint(NamedTuple):
    config: Config
    """With what `model.init_from` decides filled in."""
    spec: ModelSpec
    state: TrainState
    checkpoint: Path | None


def starting_point(
    config: Config, found: tuple[Path, Manifest, TrainState] | None, steps: int, data: str
) -> StartingPoint:
    """Collective. `found` is the newest intact checkpoint, and `data` the training data's fingerprint."""
    spec, start = collectives.run_on_rank0(lambda: _model_spec(config, found), "finding the models")
    config = config.model_copy(update={"model": resolved_config(config.model, spec)})
    template, settings = read_template(config.model), config.model_dump(mode="json")
    state = TrainState(
        steps=steps, data=data, start=start, chat_template=template, config=settings, index_version=INDEX_VERSION
    )
    if not found:
        return StartingPoint(config, spec, state, None)
    folder, _, saved = found
    _check_unchanged(folder, saved, state)
    state.step, state.guards, state.index_version = saved.step, saved.guards, saved.index_version
    return StartingPoint(config, spec, state, folder)


def _model_spec(config: Config, found: tuple[Path, Manifest, TrainState] | None) -> tuple[ModelSpec, list[str]]:
    """Also return what identifies the weights that the run starts from. They are looked at again only if they moved."""
    first, start = None, found[2].start if found else []
    if not found or _moved_sources(recorded_config(found[2].config), config):
        first = resolve_model_spec(config.model, config.train.lr.llm is not None)
        start = [ref.digest or ref.revision or ref.name for ref in first.weight_refs()]
    spec = resume_model(found[1].model, config.model, first) if found else first
    assert spec is not None
    spec.check()
    return spec, start


def _check_unchanged(folder: Path, saved: TrainState, now: TrainState) -> None:
    """Refuse a job whose updates would not be those of the unbroken run."""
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
        changes.append("its last update was a short one that ended train.epochs, so a longer run would skip samples")
    if changes:
        raise VidllmError(
            f"{folder.parent} holds a run with other settings:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"To continue it, undo that. To start anew from its weights, set model.init_from={folder} "
            "and another output_dir."
        )


def _moved_sources(before: Config, after: Config) -> list[str]:
    """Describe the changes to the settings that say where the first weights were."""
    pairs = {"model.init_from": (before.model.init_from, after.model.init_from)}
    if old := getattr(before.model.connector, "bert", None):
        pairs["model.connector.bert"] = old, getattr(after.model.connector, "bert", None)
    return [f"{key} was {old} and is now {new}" for key, (old, new) in pairs.items() if old != new]
