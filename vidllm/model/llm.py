"""The language model: its config, its tokenizer and its structure."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModel,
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

# These decoders take positions on three axes, and have no causal class of their own. A sibling's gives them a head.
_BORROWED_HEADS = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
_SENTENCE = "what is in the video"
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
_DECIDE_LAYER_TYPES = {"num_hidden_layers", "sliding_window", "use_sliding_window", "max_window_layers"}


def causal_lm_config(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Return the config of a model's causal language model, with `model.llm_config` applied."""
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise VidllmError(
            f"model.llm is a {config.model_type} model, which is not a causal language model. "
            "A released video model goes in model.init_from."
        )
    # The causal class of Qwen3.5 or Llama 4 is the text part alone, and takes only that part's config.
    if llm_class(config).config_class is config.sub_configs.get("text_config", False):
        config = config.get_text_config()
    config = with_overrides(config, overrides)
    if getattr(config.get_text_config(), "hidden_size_per_layer_input", None):
        raise VidllmError(
            f"model.llm is a {config.model_type} model with per-layer embeddings, which are looked up by token and "
            "so cannot take visual tokens. Choose another LLM."
        )
    return config


def with_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    """Return an LLM's config with `model.llm_config` applied."""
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


def empty_llm(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    """Return a model whose weights are yet to be loaded. Under `zero.Init` it is partitioned as it is built."""
    with no_init_weights():
        if config.model_type in _BORROWED_HEADS:
            llm = _with_borrowed_head(config, dtype)
        else:
            llm = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    llm.tie_weights()
    return llm


def llm_class(config: PreTrainedConfig) -> type[PreTrainedModel]:
    """Return transformers' causal language model class for a config."""
    lender = _BORROWED_HEADS.get(config.model_type)
    return MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[lender] if lender else type(config)]


def _with_borrowed_head(config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    llm = object.__new__(llm_class(config))  # Its own __init__ would build its own kind of decoder.
    PreTrainedModel.__init__(llm, config)
    llm.model = AutoModel.from_config(config, dtype=dtype)
    llm.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=dtype)
    for name in ("vocab_size", "num_experts", "num_experts_per_tok"):
        setattr(llm, name, getattr(config, name, None))
    llm.post_init()
    return llm


def decoder_layers(llm: PreTrainedModel) -> list[nn.Module]:
    """Return the LLM's transformer blocks, in order."""
    kinds, decoder = decoder_layer_class_names(llm), llm.get_decoder()
    return [m for m in decoder.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in kinds]


def context_length(llm_config: PreTrainedConfig) -> int | None:
    """Return how many tokens the LLM is made for, with any scaling of its RoPE."""
    text = llm_config.get_text_config()
    stated = getattr(text, "max_position_embeddings", None)
    rope = getattr(text, "rope_parameters", None) or {}
    if not stated or rope.get("rope_type") not in ("yarn", "dynamic", "linear"):
        return stated
    return max(stated, int((rope.get("original_max_position_embeddings") or stated) * (rope.get("factor") or 1)))


def head_dim(text_config: PreTrainedConfig) -> int:
    """Return the width of an attention head. All heads together need not be as wide as the hidden state."""
    return getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads


def linear_attention_layers(text_config: PreTrainedConfig) -> int:
    """Return how many of the layers have linear attention, as three in four of Qwen3.5's do."""
    return list(getattr(text_config, "layer_types", None) or ()).count("linear_attention")
