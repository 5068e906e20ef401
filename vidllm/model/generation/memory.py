"""About how much memory one call of the generator takes."""

from transformers import PreTrainedConfig

from vidllm.model.llm import cached_elements, linear_attention_layers

_SAMPLER_BYTES = 40
"""For each logit: its noise is made in 64 bits, and top-p sorts it."""


def generation_bytes(
    llm_config: PreTrainedConfig, element: int, prompt: int, copies: int, limit: int, shares_prompt: bool
) -> int:
    """Return the bytes for so many answers of `limit` tokens to one prompt: the prefill, the cache and the sampler."""
    text = llm_config.get_text_config()
    stored = prompt * (1 if shares_prompt else copies)
    keys = (stored + copies * limit) * cached_elements(llm_config)
    routed = getattr(text, "num_experts_per_tok", None) or 0
    mlp_dim = max(getattr(text, "intermediate_size", None) or 4 * text.hidden_size, routed * text.hidden_size)
    prefill = stored * (8 * text.hidden_size + 3 * mlp_dim)
    states = 0
    if layers := linear_attention_layers(text):
        each = text.linear_num_value_heads * text.linear_key_head_dim * text.linear_value_head_dim
        states = 4 * (layers + 1) * each * (copies + 2)
    return element * (keys + prefill) + states + _SAMPLER_BYTES * copies * text.vocab_size
