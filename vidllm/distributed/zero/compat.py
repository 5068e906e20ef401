"""Every patch and private attribute of DeepSpeed that vidllm relies on. They are why its minor version is pinned."""

import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.comm import comm
from deepspeed.ops.op_builder import AsyncIOBuilder
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils import groups, nvtx
from deepspeed.utils.tensor_fragment import fragment_address
from torch import nn

from vidllm.compat import patched
from vidllm.compat.torch import norm_of_all
from vidllm.distributed import collectives
from vidllm.distributed.process_group import environment
from vidllm.distributed.replicated_optimizer import MOMENTS

_ALLGATHER_STREAM = "_PartitionedParameterCoordinator__allgather_stream"
_MOST_FETCHES = "_PartitionedParameterCoordinator__max_ongoing_fetch_events"
_REDUCE = "reduce_independent_p_g_buckets_and_remove_grads"
_FUSED_PASSES = "_prepare_fp32_grad_for_sub_group", "_optimizer_step", "_reassign_or_swap_out_partitioned_parameters"


@contextmanager
def configured_for_training() -> Iterator[None]:
    """Set DeepSpeed's process-wide switches for the block, and undo what it changes in torch."""
    with (
        # On CPUs DeepSpeed would compile this for a minute, though only its inference engine calls it.
        patch.dict(deepspeed.ops.__compatible_ops__, deepspeed_shm_comm=False),
        patched(nvtx, "enable_nvtx", False),  # These labels for profilers cost the host time in every layer.
        patched(torch.nn.functional, "linear", torch.nn.functional.linear),  # zero.Init replaces it for good.
    ):
        yield


def forget_destroyed_groups() -> None:
    """Make DeepSpeed drop its process groups if torch has destroyed them, so that it can start again."""
    try:
        dist.get_backend(groups._WORLD_GROUP)
    except (ValueError, RuntimeError):
        groups._release_process_group_references(group=None)
        comm.cdb = None


def restart_parameter_ids() -> None:
    """Number the next partitioned parameters from 0. Swap files are named by these numbers."""
    assert hasattr(deepspeed.zero.Init, "param_id"), "DeepSpeed has renamed its parameter counter."
    deepspeed.zero.Init.param_id = 0


@contextmanager
def keeping_subclass_hook() -> Iterator[None]:
    """Undo what `zero.Init` leaves of its hook, with which no later module could inherit from `Generic` too."""
    own = vars(nn.Module).get("__init_subclass__")
    try:
        yield
    finally:
        if own:
            nn.Module.__init_subclass__ = own  # type: ignore[method-assign]
        elif "__init_subclass__" in vars(nn.Module):
            del nn.Module.__init_subclass__


def loss_scaler(engine: Any) -> Any:
    """Return the object whose `cur_scale` is fp16's loss scale."""
    return engine.optimizer.loss_scaler if engine.zero_optimization() else engine.optimizer.loss_scale_config


def without_module_state(engine: Any) -> AbstractContextManager[None]:
    """Keep the model's weights out of the checkpoints that the engine saves inside the block."""
    return patched(engine, "module_state_dict", lambda **_: {})


def without_nvme_code() -> AbstractContextManager[None]:
    """Keep the checkpoint converter on torch's own files. It would compile the NVMe code first, for minutes."""
    return patched(AsyncIOBuilder, "is_compatible", lambda *_, **__: False)


def link_moments(engine: Any) -> None:
    """At stages 1 and 2, link every group's parameters to their moments. DeepSpeed links only the first group's."""
    engine.optimizer._relink_hp_params_optimizer_state()


def swap_file_names(engine: Any) -> list[str]:
    """Return the name of one NVMe swap file for each group of weights that is swapped."""
    infos = engine.optimizer.optimizer_swapper.swap_params_info.values()
    return [Path(info.get_swap_paths()[0]).name for info in infos]


@torch.no_grad()
def load_unswapped_groups(engine: Any, folder: Path) -> None:
    """Load the groups that are too small for NVMe, such as the norms. DeepSpeed saves them, but does not load them."""
    saved = engine._get_all_zero_checkpoints(str(folder.parent), folder.name)[collectives.rank()]
    for number, master in enumerate(engine.optimizer.fp32_partitioned_groups_flat):
        if not engine.optimizer._swappable_optimizer_subgroup(number):
            master.copy_(saved["fp32_flat_groups"][number])
            for key in MOMENTS:
                engine.basic_optimizer.state[master][key].copy_(saved["optimizer_state_dict"]["state"][number][key])


def remove_waits(optimizer: Any, sharding: dict[str, Any], gathers: bool) -> None:
    """Keep the host from waiting for the compute stream in every layer.

    `overlap_comm` would do some of it, but also moves the gradients' reduction to another stream.
    """
    if sharding["overlap_comm"]:
        return
    coordinator = optimizer.parameter_offload.get_param_coordinator()
    offload = sharding.get("offload_param", {})
    if offload.get("device") == "cpu" and collectives.world_size() == 1:  # The copy runs beside the layer before.
        assert hasattr(coordinator, _ALLGATHER_STREAM), "DeepSpeed has renamed the stream on which it gathers weights."
        setattr(coordinator, _ALLGATHER_STREAM, torch.cuda.Stream())
        _pace_by_layers(coordinator, ahead=2)
    elif gathers and not offload:
        # DeepSpeed lets the host run only two weights ahead of the GPU, which is a fraction of a layer.
        assert hasattr(coordinator, _MOST_FETCHES), "DeepSpeed has renamed its limit on fetches."
        setattr(coordinator, _MOST_FETCHES, sys.maxsize)
        _pace_by_layers(coordinator, ahead=6)
    # Only kernels on the compute stream read the gradients, and that stream waits for each collective that it is given.
    # On any other stream, not waiting would be a race.
    stream = optimizer.reduce_and_partition_stream
    if "offload_optimizer" not in sharding and stream == torch.cuda.current_stream():
        stream.synchronize = lambda: None


