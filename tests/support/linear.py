"""Fused adapters, FP8 and linear attention against peft's, torch's and transformers' own layers."""

import contextlib
import copy
from unittest import mock

import peft
import torch
from torch import nn
from transformers.models.qwen3_5.modeling_qwen3_5 import (
    Qwen3_5GatedDeltaNet,
    Qwen3_5TextConfig,
    torch_recurrent_gated_delta_rule,
)

from support.runs import OFFLOAD, assert_same_run
from vidllm.compat.transformers import _undecorated, use_torch_delta_rules
from vidllm.model.ops.delta_rule import gated_delta_rule
from vidllm.model.ops.fp8 import fp8_layers
from vidllm.model.ops.fused_linear_attention import FusedKernels
from vidllm.model.ops.linear import fuse_adapters
from vidllm.model.ops.linear_attention import pack_linear_attention


def relative_errors(found, expected):
    return [
        float((one.detach().float() - other.detach()).norm() / other.detach().norm())
        for one, other in zip(found, expected, strict=True)
    ]


def fp8_at_any_size():
    return mock.patch.multiple("vidllm.model.ops.fp8", LEAST_WIDTH=12, LEAST_TOKENS=1)


@fp8_at_any_size()
def linear_errors(device, dtype, adapters, in_fp8, tokens):
    """Return the errors of the output, and of the gradients of the input and of each weight that trains."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(64, 160), nn.Linear(160, 48, bias=False)).to(device)
    if adapters:
        settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0", "1"], init_lora_weights=False)
        peft.inject_adapter_in_model(settings, plain)
    fused = copy.deepcopy(plain).to(dtype)
    fuse_adapters([fused], fp8_layers([fused]) if in_fp8 else ())
    inputs, weights = torch.randn(1, tokens, 64, device=device), 1e-6 * torch.randn(1, tokens, 48, device=device)

    def with_gradients(model, dtype):
        output = model(own := inputs.to(dtype).requires_grad_())
        leaves = [own, *(weight for weight in model.parameters() if weight.requires_grad)]
        return [output, *torch.autograd.grad((output * weights).sum(), leaves)]

    return relative_errors(with_gradients(fused, dtype), with_gradients(plain, torch.float32))


def delta_rule_errors(device, dtype, tokens):
    """Return the errors of the output and of the five gradients, against the rule taken token by token."""
    torch.manual_seed(0)
    shared = torch.randn(1, 1, 3, 32)  # As in a video, neighbouring keys are alike.
    query, key, value = (
        torch.randn(1, tokens, 3, 32),
        shared + torch.randn(1, tokens, 3, 32),
        torch.randn(1, tokens, 3, 16),
    )
    g, beta = -torch.rand(1, tokens, 3) * torch.tensor([0.001, 0.1, 30]), torch.rand(1, tokens, 3)
    weights = torch.randn_like(value)

    def with_gradients(rule, device, dtype):
        leaves = [
            t.to(device, torch.float32 if t is g else dtype).detach().requires_grad_()
            for t in (query, key, value, g, beta)
        ]
        options = {"initial_state": None, "output_final_state": False, "use_qk_l2norm_in_kernel": True}
        output = rule(*leaves[:3], g=leaves[3], beta=leaves[4], **options)[0].cpu()
        return [output, *(own.cpu() for own in torch.autograd.grad((output * weights).sum(), leaves))]

    expected = with_gradients(_undecorated(torch_recurrent_gated_delta_rule), "cpu", torch.float32)
    return relative_errors(with_gradients(gated_delta_rule, device, dtype), expected)


def check_fp8_on_two_ranks(train, configure, patch=fp8_at_any_size):
    """The weights stay as they are, since two runs that learn drift apart by more than one step's rounding."""
    for more in [[], ["model.lora={rank: 4}", *OFFLOAD, "train.recompute=true"]]:
        settings = "train.precision=bf16", "train.batch_size=5", "train.lr={connector: 1e-9, llm: 1e-9}", *more
        in_fp8, in_bf16 = train(2, configure(*settings, "train.fp8=true"), patch), train(2, configure(*settings))
        assert_same_run(in_fp8, in_bf16, 0.1)
        assert in_fp8[0]["loss"] != in_bf16[0]["loss"]


@contextlib.contextmanager
def fp8_on_any_device():
    with mock.patch("vidllm.model.ops.fp8.check_device"), fp8_at_any_size():
        yield


@contextlib.contextmanager
def past_flas_guard():
    """Lift the guard, which is for narrower heads than Qwen3.5's, and check that the block took the fused kernels."""
    with (
        mock.patch("fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1", True),
        mock.patch.object(FusedKernels, "recur", autospec=True, side_effect=FusedKernels.recur) as rule,
    ):
        yield
    assert rule.called


def linear_attention_errors(kernels, device, dtype, layout, width=128):
    """Return the errors of a packed layer's output and of every gradient, against transformers on each conversation."""
    torch.manual_seed(0)
    sizes = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "hidden_size": 64, "num_hidden_layers": 1}
    config = Qwen3_5TextConfig(**sizes, linear_key_head_dim=width, linear_value_head_dim=width)
    stock = nn.Module()
    stock.linear_attn = Qwen3_5GatedDeltaNet(config, 0)
    stock.linear_attn.A_log.data = torch.tensor([-5.0, -1.0])  # One head remembers far back.
    stock.to(dtype).float()
    ours = copy.deepcopy(stock).to(device, dtype)
    use_torch_delta_rules(stock)
    pack_linear_attention([ours], kernels)
    inputs = torch.randn(1, sum(layout.lengths), 64).to(dtype).float().requires_grad_()
    weights = torch.randn_like(inputs)

    def with_gradients(model, given, output):
        gradients = torch.autograd.grad((output * weights).sum(), [given, *model.parameters()])
        return [tensor.cpu() for tensor in (output, *gradients)]

    expected = torch.zeros_like(inputs)
    for prefix, branch in layout.conversations():
        tokens = torch.tensor([*prefix, *branch])
        expected = expected.index_copy(1, tokens, stock.linear_attn(inputs[:, tokens]))
    given = inputs.detach().to(device, dtype).requires_grad_()
    found = ours.linear_attn(given, attention_layout=layout).float().cpu()
    return relative_errors(with_gradients(ours, given, found), with_gradients(stock, inputs, expected))
