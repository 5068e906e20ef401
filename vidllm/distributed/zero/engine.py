"""DeepSpeed's engine, reduced to what the loop needs and made to behave alike at every stage."""

import copy
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.reflow.reflow_cpu_adam import ReflowCPUAdam
from deepspeed.runtime.zero import GatheredParameters
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from vidllm.compat import patched
from vidllm.compat.torch import full_shape
from vidllm.distributed import collectives
from vidllm.distributed.replicated_optimizer import TOWER_FOLDER, ReplicatedOptimizer
from vidllm.distributed.zero import compat, optimizer_state
from vidllm.distributed.zero.config import ZeroSettings, on_gpu

_SWAPPED_FROM_BYTES = 1 << 20


@contextmanager
def partitioning(settings: ZeroSettings, dtype: torch.dtype) -> Iterator[None]:
    """Collective. At stage 3, modules built in this context are sharded as they are built."""
    if settings.stage < 3:
        yield
        return
    offload = settings.sharding.get("offload_param", {})
    compat.restart_parameter_ids()
    with (
        compat.keeping_subclass_hook(),
        deepspeed.zero.Init(
            config_dict_or_path=settings.deepspeed,
            dtype=dtype,
            remote_device=offload.get("device"),
            pin_memory=offload.get("pin_memory", bool(offload)),
        ),
    ):
        yield


def size_swap_buffers(
    settings: ZeroSettings, leaves: Sequence[nn.Module], model: nn.Module, dtype: torch.dtype
) -> None:
    """Give DeepSpeed NVMe buffers for the largest weight and for the most that a leaf fetches, if it needs any."""
    offload = settings.sharding.get("offload_param", {})
    if offload.get("device") != "nvme":
        return

    def partitions(module: nn.Module) -> list[int]:
        return [math.ceil(parameter.numel() / collectives.world_size()) for parameter in module.parameters()]

    most = max(sum(size * dtype.itemsize >= _SWAPPED_FROM_BYTES for size in partitions(leaf)) for leaf in leaves)
    offload["buffer_size"] = max(offload.get("buffer_size", 0), *partitions(model))
    offload["buffer_count"] = max(offload.get("buffer_count", 0), 2 * most + 3)


