"""DeepSpeed's engine, reduced to what the loop needs and made to behave alike at every stage."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.reflow.reflow_cpu_adam import ReflowCPUAdam
from deepspeed.runtime.zero import GatheredParameters
from deepspeed.utils import set_z3_leaf_module
from torch import nn

from vidllm.distributed import collectives
from vidllm.distributed.replicated_optimizer import ReplicatedOptimizer
from vidllm.distributed.zero import compat, optimizer_state, setup
from vidllm.distributed.zero.config import on_gpu

_SWAPPED_FROM_BYTES = 1 << 20


def partitioning(settings: dict[str, Any], dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Collective. At stage 3, modules built in this context are sharded as they are born."""
    if settings["zero_optimization"]["stage"] < 3:
        return nullcontext()
    offload = settings["zero_optimization"].get("offload_param", {})
    deepspeed.zero.Init.param_id = 0  # Swap files are named by it, so it must not depend on what was built before.
    return deepspeed.zero.Init(
        config_dict_or_path=settings,
        dtype=dtype,
        remote_device=offload.get("device"),
        pin_memory=offload.get("pin_memory", bool(offload)),
    )


def size_swap_buffers(
    settings: dict[str, Any], leaves: Sequence[nn.Module], model: nn.Module, dtype: torch.dtype
) -> None:
    """With parameters on NVMe, give DeepSpeed buffers for the largest weight and for the most that a leaf fetches."""
    offload = settings["zero_optimization"].get("offload_param", {})
    if offload.get("device") != "nvme":
        return

    def partitions(module: nn.Module) -> list[int]:
        return [math.ceil(parameter.numel() / collectives.world_size()) for parameter in module.parameters()]

    most = max(sum(size * dtype.itemsize >= _SWAPPED_FROM_BYTES for size in partitions(leaf)) for leaf in leaves)
    offload["buffer_size"] = max(offload.get("buffer_size", 0), *partitions(model))
    offload["buffer_count"] = max(offload.get("buffer_count", 0), 2 * most + 3)


