"""What vidllm knows of an LLM's architecture, and so which optimisations it may apply."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.initialization import no_init_weights

from vidllm.compat.transformers import build_from_config, takes_attention_function

_DENSE = {"llama", "mistral", "qwen2", "qwen3", "qwen3_5_text"}
_MIXTURES = {"mixtral", "qwen3_moe", "qwen3_5_moe_text"}
GEMMA_4 = {"gemma4_text", "gemma4_unified_text"}
_FUSABLE = _DENSE | _MIXTURES | GEMMA_4
"""The architectures whose fused kernels are checked against the plain path."""
# In these each layer's `mlp` takes the tokens one by one, and at most a cap changes the logits after the head.
_TILEABLE = {*_FUSABLE, "glm4", "glm4_moe"}
_PACKABLE_HYBRIDS = {"qwen3_5_text", "qwen3_5_moe_text"}  # Their linear attention has a state for each sample.
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}
_PACKABLE = """
    afmoe apertus apertus1p5_text arcee aria_text axk1 beam bitnet codegen cohere cohere2 cohere2_moe cwm
    deepseek_v2 deepseek_v3 diffllama dory dots1 ergo ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe flex_olmo
    gemma gemma3_text gemma4_unified_text glm glm4 glm4_moe glm4_moe_lite gpt2 gpt_bigcode gpt_neox gptj granite
    granitemoe granitemoeshared helium hrm_text hunyuan_v1_dense hunyuan_v1_moe hy_v3 hyperclovax internlm3
    iquestcoder jais2 jetmoe kolibri1 laguna llama longcat_flash mellum minicpm3 minicpm5_moe minimax_m2
    minimax_m3_vl_text ministral ministral3 mistral mixtral modernbert-decoder nanochat olmo olmo2 olmo3 olmoe
    opt param2moe persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe sarvam_mla sarvam_moe seed_oss smollm3
    solar_open starcoder2 youtu
"""
PACKABLE = frozenset(_PACKABLE.split())
"""The architectures in which plain causal attention is all that joins tokens. The tests try each one."""

AddExtras = Callable[[Sequence[nn.Module], Sequence[torch.Tensor], torch.Tensor], AbstractContextManager[None]]
"""Takes the decoder layers, further [visual tokens, llm_dim] inputs and their positions, and feeds them to a pass."""


@dataclass(frozen=True)
class LlmTraits:
    """An LLM's config, with what its family adds to the tables here."""

    config: PreTrainedConfig
    like: str | None = None
    """For a decoder with no causal class of its own: the architecture whose layers it has, and whose head it takes."""
    extra_inputs: int = 0
    """How many further vectors the connector gives for each visual token, side by side with its embedding."""
    add_extras: AddExtras | None = None
    decoder_class: type[PreTrainedModel] | None = None
    """For such a decoder, its class, if transformers' `AutoModel` does not know it."""

    @property
    def causal_class(self) -> type[PreTrainedModel]:
        """transformers' causal language model class."""
        return MODEL_FOR_CAUSAL_LM_MAPPING[CONFIG_MAPPING[self.like] if self.like else type(self.config)]

    @property
    def can_fuse(self) -> bool:
        """Whether its layers may take fused kernels."""
        return (self.like or self.config.model_type) in _FUSABLE

    @property
    def can_tile(self) -> bool:
        """Whether the MLPs and the loss may run on a part of the tokens at a time."""
        return (self.like or self.config.model_type) in _TILEABLE

    @property
    def expert_widths(self) -> tuple[int, int] | None:
        """The outer and the inner width of its experts, if those are plain SwiGLU ones or Gemma 4's GeGLU ones."""
        text = self.config.get_text_config()
        if self._kind in GEMMA_4:
            has_experts = getattr(text, "enable_moe_block", False) and text.hidden_activation == "gelu_pytorch_tanh"
        else:
            has_experts = (self.like or self.config.model_type) in _MIXTURES and text.hidden_act == "silu"
        if not has_experts:
            return None
        return text.hidden_size, getattr(text, "moe_intermediate_size", None) or text.intermediate_size

    @property
    def needs_own_attention(self) -> bool:
        """Whether it takes vidllm's attention even unpacked. transformers can generate for it only from token ids."""
        return self._kind in GEMMA_4

    @property
    def can_split(self) -> bool:
        """Whether causal attention is all that joins tokens, so that the other layers may take any of them."""
        return self._has_plain_layers() and (self._kind == "gemma2" or self._takes_packed_attention())

    @property
    def dynamic_rope_from(self) -> int | None:
        """The length past which RoPE's frequencies follow the longest position in a call, if they ever do."""
        text = self.config.get_text_config()
        return text.max_position_embeddings if "dynamic" in str(getattr(text, "rope_parameters", None)) else None

    @property
    def can_replay(self) -> bool:
        """Whether a pass never waits for the GPU, so that a CUDA graph can hold it.

        Some RoPEs read the positions, and most GPUs' grouped products read the experts' counts.
        """
        return (self.like or self.config.model_type) in _DENSE and self.can_pack()

    def can_pack(self, longest: int | None = None) -> bool:
        """Say whether packed samples of up to `longest` tokens get exactly the outputs that they would get alone."""
        text = self.config.get_text_config()
        rope = str(getattr(text, "rope_parameters", None))
        if self._kind in _PACKABLE_HYBRIDS:
            is_known = self._has_plain_layers("linear_attention")
        else:
            is_known = self._has_plain_layers() and self._takes_packed_attention()
        return (
            is_known
            and not getattr(text, "attn_logit_softcapping", None)
            # These choose their frequencies by the longest position in the call, which would be another sample's.
            and (not self.dynamic_rope_from or (longest is not None and longest <= self.dynamic_rope_from))
            and "longrope" not in rope
        )

    def empty_llm(self, dtype: torch.dtype) -> PreTrainedModel:
        """Return a model whose weights are yet to be loaded. Under `zero.Init` it is partitioned as it is built."""
        config = copy.deepcopy(self.config)
        with no_init_weights():
            if self.like:
                llm = _with_borrowed_head(self.causal_class, self.decoder_class, config, dtype)
            else:
                llm = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        llm.tie_weights()
        return llm

    @property
    def _kind(self) -> str:
        return self.like or self.config.get_text_config().model_type

    def _takes_packed_attention(self) -> bool:
        return self._kind in PACKABLE | GEMMA_4 and takes_attention_function(self.causal_class)

    def _has_plain_layers(self, *also: str) -> bool:
        text = self.config.get_text_config()
        layers = set(getattr(text, "layer_types", None) or ())
        two_way = getattr(text, "use_bidirectional_attention", None)
        return layers <= {*_PLAIN_LAYERS, *also} and (not two_way or (self._kind in GEMMA_4 and two_way == "vision"))


def _with_borrowed_head(
    lender: type[PreTrainedModel], decoder: type[PreTrainedModel] | None, config: PreTrainedConfig, dtype: torch.dtype
) -> PreTrainedModel:
    llm = object.__new__(lender)  # Its own __init__ would build its own kind of decoder.
    PreTrainedModel.__init__(llm, config)
    llm.model = build_from_config(decoder, config, dtype) if decoder else AutoModel.from_config(config, dtype=dtype)
    llm.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False, dtype=dtype)
    for name in ("vocab_size", "num_experts", "num_experts_per_tok"):
        setattr(llm, name, getattr(config, name, None))
    llm.post_init()
    return llm
