"""Qwen3.5's linear attention, the gated delta rule, for packed samples and without kernels of its own.

Without the flash-linear-attention package, transformers runs dozens of small kernels for every 64 tokens, and its
backward pass takes time that grows with the square of the length. Here all chunks are computed at once, but for one
small product each, which hands the state on.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from vidllm.compat.transformers import delta_rule_function
from vidllm.model.ops.kv_cache import AnswerCache, KVCache, RecurrentState
from vidllm.types import AttentionLayout

_HAS_KERNELS = find_spec("fla") is not None
_CHUNK = 128
_SEGMENT = 16384
"""How many tokens' intermediate values are in memory at a time."""


def keep_linear_attention_apart(layers: Sequence[nn.Module]) -> None:
    """Make linear attention take packed samples one by one, since its state and its convolution would join them."""
    for layer in layers:
        if linear := getattr(layer, "linear_attn", None):
            linear.forward = partial(_sample_by_sample, linear, linear.forward)


def gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Stand in for transformers' function on one sequence, normalise queries and keys, and return the last state too.

    The first three are [1, tokens, heads, width]. `g`, the logarithm of the decay, and `beta` are [1, tokens, heads].
    """
    group = value.shape[2] // key.shape[2]
    if group > 1:
        query = query.repeat_interleave(group, 2)
        key = key.repeat_interleave(group, 2)
    zeros = value.new_zeros(value.shape[2], key.shape[3], value.shape[3], dtype=torch.float32)
    state = zeros if initial_state is None else initial_state[0]
    run: Any = partial(checkpoint, _segment, use_reentrant=False) if torch.is_grad_enabled() else _segment
    outputs = []
    for parts in zip(*(tensor.squeeze(0).split(_SEGMENT) for tensor in (query, key, value, g, beta)), strict=True):
        output, state = run(*parts, state)
        outputs.append(output)
    return torch.cat(outputs)[None], state[None]


def _sample_by_sample(
    module: nn.Module,
    forward: Callable[..., torch.Tensor],
    hidden_states: torch.Tensor,
    attention_layout: AttentionLayout,
    kept_attention: object = None,
    head_groups: int = 1,
    kv_cache: KVCache | AnswerCache | None = None,
    **options: Any,
) -> torch.Tensor:
    if kv_cache:
        return _with_cache(module, hidden_states[0], kv_cache)[None]
    with nullcontext() if hidden_states.is_cuda and _HAS_KERNELS else delta_rule_function(module, gated_delta_rule):
        outputs = [forward(sample, **options) for sample in hidden_states.split(list(attention_layout.lengths), 1)]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


def _with_cache(module: Any, hidden: torch.Tensor, cache: KVCache | AnswerCache) -> torch.Tensor:
    """Run the whole layer on [tokens, hidden], from the cache's states, and leave the new ones there."""
    mixed = module.in_proj_qkv(hidden)
    g = -module.A_log.float().exp() * F.softplus(module.in_proj_a(hidden).float() + module.dt_bias)
    beta = module.in_proj_b(hidden).sigmoid()
    if isinstance(cache, AnswerCache):
        output = _one_token_each(module, mixed, g, beta, cache.next_state())
    else:
        outputs = []
        states = []
        for *parts, first in zip(
            *(t.split(cache.lengths) for t in (mixed, g, beta)), cache.first_states(), strict=True
        ):
            of_sequence, state = _sequence(module, parts, first)
            outputs.append(of_sequence)
            if cache.is_kept:
                states.append(state)
        if states:
            cache.states.append(RecurrentState(*map(torch.stack, zip(*states, strict=True))))
        output = torch.cat(outputs)
    gate = module.in_proj_z(hidden).view(-1, module.head_v_dim)
    return module.out_proj(module.norm(output.flatten(0, 1), gate).view(len(hidden), -1))


def _sequence(
    module: Any, parts: Sequence[torch.Tensor], first: RecurrentState | None
) -> tuple[torch.Tensor, RecurrentState]:
    """Return one sequence's outputs [tokens, heads, width], and its last state."""
    mixed, g, beta = parts
    if first and not len(mixed):
        return mixed.new_empty(0, module.num_v_heads, module.head_v_dim), first
    earlier = first.inputs if first else mixed.new_zeros(module.conv_kernel_size - 1, mixed.shape[1])
    inputs = torch.cat([earlier, mixed])
    convolved = F.conv1d(inputs.T[None], module.conv1d.weight, groups=module.conv_dim)[0].T
    query, key, value = (tensor[None] for tensor in _heads(module, convolved))
    output, matrices = gated_delta_rule(query, key, value, g[None], beta[None], first.matrices[None] if first else None)
    return output[0], RecurrentState(inputs[len(mixed) :].clone(), matrices[0])


