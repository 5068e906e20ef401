"""A mixture's SwiGLU or GeGLU experts as grouped matrix products, with their adapters.

The tokens are sorted by expert on the device, so no step waits for the host. Of a token's copies, only the first
product's output is kept for backward, which gathers the rest again.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import GELUTanh

from vidllm.model.expert_lora import WRAPPERS, adapter_of, experts_in

ALIGNMENT = 8
"""The grouped products need widths that are multiples of this."""
_COMPILED_ELEMENTS = 1 << 24
"""From so many values on, the activation and the sums are compiled. For fewer, that would not pay for its time."""


class _Routing(NamedTuple):
    """Where the tokens' copies are, once they are sorted by expert."""

    tokens: torch.Tensor  # [copies]; the token of each
    places: torch.Tensor  # [tokens, experts for each]; the place of each copy
    ends: torch.Tensor  # [experts], in int32; where each expert's copies end
    weights: torch.Tensor  # [copies]; the router's weight of each

    @classmethod
    def of(cls, chosen: torch.Tensor, weights: torch.Tensor, experts: int) -> "_Routing":
        ids, order = chosen.flatten().sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        ends = torch.searchsorted(ids, torch.arange(experts, device=ids.device), right=True, out_int32=True)
        return cls(order // chosen.shape[1], places.view(chosen.shape), ends, weights.flatten()[order])

    def copied(self, of_tokens: torch.Tensor) -> torch.Tensor:
        """Return each copy's row."""
        return of_tokens.index_select(0, self.tokens)

    def summed(self, of_copies: torch.Tensor, compiles: bool) -> torch.Tensor:
        """Return the sum of each token's copies. It is added up in fp32, in a fixed order."""
        if compiles:
            return _kernel(_sum_of_rows, compiles)(of_copies, self.places)
        return F.embedding_bag(self.places, of_copies, mode="sum")


class _Projection(NamedTuple):
    """A stacked weight, and its adapter's factors if it has one."""

    weight: torch.Tensor  # [experts, outputs, inputs]
    down: Any  # [experts, rank, inputs]
    up: Any  # [experts, outputs, rank]

    def apply(self, inputs: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        outputs = _grouped(inputs, self.weight.mT, ends)
        if self.down is not None:
            outputs += _grouped(_grouped(inputs, self.down.mT, ends), self.up.mT, ends)
        return outputs

    def backward(
        self, gradient: torch.Tensor, make_inputs: Callable[[], torch.Tensor], ends: torch.Tensor, trains: bool
    ) -> tuple[torch.Tensor, tuple[torch.Tensor | None, ...]]:
        """Return the gradient of the inputs, and those of the three fields. The weight has one if it `trains`."""
        of_weight = _grouped(gradient.T, make_inputs(), ends) if trains else None
        if self.down is None:
            return _grouped(gradient, self.weight, ends), (of_weight, None, None)
        inputs = make_inputs()
        of_narrow = _grouped(gradient, self.up, ends)
        of_down = _grouped(of_narrow.T, inputs, ends)
        of_up = _grouped(gradient.T, _grouped(inputs, self.down.mT, ends), ends)
        del inputs
        of_inputs = _grouped(gradient, self.weight, ends)
        of_inputs += _grouped(of_narrow, self.down, ends)
        return of_inputs, (of_weight, of_down, of_up)


def fuse_experts(layers: Sequence[nn.Module], compiles: bool) -> None:
    """Let these decoder layers' experts take this path. `compiles` says whether Triton is there."""
    for experts in experts_in(layers):
        experts.forward = partial(_forward, experts, compiles)


def _forward(
    experts: Any, compiles: bool, hidden: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    first, second = (_projection(experts, name) for name in WRAPPERS)
    if not experts.training and first.down is None and chosen.numel() < experts.num_experts:
        return type(experts).forward(experts, hidden, chosen, weights)  # It has a faster way for a decoding step.
    compiles = compiles and chosen.numel() * first.weight.shape[1] >= _COMPILED_ELEMENTS
    return _Experts.apply(hidden, chosen, weights, compiles, isinstance(experts.act_fn, GELUTanh), *first, *second)


def _projection(experts: nn.Module, name: str) -> _Projection:
    if not (adapter := adapter_of(experts, name)):
        return _Projection(getattr(experts, name), None, None)
    down, up = adapter.factors()
    padding = -down.shape[1] % ALIGNMENT
    return _Projection(getattr(experts, name), F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding)).contiguous())


class _Experts(torch.autograd.Function):
    """Saves the stacked weights themselves, and no view of one, so that ZeRO-3 can release them until backward."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        hidden, chosen, weights, ctx.compiles, ctx.is_gelu, *tensors = arguments
        first = _Projection(*tensors[:3])
        second = _Projection(*tensors[3:])
        routing = _Routing.of(chosen, weights, len(first.weight))
        both = first.apply(routing.copied(hidden), routing.ends)
        ctx.save_for_backward(hidden, both, *routing, *tensors)
        gated = _kernel(_gated, ctx.compiles)(both, routing.weights, ctx.is_gelu)
        outputs = second.apply(gated, routing.ends)
        del gated
        return routing.summed(outputs, ctx.compiles)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gradient,) = gradients
        hidden, both, *saved = ctx.saved_tensors
        routing = _Routing(*saved[:4])
        first = _Projection(*saved[4:7])
        second = _Projection(*saved[7:])
        trains = ctx.needs_input_grad[5::3]
        gated = partial(_kernel(_gated, ctx.compiles), both, routing.weights, ctx.is_gelu)
        of_gated, of_second = second.backward(routing.copied(gradient), gated, routing.ends, trains[1])
        of_both, of_weights = _kernel(_gated_backward, ctx.compiles)(both, routing.weights, ctx.is_gelu, of_gated)
        del of_gated
        of_copies, of_first = first.backward(of_both, partial(routing.copied, hidden), routing.ends, trains[0])
        of_hidden = routing.summed(of_copies, ctx.compiles)
        return of_hidden, None, of_weights[routing.places], None, None, *of_first, *of_second


def _grouped(left: torch.Tensor, right: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Return each expert's product. A weight that is part of a flat buffer may begin where the kernel cannot read."""
    return F.grouped_mm(left, right.clone() if right.data_ptr() % 16 else right, offs=ends)


def _activated(gate: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    return F.gelu(gate, approximate="tanh") if is_gelu else F.silu(gate)


def _gated(both: torch.Tensor, weights: torch.Tensor, is_gelu: bool) -> torch.Tensor:
    """Return the gated activation times the router's weights, which cost less here than on the wider output."""
    gate, up = both.float().chunk(2, 1)
    return (_activated(gate, is_gelu) * up * weights[:, None]).to(both.dtype)


def _gated_backward(
    both: torch.Tensor, weights: torch.Tensor, is_gelu: bool, gradient: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gradients of `_gated`'s two tensors."""
    gate, up = both.float().chunk(2, 1)
    activated = _activated(gate, is_gelu)
    weighted = gradient.float() * weights[:, None]
    if is_gelu:
        of_gate = torch.ops.aten.gelu_backward(weighted * up, gate, approximate="tanh")
    else:
        of_gate = torch.ops.aten.silu_backward(weighted * up, gate)
    of_both = torch.cat([of_gate.to(both.dtype), (weighted * activated).to(both.dtype)], 1)
    return of_both, (gradient * activated * up).sum(1).to(weights.dtype)


def _sum_of_rows(rows: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Return what `embedding_bag` does, whose kernel reads one value at a time."""
    return reduce(torch.add, [rows[column].float() for column in places.unbind(1)]).to(rows.dtype)


@cache
def _kernel(function: Callable[..., Any], compiles: bool) -> Callable[..., Any]:
    """Compiled, none of the three functions above makes an fp32 copy."""
    return torch.compile(function) if compiles else function
