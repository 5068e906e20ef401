"""Build the model for training: the tower replicated on every rank, and the connector and LLM sharded."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass

import psutil
import torch
from transformers.initialization import no_init_weights

from vidllm.compat.torch import count_weights, full_shape
from vidllm.config import Config
from vidllm.config.connectors import PluginConnectorConfig
from vidllm.data.processing.processor import Processor
from vidllm.distributed import collectives
from vidllm.distributed.replicated_engine import ReplicatedEngine
from vidllm.distributed.zero.engine import Engine, partitioning, size_swap_buffers
from vidllm.distributed.zero.setup import memory_limit
from vidllm.distributed.zero.weights import load_weights
from vidllm.families.base import Family
from vidllm.families.building import (
    add_llm_adapters,
    assemble,
    build_on_meta,
    count_audio_weights,
    load_audio_tower,
    load_tower_with_adapters,
    new_connectors,
    saved_adapters,
    seeded,
    weights_of_connectors,
)
from vidllm.model import lora, quantization
from vidllm.model.activations.policy import PolicyChooser, free_memory
from vidllm.model.connectors.checks import check_connector, check_reloading
from vidllm.model.llm import decoder_layers
from vidllm.model.ops import fp8
from vidllm.model.ops.linear import fuse_adapters, fuse_tower_adapters
from vidllm.model.replayed_decoder import ReplayedDecoder
from vidllm.model.video_llm import VideoLLM
from vidllm.pipeline.cache import MediaCache
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.training.optim import adam_settings, freeze, parameter_groups, replicated_optimizers, tower_optimizer
from vidllm.training.strategy import Strategy
from vidllm.types import MicroBatch, SequenceGroup
from vidllm.vision.features import FeaturePrefetcher, TowerFeatures
from vidllm.vision.streaming import StreamingEncoder

log = logging.getLogger(__name__)

GATHERED_SHARE = 0.5
"""How much of the free memory the gathered weights may take. The rest is for activations and keys."""


@dataclass(frozen=True, kw_only=True)
class TrainingModel(LoadedModel):
    """A model inside its engine."""

    engine: Engine | ReplicatedEngine
    prefetcher: FeaturePrefetcher | None
    """The same object as `features`, if those are encoded ahead."""
    spare_memory: Callable[[MicroBatch], float]
    """Gives the bytes that a micro-batch's pass through the LLM leaves free."""

    @property
    def is_sharded(self) -> bool:
        return self.engine.is_sharded

    def gathered(self) -> AbstractContextManager[None]:
        on_host = psutil.virtual_memory().available / collectives.world_size()
        free = free_memory(self.model.device) if self.model.device.type == "cuda" else on_host
        return self.engine.gathered(free * GATHERED_SHARE)


@contextmanager
def load_sharded(
    config: Config, family: Family, processor: Processor, strategy: Strategy, device: torch.device
) -> Iterator[TrainingModel]:
    """Collective. Load the model and start its engine, for the length of the block."""
    train = config.train
    sharding = strategy.zero
    if train.fp8:
        fp8.check_device(device)
        if not strategy.fp8:
            log.warning("train.fp8 is set, but this LLM's widths would gain nothing from it, so it trains in bf16.")
    with ExitStack() as stack:
        stack.enter_context(memory_limit(device, train.gpu_memory))
        # The tower comes first: whatever is built under zero.Init is sharded.
        tower = load_tower_with_adapters(family, strategy.dtype, config.seed).to(device)
        if strategy.fused_adapters:
            fuse_tower_adapters(tower.blocks)
        encoder = StreamingEncoder(tower, strategy.chunk_frames, strategy.compiled_tower)
        audio_tower = load_audio_tower(family, strategy.dtype, device)
        replicated = None if strategy.trainable.tower == "frozen" else tower_optimizer(encoder, train)
        dims = collectives.parallel_dims(train.sequence_parallel)
        model = build_model(family, strategy, config.seed, config.video.connector_frames, device, dims.sequence)
        parts = {"connector": model.connector, "llm": model.llm}
        gathered = sharding.gathered_weights(count_weights(model))
        choose_policy = PolicyChooser(
            strategy.activations, train, device, gathered, list(model.parameters()), dims.sequence
        )
        engine: Engine | ReplicatedEngine
        if strategy.is_replicated:
            model.to(device)
            engine = ReplicatedEngine(model, parts, replicated_optimizers(parts, train), sharding, replicated)
            tokens = strategy.replayed_tokens(device)
            model.replay = ReplayedDecoder(model.llm, family.llm_traits, tokens) if tokens else None
        else:
            groups = parameter_groups(parts, train.weight_decay)
            engine = Engine(model, parts, model.leaves(), groups, adam_settings(train), sharding, replicated)
        stack.callback(engine.close)
        cache = None
        prefetcher = None
        if config.data.cache:
            cache = MediaCache(config.data, config.video.decoder, tower, bool(replicated), audio_tower)
            stack.callback(cache.close)
        towers = TowerFeatures(encoder, audio_tower)
        source = cache.around(towers) if cache else towers
        if strategy.prefetch_bytes:
            stepping = 4 * sharding.stepped_weights  # The optimizer's step holds these gradients in fp32.
            prefetcher = FeaturePrefetcher(
                source, encoder, strategy.prefetch_bytes, lambda: free_memory(device) - stepping
            )
            stack.enter_context(closing(prefetcher))
        yield TrainingModel(
            family=family,
            processor=processor,
            encoder=encoder,
            features=prefetcher or source,
            model=model,
            sharing=strategy.sharing,
            cache=cache,
            dims=dims,
            trainable=strategy.trainable,
            engine=engine,
            prefetcher=prefetcher,
            choose_policy=choose_policy,
            spare_memory=choose_policy.spare_memory if replicated else lambda _: 0,
        )


