"""A mixture's fused experts, and their adapters."""

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from support.experts import experts_errors, mixture
from vidllm.config import LoraConfig
from vidllm.errors import VidllmError
from vidllm.model import lora
from vidllm.model.ops.experts import fuse_experts


@settings(max_examples=20)
@given(st.integers(1, 40), st.sampled_from([None, 1, 3, 8]), st.integers(5, 9), st.integers(1, 3))
def test_every_gradient_is_that_of_the_loop_over_experts(tokens, rank, experts, chosen):
    assert max(experts_errors("cpu", torch.float32, tokens, rank, experts=experts, chosen=chosen)) < 1e-5


@pytest.mark.parametrize("rank", [None, 4])
def test_gemmas_activation(rank):
    assert max(experts_errors("cpu", torch.float32, 30, rank, activation="gelu_pytorch_tanh")) < 1e-5


@pytest.mark.parametrize("rank", [None, 4])
def test_in_bf16_they_differ_by_its_rounding(rank):
    assert max(experts_errors("cpu", torch.bfloat16, 100, rank)) < 2e-2


def test_the_plain_paths_adapters_are_pefts():
    assert max(experts_errors("cpu", torch.float32, 20, rank=3, fused=False, inner=10)) < 1e-5


def test_the_weights_themselves_are_saved_and_no_copy_of_a_token():
    block = mixture(chosen=4, hidden=64, inner=8).model.layers[0].mlp
    fuse_experts([block], compiles=False)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        block(torch.randn(1, 100, 64))
    assert [id(tensor) for tensor in saved if tensor.ndim == 3] == [*map(id, block.experts.parameters())]
    assert max(tensor.numel() for tensor in saved if tensor.ndim < 3) == 100 * 64


def test_no_value_is_read_on_the_host():
    """A tensor on the meta device has none."""
    llm = mixture().to("meta", torch.bfloat16)
    lora.add_adapters(llm, LoraConfig())
    fuse_experts(llm.model.layers, compiles=False)
    hidden = torch.empty(1, 9, 32, device="meta", dtype=torch.bfloat16, requires_grad=True)
    llm.model.layers[0].mlp(hidden).sum().backward()
    assert hidden.grad.shape == hidden.shape


def test_a_weight_may_begin_anywhere_in_a_flat_buffer():
    block = mixture().model.layers[0].mlp
    expected = block(hidden := torch.randn(1, 9, 32))
    for weight in block.experts.parameters():
        weight.data = torch.cat([torch.zeros(1), weight.flatten()])[1:].view_as(weight)
    fuse_experts([block], compiles=False)
    torch.testing.assert_close(block(hidden), expected)


@pytest.mark.parametrize(
    ("targets", "on_experts", "expected"),
    [(None, True, 4), (None, False, 0), (["experts"], True, 4), (["q_proj", "down_proj"], True, 0)],
)
def test_only_the_target_experts_reaches_them(targets, on_experts, expected):
    """peft would take the shared expert's down_proj for the others' too."""
    sizes = {"hidden_size": 16, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8, "num_experts": 4}
    llm = tf.Qwen2MoeForCausalLM(tf.Qwen2MoeConfig(vocab_size=8, num_hidden_layers=1, num_attention_heads=2, **sizes))
    lora.add_adapters(llm, LoraConfig(targets=targets), on_experts)
    assert sum(".experts." in name for name in lora.adapter_names(llm)) == expected


def test_a_dense_models_targets_lead_to_the_experts():
    with pytest.raises(VidllmError, match=r"no gate_proj.* They have experts, k_proj"):
        lora.add_adapters(mixture(), LoraConfig(targets=["gate_proj"]))


@pytest.mark.parametrize("fused", [False, True])
def test_switched_off_adapters_add_nothing(fused):
    llm = mixture()
    expected = llm(ids := torch.arange(8)[None]).logits
    lora.add_adapters(llm, LoraConfig())
    for name in lora.adapter_names(llm):
        llm.get_parameter(name).data.normal_(std=0.1)
    fuse_experts(llm.model.layers if fused else [], compiles=False)
    with lora.switched_off(llm):
        torch.testing.assert_close(llm(ids).logits, expected)
    assert not torch.allclose(llm(ids).logits, expected, atol=1e-2)