def skip_reduction(optimizer: Any) -> None:
    """On one rank, add each gradient to ZeRO-3's sum at once. Its reduction would copy all of them four times."""

    @torch.no_grad()
    def add(weight: Any) -> None:
        if weight.grad is not None:
            optimizer.partition_grads([weight], [weight.grad.flatten()])

    assert hasattr(optimizer, _REDUCE), "DeepSpeed has renamed the method that reduces a gradient."
    setattr(optimizer, _REDUCE, add)


def speed_up_clipping(optimizer: Any) -> None:
    """Take ZeRO-3's gradient norm with no copy in fp64, and with one wait for the GPU in place of one for each group.

    It stays on the host. A product with a factor on the GPU gets a kernel that is three times slower.
    """

    def as_one_group() -> list[torch.Tensor]:
        gradients = [
            one for number in range(len(optimizer.fp16_groups)) for one in optimizer.averaged_gradients[number]
        ]
        return [optimizer.get_grad_norm_direct([norm_of_all(gradients)], optimizer.fp16_groups[0]).cpu()]

    assert hasattr(optimizer, "_get_norm_groups"), "DeepSpeed has renamed the method that takes the gradient norms."
    optimizer._get_norm_groups = as_one_group


def fuse_step(optimizer: Any) -> None:
    """Let one kernel make ZeRO-3's four passes: the gradient to fp32, its clipping, AdamW, and the weights to 16 bits.

    The optimizer's state and the weights must be on the GPU.
    """
    from vidllm.distributed.zero.adam_kernel import adamw_step  # Needs Triton, and so a GPU.

    if any(master.dtype != torch.float32 for master in optimizer.fp32_partitioned_groups_flat):
        return  # The user's DeepSpeed file asks for master weights in 16 bits.

    def update(number: int, norm: torch.Tensor) -> None:
        master = optimizer.fp32_partitioned_groups_flat[number]
        weights = optimizer.fp16_partitioned_groups_flat[number].data
        gradient = optimizer.flatten(optimizer.averaged_gradients[number])
        optimizer.averaged_gradients[number] = None
        group = optimizer.optimizer.param_groups[optimizer.sub_group_to_group_id[number]]
        factor = 1 / float(optimizer._combined_grad_scale(norm))
        adamw_step(master.data, weights, gradient, factor, optimizer.optimizer.state[master], group)

    def fused_step() -> None:
        with ExitStack() as stack:
            stack.enter_context(patched(optimizer, "unscale_and_clip_grads", update))
            for name in _FUSED_PASSES:
                stack.enter_context(patched(optimizer, name, lambda _: None))
            step()

    step = optimizer.step
    optimizer.step = fused_step


@contextmanager
def gathered_without_hooks(engine: Any) -> Iterator[None]:
    """Collective. Gather all weights for the block, and take off the hooks that would fetch and release them."""
    offload = engine.optimizer.parameter_offload
    hooks = {hook.id for hook in (offload.fwd_pre_hook, *offload.forward_hooks, *offload.backward_hooks)}
    engine.empty_partition_cache()
    with ExitStack() as stack:
        stack.callback(engine.empty_partition_cache)
        for weight in engine.module.parameters():  # One by one, since a joint gather needs their size twice.
            weight.all_gather_coalesced([weight]).wait()
        for module, name in product(engine.module.modules(), ("_forward_pre_hooks", "_forward_hooks")):
            if hooks & getattr(module, name).keys():
                others = OrderedDict(item for item in getattr(module, name).items() if item[0] not in hooks)
                stack.enter_context(patched(module, name, others))
        yield


def skip_speculative_step(optimizer: Any) -> None:
    """Disable Reflow's speculative CPU Adam step during backward, for this step.

    Reflow discards that result when gradients are clipped, so it only adds delay. It skips weights that were used
    without a graph, so all are marked as such.
    """
    weights = (optimizer.get_param_id(weight) for group in optimizer.fp16_groups for weight in group)
    optimizer._reflow_checkpoint_visits.update(dict.fromkeys(weights, (0, False)))


def _pace_by_layers(coordinator: Any, ahead: int) -> None:
    fetch = coordinator.fetch_sub_module
    launched = deque[torch.cuda.Event]()

    def paced_fetch(module: nn.Module, forward: bool) -> None:
        """Keep the host so many layers ahead. Further, it would fetch weights faster than the GPU releases them."""
        launched.append(torch.cuda.current_stream().record_event())
        if len(launched) > ahead:
            launched.popleft().synchronize()
        fetch(module, forward)

    coordinator.fetch_sub_module = paced_fetch


@contextmanager
def loading_no_code() -> Iterator[None]:
    """Let `torch.load` make only tensors, plain values and the classes in DeepSpeed's checkpoints, whoever calls it."""
    allowed: list[Any] = [LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address]
    variables = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    with torch.serialization.safe_globals(allowed), environment(variables):
        yield
