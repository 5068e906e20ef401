"""Patches and private attributes of transformers."""

import inspect
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from vidllm.compat import patched
from vidllm.compat.torch import to_device


def decoder_layer_class_names(llm: PreTrainedModel) -> Collection[str]:
    """Return the names of the classes that the model declares as its repeated blocks."""
    return llm._no_split_modules or ()


def takes_attention_function(llm_class: type[PreTrainedModel]) -> bool:
    """Say whether, in this version of transformers, the model passes its arguments on to a registered attention."""
    return llm_class._supports_attention_backend and llm_class._supports_sdpa


def build_from_config(model_class: type[PreTrainedModel], config: Any, dtype: Any) -> PreTrainedModel:
    """Do what `AutoModel.from_config` does, for a class that it does not know."""
    return model_class._from_config(config, dtype=dtype)


def omni_track_arguments(processor: Any) -> dict[str, Any]:
    """Return what tells an Omni model's processor that its one sound belongs to its one video."""
    if hasattr(processor, "load_audio_from_video"):
        return {"load_audio_from_video": True, "audio_from_video_indices": [0]}
    return {"use_audio_in_video": True}


def omni_sound_arguments(encoder: Any, spectrogram: torch.Tensor, frames: list[int]) -> dict[str, Any]:
    """Return the arguments of an Omni model's sound encoder, for sounds of these lengths that stand end to end.

    Left to find them itself, it would wait for the GPU several times.
    """
    modeling = sys.modules[type(encoder).__module__]
    lengths = torch.tensor(frames)
    padded, chunks = modeling.chunk_and_pad_features(spectrogram, lengths, encoder.n_window)
    tensors = {"chunk_lengths": chunks}
    if hasattr(encoder, "n_window_infer"):
        tensors["valid_indices"] = modeling.get_valid_indices(chunks, encoder.n_window)
        tensors["cu_seqlens"] = modeling.get_audio_cu_seqlens(chunks, lengths, encoder.n_window_infer, encoder.n_window)
    else:
        tensors["valid_indices"] = modeling.get_valid_indices(chunks)
        tensors["cu_seqlens"] = modeling.get_audio_cu_seqlens(chunks)
        tensors["pool_indices"] = modeling.get_pool_indices(lengths)
    uploaded = {name: to_device(tensor.numpy(), spectrogram.device) for name, tensor in tensors.items()}
    return uploaded | {"padded_feature": padded, "max_seqlen": int(tensors["cu_seqlens"].diff().max())}


def with_masks_of_generation(model: PreTrainedModel, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a forward pass's inputs, with the masks that `generate` would use with a static cache.

    The unified Gemma 4's `forward` lets a frame see itself both ways in all layers, and not only in the sliding ones.
    """
    if model.config.model_type != "gemma4_unified":
        return dict(inputs)
    embeddings = model.get_input_embeddings()(inputs["input_ids"])
    given = model.config, embeddings, inputs["attention_mask"], None, None, inputs["mm_token_type_ids"]
    return {**inputs, "attention_mask": model.create_masks_for_generate(*given)}


def attention_implementation(llm: PreTrainedModel) -> str:
    """Return the name of the attention function that the model calls."""
    return llm.config._attn_implementation


def set_attention_implementation(llm: PreTrainedModel, name: str) -> None:
    """Choose the attention function. The model's own method for this only warns where it does nothing."""
    llm.config._attn_implementation = name


def saving_on_any_rank() -> AbstractContextManager[None]:
    """Let `save_pretrained` write on this rank inside the block. Otherwise only rank 0 of a process group does."""
    return patched(PreTrainedModel, "should_save_on_this_rank", lambda _, is_main_process: is_main_process)


@contextmanager
def generating(llm: PreTrainedModel, attention: str) -> Iterator[None]:
    """Set up `generate` for the block: with this attention function, and without the model's own sampling defaults.

    `generate` fills the unset keys of the config that it is given from the model's, such as a repetition penalty.
    """
    before = attention_implementation(llm)
    set_attention_implementation(llm, attention)
    try:
        with patched(llm, "generation_config", GenerationConfig()):
            yield
    finally:
        set_attention_implementation(llm, before)


@contextmanager
def vision_rotary_function(vision_model: PreTrainedModel, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Let one of Qwen's vision models call `wrap(its rotary function)` in that function's place, inside the block."""
    modeling = sys.modules[type(vision_model).__module__]
    name = "apply_rotary_pos_emb_vision"
    with patched(modeling, name, wrap(getattr(modeling, name))):
        yield


def use_torch_delta_rules(model: nn.Module) -> None:
    """Make a model's linear attention run transformers' torch code, whatever is installed.

    transformers would take fla-core's kernels: in some versions even on a CPU, and on a GPU that they refuse.
    """
    for module in model.modules():
        if linear := getattr(module, "linear_attn", None):
            linear.forward = partial(_with_torch_rules, type(linear).__module__, linear.forward)


def _with_torch_rules(module: str, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    modeling = sys.modules[module]
    with ExitStack() as stack:
        for name in ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"):
            stack.enter_context(patched(modeling, name, _undecorated(getattr(modeling, name))))
        return forward(*args, **kwargs)


def _undecorated(function: Any) -> Callable[..., Any]:
    if isinstance(function, nn.Module):  # With the `kernels` package, a function becomes a module that calls it.
        function = next(filter(inspect.isfunction, inspect.getclosurevars(function.forward).nonlocals.values()))
    return inspect.unwrap(function)


def dinov3_rotations(model: Any, pixels: Any) -> Any:
    """Return the cosines and sines for a DINOv3 model's patches. Their module has had two names."""
    return (model.rotary_emb if hasattr(model, "rotary_emb") else model.rope_embeddings)(pixels)
