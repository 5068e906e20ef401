"""Load a tower, from transformers or from open_clip."""

import math
from collections.abc import Sequence

import torch
from transformers import AutoModel

from vidllm.artifacts.hub import OPEN_CLIP, WeightsRef
from vidllm.errors import VidllmError
from vidllm.vision.joined_tower import JoinedTower, largest
from vidllm.vision.tower import Preprocessing, Timing, Tower, TowerSource, layers_to_run
from vidllm.vision.transformers_tower import VIDEO_MODELS, TransformersTower, count_patches, describe
from vidllm.vision.video_tower import VideoTower, timing_of


def read_tower(sources: Sequence[TowerSource], layer: int, dtype: torch.dtype) -> Tower:
    """Return a frozen tower on the CPU, which joins the sources' if there are several."""
    towers = [_read_one(source, layer, dtype) for source in sources]
    tower = JoinedTower(towers) if len(towers) > 1 else towers[0]
    require_unsharded(tower)
    return tower.eval().requires_grad_(False)


def describe_tower(sources: Sequence[TowerSource], layer: int) -> tuple[Preprocessing, int, int]:
    """Return that tower's preprocessing, patch count and width, without reading its weights."""
    preprocessings, patches, widths = zip(*(_describe_one(source, layer) for source in sources), strict=True)
    return largest(preprocessings), patches[0], sum(widths)


def tower_timing(sources: Sequence[TowerSource]) -> Timing:
    """Return how that tower goes through a video."""
    timings = [timing_of(describe(source)[1], source) for source in sources if _sees_motion(source)] or [Timing()]
    return Timing(math.lcm(*(timing.window for timing in timings)), timings[0].frames_per_feature)


def _read_one(source: TowerSource, layer: int, dtype: torch.dtype) -> Tower:
    if _is_open_clip(source.weights):
        return _open_clip(source.weights, layer, dtype, weights=True)
    return (VideoTower if _sees_motion(source) else TransformersTower)(source, layer, dtype)


def _sees_motion(source: TowerSource) -> bool:
    return not _is_open_clip(source.weights) and source.weights.stored_config().get("model_type") in VIDEO_MODELS


def _describe_one(source: TowerSource, layer: int) -> tuple[Preprocessing, int, int]:
    if _is_open_clip(source.weights):
        tower = _open_clip(source.weights, layer, torch.float32, weights=False)
        return tower.preprocessing, tower.patches, tower.width
    preprocessing, config = describe(source)
    layers_to_run(layer, config.num_hidden_layers)  # Refuses a layer that is not there.
    return preprocessing, count_patches(preprocessing, config), config.hidden_size


def count_tower_weights(source: TowerSource) -> int:
    """Return the number of a tower's weights, without reading them."""
    if _is_open_clip(source.weights):
        tower: torch.nn.Module = _open_clip(source.weights, -1, torch.float32, weights=False)
    else:
        with torch.device("meta"):
            tower = AutoModel.from_config(describe(source)[1])
    return sum(parameter.numel() for parameter in tower.parameters())


def require_unsharded(tower: torch.nn.Module) -> None:
    """Raise a `VidllmError` if ZeRO-3 has partitioned the tower."""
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
