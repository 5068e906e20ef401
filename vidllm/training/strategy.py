"""Decide how a run is carried out. Training and `vidllm plan` both take every such decision from here."""

from dataclasses import dataclass
from typing import Any

import torch

from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config, TrainableParts
from vidllm.data.batching.prefix_sharing import PrefixSharing
from vidllm.distributed.zero.config import ZeroSettings, zero_settings
from vidllm.errors import VidllmError
from vidllm.families.base import Family
from vidllm.families.building import sharing_of
from vidllm.model.activations.policy import ActivationMemoryEstimator
from vidllm.model.fast_path import FastPath

_PREFETCH_BYTES = 1 << 29


@dataclass(frozen=True)
class Strategy:
    """What trains, how it is sharded and which optimisations apply, for one config, model and kind of hardware."""

    dtype: torch.dtype
    trainable: TrainableParts
    zero: ZeroSettings
    fast_path: FastPath
    activations: ActivationMemoryEstimator
    sharing: PrefixSharing
    fused_adapters: bool
    fp8: bool
    compiled_tower: bool
    prefetch_bytes: int
    """How many bytes of the next step's features may be encoded ahead. A trained tower's would be out of date."""

    @classmethod
    def choose(cls, config: Config, user_file: dict[str, Any], family: Family, ranks: int, gpu: bool) -> "Strategy":
        """Return the strategy. `config` and `user_file` are what `with_user_file` returns."""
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
        return cls(
            dtype=dtype,
            trainable=trainable,
            zero=zero_settings(config, user_file, trainable, ranks, gpu),
            fast_path=fast_path,
            activations=ActivationMemoryEstimator.of(
                family.llm_config, fast_path, dtype.itemsize, trainable.llm == "full"
            ).split_over(train.sequence_parallel),
            sharing=sharing_of(family, fast_path, config.data.max_sample_tokens),
            fused_adapters=train.kernels == "fast",
            fp8=train.fp8,
            compiled_tower=fast_on_gpu,
            prefetch_bytes=_PREFETCH_BYTES if prefetches else 0,
        )
