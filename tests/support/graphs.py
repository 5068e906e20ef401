"""CUDA graphs on a CPU. Like a real one, a graph replays kernels on fixed memory, and no Python around them."""

import contextlib
from unittest import mock

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from vidllm.model.ops import range_attention

aten = torch.ops.aten


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.overwritten = [], []

    def __torch_dispatch__(self, kernel, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        is_masked = kernel is aten.index.Tensor and any(i is not None and i.dtype == torch.bool for i in args[1])
        has_unknown_shape = torch.Tag.dynamic_output_shape in kernel.tags and kernel is not aten.index.Tensor
        assert not (is_masked or has_unknown_shape or torch.Tag.data_dependent_output in kernel.tags), (
            f"{kernel} waits."
        )
        assert kernel is not aten.lift_fresh.default or not args[0].ndim, "A tensor comes from the host."
        if kernel.is_view or torch.Tag.inplace_view in kernel.tags:
            return kernel(*args, **kwargs)
        for argument, given in zip(kernel._schema.arguments, args, strict=False):
            if argument.is_write:
                self.overwritten += [(tensor.data, tensor.clone()) for tensor in tree_leaves(given)]
        result = kernel(*args, **kwargs)
        self.kernels.append((kernel, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, result))))
        return result

    def replay(self):
        for kernel, args, kwargs, result in self.kernels:
            for place, value in zip(tree_leaves(result), tree_leaves(kernel(*args, **kwargs)), strict=True):
                if isinstance(place, torch.Tensor) and place is not value:
                    place.copy_(value)


class _NoReading(TorchFunctionMode):
    def __torch_function__(self, function, _, args=(), kwargs=None):
        assert function not in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.cpu), f"{function} waits."
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def _recording(*_):
    with _NoReading(), Tape() as tape:
        yield tape
    for tensor, before in reversed(tape.overwritten):  # Recorded work does not run.
        tensor.copy_(before)


@contextlib.contextmanager
def _rehearsing():
    yield


def _varlen(query, key, value, ends, _, longest, __, scale, window_size):
    places = torch.arange(len(query))
    sequences, behind = torch.bucketize(places, ends, right=True), places[:, None] - places
    reach = longest if window_size[0] < 0 else window_size[0]
    mask = (sequences[:, None] == sequences) & (behind >= 0) & (behind <= reach)
    heads = [tensor.transpose(0, 1) for tensor in (query, key, value)]
    return F.scaled_dot_product_attention(*heads, mask, scale=scale).transpose(0, 1)


def _in_one_block(query, pool, *more, attend=range_attention._attend):
    everything = mock.patch.object(range_attention, "_blocks", return_value=[(slice(None), 0, len(pool.keys))])
    with everything, torch._C.DisableTorchFunction():
        return attend(query, pool, *more)


@contextlib.contextmanager
def emulated_graphs():
    """Put these graphs in the place of CUDA's, with attention that reads its bounds from tensors as the kernels do."""
    graphs = {"recording": _recording, "rehearsing": _rehearsing}
    with (
        mock.patch.multiple("vidllm.model.generation.loop", **graphs),
        mock.patch.multiple("vidllm.model.replayed_decoder", **graphs),
        mock.patch("torch.cuda.graph_pool_handle"),
        mock.patch("vidllm.inference.generator.has_range_kernel"),
        mock.patch("vidllm.model.ops.attention.varlen_attn", _varlen),
        mock.patch.object(range_attention, "_attend", _in_one_block),
    ):
        yield
