"""What `model.llm_config` changes, and which LLMs are refused."""

import pytest
import torch
import transformers as tf

from support import tiny
from vidllm.artifacts.tensors import read_config
from vidllm.errors import VidllmError
from vidllm.model.llm import causal_lm_config

GEMMA3 = tiny.SIZES | {"vocab_size": 400, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize("composite", [False, True])
def test_rope_scaling_reaches_gemmas_full_attention(tmp_path, composite):
    (tf.Gemma3Config(text_config=GEMMA3) if composite else tf.Gemma3TextConfig(**GEMMA3)).save_pretrained(tmp_path)
    rotary = tf.models.gemma3.modeling_gemma3.Gemma3RotaryEmbedding
    before, after = (
        rotary(causal_lm_config(read_config(tmp_path), overrides).get_text_config())
        for overrides in ({}, {"rope_scaling": {"rope_type": "linear", "factor": 8.0}})
    )
    assert torch.allclose(after.full_attention_inv_freq * 8, before.full_attention_inv_freq)
    assert torch.equal(after.sliding_attention_inv_freq, before.sliding_attention_inv_freq)


def test_an_llm_with_per_layer_embeddings_is_refused():
    with pytest.raises(VidllmError, match="per-layer embeddings"):
        causal_lm_config(tf.Gemma3nTextConfig(), {})
    assert causal_lm_config(tf.Gemma4TextConfig(), {}).model_type == "gemma4_text"
