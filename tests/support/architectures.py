"""A tiny model of any of transformers' causal architectures, and the check that packing leaves its outputs alone."""

from itertools import pairwise

import numpy as np
import torch
import transformers as tf

from vidllm.model.ops.attention import PACKED
from vidllm.model.ops.kv_cache import KVCache
from vidllm.types import AttentionLayout

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "head_dim": 16}
SIZES |= {"num_key_value_heads": 4, "rotary_dim": 8, "sliding_window": 6, "initializer_range": 0.2}
SIZES |= dict.fromkeys(["intermediate_size", "ffn_dim", "word_embed_proj_dim", "intermediate_size_mlp"], 64)
SIZES |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "expert_ffn_hidden_size"], 16)
SIZES |= dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4)
SIZES |= {
    "num_experts_per_tok": 2,
    "moe_k": 2,
    "n_shared_experts": 1,
    "moe_topk": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
SIZES |= {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 16}
SIZES |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
SIZES |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1)
LENGTHS = (11, 9, 3)


def tiny_config(model_type):
    default = tf.AutoConfig.for_model(model_type)
    stored = default.to_dict()
    sizes = {key: value for key, value in SIZES.items() if default.attribute_map.get(key, key) in stored}
    if stored.get("sliding_window") is None:
        sizes.pop("sliding_window", None)
    return tf.AutoConfig.for_model(model_type, **sizes)


@torch.no_grad()
def assert_packing_changes_nothing(config):
    torch.manual_seed(0)
    llm = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    embeds = torch.randn(1, sum(LENGTHS), llm.get_input_embeddings().embedding_dim)
    alone = torch.cat([llm(inputs_embeds=own, use_cache=False).logits for own in embeds.split(LENGTHS, 1)], 1)
    llm.config._attn_implementation = PACKED
    positions = torch.cat([torch.arange(length) for length in LENGTHS])[None]
    packed = llm(
        inputs_embeds=embeds, position_ids=positions, attention_layout=AttentionLayout(LENGTHS), use_cache=False
    )
    assert (packed.logits - alone).norm() <= 1e-4 * alone.norm()

    # The same tokens again, as generation takes them: each sequence's first, then its middle, then its last.
    cache, starts = None, np.cumsum([0, *LENGTHS[:-1]])
    for first, last in pairwise([starts, starts + 1, starts + LENGTHS - 1, starts + LENGTHS]):
        cache = KVCache(last - first, embeds.device, cache, range(len(LENGTHS)))
        own = np.concatenate([np.arange(*bounds) for bounds in zip(first, last, strict=True)])
        options = {"attention_layout": AttentionLayout(tuple(cache.lengths)), "kv_cache": cache, "use_cache": False}
        logits = llm(inputs_embeds=embeds[:, own], position_ids=positions[:, own], **options).logits
        assert (logits - alone[:, own]).norm() <= 1e-4 * alone[:, own].norm()