class Engine:
    """A DeepSpeed engine and, if the tower trains, its optimizer, which step as one. Every method is collective."""

    def __init__(
        self,
        model: nn.Module,
        parts: Mapping[str, nn.Module],
        leaves: Sequence[nn.Module],
        groups: list[dict[str, Any]],
        adam: dict[str, Any],
        settings: ZeroSettings,
        tower: ReplicatedOptimizer | None = None,
    ) -> None:
        """ZeRO-3 fetches each of `leaves` in one piece, with no hooks inside it.

        `groups` are the optimizer's, each with the name of one of the `parts`. Checkpoints rely on their order.
        """
        self.model = model
        self.stage = settings.stage
        self.is_sharded = self.stage == 3
        """Whether calling a module is collective."""
        self._tower = tower
        self._settings = settings
        self._steps = 0
        self._clipped = False
        self._max_norm: float = settings.deepspeed["gradient_clipping"]
        self._rates: Mapping[str, float] = {}
        if tower:
            # This one weight gets the tower's gradient norm as its gradient. So DeepSpeed's norm, clipping and
            # overflow check take in the tower, which it never sees.
            self._proxy = nn.Parameter(
                torch.zeros(1, dtype=next(model.parameters()).dtype, device=get_accelerator().current_device_name())
            )
            model.tower_proxy = nn.ParameterList([self._proxy])
            parts = {**parts, "tower": model.tower_proxy}
            groups = [*groups, {"params": [self._proxy], "part": "tower", "weight_decay": 0.0}]
        self._prefixes = optimizer_state.prefixes_of(model, parts)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._names = {names[parameter]: parameter for group in groups for parameter in group["params"]}
        self._parts = [group.pop("part") for group in groups]
        if self.stage == 3:
            for leaf in leaves:
                set_z3_leaf_module(leaf, True)
        optimizer = _optimizer(groups, adam, settings.sharding)
        cores = os.sched_getaffinity(0)
        config = copy.deepcopy(settings.deepspeed)
        self._engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
        if not settings.sharding.get("reflow", {}).get("enable_cpu_affinity"):
            os.sched_setaffinity(0, cores)  # Else decoder processes inherit the few cores that Reflow pins us to.
        if self.stage == 0:  # In 16 bits DeepSpeed has just taken a dummy step, which Adam must not count.
            optimizer.state.clear()
        if on_gpu() and self.stage == 3:
            compat.remove_waits(self._engine.optimizer, settings.sharding, settings.gathers)
        if self.stage == 3 and "offload_optimizer" not in settings.sharding and on_gpu():
            compat.speed_up_clipping(self._engine.optimizer)
        if self.stage == 3 and "offload_optimizer" not in settings.sharding and not settings.gathers:
            compat.skip_reduction(self._engine.optimizer)
        if settings.fuses_step:
            compat.fuse_step(self._engine.optimizer)
        self._engine.train()

    def begin(self, rates: Mapping[str, float]) -> None:
        """Begin a step, with a learning rate for each part. They come first: the optimizer may start in backward."""
        self._rates = rates
        for group, part in zip(self._engine.basic_optimizer.param_groups, self._parts, strict=True):
            group["lr"] = rates[part]
        if self._clipped and self._settings.overlaps_optimizer:  # The next is likely to be clipped too.
            compat.skip_speculative_step(self._engine.optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model's forward pass."""
        return self._engine(*args, **kwargs)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        """Add the gradient of the sum of all ranks' losses. `last` marks the step's final call."""
        if self._tower and self.stage < 3:  # These stages fail on a backward pass that reaches none of their weights.
            loss = loss + 0 * self._proxy.sum()
        self._backward(loss, last and not self._tower)

    def step(self) -> float:
        """Take the optimizer step, and return the gradient norm before clipping. If not finite, nothing changes."""
        if not self._tower:
            return self._step()
        tower_norm = self._tower.reduce(scale=collectives.world_size() * self.loss_scale)
        with GatheredParameters(self._proxy):
            self._backward(self._proxy.float().sum() * tower_norm / collectives.world_size(), last=True)
        norm = self._step()
        clip = self._max_norm or math.inf
        if math.isfinite(norm):
            self._tower.step(self._rates["tower"], min(clip / (norm + 1e-6), 1))
        self._tower.zero_grad()
        return norm

    @contextmanager
    def gathered(self, room: float) -> Iterator[None]:
        """Have all weights on every rank for the block, if each has so many bytes for them. No gradient may be taken.

        A weight from NVMe would hold one of the few swap buffers meanwhile.
        """
        needed = sum(math.prod(full_shape(weight)) * weight.itemsize for weight in self.model.parameters())
        is_swapped = self._settings.options.offload_params == "nvme"
        if not self.is_sharded or is_swapped or collectives.any_rank(self._settings.gathers and needed > room):
            yield
            return
        with compat.gathered_without_hooks(self._engine), patched(self, "is_sharded", False):
            yield

    def save(self, folder: Path) -> None:
        """Write the optimizer's state into a checkpoint."""
        optimizer_state.save(self._engine, self._names, self._metadata(), folder)
        if self._tower:
            self._tower.save(folder / TOWER_FOLDER)

    def load(self, folder: Path, zero_gradient_step: Callable[[], None]) -> None:
        """Restore the optimizer. `zero_gradient_step` must run a backward pass of zero gradients."""

        def create_state() -> None:
            self.begin(dict.fromkeys(self._parts, 0.0))
            zero_gradient_step()
            self.step()

        # The proxy's own state is of no use, and a replicated engine has none.
        names = {name: weight for name, weight in self._names.items() if not self._tower or weight is not self._proxy}
        saved = optimizer_state.load(self._engine, names, self._metadata(), folder, create_state)
        self._steps = saved.steps
        if self._engine.fp16_enabled():
            compat.loss_scaler(self._engine).cur_scale = saved.loss_scale
        if self._tower:
            self._tower.load(folder / TOWER_FOLDER, saved.steps)

    def close(self) -> None:
        """Remove DeepSpeed's hooks, and free its buffers."""
        self._engine.destroy()

    @property
    def loss_scale(self) -> float:
        """The factor by which fp16 scales the loss, or 1. Not collective."""
        return compat.loss_scaler(self._engine).cur_scale if self._engine.fp16_enabled() else 1.0

    def _backward(self, loss: torch.Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        # DeepSpeed averages over ranks. At stage 0 it takes fp16's scale off the gradients, but never puts it on.
        scale = collectives.world_size() * (self.loss_scale if self.stage == 0 else 1)
        self._engine.backward(loss * scale, scale_wrt_gas=False)

    def _step(self) -> float:
        norm = self._unsharded_norm() if self.stage == 0 else None
        if norm is not None and not math.isfinite(norm) and not self._engine.fp16_enabled():
            self._engine.zero_grad()
            return norm
        self._engine.step()
        if not self._engine.was_step_applied():
            return math.nan
        self._steps += 1
        norm = float(self._engine.get_global_grad_norm()) if norm is None else norm
        self._clipped = 0 < self._max_norm < norm
        return norm

    def _metadata(self) -> optimizer_state.OptimizerStateMetadata:
        metadata = optimizer_state.OptimizerStateMetadata.of(
            self._settings, steps=self._steps, loss_scale=self.loss_scale
        )
        return metadata.model_copy(update={"prefixes": self._prefixes})

    def _unsharded_norm(self) -> float:
        """Return the gradient norm at stage 0, where DeepSpeed gives none in fp32 and a scaled one in fp16."""
        norms = [p.grad.norm(dtype=torch.float32) for p in self.model.parameters() if p.grad is not None]
        return float(torch.stack(norms).norm()) / self.loss_scale


def _optimizer(groups: list[dict[str, Any]], adam: dict[str, Any], sharding: dict[str, Any]) -> torch.optim.Optimizer:
    if "offload_optimizer" not in sharding:
        return torch.optim.AdamW(groups, lr=0.0, fused=on_gpu(), **adam)
    return (ReflowCPUAdam if "reflow" in sharding else DeepSpeedCPUAdam)(groups, lr=0.0, adamw_mode=True, **adam)
