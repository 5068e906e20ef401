"""Collectives with which the ranks agree on counts and decisions. Without a process group they act on one process.

They run on the CPU, in a process group of their own, so they never wait for the GPU's queue.
"""

import json
import socket
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from vidllm.compat.torch import collectives_begun, default_store
from vidllm.errors import VidllmError, format_list
from vidllm.types import ParallelDims, SequenceGroup

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(days=7)
"""The timeout where ending a stalled run is left to a watchdog, which can say why."""
_control_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
_timeouts: weakref.WeakKeyDictionary[Any, timedelta] = weakref.WeakKeyDictionary()
_sequence_groups: weakref.WeakKeyDictionary[Any, dict[int, list[Any]]] = weakref.WeakKeyDictionary()


def rank() -> int:
    """Not collective. Return this process's rank, or 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """Not collective. Return the number of ranks, or 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def open_control_group(timeout: timedelta) -> None:
    """Collective. Make the gloo group in which the functions here run, unless it exists."""
    if world_size() > 1 and dist.group.WORLD not in _control_groups:
        _control_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timeout)
        _timeouts[dist.group.WORLD] = timeout


def parallel_dims(split: int) -> ParallelDims:
    """Collective. Return this rank's place, where `split` adjacent ranks share each sample."""
    if split == 1:
        return ParallelDims(rank(), world_size())
    made = _sequence_groups.setdefault(dist.group.WORLD, {})
    if split not in made:
        timeout = _timeouts.get(dist.group.WORLD, COLLECTIVE_TIMEOUT)
        made[split] = [dist.new_subgroups(split, timeout=timeout, backend=backend)[0] for backend in (None, "gloo")]
    for_tensors, for_objects = made[split]

    def gather(value: Any) -> list[Any]:
        gathered = [None] * split
        dist.all_gather_object(gathered, value, group=for_objects)
        return gathered

    return ParallelDims(
        rank() // split, world_size() // split, SequenceGroup(rank() % split, split, for_tensors, gather)
    )


def all_gather_object(value: T, about: str) -> list[T]:
    """Collective. Return every rank's value. Ranks that are here `about` different things all get an error."""
    if world_size() == 1:
        return [value]
    open_control_group(COLLECTIVE_TIMEOUT)
    gathered: list[Any] = [None] * world_size()
    dist.all_gather_object(gathered, (about, value), group=_control_groups[dist.group.WORLD])
    topics = [topic for topic, _ in gathered]
    if len(set(topics)) > 1:
        where = (
            f"rank {format_list(r for r, t in enumerate(topics) if t == topic)} at '{topic}'"
            for topic in dict.fromkeys(topics)
        )
        raise VidllmError(f"The ranks are out of step: {'; '.join(where)}. Every rank must make the same calls.")
    return [value for _, value in gathered]


def all_reduce_max(count: int) -> int:
    """Collective. Return the largest count of any rank."""
    return max(all_gather_object(count, "all_reduce_max"))


def all_reduce_sum(amount: float) -> float:
    """Collective. Return the sum over ranks."""
    return sum(all_gather_object(amount, "all_reduce_sum"))


def any_rank(flag: bool) -> bool:
    """Collective. Say whether the flag is set on some rank, such as a request to save or stop."""
    return any(all_gather_object(flag, "any_rank"))


def pad_to_longest_rank(items: Sequence[T], filler: T) -> Iterator[T]:
    """Collective. Yield this rank's items, then `filler` until the rank with the most is done too."""
    return iter([*items, *[filler] * (all_reduce_max(len(items)) - len(items))])


# Their other names in the manual.
largest = all_reduce_max
total = all_reduce_sum
in_step = pad_to_longest_rank


class Peers(NamedTuple):
    """The ranks that must call a model as often as this one does, itself included. The default is a rank alone."""

    size: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    @classmethod
    def of(cls, dims: ParallelDims, is_sharded: bool) -> "Peers":
        """Not collective. Return all ranks while ZeRO-3 shards the model, and else the sequence group."""
        if is_sharded:
            return cls(world_size(), partial(all_gather_object, about="calling the model"))
        return cls(dims.sequence.size, dims.sequence.gather) if dims.sequence else cls()

    def any(self, flag: bool) -> bool:
        """Collective among them. Say whether the flag is set on some of them."""
        return any(self.gather(flag))

    def in_step(self, items: Sequence[T], filler: T) -> list[T]:
        """Collective among them. Return the items, and `filler` until there are as many as any of them has."""
        return [*items, *[filler] * (max(self.gather(len(items))) - len(items))]


def run_on_rank0(work: Callable[[], T], about: str) -> T:
    """Collective. Do the work on rank 0 alone; every rank gets its result, or its error."""
    result: Any = None
    try:
        result = work() if rank() == 0 else None
    except VidllmError as error:
        result = error
    result = all_gather_object(result, about)[0]
    if isinstance(result, VidllmError):
        raise result
    return result


def run_in_turns(work: Callable[[], T], about: str) -> T:
    """Collective. Return this rank's result of work that only one rank of each machine does at a time."""
    hosts = all_gather_object(socket.gethostname(), about)
    own_turn = hosts[: rank()].count(hosts[rank()])
    results: list[T] = []
    for turn in range(max(map(hosts.count, hosts))):
        run_on_every_rank(partial(_take_turn, work, results, turn == own_turn), about)
    return results[0]


def _take_turn(work: Callable[[], T], results: list[T], is_own_turn: bool) -> None:
    if is_own_turn:
        results.append(work())


def run_on_every_rank(work: Callable[[], T], about: str) -> list[T]:
    """Collective. Return every rank's result of work that has no collective in it. One's error is raised on all."""
    try:
        result = work()
    except Exception as error:
        all_gather_object(VidllmError(f"Rank {rank()} failed in {about}: {error}"), about)
        raise
    results = all_gather_object(result, about)
    if failure := next((value for value in results if isinstance(value, VidllmError)), None):
        raise failure
    return results


def run_once(work: Callable[[], str], about: str) -> str:
    """Not collective. Of the ranks that make this call, the first does the work; the others get its result or error."""
    if world_size() == 1:
        return work()
    store = default_store()
    key = f"vidllm/{about}/{store.add(f'vidllm/{about}/calls of {rank()}', 1)}"
    if store.add(f"{key}/callers", 1) == 1:
        try:
            result = work()
            store.set(key, json.dumps({"result": result}))
        except BaseException as error:
            store.set(key, json.dumps({"error": str(error) or repr(error)}))
            raise
        return result
    while not store.check([key]):
        time.sleep(0.1)
    outcome = json.loads(store.get(key))
    if "error" in outcome:
        raise VidllmError(outcome["error"])
    return outcome["result"]


def calls_made() -> int:
    """Not collective. Return how many collectives this rank has begun, to tell who is behind."""
    groups: list[Any] = [dist.group.WORLD, *_control_groups.values()]
    return sum(collectives_begun(group) for group in groups if group is not None)
