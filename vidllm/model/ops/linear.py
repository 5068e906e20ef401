"""Linear layers in training: with LoRA adapters fused in, and optionally in FP8 or from 4-bit weights.

peft makes an adapter's whole output, scales it and adds it, each in a pass over memory. Here the adapter's second
product adds into the layer's output.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

from vidllm.model.ops import fp8


def fuse_adapters(layers: Sequence[nn.Module], in_fp8: Sequence[nn.Module] = ()) -> None:
    """Fuse the adapters of these decoder layers, and let the linear layers `in_fp8` train in FP8."""
    for linear in in_fp8:
        linear.forward = partial(_in_training, linear.forward, linear, None, True)
    for adapter in _fusable_adapters(layers):
        base = adapter.base_layer
        adapter.forward = partial(_in_training, adapter.forward, base, adapter, base in in_fp8)


def fuse_tower_adapters(blocks: Sequence[nn.Module]) -> None:
    """Fuse the adapters of a tower's blocks, which stay in evaluation mode while they train."""
    for adapter in _fusable_adapters(blocks):
        adapter.forward = partial(_unless_compiling, adapter.forward, adapter)


def quantized_forward(linear: Any, inputs: torch.Tensor) -> torch.Tensor:
    """Apply a layer whose weight is quantised. That is expanded for this product, and again for the backward pass's."""
    output = _Linear.apply(inputs.flatten(0, -2), linear.quantized, linear.bias, None, None, 0.0, False)
    return output.view(*inputs.shape[:-1], linear.out_features)


def project_each(inputs: torch.Tensor, layers: Sequence[Any]) -> Sequence[torch.Tensor]:
    """Apply linear layers to the same inputs. If they are plain, backward sums the inputs' gradient in its products."""
    if not inputs.requires_grad or any(type(layer) is not nn.Linear or "forward" in vars(layer) for layer in layers):
        return [layer(inputs) for layer in layers]
    parameters = (parameter for layer in layers for parameter in (layer.weight, layer.bias))
    return [output.unflatten(0, inputs.shape[:-1]) for output in _Projections.apply(inputs.flatten(0, -2), *parameters)]


def _fusable_adapters(layers: Sequence[nn.Module]) -> list[LoraLinear]:
    adapters = (module for layer in layers for module in layer.modules() if isinstance(module, LoraLinear))
    return [
        adapter
        for adapter in adapters
        if type(adapter.base_layer) is nn.Linear and isinstance(adapter.lora_dropout["default"], nn.Identity)
    ]


def _in_training(
    plain: Callable[[torch.Tensor], torch.Tensor], base: Any, adapter: Any, in_fp8: bool, inputs: torch.Tensor
) -> torch.Tensor:
    if not base.training or not inputs.numel():  # Evaluation computes as the exported model does.
        return plain(inputs)
    return _fused(base, adapter, in_fp8, inputs)


def _unless_compiling(
    plain: Callable[[torch.Tensor], torch.Tensor], adapter: Any, inputs: torch.Tensor
) -> torch.Tensor:
    return plain(inputs) if torch.compiler.is_compiling() else _fused(adapter.base_layer, adapter, False, inputs)


def _fused(base: Any, adapter: Any, in_fp8: bool, inputs: torch.Tensor) -> torch.Tensor:
    down = None
    up = None
    scaling = 0.0
    if adapter:
        down = adapter.lora_A["default"].weight
        up = adapter.lora_B["default"].weight
        scaling = adapter.scaling["default"]
    rows = inputs.reshape(-1, inputs.shape[-1])
    in_fp8 = in_fp8 and len(rows) >= fp8.LEAST_TOKENS
    weight = getattr(base, "quantized", base.weight)
    return _Linear.apply(rows, weight, base.bias, down, up, scaling, in_fp8).view(*inputs.shape[:-1], -1)


