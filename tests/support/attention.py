"""Packed attention against a dense mask."""

import re
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers as tf
from torch.utils._python_dispatch import TorchDispatchMode

from vidllm.model.activations.checkpointing import apply_activation_checkpointing
from vidllm.model.activations.policy import ActivationPolicy
from vidllm.model.ops.attention import PACKED, packed_attention
from vidllm.model.ops.attention_calls import plan_calls
from vidllm.model.ops.branch_attention import branch_attention
from vidllm.model.ops.branch_tiles import tiles_of
from vidllm.model.ops.wide_attention import wide_attention
from vidllm.types import AttentionLayout


def layout_of(sequences):
    """A sequence is a length, or a list of a prefix's length and its branches'."""
    parts = [own if isinstance(own, list) else [own] for own in sequences]
    return AttentionLayout.joined(AttentionLayout((sum(own),), (tuple(own[1:]),)) for own in parts)


def conversations_of(sequences):
    """Return the tokens of each conversation, with its prefix."""
    found, end = [], 0
    for prefix, *branches in (own if isinstance(own, list) else [0, own] for own in sequences):
        shared = list(range(end, end := end + prefix))
        found += [shared + list(range(end, end := end + length)) for length in branches]
    return found


def check_attention(
    lengths, window, device="cpu", dtype=torch.float32, tolerance=1e-5, gradient=lambda own: own, last=None, **options
):
    """`gradient` may give the output's gradient another layout in memory.

    With `last`, only so many last positions of each conversation are read.
    """
    torch.manual_seed(0)
    total = sum(layout_of(lengths).lengths)
    inputs = [torch.randn(1, total, heads, 64, device=device).to(dtype).transpose(1, 2) for heads in (4, 2, 2)]
    weights = torch.randn(1, total, 4, 64, device=device)
    read = np.unique([token for own in conversations_of(lengths) for token in own[-(last or total) :]])
    if last:
        options["read_positions"] = read
        weights[:, np.setdiff1d(np.arange(total), read)] = 0

    def with_gradients(attend, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = attend(*leaves)
        return [output[:, read], *torch.autograd.grad(output, leaves, gradient(weights.to(dtype)))]

    def dense(query, key, value):
        allowed = torch.zeros(total, total, dtype=torch.bool, device=device)
        for tokens in (torch.tensor(own, device=device) for own in conversations_of(lengths)):
            alone = torch.ones(len(tokens), len(tokens), dtype=torch.bool, device=device)
            allowed[tokens[:, None], tokens] = alone.tril().triu(1 - (window or total))
        scores = (query @ key.repeat_interleave(2, 1).mT * 0.2).masked_fill(~allowed, -torch.inf)
        return (scores.softmax(-1) @ value.repeat_interleave(2, 1)).transpose(1, 2)

    def packed(*tensors):
        return packed_attention(
            None, *tensors, None, attention_layout=layout_of(lengths), scaling=0.2, sliding_window=window, **options
        )[0]

    for found, expected in zip(with_gradients(packed, dtype), with_gradients(dense, torch.float64), strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()


def check_wide_attention(tokens, key_heads, scaling, width, device="cpu", dtype=torch.float32, tolerance=1e-5):
    torch.manual_seed(0)
    *inputs, weights = (torch.randn(tokens, n, width, device=device).to(dtype) for n in (4, key_heads, key_heads, 4))

    def plain(*parts):
        heads = [part.transpose(0, 1) for part in parts[:3]]
        return F.scaled_dot_product_attention(*heads, is_causal=True, scale=scaling, enable_gqa=True).transpose(0, 1)

    def with_gradients(attend, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = attend(*leaves, scaling)
        return [output, *torch.autograd.grad(output, leaves, weights.to(dtype))]

    for found, expected in zip(
        with_gradients(wide_attention, dtype), with_gradients(plain, torch.float64), strict=True
    ):
        assert (found - expected).norm() <= tolerance * max(expected.norm(), 1)


def check_kept_attention(lengths, device="cpu", dtype=torch.float32, tolerance=1e-6, dropout=0.0):
    """Return how many attention kernels ran forward with all layers checkpointed: without keeping them, and with."""
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = tf.LlamaConfig(vocab_size=8, num_hidden_layers=3, attention_dropout=dropout, **sizes)
    torch.manual_seed(0)
    decoder = tf.AutoModel.from_config(config, attn_implementation=PACKED).to(device, dtype)
    inputs, weights = torch.randn(2, 1, sum(layout_of(lengths).lengths), 128, device=device, dtype=dtype)

    def run(policy):
        torch.manual_seed(1)
        with CountingKernels() as counter:
            with apply_activation_checkpointing(decoder.layers, policy, torch.device(device), None):
                output = decoder(inputs_embeds=inputs, attention_layout=layout_of(lengths), use_cache=False)[0]
            gradients = torch.autograd.grad((output * weights).sum(), list(decoder.layers.parameters()))
        return torch.cat([gradient.flatten().float() for gradient in gradients]), counter.count

    (expected, _), *others = map(run, [ActivationPolicy(), ActivationPolicy(3), ActivationPolicy(3, 0, 64, 2)])
    assert all((found - expected).norm() <= tolerance * expected.norm() for found, _ in others)
    return [count for _, count in others]


class CountingKernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += bool(re.search("attention|attn", str(operator))) and "backward" not in str(operator)
        return operator(*arguments, **options or {})


def check_branch_kernels(sequences, heads, key_heads, width, device="cpu", dtype=torch.float32, tolerance=1e-5):
    """The second scaling is so large that the weight of a key that is not seen would overflow."""
    torch.manual_seed(0)
    layout = layout_of(sequences)
    total = sum(layout.lengths)
    allowed = torch.zeros(total, total, dtype=torch.bool, device=device)
    for tokens in (torch.tensor(own, device=device) for own in conversations_of(sequences)):
        allowed[tokens[:, None], tokens] = True
    own = [token for _, branch in layout.conversations() for token in branch]
    sizes = (len(own), heads), (total, key_heads), (total, key_heads), (len(own), heads)
    *inputs, weights = (torch.randn(*size, width, device=device).to(dtype) for size in sizes)

    def dense(*parts):
        heads = [part.transpose(0, 1) for part in parts[:3]]
        return F.scaled_dot_product_attention(*heads, allowed.tril()[own], scale=parts[4], enable_gqa=True).transpose(
            0, 1
        )

    def with_gradients(attend, dtype, scaling):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = attend(*leaves, tiles_of(layout, heads // key_heads, torch.device(device)), scaling)
        return [output, *torch.autograd.grad(output, leaves, weights.to(dtype))]

    for scaling, allowance in [(0.2, 1), (5.0, 30)]:
        found = with_gradients(branch_attention, dtype, scaling)
        for one, expected in zip(found, with_gradients(dense, torch.float64, scaling), strict=True):
            assert (one - expected).norm() <= allowance * tolerance * expected.norm()


def joining_branches():
    """Take a Hopper GPU's calls, with plain attention for the prefixes. Two query heads must share a key head."""

    def as_on_a_gpu(layout, kernels, *more):
        return plan_calls.__wrapped__(layout, kernels._replace(joined_group=2), *more)

    return mock.patch("vidllm.model.ops.attention.plan_calls", as_on_a_gpu)


def check_joined_branches(sequences, **options):
    with joining_branches():
        check_attention(sequences, None, **options)
