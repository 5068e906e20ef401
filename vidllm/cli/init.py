"""`vidllm init`: write a config from a recipe, a model and the user's data."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from vidllm.artifacts.own_files import write_text
from vidllm.cli import inputs
from vidllm.config.loading import as_literal, load_config, read_settings
from vidllm.data.annotations.folder_reader import class_question, read_folder
from vidllm.data.dataset import Dataset
from vidllm.errors import VidllmError, did_you_mean, pluralize, printable
from vidllm.evaluation.answer_kinds import classes_by_source, last_exchange, option_answers

RECIPES = Path(__file__).parent.parent / "recipes"
_NOT_FOR_USERS = {"base", "released_lora", "released_full", "demo"}
_HEADER = "# Written by `vidllm init` from the {recipe} recipe. The manual's page on settings explains each key.\n"


def recipe_names() -> list[str]:
    """Return the recipes that a config can start from."""
    return sorted({file.stem for file in RECIPES.glob("*.yaml")} - _NOT_FOR_USERS)


def init(
    out: Path, recipe: str, model: str | None, source: dict[str, str], is_for_cpu: bool, overrides: Sequence[str]
) -> str:
    """Write the config, once its data has been read without a fault in the settings. Return what to tell the user."""
    if recipe not in (names := recipe_names()):
        raise VidllmError(f"There is no recipe {recipe}.{did_you_mean(recipe, names)} There are: {', '.join(names)}.")
    if out.exists():
        raise VidllmError(f"{out} exists already. Name another file with --out, or remove it.")
    settings = read_settings(RECIPES / f"{recipe}.yaml")
    settings["output_dir"] = f"runs/{as_literal(out.stem)}"
    if model:
        settings["model"]["init_from" if "init_from" in settings["model"] else "llm"] = as_literal(model)
    if (folder := Path(source["path"]).expanduser()).is_dir() and (records := read_folder(folder, has_classes=True)):
        source = {"question": class_question([record["label"] for record in records])} | source
    settings["data"]["train"] = [{key: as_literal(source[key]) for key in ("path", *sorted(source.keys() - {"path"}))}]
    if is_for_cpu:
        settings["train"]["precision"] = "fp32"  # Most CPUs are slower in bf16.
        settings.get("video", {}).pop("decoder", None)

    with tempfile.TemporaryDirectory() as work:
        (draft := Path(work, out.name)).write_text(_as_yaml(settings), encoding="utf-8")
        settings = read_settings(draft, overrides)
        try:
            config = load_config(draft, overrides)
        except VidllmError as error:
            raise VidllmError(str(error).replace(f"{draft}: ", "")) from None
    datasets = inputs.splits(config)
    if "eval" in datasets:
        steps_in_epoch = math.ceil(len(datasets["train"]) / config.train.batch_size)
        best = "accuracy" if _has_few_answers(datasets["eval"], datasets["train"]) else "loss"
        settings["eval"] = {"every": min(steps_in_epoch, config.eval.every), "best": best} | settings.get("eval", {})
    write_text(out, _HEADER.format(recipe=recipe) + _as_yaml(settings))
    held_out = f" and {len(datasets['eval']):,} to evaluate on" if "eval" in datasets else ""
    asked = f"\nThe question is: {printable(source['question'])}" if "question" in source else ""
    return (
        f"Wrote {out}, with {pluralize(len(datasets['train']), 'record')} to train on{held_out}.{asked}\n"
        f"Next: vidllm check --config {out}"
    )


def _has_few_answers(evaluated: Dataset, train: Dataset) -> bool:
    exchanges = (last_exchange(sample) for sample in evaluated if not sample.error)
    return any(option_answers(question, answer) for _, question, answer in exchanges) or bool(classes_by_source(train))


def _as_yaml(settings: dict[str, Any]) -> str:
    first = {key: settings[key] for key in ("output_dir", "model", "video", "data", "train") if key in settings}
    return yaml.safe_dump(first | settings, sort_keys=False, allow_unicode=True, width=120)
