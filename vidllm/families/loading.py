"""Tell which family a model belongs to, and open a model or a tower by its name."""

import os
from pathlib import Path

import torch

from vidllm.artifacts import hub
from vidllm.artifacts.checkpoints import BEST, find_damage, list_checkpoints, newest_intact
from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import MANIFEST, Manifest, ModelSpec
from vidllm.errors import VidllmError, format_list
from vidllm.families import peft_adapter
from vidllm.families.base import ModelFamily, ReleasedFamily
from vidllm.families.composed import Composed
from vidllm.families.internvl import InternVl
from vidllm.families.llava_onevision import LlavaOnevision
from vidllm.families.qwen2_vl import Qwen2Vl, Qwen25Vl
from vidllm.families.qwen3_vl import Qwen3Vl, Qwen3VlMoe, Qwen35, Qwen35Moe
from vidllm.families.smolvlm import SmolVlm
from vidllm.vision.loading import read_tower
from vidllm.vision.tower import Tower

RELEASED: dict[str, type[ReleasedFamily]] = {
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_vl": Qwen3Vl,
    "qwen3_vl_moe": Qwen3VlMoe,
    "qwen2_5_vl": Qwen25Vl,
    "qwen2_vl": Qwen2Vl,
    "internvl": InternVl,
    "smolvlm": SmolVlm,
    "llava_onevision": LlavaOnevision,
}
"""The families that transformers has a class for, by the `model_type` in their config.json."""


def family_of(spec: ModelSpec) -> ModelFamily:
    """Return the family that builds this model."""
    if spec.family is None:
        return _composed_class(*filter(None, [spec.llm, spec.tower, spec.connector_weights]))(spec)
    if spec.family not in RELEASED:
        raise VidllmError(f"This is a {spec.family} model, which this version of vidllm does not know. Upgrade vidllm.")
    return RELEASED[spec.family](spec)  # type: ignore[call-arg]


def open_model(name: str | Path, key: str = "The model", base: str | None = None) -> Manifest:
    """Return the manifest of a run's newest checkpoint, a checkpoint, an export, a released model or a peft adapter.

    `key` is what an error calls the name. `base` replaces the model that a peft adapter names.
    """
    if not isinstance(name, str | os.PathLike):
        raise VidllmError(f"{key} should be a folder's path or a hub id, not a {type(name).__name__}.")
    if (link := Path(name).expanduser()).name == BEST and link.is_symlink():  # It moves on as the run does.
        name = link.parent / link.readlink()
    weights = hub.find(str(name), key)
    folder = weights.files(weights=False)
    if (folder / MANIFEST).is_file():
        if problems := find_damage(folder := weights.files()):
            raise VidllmError(f"{folder} is damaged: {format_list(problems)}.")
        return Manifest.read(folder)
    if checkpoint := newest_intact(list_checkpoints(folder), find_damage):
        return Manifest.read(checkpoint)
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
    if family := RELEASED.get(config.get("model_type", "")):
        return family.describe_pretrained(weights, config)
    *titles, last = dict.fromkeys(family.title for family in RELEASED.values())
    supported = (
        f"The released models that vidllm can train are {', '.join(titles)} and {last}, in transformers' format."
    )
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
    return read_tower(_composed_class(weights).tower_source(weights), layer, dtype)


def _composed_class(*parts: WeightsRef) -> type[Composed]:
    """A composed model is a LlavaOnevision for as long as one of its parts is stored in that format."""
    types = (part.stored_config().get("model_type", "") for part in parts)
    return LlavaOnevision if any(RELEASED.get(model_type) is LlavaOnevision for model_type in types) else Composed
