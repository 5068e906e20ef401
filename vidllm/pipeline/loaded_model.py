"""A model that is ready to run, and how one is loaded whole. `vidllm.training.build` loads one that is sharded."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import torch

from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config, TrainableParts, TrainConfig
from vidllm.data.batching.prefix_sharing import PrefixSharing
from vidllm.data.processing.media_format import UNLIMITED
from vidllm.data.processing.processor import Processor
from vidllm.distributed import collectives
from vidllm.distributed.launchers import launched_world_size
from vidllm.distributed.process_group import process_group, unsupervised_timeout
from vidllm.families.base import Family
from vidllm.families.building import (
    assemble,
    load_audio_tower,
    load_parts,
    load_tower_with_adapters,
    seeded,
    sharing_of,
)
from vidllm.families.defaults import sample_limit
from vidllm.families.loading import family_of
from vidllm.model.activations.policy import ActivationMemoryEstimator, PolicyChooser
from vidllm.model.fast_path import FastPath
from vidllm.model.video_llm import ChoosePolicy, VideoLLM
from vidllm.pipeline.cache import MediaCache
from vidllm.pipeline.flops import Flops
from vidllm.pipeline.preparer import GroupPreparer
from vidllm.progress import working_on
from vidllm.types import ParallelDims
from vidllm.vision.features import FeatureSource, RememberedFeatures, TowerFeatures
from vidllm.vision.streaming import StreamingEncoder

_FROZEN = TrainableParts("frozen", "frozen", "frozen")


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """All that it takes to turn samples into a model's outputs, in training, evaluation and inference alike."""

    family: Family
    processor: Processor
    encoder: StreamingEncoder
    features: FeatureSource
    """The encoder, behind the cache if there is one."""
    model: VideoLLM
    choose_policy: ChoosePolicy
    sharing: PrefixSharing
    cache: MediaCache | None
    dims: ParallelDims
    trainable: TrainableParts = _FROZEN

    @property
    def is_sharded(self) -> bool:
        """Whether ZeRO-3 fetches the weights in each call, which it does on a single rank too."""
        return False

    @property
    def peers(self) -> collectives.Peers:
        """The ranks that must call the model equally often."""
        return collectives.Peers.of(self.dims, self.is_sharded)

    def gathered(self) -> AbstractContextManager[None]:
        """Collective. Have all weights on this rank for the block, if they fit. It is for passes without a gradient."""
        return nullcontext()

    @cached_property
    def remembered_features(self) -> RememberedFeatures:
        """Gives features outside of training's steps, and encodes each input once."""
        return RememberedFeatures(self.features)

    @cached_property
    def preparer(self) -> GroupPreparer:
        """What turns groups of samples into its inputs."""
        limit = self.model.fast_path.max_tokens
        return GroupPreparer(
            self.processor, self.sharing, limit and limit * self.dims.split, self.cache, self.dims.sequence
        )

    @cached_property
    def flops(self) -> Flops:
        """Its FLOPs for each kind of work."""
        return Flops.of(self.encoder.tower, self.model, self.trainable)

    def close(self) -> None:
        """Finish writing to the cache."""
        if self.cache:
            self.cache.close()


@working_on("loading the model")
def load_whole(
    manifest: Manifest,
    device: torch.device,
    dtype: torch.dtype | None = None,
    config: Config | None = None,
    dims: ParallelDims | None = None,
    is_limited: bool = False,
    family: Family | None = None,
) -> LoadedModel:
    """Not collective. Return a frozen model that this process holds whole: by default in fp32 unless it is on a GPU.

    `config` gives the cache, the chunks and the memory settings, and with `is_limited` also `data.max_sample_tokens`.
    `family` is the manifest's, if the caller has it already.
    """
    config = config or Config()
    dims = dims or ParallelDims()
    dtype = dtype or (torch.float32 if device.type == "cpu" else DTYPES[manifest.precision])
    manifest.model.check()
    family = family or family_of(manifest.model)
    limit = sample_limit(config.data, family) if is_limited else None
    how = TrainConfig(sequence_parallel=dims.split, kernels=config.train.kernels, tile_tokens=config.train.tile_tokens)
    fast_path = FastPath.choose(family.llm_traits, how, device.type == "cuda", limit)
    with seeded(0):  # Modules draw their first weights, which must not move the caller's random numbers on.
        tower = load_tower_with_adapters(family, dtype).requires_grad_(False).to(device)
        audio_tower = load_audio_tower(family, dtype, device)
        parts = load_parts(family, device, dtype, config.seed)
        processor = family.processor(manifest.video, limit, manifest.max_sample_tokens)
    like = torch.empty(0, device=device, dtype=dtype)
    model = assemble(family, *parts, fast_path, config.video.connector_frames, like, dims.sequence)
    encoder = StreamingEncoder(tower, config.video.chunk_frames)
    cache = MediaCache(config.data, config.video.decoder, tower, False, audio_tower) if config.data.cache else None
    source = TowerFeatures(encoder, audio_tower)
    estimator = ActivationMemoryEstimator.of(family.llm_config, fast_path, dtype.itemsize, head_trains=False)
    return LoadedModel(
        family=family,
        processor=processor,
        encoder=encoder,
        features=cache.around(source) if cache else source,
        model=model.to(device).eval().requires_grad_(False),
        choose_policy=PolicyChooser(
            estimator.split_over(dims.split), config.train, device, sequence_group=dims.sequence
        ),
        sharing=sharing_of(family, fast_path, limit or UNLIMITED),
        cache=cache,
        dims=dims,
    )


@contextmanager
def launched_device(folder: Path, timeout: float) -> Iterator[torch.device]:
    """Yield this rank's device. Under a launcher there is a process group inside the block, which meets in `folder`."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if launched_world_size() == 1 and collectives.world_size() == 1:
        yield device
        return
    with process_group(device.type == "cuda", unsupervised_timeout(timeout), folder / "ranks") as device:
        collectives.all_gather_object(None, "starting to answer")  # A rank may still be exporting the model.
        yield device


def load_on_every_rank(
    manifest: Manifest, device: torch.device, config: Config, is_limited: bool, dtype: torch.dtype | None = None
) -> LoadedModel:
    """Collective. Return what `load_whole` does, for ranks that share the samples."""
    # There may be fewer ranks than in training.
    dims = collectives.parallel_dims(math.gcd(config.train.sequence_parallel, collectives.world_size()))
    load = partial(load_whole, manifest, device, dtype, config, dims, is_limited)
    # The weights pass through the host's memory, which may have no room for those of all its GPUs at once.
    return collectives.run_in_turns(load, "loading the model") if device.type == "cuda" else load()
