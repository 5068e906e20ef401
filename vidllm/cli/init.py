"""`vidllm init`: write a config from a recipe, a model and the user's data."""

import logging
import math
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Any

import yaml

from vidllm.artifacts.atomic import write_text
from vidllm.artifacts.manifest import Task
from vidllm.cli import inputs
from vidllm.cli.tuned_settings import CONNECTOR_RATE, USUAL_GIB, gpu_gib, tuned_choices
from vidllm.config import Config
from vidllm.config.checks import check_trainable
from vidllm.config.loading import as_literal, load_config, read_settings
from vidllm.data.annotations.readers.folders import class_question, has_media_in_folders, read_folder, split_folders
from vidllm.data.dataset import Dataset
from vidllm.errors import VidllmError, did_you_mean, format_list, pluralize, printable
from vidllm.scoring.answer_kinds import asks_for_amount, option_answers, reference_spans
from vidllm.scoring.answers import final_answer
from vidllm.scoring.multiple_choice import plain
from vidllm.scoring.sensitivity import clip_time_problem, falsifying_changes
from vidllm.scoring.tasks import Expectations, find_tasks, unevaluated_classes
from vidllm.scoring.values import json_value, label_set
from vidllm.types import Sample

log = logging.getLogger(__name__)
RECIPES = Path(__file__).parent.parent / "recipes"
_NOT_FOR_USERS = {"base", "released_lora", "released_full", "demo"}
_ENOUGH_SAMPLES = 10_000
_UNEVEN = 3
"""If one class is so many times as common as another, accuracy hardly counts the rare one."""
_TO_HEAR = (
    "The data has sound files. Unless the model hears by itself, as the Omni models and some of Gemma 4 do, "
    "write the config again with model.audio_tower=openai/whisper-small."
)
_HEADER = "# Written by `vidllm init` from the {recipe} recipe. The manual's page on settings explains each key.\n"


def recipe_names() -> list[str]:
    """Return the recipes that a config can start from."""
    return sorted({file.stem for file in RECIPES.glob("*.yaml")} - _NOT_FOR_USERS)


def init(
    out: Path,
    recipe: str,
    model: str | None,
    source: dict[str, str],
    is_for_cpu: bool,
    overrides: Sequence[str],
    gib: float | None = None,
) -> str:
    """Write the config, once its data has been read without a fault in the settings. Return what to tell the user.

    `gib` is the memory of the GPU that it is for, if not this machine's.
    """
    names = recipe_names()
    if recipe not in names:
        raise VidllmError(f"There is no recipe {recipe}.{did_you_mean(recipe, names)} There are: {', '.join(names)}.")
    if out.exists():
        raise VidllmError(f"{out} exists already. Name another file with --out, or remove it.")
    settings = read_settings(RECIPES / f"{recipe}.yaml")
    settings["output_dir"] = f"runs/{as_literal(out.stem)}"
    if model:
        settings["model"]["init_from" if "init_from" in settings["model"] else "llm"] = as_literal(model)
    sources = _sources(source)
    asking = {key: value for key, value in settings["data"]["train"][0].items() if key in ("question", "instruction")}
    for split, keys in sources.items():
        given = {key: as_literal(keys[key]) for key in ("path", *sorted(keys.keys() - {"path"}))}
        settings["data"][split] = [given | asking | given]
    if "eval" in sources:
        settings["data"].pop("holdout", None)
    if is_for_cpu:
        settings["train"]["precision"] = "fp32"  # Most CPUs are slower in bf16.
        settings.get("video", {}).pop("decoder", None)

    set_keys = {override.partition("=")[0] for override in overrides}
    if set_keys & {"video.fps", "video.max_frames"}:  # The recipe's number of frames would win over them.
        settings.get("video", {}).pop("num_frames", None)

    settings, config = _overridden(settings, overrides, out.name)
    has_folds = bool(config.data.holdout and config.data.holdout.folds)
    left_aside = sources.pop("eval") if has_folds and "eval" in sources and "data.eval" not in set_keys else None
    if left_aside:
        settings, config = _overridden(settings, ["data.eval=[]"], out.name)
    rates = settings["train"].get("lr")
    if config.model.audio_tower and rates and "connector" not in rates and set_keys.isdisjoint({"train", "train.lr"}):
        settings, config = _overridden(settings, [f"train.lr.connector={CONNECTOR_RATE}"], out.name)
    datasets = inputs.splits(config).datasets()
    tasks = find_tasks(datasets["train"], config.eval.classes)
    reasons = []
    if recipe == "clips" and not is_for_cpu:
        gib = gib or gpu_gib()
        choices = tuned_choices(config, set_keys, datasets["train"], gib or USUAL_GIB)
        changes = [f"{key}={value}" for choice in choices for key, value in choice.overrides.items()]
        settings, config = _overridden(settings, changes, out.name)
        reasons = [choice.reason for choice in choices]
        if not gib:
            reasons.append("No GPU was found here. To train without one, write the config again with --cpu.")
    if "eval" in datasets:
        steps_in_epoch = math.ceil(len(datasets["train"]) / config.train.batch_size)
        for warning in unevaluated_classes(tasks, datasets["eval"]):
            log.warning(warning)
        best = _best_metric(datasets["eval"], datasets["train"], tasks)
        best = "reward" if config.train.objective.has_rewards else best
        settings["eval"] = {"every": min(steps_in_epoch, config.eval.every), "best": best} | settings.get("eval", {})
    if "times_from" not in config.video.model_fields_set and _suits_clip_times(datasets["train"]):
        settings["video"] = settings.get("video", {}) | {"times_from": "clip"}
    check_trainable(config)
    write_text(out, _HEADER.format(recipe=recipe) + _as_yaml(settings))
    held_out = f" and {len(datasets['eval']):,} to evaluate on" if "eval" in datasets else ""
    question = config.data.train[0].question
    classes = tasks[0].classes if tasks else []
    labels = tasks[0].labels if tasks else []
    between = "; " if any("," in name for name in classes) else ", "
    lines = [
        f"Wrote {out}, with {pluralize(len(datasets['train']), 'record')} to train on{held_out}.",
        "eval" in sources and f"It trains on {sources['train']['path']}, and evaluates on {sources['eval']['path']}.",
        left_aside and f"The folds are cut from {sources['train']['path']}, and {left_aside['path']} is left aside.",
        question and f"The question is: {question}",
        classes and f"The classes are: {between.join(classes)}.",
        labels and f"The answers are sets of: {format_list(labels, 20)}.",
        *reasons,
        not config.model.audio_tower and _has_sound_files(datasets["train"]) and _TO_HEAR,
        f"Next: vidllm check --config {out}",
    ]
    return "\n".join(printable(line) for line in lines if isinstance(line, str) and line)


