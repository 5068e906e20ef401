"""Decide which optimisations apply to an LLM. Training, inference and `vidllm plan` all ask here."""

from dataclasses import dataclass
from importlib.util import find_spec

from transformers import PreTrainedConfig

from vidllm.compat.liger import LIGER_NAMES
from vidllm.compat.transformers import takes_attention_function
from vidllm.config import TrainConfig
from vidllm.errors import VidllmError
from vidllm.model.llm import llm_class
from vidllm.model.ops.router_loss import load_balancing_function

# Liger's kernels are written for each architecture. These are the ones checked against the plain path.
_FUSED = LIGER_NAMES.keys()
# In these each layer ends by adding the output of an `mlp` that takes tokens one by one, and nothing changes the logits
# after the head.
_TILEABLE = {*_FUSED, "mixtral", "qwen3_moe", "qwen3_vl_moe_text", "qwen3_5_moe_text"}
# These are tried as parts of their released models. Qwen3.5's linear attention takes the samples one by one.
_PACKABLE_RELEASED = {"qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"}
_PACKABLE_HYBRIDS = {"qwen3_5_text", "qwen3_5_moe_text"}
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
TILE_ELEMENTS = 1 << 28
"""The size of a tile's widest tensor: half a GiB in 16 bits, and enough to fill a GPU."""


@dataclass(frozen=True)
class FastPath:
    """The optimisations that an LLM runs with. They change speed, memory and rounding, and nothing else."""

    max_tokens: int | None
    """The limit for a micro-batch of several samples. None if samples cannot be packed."""
    loss_tile_tokens: int | None
    """How many tokens' logits are held at a time. None if neither the loss nor the MLPs can run in tiles."""
    fused_kernels: bool
    router_loss: bool
    """Whether training also needs the load-balancing loss of a mixture of experts."""
    splits: bool = False
    """Whether several ranks split each sequence."""

    @property
    def own_attention(self) -> bool:
        """Whether the LLM runs vidllm's attention, with all sequences of a micro-batch in one row."""
        return self.packing or self.splits

    @property
    def packing(self) -> bool:
        """Whether a micro-batch may hold several samples."""
        return self.max_tokens is not None

    @property
    def tiling(self) -> bool:
        """Whether the MLPs and the loss may run on a part of the tokens at a time."""
        return self.loss_tile_tokens is not None

    @classmethod
    def choose(
        cls, llm_config: PreTrainedConfig, train: TrainConfig, gpu_kernels: bool, longest: int | None = None
    ) -> "FastPath":
        """Return all that the architecture and these settings allow, for samples of up to `longest` tokens."""
        fast, text, kind = train.kernels == "fast", llm_config.get_text_config(), llm_config.model_type
        router_loss = train.router_aux_loss is not None
        if router_loss and not (
            load_balancing_function(llm_class(llm_config)) and hasattr(text, "num_experts_per_tok")
        ):
            raise VidllmError(
                f"train.router_aux_loss is set, but transformers has no load-balancing loss for {kind} models. "
                "Remove the setting."
            )
        if train.sequence_parallel > 1 and not can_split(llm_config):
            raise VidllmError(
                f"train.sequence_parallel is set, but {kind} models join tokens by more than plain causal attention, "
                "as linear attention does, so their sequences cannot be split. Remove the setting."
            )
        # The host's work for a micro-batch is the same at any length, so a narrow LLM needs long ones to fill a GPU.
        max_tokens = train.max_tokens or (32768 if text.hidden_size <= 2048 else 16384)
        loss_tile = min(train.tile_tokens or TILE_ELEMENTS, TILE_ELEMENTS // text.vocab_size)
        # The routers' loss needs each router to see the whole micro-batch in one call. Their jitter works in place.
        tiles = fast and kind in _TILEABLE and not router_loss and not getattr(text, "router_jitter_noise", 0)
        return cls(
            max_tokens=max_tokens if fast and can_pack(llm_config, longest) else None,
            loss_tile_tokens=loss_tile if tiles else None,
            fused_kernels=fast and gpu_kernels and kind in _FUSED and find_spec("liger_kernel") is not None,
            router_loss=router_loss,
            splits=train.sequence_parallel > 1,
        )


def can_pack(llm_config: PreTrainedConfig, longest: int | None = None) -> bool:
    """Say whether packed samples of up to `longest` tokens get exactly the outputs that they would get alone."""
    text = llm_config.get_text_config()
    rope = str(getattr(text, "rope_parameters", None))
    other_layers = set(getattr(text, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    return (
        text.model_type in PACKABLE | _PACKABLE_RELEASED | _PACKABLE_HYBRIDS
        and other_layers <= ({"linear_attention"} if text.model_type in _PACKABLE_HYBRIDS else set())
        and (text.model_type in _PACKABLE_HYBRIDS or takes_attention_function(llm_class(llm_config)))
        and not getattr(text, "attn_logit_softcapping", None)
        and not getattr(text, "use_bidirectional_attention", None)
        # These choose their frequencies by the longest position in the call, which would be another sample's.
        and ("dynamic" not in rope or (longest is not None and longest <= text.max_position_embeddings))
        and "longrope" not in rope
    )


def can_split(llm_config: PreTrainedConfig) -> bool:
    """Say whether causal attention is all that joins tokens, so that the other layers may take any of them."""
    text = llm_config.get_text_config()
    return (
        text.model_type in {*PACKABLE, *_PACKABLE_RELEASED, "gemma2"}
        and set(getattr(text, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}
        and (text.model_type == "gemma2" or takes_attention_function(llm_class(llm_config)))
        and not getattr(text, "use_bidirectional_attention", None)
    )
