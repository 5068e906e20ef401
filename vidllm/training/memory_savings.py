"""Find the cheapest settings that make a run fit its GPUs."""

from typing import Any

from vidllm.config import Config
from vidllm.training.memory_plan import MemoryEstimate, MemoryPlanner, with_changes

_PIECES = (8192, 16, 8), (4096, 8, 4), (2048, 4, 2), (512, 1, 1)
"""Ever smaller and slower pieces of work: tokens in a micro-batch or tile, connector frames and tower frames."""


def cheapest(
    planner: MemoryPlanner, config: Config, gpus: int, memory: float
) -> tuple[dict[str, Any], MemoryEstimate] | None:
    """Return the fewest overrides with which the run fits, and its estimate then. None if none are enough.

    It starts from all the savings, and takes back each that is not needed, the most costly first.
    """
    for pieces in _PIECES:
        changes = savings(config, pieces)
        if planner.estimate(with_changes(config, changes), gpus, memory).fits:
            break
    else:
        return None
    for key in reversed(list(changes)):
        fewer = {other: value for other, value in changes.items() if other != key}
        needed = key == "zero.stage" and any(other.startswith("zero.offload") for other in fewer)
        if not needed and planner.estimate(with_changes(config, fewer), gpus, memory).fits:
            changes = fewer
    return changes, planner.estimate(with_changes(config, changes), gpus, memory)


def smallest_split(
    planner: MemoryPlanner, config: Config, gpus: int, memory: float
) -> tuple[dict[str, Any], MemoryEstimate] | None:
    """Return what `cheapest` does, for the smallest higher `train.sequence_parallel` with which the run can fit."""
    sizes = range(config.train.sequence_parallel + 1, gpus + 1) if planner.family.llm_traits.can_split else ()
    for change in ({"train.sequence_parallel": size} for size in sizes if gpus % size == 0):
        if found := cheapest(planner, with_changes(config, change), gpus, memory):
            return change | found[0], found[1]
    return None


def savings(config: Config, pieces: tuple[int, int, int] = _PIECES[0]) -> dict[str, Any]:
    """Return the overrides that would save GPU memory and change at most the rounding, the fastest first."""
    train = config.train
    zero = config.zero
    tokens, connected, encoded = pieces
    steps: list[tuple[str, Any, bool]] = [
        ("train.kernels", "fast", train.kernels != "fast"),
        ("zero.stage", 3, zero.sharded_stage != 3 and not config.model.quantize),
        ("train.recompute", "auto", train.recompute is False),
        ("train.offload_activations", "auto", train.offload_activations is False),
        ("train.max_tokens", tokens, train.max_tokens is None or train.max_tokens > tokens),
        ("train.tile_tokens", tokens, train.tile_tokens is None or train.tile_tokens > tokens),
        ("video.connector_frames", connected, config.video.connector_frames > connected),
        ("video.chunk_frames", encoded, config.video.chunk_frames > encoded),
        ("video.decoder", "pyav", config.video.decoder == "nvdec"),
        ("zero.offload_optimizer", "cpu", zero.offload_optimizer == "none"),
        ("zero.offload_params", "cpu", zero.offload_params == "none" and not config.model.quantize),
    ]
    return {key: value for key, value, applies in steps if applies}
