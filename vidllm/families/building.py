"""Put a family's parts together, without DeepSpeed. This is the same for every family."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedModel

from vidllm.audio.tower import AudioTower
from vidllm.compat.torch import count_weights
from vidllm.config.connectors import PluginConnectorConfig
from vidllm.data.batching.prefix_sharing import PrefixSharing
from vidllm.errors import VidllmError, format_list
from vidllm.families.base import Family, Part
from vidllm.model import lora
from vidllm.model.connectors.base import Connector
from vidllm.model.connectors.checks import reads_question
from vidllm.model.connectors.chunked import SOUND, ChunkedConnector
from vidllm.model.fast_path import FastPath
from vidllm.model.video_llm import VideoLLM
from vidllm.types import SequenceGroup
from vidllm.vision.tower import Tower


def new_connectors(family: Family) -> Connector:
    """Return the connector, whose weights are yet to be loaded. If the model hears, it holds the one for sound too."""
    connector = family.new_connector()
    if hearing := family.added_hearing:
        connector.add_module(SOUND, hearing.new_connector())
    return connector


def weights_of_connectors(family: Family, seed: int) -> dict[str, torch.Tensor]:
    """Return the weights for `new_connectors`: the saved ones, or new ones that depend on the seed alone."""
    weights = dict(family.connector_weights(seed))
    if hearing := family.added_hearing:
        with seeded(seed + 1):
            of_sound = hearing.saved_connector()
            of_sound = hearing.new_connector().state_dict() if of_sound is None else of_sound
        weights |= {f"{SOUND}.{name}": tensor for name, tensor in of_sound.items()}
    return weights


def load_audio_tower(family: Family, dtype: torch.dtype, device: torch.device) -> AudioTower | None:
    """Return the frozen sound encoder on the device, if the model hears."""
    hearing = family.hearing
    return hearing.load_tower(dtype).to(device) if hearing else None


def build_on_meta(family: Family) -> tuple[Connector, PreTrainedModel]:
    """Return the connector and the LLM, with its adapters, on the meta device: as shapes without memory."""
    with torch.device("meta"):
        connector = new_connectors(family)
        llm = family.llm_traits.empty_llm(torch.float32)
        add_llm_adapters(family, llm)
    return connector, llm


def count_all_weights(family: Family, with_tower: bool) -> int:
    """Return how many weights the connector and the LLM have, and the towers if that is asked for."""
    towers = family.tower_size().weights + count_audio_weights(family) if with_tower else 0
    return sum(map(count_weights, build_on_meta(family))) + towers


def count_audio_weights(family: Family) -> int:
    """Return how many weights the sound encoder has, if there is one."""
    hearing = family.hearing
    return hearing.count_tower_weights() if hearing else 0


def add_llm_adapters(family: Family, llm: PreTrainedModel) -> None:
    """If the model has LoRA, give its LLM new adapters, and rows for new tokens whose values are yet to be loaded."""
    if family.spec.lora:
        lora.add_adapters(llm, family.spec.lora, family.spec.lora_on_experts)
        if family.new_token_ids:
            lora.add_trainable_rows(llm, family.new_token_ids)


def saved_adapters(family: Family, part: Part, module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the weights that `spec.adapter` has for the adapters of the tower or the LLM."""
    assert family.spec.adapter is not None
    return lora.read_adapters(family.spec.adapter.files(), module, partial(family.stored_name, part))


def assemble(
    family: Family,
    connector: Connector,
    llm: PreTrainedModel,
    fast_path: FastPath,
    chunk_frames: int,
    like: torch.Tensor,
    ranks: SequenceGroup | None,
) -> VideoLLM:
    """Return the connector and the LLM as one model, which computes on the device and in the type of `like`."""
    dummy = like.new_zeros(connector.layout.frames_per_group, family.dims.patches, family.dims.vision_dim)
    hearing = family.hearing
    dummy_sound = like.new_zeros(1, hearing.width) if hearing else None
    return VideoLLM(
        ChunkedConnector(connector, dummy, chunk_frames, dummy_sound),
        llm,
        fast_path,
        family.llm_traits.add_extras,
        ranks,
    )