def _overridden(settings: dict[str, Any], overrides: Sequence[str], name: str) -> tuple[dict[str, Any], Config]:
    """Return the settings with the overrides, as they are to be written and as a checked config."""
    with tempfile.TemporaryDirectory() as work:
        draft = Path(work, name)
        draft.write_text(_as_yaml(settings), encoding="utf-8")
        try:
            return read_settings(draft, overrides), load_config(draft, overrides)
        except VidllmError as error:
            raise VidllmError(str(error).replace(f"{draft}: ", "")) from None


def _sources(source: dict[str, str]) -> dict[str, dict[str, str]]:
    """Return the source to train on, and if its folder is split already, the one to evaluate on."""
    folder = Path(source["path"]).expanduser()
    if not folder.is_dir() or not has_media_in_folders(folder):
        return {"train": source}
    found = split_folders(folder)
    places = {"train": found.get("train"), "eval": found.get("eval") or found.get("test")}
    paths = (
        {split: str(path) for split, path in places.items() if path} if "train" in found else {"train": source["path"]}
    )
    records = read_folder(Path(paths["train"]).expanduser(), has_classes=True).records
    labels = [record["label"] for record in records]
    if len({*labels}) == 1:
        raise VidllmError(
            f"{paths['train']} has only the class {labels[0]}. Name the folder that holds one for each class."
        )
    return {split: {"question": class_question(records)} | source | {"path": path} for split, path in paths.items()}


def _best_metric(evaluated: Dataset, train: Dataset, tasks: Sequence[Task]) -> str:
    """Return the metric that suits the answers, and that an evaluation of them is sure to give."""
    samples = [sample for sample in evaluated if not sample.error]
    expectations = Expectations(samples, tasks)
    classified = [sample for sample in samples if expectations.classes(sample)]
    names = {plain(name) for sample in classified for name in expectations.classes(sample)}
    amounts = [sample for sample in samples if expectations.has_numbers(sample) and asks_for_amount(sample.question)]
    if 2 * len(amounts) > len(samples) and len(names) != 2:
        return "mae"
    if _is_uneven(classified, names) or _is_uneven(train.up_to(_ENOUGH_SAMPLES), names):
        return "balanced_accuracy"
    if classified or any(option_answers(sample.question, sample.answer) for sample in samples):
        return "accuracy"
    if any(expectations.has_label_sets(sample) and label_set(sample.answer) for sample in samples):
        return "f1"
    if any(map(expectations.has_numbers, samples)):
        return "mae"
    if any(reference_spans(final_answer(sample.answer), sample.question) for sample in samples):
        return "iou"
    if any(value and isinstance(value, dict) for value in (json_value(sample.answer) for sample in samples)):
        return "field_accuracy"
    with_training = Expectations([*samples, *train.up_to(_ENOUGH_SAMPLES)])
    return "accuracy" if any(map(with_training.classes, samples)) else "loss"


def _has_sound_files(dataset: Dataset) -> bool:
    return any(media.kind == "sound" or media.track for sample in dataset.spread() for media in sample.media)


def _is_uneven(samples: Iterable[Sample], classes: Set[str]) -> bool:
    answers = (plain(final_answer(sample.answer)) for sample in samples if not sample.error)
    counts = Counter(answer for answer in answers if answer in classes).values()
    return len(counts) > 1 and max(counts) >= _UNEVEN * min(counts)


def _suits_clip_times(dataset: Dataset) -> bool:
    """Say whether the samples are clips of longer videos, with no time in their text that counts from the file's."""
    clips = [sample for sample in dataset.up_to(_ENOUGH_SAMPLES) if any(media.start for media in sample.media)]
    if any(clip_time_problem(sample, "clip") for sample in clips):
        return False
    return bool(clips) and (
        "time" not in falsifying_changes(clips) or any(clip_time_problem(s, "video") for s in clips)
    )


def _as_yaml(settings: dict[str, Any]) -> str:
    first = {key: settings[key] for key in ("output_dir", "model", "video", "data", "train") if key in settings}
    return yaml.safe_dump(first | settings, sort_keys=False, allow_unicode=True, width=120)
