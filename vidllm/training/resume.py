"""Find where a job starts: anew, or from the checkpoint in its folder, if it may continue that."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vidllm.blueprint import Blueprint, Manifest
from vidllm.config import Config
from vidllm.data.index_file import INDEX_VERSION
from vidllm.errors import VidllmError
from vidllm.model_config import in_force, plan_model, read_template, resume_model
from vidllm.training.checkpoint import Progress
from vidllm.training.optim import Rates
from vidllm.zero import lockstep

# Keys that decide the losses. Paths are not among them: the data's fingerprint and the bases' digests stand for those.
_DECISIVE = (
    *("seed", "model.tower_layer", "model.connector", "model.lora", "model.llm_config"),
    *("video.fps", "video.max_frames", "video.timestamps", "data.shuffle", "data.max_sample_tokens"),
    *("train.batch_size", "train.lr", "train.schedule", "train.weight_decay", "train.betas", "train.eps"),
    *("train.clip", "train.precision", "train.router_aux_loss", "model.chat_template_kwargs"),
)
_PLACES = ("model.init_from", "model.connector.bert")


class StartingPoint(NamedTuple):
    config: Config
    """With what `model.init_from` decides filled in."""
    blueprint: Blueprint
    progress: Progress
    checkpoint: Path | None


def starting_point(
    config: Config, found: tuple[Path, Manifest, Progress] | None, steps: int, data: str
) -> StartingPoint:
    """Collective. `found` is the newest intact checkpoint, and `data` the training data's fingerprint."""
    blueprint, start = lockstep.on_first(lambda: _blueprint(config, found), "finding the models")
    config = config.model_copy(update={"model": in_force(config.model, blueprint)})
    template, settings = read_template(config.model), config.model_dump(mode="json")
    progress = Progress(
        steps=steps, data=data, start=start, chat_template=template, config=settings, index_version=INDEX_VERSION
    )
    if not found:
        return StartingPoint(config, blueprint, progress, None)
    folder, _, saved = found
    _check_unchanged(folder, saved, progress)
    progress.step, progress.guards, progress.index_version = saved.step, saved.guards, saved.index_version
    return StartingPoint(config, blueprint, progress, folder)


def _blueprint(config: Config, found: tuple[Path, Manifest, Progress] | None) -> tuple[Blueprint, list[str]]:
    """Also return what identifies the weights that the run starts from. They are looked at again only if they moved."""
    before, after = (_settings(tree) for tree in (found[2].config if found else {}, config.model_dump(mode="json")))
    first, start = None, found[2].start if found else []
    if not found or any(key in before and before[key] != after.get(key) for key in _PLACES):
        first = plan_model(config.model, config.train.lr.llm is not None)
        start = [base.digest or base.revision or base.name for base in first.bases()]
    blueprint = resume_model(found[1].model, config.model, first) if found else first
    assert blueprint is not None
    blueprint.check()
    return blueprint, start


def _check_unchanged(folder: Path, saved: Progress, now: Progress) -> None:
    """Refuse a job whose updates would not be those of the unbroken run."""
    before, after = _settings(saved.config), _settings(now.config)
    decisive = (*_DECISIVE, *_PLACES) if saved.start != now.start else _DECISIVE
    changes = [
        f"{key} was {before.get(key)} and is now {after.get(key)}"
        for key in before | after
        if before.get(key) != after.get(key)
        and (key in decisive if key in _PLACES else any(f"{key}.".startswith(f"{k}.") for k in _DECISIVE))
    ]
    if saved.chat_template != now.chat_template:
        changes.append("the text of model.chat_template has changed")
    if saved.data != now.data:
        changes.append("the samples or weights of data.train have changed")
    old, new = (Rates(Config.model_validate(job.config).train, job.steps) for job in (saved, now))
    if not changes and (
        old.warmup != new.warmup or (saved.steps != now.steps and after["train.schedule"] != "constant")
    ):
        changes.append(
            f"the schedule had train.steps {saved.steps} and train.warmup {old.warmup}, "
            f"and now has {now.steps} and {new.warmup}"
        )
    if now.steps > saved.step and saved.guards.drawn != saved.step * before["train.batch_size"]:
        changes.append("its last update was a short one that ended train.epochs, so a longer run would skip samples")
    if changes:
        raise VidllmError(
            f"{folder.parent} holds a run with other settings:\n"
            + "".join(f"  {change}\n" for change in changes)
            + f"To continue it, undo that. To start anew from its weights, set model.init_from={folder} "
            "and another output_dir."
        )


def _settings(tree: dict[str, Any]) -> dict[str, Any]:
    return dict(_flatten(tree))


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
