"""Qwen3.5's linear attention on a packed micro-batch: a short convolution, the gated delta rule and a gated norm.

Each sequence has a state of its own. A branch begins with its prefix's state, and an answer with its prompt's.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import ACT2FN

from vidllm.model.ops.delta_rule import gated_delta_rule, normalised
from vidllm.model.ops.kv_cache import AnswerCache, KVCache, RecurrentState
from vidllm.model.ops.linear import project_each
from vidllm.types import AttentionLayout


class Tokens(NamedTuple):
    """What a layer has projected from the tokens of some sequences, end to end."""

    mixed: torch.Tensor  # [tokens, channels]; queries, keys and values before the convolution
    g: torch.Tensor  # [tokens, heads], in fp32; the logarithm of the decay
    beta: torch.Tensor  # [tokens, heads]


class Kernels:
    """The three operations, in plain torch. Their inputs have sequences of these `lengths` end to end."""

    def convolve(self, layer: Any, mixed: torch.Tensor, lengths: tuple[int, ...]) -> torch.Tensor:
        """Return the activated convolution. Each sequence has zeros before it."""
        padded = (F.pad(part.T, (layer.conv_kernel_size - 1, 0)) for part in mixed.split(lengths) if len(part))
        convolved = [F.conv1d(part, layer.conv1d.weight, groups=layer.conv_dim).T for part in padded]
        return ACT2FN[layer.activation](torch.cat(convolved))

    def recur(
        self, inputs: Sequence[torch.Tensor], lengths: tuple[int, ...], first: torch.Tensor | None, keeps: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Take query, key, value, g and beta. Return the outputs, and if it `keeps` them each sequence's last state."""
        outputs = []
        states = []
        for number, parts in enumerate(zip(*(tensor.split(lengths) for tensor in inputs), strict=True)):
            state = None if first is None else first[number : number + 1]
            if state is None or lengths[number]:
                query, key, value, g, beta = (part[None] for part in parts)
                output, state = gated_delta_rule(query, key, value, g, beta, state)
                outputs.append(output[0])
            states += [state] * keeps
        return torch.cat(outputs), torch.cat(states) if keeps else None

    def normalise(self, layer: Any, outputs: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        """Return the gated norm of [tokens * heads, width]."""
        return layer.norm(outputs, gate)


def pack_linear_attention(layers: Sequence[nn.Module], kernels: Kernels | None = None) -> None:
    """Make linear attention take packed samples, which transformers' own would join by its state."""
    for layer in layers:
        if linear := getattr(layer, "linear_attn", None):
            linear.forward = partial(_forward, linear, kernels or Kernels())


def _forward(
    layer: Any,
    kernels: Kernels,
    hidden_states: torch.Tensor,
    attention_layout: AttentionLayout,
    kv_cache: KVCache | AnswerCache | None = None,
    **_: Any,
) -> torch.Tensor:
    hidden = hidden_states.squeeze(0)
    mixed, a, b, gate = project_each(hidden, [layer.in_proj_qkv, layer.in_proj_a, layer.in_proj_b, layer.in_proj_z])
    tokens = Tokens(mixed, -layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias), b.sigmoid())
    if isinstance(kv_cache, AnswerCache):
        kernels = Kernels()  # A CUDA graph may be recording, and the fused norm tunes itself on a first call.
        outputs = _one_token_each(layer, tokens, kv_cache.next_state())
    elif kv_cache:
        first = kv_cache.first_states()
        outputs, last = _sequences(layer, kernels, tokens, tuple(kv_cache.lengths), first, kv_cache.is_kept)
        kv_cache.states += [last] if last else []
    elif attention_layout.branches:
        outputs = _with_branches(layer, kernels, tokens, attention_layout)
    else:
        outputs = _sequences(layer, kernels, tokens, attention_layout.lengths, None, keeps=False)[0]
    gate = gate.view(-1, layer.head_v_dim)
    return layer.out_proj(kernels.normalise(layer, outputs.flatten(0, 1), gate).view(1, len(hidden), -1))


