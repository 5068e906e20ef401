"""The language model: its config, its tokenizer and its structure."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from vidllm.compat.transformers import decoder_layer_class_names
from vidllm.errors import VidllmError, did_you_mean

_SENTENCE = "what is in the video"
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_DECIDE_LAYER_TYPES = {"num_hidden_layers", "sliding_window", "use_sliding_window", "max_window_layers"}


def causal_lm_config(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Return the config of a model's causal language model, with `model.llm_config` applied."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise VidllmError(
            f"model.llm is a {config.model_type} model, which is not a causal language model. "
            "A pretrained video model goes in model.init_from."
        )
    # The causal class of Qwen3.5 or Llama 4 is the text part alone, and takes only that part's config.
    if MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].config_class is config.sub_configs.get("text_config", False):
        config = config.get_text_config()
    config = with_overrides(config, overrides)
    if getattr(config.get_text_config(), "hidden_size_per_layer_input", None) and config.model_type != "gemma4_text":
        raise VidllmError(
            f"model.llm is a {config.model_type} model with per-layer embeddings, which are looked up by token and "
            "so cannot take visual tokens. Choose another LLM. A whole Gemma 4 goes in model.init_from."
        )
    return config


def with_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Return an LLM's config with `model.llm_config` applied."""
    whole = config
    config = config.get_text_config()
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
    """Return RoPE's changed parameters. If layer types have their own, plain changes are for full attention."""
    if not isinstance(changes, dict):
        raise VidllmError(f"model.llm_config: RoPE's settings should be a mapping, not {changes!r}.")
    if not any(isinstance(value, dict) for value in parameters.values()):
        return parameters | {"rope_type" if key == "type" else key: value for key, value in changes.items()}
    by_type = changes if changes.keys() <= parameters.keys() else {"full_attention": changes}
    if not by_type.keys() <= parameters.keys():
        raise VidllmError(f"model.llm_config: give rope_parameters for each of {', '.join(parameters)}.")
    return parameters | {kind: _merge_rope(parameters[kind] or {}, of_kind) for kind, of_kind in by_type.items()}


def read_tokenizer(folder: Path, chat_template: str | None) -> PreTrainedTokenizerBase:
    """Return a model's tokenizer, with `chat_template` in place of its own if that is given."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise VidllmError(f"{folder} has no usable tokenizer: {str(error).splitlines()[0]}") from None
    if _SENTENCE not in tokenizer.decode(tokenizer.encode(_SENTENCE, add_special_tokens=False)):
        raise VidllmError(
            f"The tokenizer in {folder} has {len(tokenizer):,} tokens, and cannot give a sentence back. "
            "Its tokenizer.json or its vocabulary may be missing: get a complete copy of the model."
        )
    if chat_template:
        tokenizer.chat_template = chat_template
    elif (processors := folder / "chat_template.json").is_file():  # Where older processors keep theirs.
        tokenizer.chat_template = json.loads(processors.read_bytes())["chat_template"]
    if tokenizer.chat_template:
        tokenizer.chat_template = tokenizer.get_chat_template()
    return tokenizer


def decoder_layers(llm: PreTrainedModel) -> list[nn.Module]:
    """Return the LLM's transformer blocks, in order."""
    kinds = decoder_layer_class_names(llm)
    decoder = llm.get_decoder()
    return [m for m in decoder.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in kinds]


def context_length(llm_config: PreTrainedConfig) -> int | None:
    """Return how many tokens the LLM is made for, with any scaling of its RoPE."""
    text = llm_config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if not stated or rope.get("rope_type") not in ("yarn", "dynamic", "linear"):
        return stated
    return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))


class AttentionSizes(NamedTuple):
    """The sizes of an LLM's attention. Where its layers differ, the widths are their means."""

    heads: int
    key_heads: int
    """The fewest that a layer has."""
    query_dim: int
    """The width of all query heads together, which need not be that of the hidden state."""
    key_dim: int


def attention_sizes(text_config: PreTrainedConfig) -> AttentionSizes:
    """Return the sizes that this config gives."""
    layers = list(text_config.per_layer_config) if getattr(text_config, "is_heterogeneous", False) else [text_config]
    heads = text_config.num_attention_heads
    widths = np.array([getattr(layer, "head_dim", None) or layer.hidden_size // heads for layer in layers])
    key_heads = np.array([getattr(layer, "num_key_value_heads", None) or heads for layer in layers])
    return AttentionSizes(heads, int(key_heads.min()), int(heads * widths.mean()), int((key_heads * widths).mean()))


def cached_elements(llm_config: PreTrainedConfig) -> int:
    """Return about how many numbers a token's keys and values have in all layers."""
    text = llm_config.get_text_config()
    return 2 * attention_sizes(text).key_dim * (text.num_hidden_layers - linear_attention_layers(text))


def linear_attention_layers(text_config: PreTrainedConfig) -> int:
    """Return how many of the layers have linear attention, as three in four of Qwen3.5's do."""
    return list(getattr(text_config, "layer_types", None) or ()).count("linear_attention")