def _one_token_each(
    module: Any, mixed: torch.Tensor, g: torch.Tensor, beta: torch.Tensor, state: RecurrentState
) -> torch.Tensor:
    """Return the outputs [sequences, heads, width] of a token in each sequence, and move their states on in place."""
    inputs = torch.cat([state.inputs, mixed[:, None]], 1)
    state.inputs.copy_(inputs[:, 1:])
    convolved = (inputs.float() * module.conv1d.weight[:, 0].T).sum(1).to(mixed.dtype)
    query, key, value = (tensor.float()[:, :, None] for tensor in _heads(module, convolved))
    group = module.num_v_heads // module.num_k_heads
    query = _normalised(query, module.head_k_dim**-0.5).repeat_interleave(group, 1)
    key = _normalised(key, 1).repeat_interleave(group, 1)
    matrices = state.matrices.mul_(g.exp()[..., None, None])
    matrices.addcmul_(key.mT, (value - key @ matrices) * beta[..., None, None])
    return (query @ matrices).squeeze(2).to(mixed.dtype)


def _heads(module: Any, convolved: torch.Tensor) -> list[torch.Tensor]:
    """Return the queries, keys and values [tokens, heads, width] in the convolution's output."""
    parts = ACT2FN[module.activation](convolved).split([module.key_dim, module.key_dim, module.value_dim], 1)
    widths = module.head_k_dim, module.head_k_dim, module.head_v_dim
    return [part.unflatten(1, (-1, width)) for part, width in zip(parts, widths, strict=True)]


def _segment(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    first: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the outputs and the last state. The state, the decays and the inverse are in fp32, as in those kernels."""
    low = torch.bfloat16 if value.dtype == torch.bfloat16 else torch.float32
    q, k, v = (_in_chunks(tensor.to(low)) for tensor in (query, key, value))
    q = _normalised(q, q.shape[-1] ** -0.5)
    k = _normalised(k, 1)
    decay = _in_chunks(g.float()[..., None]).cumsum(2)
    beta = _in_chunks(beta.float()[..., None])
    identity = torch.eye(_CHUNK, device=q.device)
    between = (decay - decay.mT + torch.full_like(identity, -torch.inf).triu(1)).exp()  # From each earlier token.

    # A token writes `written - erased @ state`, once the earlier writes of its own chunk are taken into account.
    inverse = torch.linalg.solve_triangular(k @ k.mT * (between * beta), identity, upper=False, unitriangular=True)
    written = (inverse * beta.mT).to(low) @ v
    erased = (inverse * (beta * decay.exp()).mT).to(low) @ k
    at_end = (k * (decay[:, :, -1:] - decay).exp().to(low)).mT
    carried = decay[:, :, -1:].exp() * torch.eye(k.shape[-1], device=k.device) - at_end @ erased
    states = _Recurrence.apply(carried, (at_end @ written).float(), first)

    before = states[:-1].to(low)
    output = (q * decay.exp().to(low)) @ before + (q @ k.mT * between.to(low)) @ (written - erased @ before)
    return output.transpose(1, 2).flatten(0, 1)[: len(value)].to(value.dtype), states[-1].clone()


def _in_chunks(tensor: torch.Tensor) -> torch.Tensor:
    """Map [tokens, heads, width] to [chunks, heads, tokens, width]. Tokens of zeros leave the state as it is."""
    padded = F.pad(tensor, (0, 0, 0, 0, 0, -len(tensor) % _CHUNK))
    return padded.unflatten(0, (-1, _CHUNK)).transpose(1, 2).contiguous()


def _normalised(tensor: torch.Tensor, length: float) -> torch.Tensor:
    """Scale each vector to a length. With this epsilon, an RMS norm is transformers' L2 norm times a constant."""
    width = tensor.shape[-1]
    return F.rms_norm(tensor, (width,), eps=1e-6 / width) * (length * width**-0.5)


class _Recurrence(torch.autograd.Function):
    """Gives all of `states[i + 1] = factors[i] @ states[i] + terms[i]`, with one kernel for each step either way."""

    @staticmethod
    def forward(ctx: Any, factors: torch.Tensor, terms: torch.Tensor, first: torch.Tensor) -> torch.Tensor:
        states = torch.cat([first[None], terms])
        rows = states.unbind()
        for factor, before, after in zip(factors.unbind(), rows, rows[1:], strict=False):
            after.baddbmm_(factor, before)
        ctx.save_for_backward(factors, states)
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        factors, states = ctx.saved_tensors
        totals = gradients[0].clone(memory_format=torch.contiguous_format)
        rows = totals.unbind()
        for factor, before, after in reversed(list(zip(factors.mT.unbind(), rows, rows[1:], strict=False))):
            before.baddbmm_(factor, after)
        return totals[1:] @ states[:-1].mT, totals[1:], totals[0]
