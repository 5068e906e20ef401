"""Load a tower by name."""

from pathlib import Path

import torch
from transformers import AutoModel

from vidllm.artifacts.hub import OPEN_CLIP, WeightsRef, find_tower
from vidllm.errors import VidllmError
from vidllm.vision.tower import Preprocessing, Tower, layers_to_run
from vidllm.vision.transformers_tower import TransformersTower, count_patches, describe, tower_part


def load_tower(name: str | Path | WeightsRef, layer: int = -2, dtype: torch.dtype = torch.float32) -> Tower:
    """Return a frozen tower on the CPU. Call this before `zero.Init` or `HfDeepSpeedConfig`, which would shard it."""
    ref = name if isinstance(name, WeightsRef) else find_tower(str(name))
    if _is_open_clip(ref):
        tower = _open_clip(ref, layer, dtype, weights=True)
    else:
        tower = TransformersTower(ref.files(part=tower_part(ref.files(weights=False)) or ()), layer, dtype)
    require_unsharded(tower)
    return tower.eval().requires_grad_(False)


def describe_tower(ref: WeightsRef, layer: int = -1) -> tuple[Preprocessing, int, int]:
    """Return a tower's preprocessing, patch count and width, without reading its weights."""
    if _is_open_clip(ref):
        tower = _open_clip(ref, layer, torch.float32, weights=False)
        return tower.preprocessing, tower.patches, tower.width
    preprocessing, config = describe(ref.files(weights=False))
    layers_to_run(layer, config.num_hidden_layers)  # Refuses a layer that is not there.
    return preprocessing, count_patches(preprocessing, config), config.hidden_size


def count_tower_weights(ref: WeightsRef) -> int:
    """Count them without reading them."""
    if _is_open_clip(ref):
        tower: torch.nn.Module = _open_clip(ref, -1, torch.float32, weights=False)
    else:
        with torch.device("meta"):
            tower = AutoModel.from_config(describe(ref.files(weights=False))[1])
    return sum(parameter.numel() for parameter in tower.parameters())


def require_unsharded(tower: torch.nn.Module) -> None:
    if any(hasattr(parameter, "ds_id") for parameter in tower.parameters()):
        raise VidllmError(
            "The tower is partitioned by ZeRO-3, so its weights are empty and each call is a collective. Load it "
            "before zero.Init or HfDeepSpeedConfig, and keep it out of the module given to deepspeed.initialize."
        )


def _is_open_clip(ref: WeightsRef) -> bool:
    return ref.name.startswith(OPEN_CLIP) or (
        (folder := ref.files(weights=False)).joinpath("open_clip_config.json").is_file()
        and not (folder / "preprocessor_config.json").is_file()
    )


def _open_clip(ref: WeightsRef, layer: int, dtype: torch.dtype, weights: bool) -> Tower:
    from vidllm.vision.open_clip_tower import OpenClipTower  # open_clip and timm take seconds to import.

    name = ref.name if ref.name.startswith(OPEN_CLIP) else str(ref.files(weights))
    return OpenClipTower(name, layer, dtype, weights)
