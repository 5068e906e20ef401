"""Packed attention against a dense mask."""

import torch

from vidllm.model.ops.attention import packed_attention
from vidllm.types import AttentionLayout


def check_attention(lengths, window, device="cpu", dtype=torch.float32, tolerance=1e-5):
    torch.manual_seed(0)
    total = sum(lengths)
    inputs = [torch.randn(1, total, heads, 64, device=device).to(dtype).transpose(1, 2) for heads in (4, 2, 2)]
    weights = torch.randn(1, total, 4, 64, device=device)

    def with_gradients(attend, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = attend(*leaves)
        return [output, *torch.autograd.grad((output * weights).sum(), leaves)]

    def dense(query, key, value):
        sample = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
        back = torch.arange(total, device=device)[:, None] - torch.arange(total, device=device)
        allowed = (sample[:, None] == sample) & (back >= 0) & (back < (window or total))
        scores = (query @ key.repeat_interleave(2, 1).mT * 0.2).masked_fill(~allowed, -torch.inf)
        return (scores.softmax(-1) @ value.repeat_interleave(2, 1)).transpose(1, 2)

    def packed(*tensors):
        return packed_attention(
            None, *tensors, None, attention_layout=AttentionLayout(tuple(lengths)), scaling=0.2, sliding_window=window
        )[0]

    for found, expected in zip(with_gradients(packed, dtype), with_gradients(dense, torch.float64), strict=True):
        assert (found - expected).norm() <= tolerance * expected.norm()
