"""Tell which family a model belongs to, and open a model or a tower by its name."""

import os
from pathlib import Path

import torch

from vidllm.artifacts import hub
from vidllm.artifacts.checkpoints import find_damage, list_checkpoints, newest_intact
from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import MANIFEST, Manifest, ModelSpec
from vidllm.errors import VidllmError, format_list
from vidllm.families import llava_onevision
from vidllm.families.base import ModelFamily, ReleasedFamily
from vidllm.families.composed import Composed
from vidllm.vision.loading import read_tower
from vidllm.vision.tower import Tower

RELEASED: dict[str, type[ReleasedFamily]] = {llava_onevision.MODEL_TYPE: llava_onevision.LlavaOnevision}
"""The families that transformers has a class for, by the `model_type` in their config.json."""


def family_of(spec: ModelSpec) -> ModelFamily:
    """Return the family that builds this model."""
    return _family_class(*filter(None, [spec.llm, spec.tower, spec.connector_weights]))(spec)


def open_model(name: str | Path, key: str = "The model") -> Manifest:
    """Return the manifest of a run's newest checkpoint, a checkpoint, an export or a released model.

    `key` is what an error calls the name.
    """
    if not isinstance(name, str | os.PathLike):
        raise VidllmError(f"{key} should be a folder's path or a hub id, not a {type(name).__name__}.")
    weights = hub.find(str(name), key)
    folder = weights.files(weights=False)
    if (folder / MANIFEST).is_file():
        if problems := find_damage(folder := weights.files()):
            raise VidllmError(f"{folder} is damaged: {format_list(problems)}.")
        return Manifest.read(folder)
    if checkpoint := newest_intact(list_checkpoints(folder), find_damage):
        return Manifest.read(checkpoint)
    config = weights.stored_config()
    if "mm_vision_tower" in config or config.get("model_type") in ("llava", "llava_qwen", "llava_llama"):
        raise VidllmError(
            f"{key}: {name} is a LLaVA model of the type {config.get('model_type')}, as lmms-lab publishes them. "
            "vidllm reads only transformers' LlavaOnevision format: use llava-hf's conversion of the model, such as "
            "llava-hf/llava-onevision-qwen2-7b-ov-hf, or transformers' script convert_llava_onevision_weights_to_hf.py."
        )
    if family := RELEASED.get(config.get("model_type", "")):
        return family.describe_pretrained(weights, config)
    raise VidllmError(
        f"{key}: {name} is not a run folder with a checkpoint, a checkpoint, an export or a LLaVA-OneVision model."
    )


def load_tower(name: str | Path | WeightsRef, layer: int = -2, dtype: torch.dtype = torch.float32) -> Tower:
    """Return a frozen vision encoder on the CPU, which gives the patch features of hidden state `layer`.

    Call this before `zero.Init` or `HfDeepSpeedConfig`, which would shard it.
    """
    weights = name if isinstance(name, WeightsRef) else hub.find_tower(str(name))
    return read_tower(_family_class(weights).tower_source(weights), layer, dtype)


def _family_class(*parts: WeightsRef) -> type[ModelFamily]:
    """A model belongs to a released family for as long as one of its parts is stored in that family's format."""
    types = (part.stored_config().get("model_type", "") for part in parts)
    return next((RELEASED[model_type] for model_type in types if model_type in RELEASED), Composed)
