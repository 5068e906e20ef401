"""Fused adapters, FP8 and linear attention against peft's, torch's and transformers' own layers."""

import copy
from unittest import mock

import peft
import torch
from torch import nn
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

from support.runs import OFFLOAD, assert_same_run
from vidllm.model.ops.fp8 import fp8_layers
from vidllm.model.ops.linear import fuse_adapters
from vidllm.model.ops.linear_attention import gated_delta_rule


def relative_errors(found, expected):
    return [
        float((one.detach().float() - other.detach()).norm() / other.detach().norm())
        for one, other in zip(found, expected, strict=True)
    ]


def linear_errors(device, dtype, adapters, in_fp8, tokens):
    """Return the errors of the output, and of the gradients of the input and of each weight that trains."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(64, 160), nn.Linear(160, 48, bias=False)).to(device)
    if adapters:
        settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["0", "1"], init_lora_weights=False)
        peft.inject_adapter_in_model(settings, plain)
    fused = copy.deepcopy(plain).to(dtype)
    fuse_adapters([fused], fp8_layers([fused], 64) if in_fp8 else ())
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

    expected = with_gradients(torch_recurrent_gated_delta_rule, "cpu", torch.float32)
    return relative_errors(with_gradients(gated_delta_rule, device, dtype), expected)


def check_fp8_on_two_ranks(train, configure, *patch):
    """The weights stay as they are, since two runs that learn drift apart by more than one step's rounding."""
    for more in [[], ["model.lora={rank: 4}", *OFFLOAD, "train.recompute=true"]]:
        settings = "train.precision=bf16", "train.batch_size=5", "train.lr={connector: 1e-9, llm: 1e-9}", *more
        in_fp8, in_bf16 = train(2, configure(*settings, "train.fp8=true"), *patch), train(2, configure(*settings))
        assert_same_run(in_fp8, in_bf16, 0.1)
        assert in_fp8[0]["loss"] != in_bf16[0]["loss"]


def fp8_on_any_device():
    return mock.patch("vidllm.model.ops.fp8.check_device")