def describe_weights(loaded: LoadedModel) -> str:
    """Say how many weights of each part train."""
    parts = {"tower": loaded.encoder.tower, "connector": loaded.model.connector, "llm": loaded.model.llm}
    quantized = quantization.count_quantized(loaded.model.llm)
    total = quantized + count_audio_weights(loaded.family) + sum(map(count_weights, parts.values()))
    said = []
    for part, module in parts.items():
        name = part.replace("llm", "LLM")
        mode = getattr(loaded.trainable, part)
        count = sum(math.prod(full_shape(weight)) for weight in module.parameters() if weight.requires_grad)
        said += [f"{count:,} in {'LoRA adapters on ' * (mode == 'lora')}the {name}"] if mode != "frozen" else []
    in_4_bits = f" The LLM holds {quantized:,} in NF4, whole on every rank." if quantized else ""
    return f"Of {total:,} weights, these train: {', '.join(said)}.{in_4_bits}"


def build_model(
    family: Family,
    strategy: Strategy,
    seed: int,
    chunk_frames: int,
    device: torch.device,
    ranks: SequenceGroup | None = None,
) -> VideoLLM:
    """Collective. Return the sharded connector and LLM. Unless they are quantised, only rank 0 holds all weights."""
    spec = family.spec
    dtype = strategy.dtype
    sharding = strategy.zero
    if isinstance(spec.connector, PluginConnectorConfig):
        with seeded(seed):
            first = family.new_connector()
            check_connector(first, family.dims)
            check_reloading(first, family.new_connector(), family.dims)
    # This also imports the LLM's classes now: zero.Init would strip the decorators of classes defined inside it.
    shapes = build_on_meta(family)
    if spec.quantize:
        quantization.check_llm(shapes[1])
    size_swap_buffers(sharding, [shapes[0], *decoder_layers(shapes[1])], torch.nn.ModuleList(shapes), dtype)
    with partitioning(sharding, dtype):
        with no_init_weights():
            connector = new_connectors(family)
        llm = None if spec.quantize else family.llm_traits.empty_llm(dtype)
    if sharding.stage < 3:
        connector.to(dtype)

    first_rows: dict[str, torch.Tensor] = {}

    def pretrained() -> dict[str, torch.Tensor]:
        unsharded = family.load_llm(dtype)
        first_rows.update(lora.first_rows(unsharded, family.new_token_ids))
        return unsharded.state_dict() | dict(unsharded.named_buffers())

    if llm is None:  # Each rank loads its own, as it does the tower.
        llm = family.load_llm(dtype, quantize_on=device)
        first_rows.update(lora.first_rows(llm, family.new_token_ids))
    else:
        load_weights(llm, pretrained, spec.llm.name)
    source = spec.connector_weights or spec.connector_source
    load_weights(connector, lambda: weights_of_connectors(family, seed), source.name if source else "a new connector")
    if spec.lora:
        with seeded(seed):
            add_llm_adapters(family, llm)
        names = lora.adapter_names(llm)
        if spec.adapter:
            load_weights(llm, lambda: saved_adapters(family, "llm", llm), spec.adapter.name, only=names)
        elif rows := [name for name in names if name.endswith(lora.ROWS)]:
            load_weights(llm, lambda: {name: first_rows[name] for name in rows}, "the new tokens", only=rows)
    for buffer in connector.buffers():  # DeepSpeed moves nothing that was built under zero.Init.
        buffer.data = buffer.data.to(device)
    freeze(connector, llm, strategy.trainable)
    if strategy.fused_adapters:
        layers = decoder_layers(llm)
        fuse_adapters(layers, fp8.fp8_layers(layers) if strategy.fp8 else ())
    like = torch.empty(0, device=device, dtype=dtype)
    model = assemble(family, connector, llm, strategy.fast_path, chunk_frames, like, ranks)
    model.fuse_linear_attention()
    return model
