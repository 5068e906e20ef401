"""Build the tower whole, and the connector and LLM sharded."""

from typing import Any

import torch
from transformers.initialization import no_init_weights

from vidllm.artifacts.tensors import DTYPES
from vidllm.config import Config
from vidllm.distributed import collectives
from vidllm.distributed.zero.config import gathered_weights
from vidllm.distributed.zero.engine import partitioning, size_swap_buffers
from vidllm.distributed.zero.weights import load_weights
from vidllm.families.composed import Assembly, seeded
from vidllm.model import lora
from vidllm.model.llm import decoder_layers, empty_llm
from vidllm.model.ops import kernels
from vidllm.model.ops.router_loss import RouterLoss
from vidllm.model.video_llm import VideoLLM
from vidllm.vision.streaming import StreamingEncoder


def build_encoder(assembly: Assembly, config: Config, device: torch.device) -> StreamingEncoder:
    """Call this before anything is sharded."""
    tower = assembly.tower(DTYPES[config.train.precision]).to(device)
    compiled = device.type == "cuda" and config.train.kernels == "fast"
    return StreamingEncoder(tower, config.video.chunk_frames, compiled)


def build_model(assembly: Assembly, config: Config, settings: dict[str, Any], device: torch.device) -> VideoLLM:
    """Collective. Only rank 0 ever holds a whole copy of the weights, on the host."""
    spec, dtype = assembly.spec, DTYPES[config.train.precision]
    # This also imports the LLM's classes now: zero.Init would strip the decorators of classes defined inside it.
    build_on_meta = torch.nn.ModuleList(assembly.build_on_meta())
    if config.train.router_aux_loss:
        RouterLoss(build_on_meta[1])  # It refuses an LLM that has none, before any weight is read.
    size_swap_buffers(settings, [build_on_meta[0], *decoder_layers(build_on_meta[1])], build_on_meta, dtype)
    with partitioning(settings, dtype):
        with no_init_weights():
            connector = assembly.new_connector()
        llm = empty_llm(assembly.llm_config, dtype)
    if settings["zero_optimization"]["stage"] < 3:
        connector.to(dtype)

    def pretrained() -> dict[str, torch.Tensor]:
        whole = assembly.llm(dtype)
        return whole.state_dict() | dict(whole.named_buffers())

    load_weights(llm, pretrained, spec.llm.name)
    source = spec.connector_weights or spec.bert
    load_weights(
        connector, lambda: assembly.connector_weights(config.seed), source.name if source else "a new connector"
    )
    if spec.lora:
        with seeded(config.seed):
            lora.add_adapters(llm, spec.lora)
        if adapter := spec.adapter:
            load_weights(llm, lambda: lora.read_adapters(adapter.files()), adapter.name, only=lora.adapter_names(llm))
    fused = device.type == "cuda" and config.train.kernels == "fast" and kernels.can_fuse(llm.config)
    weights = sum(weight.numel() for weight in build_on_meta.parameters())
    gathered = gathered_weights(config.zero, collectives.world_size(), weights, settings["zero_optimization"])
    return VideoLLM(connector, llm, config.train, fused, gathered)
