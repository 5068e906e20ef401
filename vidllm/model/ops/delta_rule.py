"""The gated delta rule in plain torch. It is the CPU's path, and the reference for the fused kernels.

transformers' own runs dozens of small kernels for every 64 tokens, and its backward pass takes time that grows with the
square of the length. Here all chunks are computed at once, but for one small product each, which hands the state on.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

_CHUNK = 128
_SEGMENT = 16384
"""How many tokens' intermediate values are in memory at a time."""


def gated_delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    initial_state: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one sequence's outputs and its last state. Queries and keys are normalised here.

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
    q = normalised(q, q.shape[-1] ** -0.5)
    k = normalised(k, 1)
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


def normalised(tensor: torch.Tensor, length: float) -> torch.Tensor:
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
