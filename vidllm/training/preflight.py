"""Refuse, in a moment, a run that can be seen to be wrong without importing torch."""

import re
from importlib.util import find_spec
from pathlib import Path

from vidllm.artifacts import hub
from vidllm.artifacts.checkpoints import fold_folder, list_checkpoints
from vidllm.config import Config
from vidllm.config.checks import check_trainable
from vidllm.config.connectors import validated_connector
from vidllm.data.annotations.patterns import find_sources
from vidllm.data.annotations.records.field_mapping import ReadOptions
from vidllm.errors import VidllmError, suggest_path

CONFIG_HEADER = "# The settings in force. vidllm writes this file again whenever a job starts.\n"
_RUN_FILES = ("config.yaml", "deepspeed.json", "metrics.jsonl", "skipped.jsonl")


def check_run(config: Config) -> None:
    """Raise a `VidllmError` if a setting, a path or a package that the run needs is missing."""
    check_trainable(config)
    _check_output_dir(config)
    resuming = bool(list_checkpoints(fold_folder(config.output_dir, 1) if config.folds else config.output_dir))
    model = config.model
    names = {"llm": model.llm, "audio_tower": model.audio_tower, "init_from": None if resuming else model.init_from}
    names |= {f"tower.{number}" if number else "tower": name for number, name in enumerate(model.towers)}
    if source := validated_connector(model.connector).pretrained_source():
        names[f"connector.{source[0]}"] = source[1]
    for key, name in names.items():
        if name and not name.startswith(hub.OPEN_CLIP):
            hub.check_name(name, f"model.{key}")
    for key, file in {"model.chat_template": model.chat_template, "zero.config": config.zero.config}.items():
        if file and not file.is_file():
            raise VidllmError(f"{key}: {file} is not a file.{suggest_path(file)}")
    # A run that is resuming gets the first release's laxer checks here, since that release may have begun it.
    for split, sources in {"train": config.data.train, "eval": config.data.eval}.items():
        for number, data_source in enumerate(sources):
            find_sources(data_source, f"data.{split}.{number}", ReadOptions(format=1 if resuming else None))
    if not config.data.train:
        raise VidllmError("data.train names no source. Add one, such as `train: [{path: train.json}]`.")
    if config.train.fp8 and not find_spec("torchao"):
        raise VidllmError("train.fp8 needs the torchao package. Run `pip install torchao`.")
    if model.quantize and not find_spec("bitsandbytes"):
        raise VidllmError("model.quantize needs the bitsandbytes package. Run `pip install bitsandbytes`.")
    if config.log.wandb and not find_spec("wandb"):
        raise VidllmError("log.wandb needs the wandb package. Run `pip install wandb`.")


def _check_output_dir(config: Config) -> None:
    """Refuse a folder in which the run would write over files that no run wrote."""
    folder = config.output_dir
    if list_checkpoints(folder) if config.folds else list_checkpoints(fold_folder(folder, 1)):
        held = "a run without folds" if config.folds else "a cross-validation"
        raise VidllmError(f"{folder} holds {held}. Name another output_dir.")
    present = [name for name in _RUN_FILES if (folder / name).is_file()]
    if "config.yaml" in present:
        foreign = [] if _is_written_by_a_run(folder / "config.yaml") else ["config.yaml"]
    else:
        foreign = [] if list_checkpoints(folder) else present
    if config.zero.config and config.zero.config.resolve() == (folder / "deepspeed.json").resolve():
        foreign = ["deepspeed.json"]
    if foreign:
        raise VidllmError(
            f"A run writes its own {foreign[0]} into output_dir, and {folder} has one of yours. "
            "Rename that file, or name another output_dir."
        )


def _is_written_by_a_run(config: Path) -> bool:
    """Say whether a run wrote this file. Up to format 2 it had no header, but every section and no comment."""
    text = config.read_text(encoding="utf-8", errors="replace")
    keys = set(re.findall(r"^(?:#|\w+)", text, re.MULTILINE))
    return text.startswith(CONFIG_HEADER) or ("#" not in keys and keys >= Config.model_fields.keys() - {"plugins"})