def _scaled_product(left: torch.Tensor, right: torch.Tensor, factor: float) -> torch.Tensor:
    """Return `factor * left @ right` in one kernel. An adapter's kernels take longer to launch than to run."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=factor)


class _Linear(torch.autograd.Function):
    """Saves the parameters themselves, and no view or copy of one, so that ZeRO-3 can release them until backward."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        inputs, weight, bias, down, up, ctx.scaling, in_fp8 = arguments
        ctx.quantized = None if isinstance(weight, torch.Tensor) else weight
        weight = weight.dense(inputs.dtype) if ctx.quantized else weight
        scales: tuple[torch.Tensor, ...] = ()
        if in_fp8:
            left = fp8.quantize(inputs, fp8.VALUES)
            right = fp8.quantize(weight, fp8.VALUES)
            output = fp8.product(left, right, inputs.dtype, bias)
            scales = (left.scale, right.scale)
        else:
            output = inputs @ weight.T if bias is None else torch.addmm(bias, inputs, weight.T)
        narrow = None
        if down is not None:
            narrow = _scaled_product(inputs, down.T, ctx.scaling)
            output.addmm_(narrow, up.T)
        needs_inputs = weight.requires_grad or down is not None
        ctx.save_for_backward(
            inputs if needs_inputs else None, None if ctx.quantized else weight, down, up, narrow, *scales
        )
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (gradient,) = gradients
        inputs, weight, down, up, narrow, *scales = ctx.saved_tensors
        weight = ctx.quantized.dense(gradient.dtype) if ctx.quantized else weight
        of_weight = of_down = of_up = None
        if scales:
            small = fp8.quantize(gradient, fp8.GRADIENTS)
            of_inputs = fp8.product(small, fp8.quantize_transposed(weight, fp8.VALUES, scales[1]), gradient.dtype)
            if ctx.needs_input_grad[1]:
                small = fp8.quantize_transposed(gradient, fp8.GRADIENTS, small.scale)
                of_weight = fp8.product(small, fp8.quantize_transposed(inputs, fp8.VALUES, scales[0]), gradient.dtype)
        else:
            of_inputs = gradient @ weight
            of_weight = gradient.T @ inputs if ctx.needs_input_grad[1] else None
        if down is not None:
            of_narrow = _scaled_product(gradient, up, ctx.scaling)
            of_down = of_narrow.T @ inputs
            of_up = gradient.T @ narrow
            of_inputs.addmm_(of_narrow, down)
        return of_inputs, of_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None, of_down, of_up, None, None


class _Projections(torch.autograd.Function):
    """Takes the inputs, and then each layer's weight and bias. It too saves the parameters themselves."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        inputs, *parameters = arguments
        weights = parameters[::2]
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[1::2]) else None, *weights)
        return tuple(
            inputs @ weight.T if bias is None else torch.addmm(bias, inputs, weight.T)
            for weight, bias in zip(weights, parameters[1::2], strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, *weights = ctx.saved_tensors
        trains_weights = ctx.needs_input_grad[1::2]
        trains_biases = ctx.needs_input_grad[2::2]
        of_inputs = None
        of_parameters: list[torch.Tensor | None] = [None] * (2 * len(weights))
        for group in _groups(weights):
            gradient = _joined([gradients[number] for number in group], 1)
            weight = _joined([weights[number] for number in group], 0)
            of_inputs = gradient @ weight if of_inputs is None else of_inputs.addmm_(gradient, weight)
            sizes = [len(weights[number]) for number in group]
            if any(trains_weights[number] for number in group):
                for number, part in zip(group, (gradient.T @ inputs).split(sizes), strict=True):
                    of_parameters[2 * number] = part
            for number in group:
                if trains_biases[number]:
                    of_parameters[2 * number + 1] = _sum_of_rows(gradients[number])
        return of_inputs, *of_parameters


def _groups(weights: Sequence[torch.Tensor]) -> list[list[int]]:
    """Say which layers share their backward products. Alone, a narrow one would take a whole pass over the inputs."""
    narrow = [number for number, weight in enumerate(weights) if 4 * len(weight) <= weight.shape[1]]
    wide = [[number] for number in range(len(weights)) if number not in narrow]
    return [*wide, narrow] if narrow else wide


def _joined(tensors: list[torch.Tensor], axis: int) -> torch.Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]


def _sum_of_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Sum by a product, which on a GPU takes about half as long as `sum`. Its fast kernels need eight rows."""
    return (matrix.new_ones(len(matrix), 8).T @ matrix)[0]
