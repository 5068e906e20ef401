"""Keep layers' inputs on the CPU between forward and backward, copying while the GPU computes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# The pinned allocator rounds up to a power of two. Blocks of one such size waste nothing and serve any length.
_BLOCK_BYTES = 1 << 26


class ActivationOffloader:
    """Offloads the activations of one forward pass to the CPU, and fetches them back for its backward pass.

    Each copy runs on a side stream, and the compute stream waits for it one layer later.
    """

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._leaving: torch.Tensor | None = None
        self._last: _Entry | None = None

    @contextmanager
    def offload(self, tensor: torch.Tensor) -> Iterator[None]:
        """Where autograd saves this tensor, save a copy on the host instead."""
        place = tensor.data_ptr(), tensor.shape

        def pack(saved: torch.Tensor) -> Any:
            return self._send(saved) if (saved.data_ptr(), saved.shape) == place else saved.detach()

        def unpack(packed: Any) -> torch.Tensor:
            return self._receive(packed) if isinstance(packed, _Entry) else packed

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield

    def wait_for_copy(self) -> None:
        """Make the compute stream wait for the pending copy to the CPU, then drop the reference to the GPU tensor.

        The allocator can reuse that memory at once, which `record_stream` would delay.
        """
        if self._leaving is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._leaving = None

    def finish_forward(self) -> None:
        """Wait for the last copy. From here on, only the autograd graph holds the offloaded tensors."""
        self.wait_for_copy()
        self._last = None

    def _send(self, tensor: torch.Tensor) -> "_Entry":
        self.wait_for_copy()
        self._leaving = tensor.detach().contiguous()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            blocks = [
                torch.empty(_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)[: len(part)].copy_(
                    part, non_blocking=True
                )
                for part in _blocks(self._leaving)
            ]
        self._last = _Entry(blocks, tensor, before=self._last)
        return self._last

    def _receive(self, entry: "_Entry") -> torch.Tensor:
        self._fetch(entry)
        torch.cuda.current_stream().wait_stream(self._stream)
        if entry.before:
            self._fetch(entry.before)
        tensor = entry.fetched
        entry.fetched = None
        assert tensor is not None
        return tensor

    def _fetch(self, entry: "_Entry") -> None:
        if entry.fetched is None:
            entry.fetched = torch.empty(entry.shape, dtype=entry.dtype, device=entry.device)
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for part, block in zip(_blocks(entry.fetched), entry.blocks, strict=True):
                    part.copy_(block, non_blocking=True)


class _Entry:
    def __init__(self, blocks: list[torch.Tensor], like: torch.Tensor, before: "_Entry | None") -> None:
        self.blocks = blocks
        self.shape = like.shape
        self.dtype = like.dtype
        self.device = like.device
        self.before = before
        """The one that backward needs next."""
        self.fetched: torch.Tensor | None = None


def _blocks(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(_BLOCK_BYTES)