class Engine:
    """Every method is collective."""

    def __init__(
        self,
        model: nn.Module,
        parts: Mapping[str, nn.Module],
        leaves: Sequence[nn.Module],
        groups: list[dict[str, Any]],
        adam: dict[str, Any],
        settings: dict[str, Any],
        tower: ReplicatedOptimizer | None = None,
    ) -> None:
        """ZeRO-3 fetches each of `leaves` in one piece, with no hooks inside it. `groups` are the optimizer's."""
        self.model, self.stage, self._tower = model, settings["zero_optimization"]["stage"], tower
        self._settings, self._steps, self._clipped = settings, 0, False
        self._rates: Mapping[str, float] = {}
        if tower:
            # This one weight gets the tower's gradient norm as its gradient. So DeepSpeed's norm, clipping and
            # overflow check take in the tower, which it never sees.
            self._proxy = nn.Parameter(torch.zeros(1, dtype=next(model.parameters()).dtype, device=setup.device()))
            model.tower_proxy = nn.ParameterList([self._proxy])
            parts = {**parts, "tower": model.tower_proxy}
            groups = [*groups, {"params": [self._proxy], "part": "tower", "weight_decay": 0.0}]
        paths = {module: path for path, module in model.named_modules()}
        self._prefixes = {part: f"{paths[module]}." for part, module in parts.items()}
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._names = {names[parameter]: parameter for group in groups for parameter in group["params"]}
        self._parts = [group.pop("part") for group in groups]
        if self.stage == 3:
            for leaf in leaves:
                set_z3_leaf_module(leaf, True)
        optimizer = _optimizer(groups, adam, settings["zero_optimization"])
        cores = os.sched_getaffinity(0)
        self._engine = deepspeed.initialize(model=model, optimizer=optimizer, config=copy.deepcopy(settings))[0]
        if not settings["zero_optimization"].get("reflow", {}).get("enable_cpu_affinity"):
            os.sched_setaffinity(
                0, cores
            )  # Decoder processes would inherit the few cores that Reflow pins this thread to.
        if self.stage == 0:  # In 16 bits DeepSpeed has just taken a dummy step, which Adam must not count.
            optimizer.state.clear()
        if on_gpu() and collectives.world_size() == 1 and self.stage == 3:
            compat.remove_single_gpu_waits(self._engine.optimizer, settings["zero_optimization"])
        self._engine.train()

    def begin(self, rates: Mapping[str, float]) -> None:
        """Give an update its rates, one for each `part`. They come first: the optimizer may start in backward."""
        self._rates = rates
        for group, part in zip(self._engine.basic_optimizer.param_groups, self._parts, strict=True):
            group["lr"] = rates[part]
        if self._clipped and "reflow" in self._settings["zero_optimization"]:  # The next is likely to be clipped too.
            compat.skip_speculative_step(self._engine.optimizer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._engine(*args, **kwargs)

    def backward(self, loss: torch.Tensor, last: bool) -> None:
        """Add the gradient of the sum of all ranks' losses. `last` marks the update's final call."""
        if self._tower and self.stage < 3:  # These stages fail on a backward pass that reaches none of their weights.
            loss = loss + 0 * self._proxy.sum()
        self._backward(loss, last and not self._tower)

    def step(self) -> float:
        """Update, and return the gradient's norm before clipping. If that is not finite, nothing changes anywhere."""
        if not self._tower:
            return self._step()
        own = self._tower.reduce(scale=collectives.world_size() * self.loss_scale)
        with GatheredParameters(self._proxy):
            self._backward(self._proxy.float().sum() * own / collectives.world_size(), last=True)
        norm, clip = self._step(), self._settings["gradient_clipping"] or math.inf
        if math.isfinite(norm):
            self._tower.step(self._rates["tower"], min(clip / (norm + 1e-6), 1))
        self._tower.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        optimizer_state.save(self._engine, self._names, self._metadata(), folder)
        if self._tower:
            self._tower.save(folder / optimizer_state.FOLDER / "tower")

    def load(self, folder: Path, idle_update: Callable[[], None]) -> None:
        """Restore the optimizer. `idle_update` must run a backward pass of zero gradients."""

        def create_state() -> None:
            self.begin(dict.fromkeys(self._parts, 0.0))
            idle_update()
            self.step()

        saved = optimizer_state.load(self._engine, self._names, self._metadata(), folder, create_state)
        self._steps = saved.steps
        if self._engine.fp16_enabled():
            self._scaler.cur_scale = saved.loss_scale
        if self._tower:
            self._tower.load(folder / optimizer_state.FOLDER / "tower", saved.steps)

    def close(self) -> None:
        self._engine.destroy()

    @property
    def loss_scale(self) -> float:
        """Not collective."""
        return self._scaler.cur_scale if self._engine.fp16_enabled() else 1.0

    @property
    def _scaler(self) -> Any:
        return self._engine.optimizer.loss_scaler if self.stage else self._engine.optimizer.loss_scale_config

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
        self._clipped = 0 < self._settings["gradient_clipping"] < norm
        return norm

    def _metadata(self) -> optimizer_state.OptimizerStateMetadata:
        metadata = optimizer_state.OptimizerStateMetadata.of(
            self._settings, steps=self._steps, loss_scale=self.loss_scale
        )
        return metadata.model_copy(update={"prefixes": self._prefixes})

    def _unsharded_norm(self) -> float:
        """At stage 0 DeepSpeed gives no norm in fp32 and a scaled one in fp16, and lets NaN through in fp32."""
        norms = [p.grad.norm(dtype=torch.float32) for p in self.model.parameters() if p.grad is not None]
        return float(torch.stack(norms).norm()) / self.loss_scale


def _optimizer(groups: list[dict[str, Any]], adam: dict[str, Any], sharding: dict[str, Any]) -> torch.optim.Optimizer:
    if "offload_optimizer" not in sharding:
        return torch.optim.AdamW(groups, lr=0.0, fused=on_gpu(), **adam)
    return (ReflowCPUAdam if "reflow" in sharding else DeepSpeedCPUAdam)(groups, lr=0.0, adamw_mode=True, **adam)
