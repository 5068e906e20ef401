"""Work out a run's memory from configs alone, and the cheapest settings that make it fit."""

from dataclasses import dataclass
from typing import Any

from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config
from vidllm.distributed.zero.config import BUCKET, gathered_weights, stepped_weights
from vidllm.families.composed import Assembly
from vidllm.model.activations.policy import MEMORY_FRACTION, ActivationMemoryEstimator, ActivationPolicy, row_tokens
from vidllm.model.ops import kernels
from vidllm.training.lookahead import room_ahead
from vidllm.vision.loading import count_tower_weights
from vidllm.vision.streaming import LAYER_WORK

GIB = 2**30
TEXT_TOKENS = 512
"""The text that a sample is taken to have beside its longest video, all of it labelled."""
_PIECES = (8192, 16, 8), (4096, 8, 4), (2048, 4, 2), (512, 1, 1)
"""Ever smaller and slower pieces of work: tokens in a row or tile, and frames for the connector and the tower."""


@dataclass(frozen=True)
class Estimate:
    gpu: dict[str, float]
    """Bytes by part, at a GPU's peak."""
    host: dict[str, float]
    """Bytes by part, for each rank."""
    tokens: int
    policy: ActivationPolicy
    fits: bool


class MemoryPlanner:
    def __init__(self, assembly: Assembly, sharding: dict[str, Any] | None = None) -> None:
        """`sharding` is the `zero_optimization` block of the user's DeepSpeed file."""
        self._assembly, self._sharding = assembly, sharding or {}
        self._connector, self._llm = assembly.build_on_meta()
        self._tower = count_tower_weights(assembly.spec.tower)

    def estimate(self, config: Config, gpus: int, memory: float) -> Estimate:
        """Return the figures for an update whose videos all have `video.max_frames`, on GPUs of `memory` bytes.

        Shorter samples can fill a row further. If only such a row does not fit, the figures are for that one.
        """
        longest, own = self._longest(config), -(-config.train.batch_size // gpus)
        limit = row_tokens(config.train, self._assembly.shape.llm_dim) if config.train.kernels == "fast" else 1
        typical = self._row(config, gpus, memory, longest * max(min(limit // longest, own), 1))
        fullest = self._row(config, gpus, memory, max(min(limit, longest * own), longest))
        return fullest if typical.fits and not fullest.fits else typical

    def frames(self, config: Config) -> int:
        """Return the most frames that are read of a video, which `data.max_sample_tokens` may limit."""
        return min(config.video.max_frames, self._connector.layout.frames_within(config.data.max_sample_tokens))

    def _longest(self, config: Config) -> int:
        layout = self._connector.layout
        visual = config.video.max_frames // layout.frames_per_group * layout.tokens_per_group
        return min(visual + TEXT_TOKENS, config.data.max_sample_tokens)

    def _row(self, config: Config, gpus: int, memory: float, tokens: int) -> Estimate:
        train, shape, layout = config.train, self._assembly.shape, self._connector.layout
        element, memory = DTYPES[train.precision].itemsize, min(memory, (train.gpu_memory or memory) * GIB)
        gpu, host = self._states(config, gpus, element)

        own_frames = self.frames(config) * -(-train.batch_size // gpus)
        frames = min(tokens * layout.frames_per_group / layout.tokens_per_group, own_frames)
        patches = shape.patches * element
        ahead = min(own_frames * patches * shape.vision_dim, room_ahead(train))
        gpu["features"] = max(frames * patches * shape.vision_dim * (1 if train.lr.tower is None else 3), ahead)
        connecting = min(frames, config.video.connector_frames) * patches * (shape.vision_dim + 1.3 * shape.llm_dim)
        gpu["connector"] = connecting * (frames <= config.video.connector_frames)  # Several calls are recomputed.
        resize = self._assembly.preprocessing.resize
        host["frames"] = 3 * own_frames * resize.height * resize.width * 3

        fast, text = train.kernels == "fast", self._assembly.llm_config
        fused, tileable = fast and kernels.can_fuse(text), fast and kernels.can_tile(text)
        head_trains = train.lr.llm is not None and not self._assembly.spec.lora
        estimator = ActivationMemoryEstimator.of(text, element, fused, tileable, head_trains)
        room, labelled = (
            MEMORY_FRACTION * memory - sum(gpu.values()),
            min(tokens * TEXT_TOKENS // self._longest(config), tokens),
        )
        policy = estimator.choose(tokens, labelled, room, train.recompute, train.offload_activations, train.tile_tokens)
        gpu["activations"] = estimator.peak(tokens, labelled, policy)
        host["activations"] = policy.offloaded_layers * tokens * shape.llm_dim * element
        # These peaks come when the LLM's activations are gone, so only what they need beyond those counts.
        group = min(self._trained(config) / gpus, stepped_weights(self._sharding))
        stepping = 4 * group * (self._offloaded_share(config) < 1)
        layers = 2 if train.lr.tower is None else self._tower / (12 * shape.vision_dim**2)
        encoding = config.video.chunk_frames * patches * shape.vision_dim * LAYER_WORK * layers
        others = stepping + encoding if ahead else max(stepping, encoding), connecting - gpu["connector"]
        gpu["other work"] = max(max(others) - gpu["activations"], 0)
        return Estimate(gpu, host, tokens, policy, fits=sum(gpu.values()) <= MEMORY_FRACTION * memory)

    def cheapest(self, config: Config, gpus: int, memory: float) -> tuple[dict[str, Any], Estimate] | None:
        """Start from all the savings and give back each that is not needed, the dearest first."""
        for pieces in _PIECES:
            changes = savings(config, pieces)
            if self.estimate(_changed(config, changes), gpus, memory).fits:
                break
        else:
            return None
        for key in reversed(list(changes)):
            fewer = {other: value for other, value in changes.items() if other != key}
            needed = key == "zero.stage" and any(other.startswith("zero.offload") for other in fewer)
            if not needed and self.estimate(_changed(config, fewer), gpus, memory).fits:
                changes = fewer
        return changes, self.estimate(_changed(config, changes), gpus, memory)

    def _states(self, config: Config, gpus: int, element: int) -> tuple[dict[str, float], dict[str, float]]:
        zero, trained, weights = config.zero, self._trained(config), _count(self._connector) + _count(self._llm)
        gpu: dict[str, float] = {"tower": self._tower * (element + 16 * (config.train.lr.tower is not None))}
        host: dict[str, float] = {"loading, on rank 0": _count(self._llm) * element}
        gradients = trained * element / (gpus if zero.stage >= 2 else 1)
        optimizer = trained * (12 if element == 2 or zero.stage else 8) / (gpus if zero.stage else 1)
        for part, size, place in [
            ("weights", weights * element / (gpus if zero.stage == 3 else 1), zero.offload_params),
            ("gradients", gradients, "cpu" if zero.stage >= 2 and zero.offload_optimizer != "none" else "none"),
            ("optimizer", optimizer, zero.offload_optimizer),
        ]:
            if place != "nvme":
                (gpu if place == "none" else host)[part] = size
        if zero.offload_optimizer == "cpu":
            share = self._offloaded_share(config)
            gpu["optimizer"], host["optimizer"] = (1 - share) * optimizer, share * optimizer
            host["gradients in fp32"] = 4 * trained / gpus
        bucket = self._sharding.get("reduce_bucket_size", BUCKET) * (zero.stage > 0)
        gpu["ZeRO's buffers"] = element * (bucket + gathered_weights(zero, gpus, weights, self._sharding))
        return gpu, host

    def _offloaded_share(self, config: Config) -> float:
        """Return how much of the optimizer is off the GPU. Only stage 3 can split it."""
        ratio = self._sharding.get("offload_optimizer", {}).get("ratio", 1) if config.zero.stage == 3 else 1
        return ratio * (config.zero.offload_optimizer != "none")

    def _trained(self, config: Config) -> int:
        rates, named = config.train.lr, self._llm.named_parameters()
        llm = sum(p.numel() for name, p in named if ".lora_" in name or not self._assembly.spec.lora)
        return _count(self._connector) * (rates.connector is not None) + llm * (rates.llm is not None)


def savings(config: Config, pieces: tuple[int, int, int] = _PIECES[0]) -> dict[str, Any]:
    """Return the overrides that would save GPU memory and leave the losses alone, the cheapest in time first."""
    train, zero, (tokens, connected, encoded) = config.train, config.zero, pieces
    steps: list[tuple[str, Any, bool]] = [
        ("train.kernels", "fast", train.kernels != "fast"),
        ("zero.stage", 3, zero.stage != 3),
        ("train.recompute", "auto", train.recompute is False),
        ("train.offload_activations", "auto", train.offload_activations is False),
        ("train.max_tokens", tokens, train.max_tokens is None or train.max_tokens > tokens),
        ("train.tile_tokens", tokens, train.tile_tokens is None or train.tile_tokens > tokens),
        ("video.connector_frames", connected, config.video.connector_frames > connected),
        ("video.chunk_frames", encoded, config.video.chunk_frames > encoded),
        ("zero.offload_optimizer", "cpu", zero.offload_optimizer == "none"),
        ("zero.offload_params", "cpu", zero.offload_params == "none"),
    ]
    return {key: value for key, value, applies in steps if applies}


def _changed(config: Config, changes: dict[str, Any]) -> Config:
    config = config.model_copy(deep=True)
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)
    return config


def _count(module: Any) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
