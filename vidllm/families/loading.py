"""Tell which family a model belongs to, and open a model or a tower by its name."""

import inspect
import os
import pkgutil
from functools import cache
from importlib import import_module
from pathlib import Path

import torch

from vidllm.artifacts import hub
from vidllm.artifacts.checkpoints import BEST, find_damage, fold_folder, list_checkpoints, newest_intact
from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import MANIFEST, Manifest, ModelSpec
from vidllm.errors import VidllmError, format_list
from vidllm.families import models, peft_adapter
from vidllm.families.base import Family
from vidllm.families.composed import ONEVISION, Composed, describe_onevision, tower_sources
from vidllm.families.pretrained import PretrainedFamily
from vidllm.progress import working_on
from vidllm.vision.loading import read_tower
from vidllm.vision.tower import Tower


@cache
def pretrained_families() -> dict[str, type[PretrainedFamily]]:
    """Return the families in `vidllm.families.models`, by the `model_type` in their config.json."""
    modules = (import_module(f"{models.__name__}.{found.name}") for found in pkgutil.iter_modules(models.__path__))
    classes = (member for module in modules for _, member in inspect.getmembers(module, inspect.isclass))
    families = {cls for cls in classes if issubclass(cls, PretrainedFamily) and "model_type" in vars(cls)}
    by_type = {cls.model_type: cls for cls in families}
    assert len(by_type) == len(families), "Two families have the same model_type."
    return by_type


def family_class(spec: ModelSpec) -> type[PretrainedFamily | Composed]:
    """Return the class that builds this model."""
    if spec.family and spec.family not in pretrained_families():
        raise VidllmError(f"This is a {spec.family} model, which this version of vidllm does not know. Upgrade vidllm.")
    return pretrained_families()[spec.family] if spec.family else Composed


def family_of(spec: ModelSpec) -> Family:
    """Return the family that builds this model."""
    return family_class(spec)(spec)


@working_on("finding the model")
def open_model(name: str | Path, key: str = "The model", base: str | None = None) -> Manifest:
    """Return the manifest of a run's newest checkpoint, a checkpoint, an export, a pretrained model or a peft adapter.

    `key` is what an error calls the name. `base` replaces the model that a peft adapter names.
    """
    if not isinstance(name, str | os.PathLike):
        raise VidllmError(f"{key} should be a folder's path or a hub id, not a {type(name).__name__}.")
    link = Path(name).expanduser()
    if link.name == BEST and link.is_symlink():  # It moves on as the run does.
        name = link.parent / link.readlink()
    weights = hub.find(str(name), key)
    folder = weights.files(weights=False)
    if (folder / MANIFEST).is_file():
        folder = weights.files()
        if problems := find_damage(folder):
            raise VidllmError(f"{folder} is damaged: {format_list(problems)}.")
        return Manifest.read(folder)
    if checkpoint := newest_intact(list_checkpoints(folder), find_damage):
        return Manifest.read(checkpoint)
    if list_checkpoints(first := fold_folder(folder, 1)):
        raise VidllmError(
            f"{key}: {name} is a cross-validation, with a model for each fold. Name one, such as {first}."
        )
    config = weights.stored_config()
    if (folder / peft_adapter.CONFIG).is_file() and not config:
        base = base or peft_adapter.base_of(folder)
        if (Path(base) / peft_adapter.CONFIG).is_file():
            raise VidllmError(f"{key}: {name} is an adapter for another adapter. Merge that one first.")
        manifest = open_model(base, f"{key}: the base of {name}")
        return manifest.model_copy(update={"model": peft_adapter.with_adapter(family_of(manifest.model), weights)})
    if "mm_vision_tower" in config or config.get("model_type") in ("llava", "llava_qwen", "llava_llama"):
        raise VidllmError(
            f"{key}: {name} is a LLaVA model of the type {config.get('model_type')}, as lmms-lab publishes them. "
            "vidllm reads only transformers' LlavaOnevision format: use llava-hf's conversion of the model, such as "
            "llava-hf/llava-onevision-qwen2-7b-ov-hf, or transformers' script convert_llava_onevision_weights_to_hf.py."
        )
    if config.get("model_type") == ONEVISION:
        return describe_onevision(weights, config)
    if family := pretrained_families().get(config.get("model_type", "")):
        return family.describe_pretrained(weights, config)
    titles = ", ".join(sorted({family.title for family in pretrained_families().values()}))
    supported = f"The pretrained models that vidllm trains are {titles} and LLaVA-OneVision, in transformers' format."
    if config.get("model_type") == "internvl_chat":
        supported += " Use the version of this InternVL whose name ends in -hf."
    if "model_type" in config:
        raise VidllmError(f"{key}: {name} is a {config['model_type']} model. {supported}")
    raise VidllmError(f"{key}: {name} is not a run folder with a checkpoint, a checkpoint or an export. {supported}")


def load_tower(name: str | Path | WeightsRef, layer: int = -2, dtype: torch.dtype = torch.float32) -> Tower:
    """Return a frozen vision encoder on the CPU, which gives the patch features of hidden state `layer`.

    Call this before `zero.Init` or `HfDeepSpeedConfig`, which would shard it.
    """
    weights = name if isinstance(name, WeightsRef) else hub.find_tower(str(name))
    return read_tower(tower_sources([weights]), layer, dtype)