def load_parts(
    family: Family, device: torch.device, dtype: torch.dtype, seed: int
) -> tuple[Connector, PreTrainedModel]:
    """Return the connector and the LLM, unsharded. The seed decides a connector that has not trained yet."""
    spec = family.spec
    connector = new_connectors(family)
    llm = family.load_llm(dtype, quantize_on=device)
    try:
        connector.load_state_dict(_with_shared_names(connector, weights_of_connectors(family, seed)))
        if spec.lora and spec.adapter:
            add_llm_adapters(family, llm)
            llm.load_state_dict(saved_adapters(family, "llm", llm), strict=False)
    except RuntimeError as error:
        raise VidllmError(f"The saved weights do not fit the model: {' '.join(str(error).split())[:600]}") from None
    return connector.to(dtype), llm


def load_tower_with_adapters(family: Family, dtype: torch.dtype, seed: int = 0) -> Tower:
    """Return the tower on the CPU, with its adapters if it has any."""
    spec = family.spec
    tower = family.load_tower(dtype)
    if spec.lora and spec.lora.tower:
        with seeded(seed):
            lora.add_tower_adapters(tower, tower.blocks, spec.lora)
        if spec.adapter:
            tower.load_state_dict(saved_adapters(family, "tower", tower), strict=False)
    return tower


def load_merged_llm(family: Family, dtype: torch.dtype) -> PreTrainedModel:
    """Return the trained LLM on the CPU, with its adapters merged in."""
    llm = family.load_llm(dtype)
    if family.spec.adapter:
        lora.merge_adapters(llm, family.spec.adapter.files(), partial(family.stored_name, "llm"))
    return llm


def load_merged_tower(family: Family, dtype: torch.dtype) -> Tower:
    """Return the trained tower on the CPU, with its adapters merged in."""
    tower = family.load_tower(dtype)
    spec = family.spec
    if spec.adapter and spec.lora and spec.lora.tower:
        lora.merge_adapters(tower, spec.adapter.files(), partial(family.stored_name, "tower"))
    return tower


def check_vocabulary(family: Family) -> None:
    """Raise a `VidllmError` if the tokenizer has tokens for which the LLM has no embedding."""
    if family.has_own_processor:  # InternVL3's has. A sample with such a token is dropped.
        return
    tokenizer = family.chat.tokenizer
    embeddings = family.llm_config.get_text_config().vocab_size
    # No user added these: a tokenizer's class adds its default tokens, and a text-only Gemma 3 has an image token.
    defaults = (argument.default for argument in inspect.signature(type(tokenizer)).parameters.values())
    unused = [getattr(tokenizer, "image_token", None), *defaults]
    if beyond := sorted(t for t, id_ in tokenizer.get_vocab().items() if id_ >= embeddings and t not in unused):
        raise VidllmError(
            f"The tokenizer of {family.spec.llm.name} has {len(tokenizer):,} tokens, but the LLM has an "
            f"embedding for only {embeddings:,}, and none for {format_list(beyond)}. Call "
            "`model.resize_token_embeddings(len(tokenizer))` and save the model again, or remove those tokens and "
            "list them in model.add_tokens."
        )


def _with_shared_names(module: nn.Module, stored: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the weights with each shared one under all its names. A checkpoint has it under one only."""
    tensors = module.state_dict(keep_vars=True)
    values = {tensors[name]: value for name, value in stored.items() if name in tensors}
    return {name: values[tensor] for name, tensor in tensors.items() if tensor in values} | dict(stored)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the CPU's random numbers for the block, and restore their state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def sharing_of(family: Family, fast_path: FastPath, max_tokens: int) -> PrefixSharing:
    """Return what conversations can share, in sequences of up to `max_tokens`."""
    text = family.llm_config.get_text_config()
    obstacle = ""
    if not fast_path.packing and not family.llm_traits.can_pack():
        obstacle = f"the sequences of a {text.model_type} model cannot be packed"
    elif not fast_path.packing:
        obstacle = "train.kernels is plain"
    return PrefixSharing(obstacle, _reads_question(family), max_tokens)


def _reads_question(family: Family) -> bool:
    """Say whether the visual tokens depend on the question. A plug-in gets the question in any case, so it is tried."""
    if isinstance(family.spec.connector, PluginConnectorConfig):
        with seeded(0):
            connector = family.new_connector()
            return connector.layout.per_question or reads_question(connector, family.dims)
    with torch.device("meta"):
        return family.new_connector().layout.per_question