def _with_branches(layer: Any, kernels: Kernels, tokens: Tokens, layout: AttentionLayout) -> torch.Tensor:
    """Run all prefixes, with the sequences that have no branch, and then all branches from the prefixes' states."""
    prefixes = tuple(length - sum(branches) for length, branches in layout.sequences())
    rests = tuple(map(sum, layout.branches))
    parts = [tensor.split([size for pair in zip(prefixes, rests, strict=True) for size in pair]) for tensor in tokens]
    before = Tokens(*(torch.cat(of_tensor[0::2]) for of_tensor in parts))
    after = Tokens(*(torch.cat(of_tensor[1::2]) for of_tensor in parts))
    of_prefixes, states = _sequences(layer, kernels, before, prefixes, None, keeps=True)
    assert states is not None
    counts = list(map(len, layout.branches))
    first = RecurrentState(*(_repeated(tensor, counts) for tensor in states))
    lengths = tuple(length for branches in layout.branches for length in branches)
    of_branches, _ = _sequences(layer, kernels, after, lengths, first, keeps=False)
    return torch.cat(
        [part for pair in zip(of_prefixes.split(prefixes), of_branches.split(rests), strict=True) for part in pair]
    )


def _repeated(tensor: torch.Tensor, counts: Sequence[int]) -> torch.Tensor:
    """Repeat each row so many times. `repeat_interleave` would need the counts on the device, and wait for it."""
    return torch.cat([row.expand(count, *row.shape) for row, count in zip(tensor.unbind(), counts, strict=True)])


def _sequences(
    layer: Any, kernels: Kernels, tokens: Tokens, lengths: tuple[int, ...], first: RecurrentState | None, keeps: bool
) -> tuple[torch.Tensor, RecurrentState | None]:
    """Return the outputs [tokens, heads, width], and if it `keeps` them the sequences' last states."""
    reach = layer.conv_kernel_size - 1
    mixed = tokens.mixed
    with_earlier = lengths
    if first:  # The convolution also sees each sequence's last inputs before these, and its outputs there are dropped.
        mixed = torch.cat([part for pair in zip(first.inputs, mixed.split(lengths), strict=True) for part in pair])
        with_earlier = tuple(reach + length for length in lengths)
    convolved = kernels.convolve(layer, mixed, with_earlier)
    if first:
        convolved = torch.cat(convolved.split([size for length in lengths for size in (reach, length)])[1::2])
    inputs = *_heads(layer, convolved), tokens.g, tokens.beta
    outputs, matrices = kernels.recur(inputs, lengths, first.matrices if first else None, keeps)
    if matrices is None:
        return outputs, None
    ends = (part[-reach:] for part in mixed.split(with_earlier))
    return outputs, RecurrentState(torch.stack([F.pad(end, (0, 0, reach - len(end), 0)) for end in ends]), matrices)


def _one_token_each(layer: Any, tokens: Tokens, state: RecurrentState) -> torch.Tensor:
    """Return the outputs [sequences, heads, width] of a token in each sequence, and move their states on in place."""
    mixed, g, beta = tokens
    inputs = torch.cat([state.inputs, mixed[:, None]], 1)
    state.inputs.copy_(inputs[:, 1:])
    convolved = (inputs.float() * layer.conv1d.weight[:, 0].T).sum(1).to(mixed.dtype)
    query, key, value = (tensor.float()[:, :, None] for tensor in _heads(layer, ACT2FN[layer.activation](convolved)))
    group = layer.num_v_heads // layer.num_k_heads
    query = normalised(query, layer.head_k_dim**-0.5).repeat_interleave(group, 1)
    key = normalised(key, 1).repeat_interleave(group, 1)
    matrices = state.matrices.mul_(g.exp()[..., None, None])
    matrices.addcmul_(key.mT, (value - key @ matrices) * beta[..., None, None])
    return (query @ matrices).squeeze(2).to(mixed.dtype)


def _heads(layer: Any, convolved: torch.Tensor) -> list[torch.Tensor]:
    """Return the queries, keys and values [tokens, heads, width] in the activated convolution."""
    parts = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
    widths = layer.head_k_dim, layer.head_k_dim, layer.head_v_dim
    return [part.unflatten(1, (-1, width)) for part, width in zip(parts, widths, strict=True)]
