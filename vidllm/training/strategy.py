"""Decide how a run is carried out. Training and `vidllm plan` both take every such decision from here."""

from dataclasses import dataclass
from typing import Any

import torch

from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config, TrainableParts, ZeroConfig
from vidllm.data.batching.prefix_sharing import PrefixSharing
from vidllm.distributed.zero.config import ZeroSettings, zero_settings
from vidllm.errors import VidllmError
from vidllm.families.base import Family
from vidllm.families.building import sharing_of
from vidllm.model.activations.policy import ActivationMemoryEstimator, ActivationPolicy, free_memory
from vidllm.model.fast_path import FastPath
from vidllm.model.ops import fp8
from vidllm.model.ops.attention import has_flash
from vidllm.model.replayed_decoder import can_replay_training

_PREFETCH_BYTES = 1 << 29
_HOST_BOUND_WORK = 3.5e10
"""Tokens times the squared width, from which a fast GPU takes longer over a layer than the host takes to launch it."""
_MOST_REPLAYED_TOKENS = 16384
_REPLAYED_SHARE = 0.3
"""How much of the free memory the graphs' activations may keep for themselves."""


@dataclass(frozen=True)
class Strategy:
    """What trains, how it is sharded and which optimisations apply, for one config, model and kind of hardware."""

    dtype: torch.dtype
    trainable: TrainableParts
    is_replicated: bool
    """Whether every rank holds the whole model, without DeepSpeed's engine. `zero` then has stage 0."""
    zero: ZeroSettings
    fast_path: FastPath
    activations: ActivationMemoryEstimator
    sharing: PrefixSharing
    fused_adapters: bool
    fp8: bool
    compiled_tower: bool
    chunk_frames: int
    prefetch_bytes: int
    """How many bytes of the next step's features may be encoded ahead. A trained tower's would be out of date."""
    replays: bool
    """Whether small micro-batches go through the decoder as CUDA graphs."""

    @classmethod
    def choose(cls, config: Config, user_file: dict[str, Any], family: Family, ranks: int, gpu: bool) -> "Strategy":
        """Return the strategy. `config` and `user_file` are what `with_user_file` returns.

        `MemoryPlanner.settled` must have made the choices that depend on the GPUs' memory.
        """
        train = config.train
        dtype = DTYPES[config.train.precision]
        if ranks % train.sequence_parallel:
            raise VidllmError(
                f"train.sequence_parallel is {train.sequence_parallel}, which does not divide the number of ranks, "
                f"{ranks}. Change it, or launch a multiple of it."
            )
        trainable = TrainableParts.of(train.lr, family.spec.lora)
        fast_path = FastPath.choose(family.llm_traits, train, gpu, config.data.max_sample_tokens)
        fast_on_gpu = gpu and train.kernels == "fast"
        prefetches = fast_on_gpu and trainable.tower == "frozen" and not fast_path.splits
        is_replicated = config.zero.allows_replication and trainable.llm != "full"
        if is_replicated:
            config = config.model_copy(update={"zero": ZeroConfig(stage=0)})
        return cls(
            dtype=dtype,
            trainable=trainable,
            is_replicated=is_replicated,
            zero=zero_settings(config, user_file, trainable, ranks, gpu),
            fast_path=fast_path,
            activations=ActivationMemoryEstimator.of(
                family.llm_config, fast_path, dtype.itemsize, trainable.llm == "full"
            ).split_over(train.sequence_parallel),
            sharing=sharing_of(family, fast_path, config.data.max_sample_tokens),
            fused_adapters=train.kernels == "fast",
            fp8=train.fp8 and fp8.speeds_up(family.llm_config),
            compiled_tower=fast_on_gpu,
            chunk_frames=config.video.chunk_frames,
            prefetch_bytes=_PREFETCH_BYTES if prefetches else 0,
            replays=is_replicated and can_replay_training(family.llm_traits, fast_path, train),
        )

    def replayed_tokens(self, device: torch.device) -> int:
        """Return up to how many tokens a micro-batch is replayed: while the host would bound it, and there is room."""
        head = torch.empty(0, self.activations.query_dim // self.activations.heads[0], dtype=self.dtype, device=device)
        if not self.replays or not has_flash(head, head):
            return 0
        each = self.activations.peak_bytes(1024, 0, ActivationPolicy()) / 1024
        host_bound = _HOST_BOUND_WORK / self.activations.hidden**2
        most = 0.75 * fp8.LEAST_TOKENS if self.fp8 else _MOST_REPLAYED_TOKENS  # With its padding, it stays in bf16.
        return int(min(host_bound, most, _REPLAYED_SHARE * free_memory(device) / each))
