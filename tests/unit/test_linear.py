"""Linear layers with fused adapters or in FP8, and Qwen3.5's linear attention."""

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from support import tiny
from support.linear import delta_rule_errors, linear_attention_errors, linear_errors
from vidllm.errors import VidllmError
from vidllm.model.llm import decoder_layers
from vidllm.model.ops import delta_rule, fp8
from vidllm.model.ops.fp8 import fp8_layers
from vidllm.model.ops.fused_linear_attention import FusedKernels, kernels_for_training
from vidllm.model.ops.linear import fuse_adapters
from vidllm.model.ops.linear_attention import Kernels
from vidllm.types import AttentionLayout


@pytest.mark.parametrize("tokens", [1, 37])
def test_fused_adapters_are_pefts(tokens):
    assert max(linear_errors("cpu", torch.float32, adapters=True, in_fp8=False, tokens=tokens)) < 1e-5


@pytest.mark.parametrize("adapters", [False, True])
def test_fp8_differs_by_its_rounding(adapters):
    errors = linear_errors("cpu", torch.bfloat16, adapters, in_fp8=True, tokens=37)
    assert min(errors[:2]) > 0.01 and max(errors) < 0.12  # Each of two layers rounds gradients to two bits.


def test_fp8_saves_the_weight_itself_and_leaves_evaluation_and_few_tokens_in_16_bits():
    layer, inputs, saved = nn.Linear(32, 32).bfloat16(), torch.randn(fp8.LEAST_TOKENS, 32).bfloat16(), []
    expected = layer(inputs)
    fuse_adapters([layer], [layer])
    with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        assert not torch.equal(layer(inputs), expected)
    assert [tensor is layer.weight for tensor in saved if tensor.numel() == 32 * 32] == [True]
    assert torch.equal(layer(inputs[1:]), nn.Linear.forward(layer, inputs[1:]))
    assert torch.equal(layer.eval()(inputs), expected)


def test_fp8_takes_the_wide_layers():
    with torch.device("meta"):
        layer = decoder_layers(tf.AutoModelForCausalLM.from_config(tiny.QWEN_7B))[0]
    chosen = fp8_layers([layer])
    names = [name.rpartition(".")[2] for name, module in layer.named_modules() if module in chosen]
    assert names == ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def test_fp8_is_refused_where_it_cannot_work(configure, monkeypatch):
    with pytest.raises(VidllmError, match="needs precision bf16"):
        configure("train.fp8=true")
    with pytest.raises(VidllmError, match="is on a CPU"):
        fp8.check_device(torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    with pytest.raises(VidllmError, match="is on A100"):
        fp8.check_device(torch.device("cuda"))
    with pytest.raises(VidllmError, match="experts"):
        fp8.speeds_up(tiny.LLMS["qwen3-moe"](8))


@pytest.mark.parametrize(("hidden", "inner", "pays"), [(1536, 8960, False), (3584, 18944, True), (3584, 18952, False)])
def test_fp8_is_left_off_where_it_would_be_slower(hidden, inner, pays):
    assert fp8.speeds_up(tf.Qwen2Config(hidden_size=hidden, intermediate_size=inner)) == pays


@pytest.mark.parametrize("tokens", [2, 128, 700])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
def test_the_delta_rule_in_chunks_and_segments(monkeypatch, tokens, dtype, tolerance):
    monkeypatch.setattr(delta_rule, "_SEGMENT", 384)
    assert max(delta_rule_errors("cpu", dtype, tokens)) < tolerance


@given(st.lists(st.tuples(st.integers(1, 140), st.lists(st.integers(1, 9), max_size=3)), min_size=1, max_size=3))
@settings(max_examples=12)
def test_linear_attention_hands_a_prefixs_state_to_its_branches(sequences):
    layout = AttentionLayout.joined(
        AttentionLayout((n + sum(rest),), (tuple(rest),)) for n, rest in [*sequences, (5, [])]
    )
    assert max(linear_attention_errors(Kernels(), "cpu", torch.float32, layout, width=16)) < 1e-3


@pytest.mark.parametrize(("is_old", "said"), [(True, "torch 2.12.1 or later"), (False, None)])
def test_flas_guard_is_respected(monkeypatch, warnings, is_old, said):
    chunk_o = pytest.importorskip("fla.ops.common.chunk_o")
    monkeypatch.setattr(chunk_o, "IS_NVIDIA_HOPPER", True)
    monkeypatch.setattr(chunk_o, "TRITON_ABOVE_3_7_1", not is_old)
    assert type(kernels_for_training("silu", torch.bfloat16)) is (Kernels if is_old else FusedKernels)
    assert [said in warning for warning in warnings] == [True] * is_old
    if is_old:
        with pytest.raises(RuntimeError, match="produces incorrect results"):
            chunk_o.chunk_bwd_dqkwg(*[None] * 6, g=torch.zeros(1))
