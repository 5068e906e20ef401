"""What tokens leave for the tokens after them: attention's keys and values, and linear attention's states.

Caches form a tree. A sequence of one continues a sequence of its parent, whose keys it reads and never copies. So a
video's keys are stored once, under its questions, and a question's once, under its answers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from vidllm.compat.torch import to_device
from vidllm.model.ops.range_attention import Pool


class RecurrentState(NamedTuple):
    """What one layer of linear attention has kept of each of some sequences."""

    inputs: torch.Tensor  # [sequences, the convolution's width - 1, channels]
    matrices: torch.Tensor  # [sequences, heads, key width, value width], in fp32


class KVCache:
    """Holds some sequences. One forward pass, which has them end to end, fills it."""

    def __init__(
        self,
        lengths: Sequence[int],
        device: torch.device,
        parent: "KVCache | None" = None,
        parents: Sequence[int] = (),
        is_kept: bool = True,
    ) -> None:
        """`parents` says which sequence of `parent` each continues. Nothing can continue a cache that is not kept."""
        self.lengths = list(lengths)
        self.parent = parent
        self.parents = list(parents)
        self.is_kept = is_kept
        self.pools: list[Pool] = []
        """One for each attention call of the pass. Under sequence parallelism they have this rank's heads alone."""
        self.states: list[RecurrentState] = []
        self._attention_calls = 0
        self._linear_calls = 0
        ends = np.cumsum(self.lengths)
        self.spans: np.ndarray = np.stack([ends - self.lengths, ends])[None]
        """[ancestors and itself, start and end, sequences]: where each sequence's keys are."""
        if parent:
            self.spans = np.concatenate([parent.spans[..., self.parents], self.spans])
        ranges = self.spans.repeat(self.lengths, -1).astype(np.int32)
        ranges[-1, 1] = np.arange(1, ends[-1] + 1)
        self.ranges = to_device(np.ascontiguousarray(ranges), device)
        """The same for each token of the pass, which reads its own sequence up to itself."""

    def add_keys(self, key: torch.Tensor, value: torch.Tensor) -> list[Pool]:
        """Take the next attention call's keys and values, and return the pools that its queries read."""
        # They are copied, since they may share their memory with the queries.
        pool = Pool(*(tensor.clone(memory_format=torch.contiguous_format) for tensor in (key, value)))
        if self.is_kept:
            self.pools.append(pool)
        self._attention_calls += 1
        return [*_pools(self.parent, self._attention_calls - 1), pool]

    def first_states(self) -> RecurrentState | None:
        """Return the states with which the sequences begin the next layer of linear attention, if they have any."""
        self._linear_calls += 1
        if not self.parent:
            return None
        parents = to_device(np.array(self.parents), self.ranges.device)
        return RecurrentState(*(tensor[parents] for tensor in self.parent.states[self._linear_calls - 1]))


class AnswerCache:
    """Holds answers that grow by a token in each pass. Its tensors change in place, so that a pass can be replayed."""

    def __init__(self, parent: KVCache, parents: Sequence[int], capacity: int) -> None:
        """Each answer continues a sequence of `parent`, and has room for `capacity` tokens."""
        self.parent = parent
        self.capacity = capacity
        device = parent.ranges.device
        index = to_device(np.array(parents), device)
        empty = np.tile(np.arange(len(parents)) * capacity, (1, 2, 1))
        ranges = np.concatenate([parent.spans[..., list(parents)], empty])
        self.ranges = to_device(np.ascontiguousarray(ranges, np.int32), device)
        self._pools = [
            Pool(*(tensor.new_zeros(len(parents) * capacity, *tensor.shape[1:]) for tensor in pool))
            for pool in parent.pools
        ]
        self._states = [RecurrentState(*(tensor[index] for tensor in state)) for state in parent.states]

    def begin_pass(self) -> None:
        """Give each answer a place for one more token."""
        self._slots = self.ranges[-1, 1].long()
        self.ranges[-1, 1].add_(1)
        self._next_pools = enumerate(self._pools)
        self._next_states = iter(self._states)

    def add_keys(self, key: torch.Tensor, value: torch.Tensor) -> list[Pool]:
        """Take the next attention call's keys and values, and return the pools that its queries read."""
        call, pool = next(self._next_pools)
        pool.keys.index_copy_(0, self._slots, key)
        pool.values.index_copy_(0, self._slots, value)
        return [*_pools(self.parent, call), pool]

    def next_state(self) -> RecurrentState:
        """Return the state of the next layer of linear attention, which that changes in place."""
        return next(self._next_states)

    def skip(self, is_skipped: torch.Tensor) -> None:
        """Stop reading the prompts of these answers, whose outputs then mean nothing."""
        starts, ends = self.ranges[:-1].unbind(1)
        starts.copy_(ends.where(is_skipped, starts))

    def resize(self, kept: torch.Tensor, capacity: int) -> None:
        """Keep only the answers with these indices, each with room for at least as many tokens as before."""
        starts, ends = self.ranges[-1][:, kept]
        new_starts = torch.arange(len(kept), dtype=torch.int32, device=kept.device) * capacity
        self.ranges = torch.cat(
            [self.ranges[:-1, :, kept], torch.stack([new_starts, new_starts + ends - starts])[None]]
        )
        padding = (0, 0, 0, 0, 0, capacity - self.capacity)
        for number, pool in enumerate(self._pools):
            by_answer = (tensor.unflatten(0, (-1, self.capacity))[kept] for tensor in pool)
            self._pools[number] = Pool(*(F.pad(tensor, padding).flatten(0, 1) for tensor in by_answer))
        for number, state in enumerate(self._states):
            self._states[number] = RecurrentState(*(tensor[kept] for tensor in state))
        self.capacity = capacity


def _pools(cache: KVCache | None, call: int) -> list[Pool]:
    """Return one attention call's pools in a cache's ancestors and in itself."""
    return [*_pools(cache.parent, call), cache.pools[call]] if cache else []
