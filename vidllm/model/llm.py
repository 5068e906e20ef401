"""The language model: its config, its tokenizer and its structure."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.initialization import no_init_weights
from transformers.modeling_layers import GradientCheckpointingLayer

from vidllm.compat.transformers import decoder_layer_class_names
from vidllm.errors import VidllmError, did_you_mean

_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_DECIDE_LAYER_TYPES = {"num_hidden_layers", "sliding_window", "use_sliding_window", "max_window_layers"}


def causal_lm_config(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Return the config of a model's causal language model, with `model.llm_config` applied."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise VidllmError(f"model.llm is a {config.model_type} model, which is not a causal language model.")
    # The causal class of Qwen3.5 or Llama 4 is the text part alone, and takes only that part's config.
    if llm_class(config).config_class is config.sub_configs.get("text_config", False):
        config = config.get_text_config()
    whole, config = config, config.get_text_config()
    settings = config.to_dict()
    outer = {key: value for key, value in overrides.items() if hasattr(whole, key)}
    if _DECIDE_LAYER_TYPES & overrides.keys():
        settings.pop("layer_types", None)
    for key, value in overrides.items():
        if key in _ROPE_KEYS and "rope_parameters" in settings:
            # Merged, since transformers would reset the base frequency to its default when given only a scaling.
            changes = {key: value} if key == "rope_theta" else value or {"rope_type": "default"}
            settings["rope_parameters"] = _merge_rope(settings["rope_parameters"], changes)
        elif hasattr(config, key):
            settings[config.attribute_map.get(key, key)] = value
        elif key not in outer:
            raise VidllmError(
                f"model.llm_config.{key} is not a setting of {config.model_type}.{did_you_mean(key, settings)}"
            )
    try:
        stored = settings if whole is config else whole.to_dict() | {"text_config": settings} | outer
        return type(whole).from_dict(stored) if overrides else whole
    except Exception as error:  # The config classes validate with exceptions of several libraries.
        raise VidllmError(f"model.llm_config: {' '.join(str(error).split())}") from None


def _merge_rope(parameters: dict[str, Any], changes: Any) -> dict[str, Any]:
    """Where each type of layer has its own parameters, as in Gemma 3, plain changes are for full attention."""
    if not isinstance(changes, dict):
        raise VidllmError(f"model.llm_config: RoPE's settings should be a mapping, not {changes!r}.")
    if not any(isinstance(value, dict) for value in parameters.values()):
        return parameters | {"rope_type" if key == "type" else key: value for key, value in changes.items()}
    by_type = changes if changes.keys() <= parameters.keys() else {"full_attention": changes}
    if not by_type.keys() <= parameters.keys():
        raise VidllmError(f"model.llm_config: give rope_parameters for each of {', '.join(parameters)}.")
    return parameters | {kind: _merge_rope(parameters[kind] or {}, own) for kind, own in by_type.items()}


def read_tokenizer(folder: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    """Return a model's tokenizer, with `chat_template` in place of its own if that is given."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise VidllmError(f"{folder} has no usable tokenizer: {str(error).splitlines()[0]}") from None
    if chat_template:
        tokenizer.chat_template = chat_template
    elif (processors := folder / "chat_template.json").is_file():  # Where older LlavaOnevision models keep theirs.
        tokenizer.chat_template = json.loads(processors.read_bytes())["chat_template"]
    if tokenizer.chat_template:
        tokenizer.chat_template = tokenizer.get_chat_template()
    return tokenizer


def empty_llm(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Return a model whose weights are yet to be loaded. Under `zero.Init` it is partitioned as it is built."""
    with no_init_weights():
        llm = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    llm.tie_weights()
    return llm


def llm_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return transformers' causal language model class for a config."""
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def decoder_layers(llm: PreTrainedModel) -> list[nn.Module]:
    """Return the LLM's transformer blocks, in order."""
    kinds, decoder = decoder_layer_class_names(llm), llm.get_decoder()
    return [m for m in decoder.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in kinds]


def head_dim(text_config: PreTrainedConfig) -> int:
    """Return the width of an attention head. All heads together need not be as wide as the hidden state."""
    return getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
