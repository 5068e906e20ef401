"""Turn the experiment's settings into DeepSpeed's."""

import copy
import hashlib
import logging
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder.cpu.reflow_cpu_adam import ReflowCPUAdamBuilder

from vidllm.config import Config, TrainableParts, ZeroConfig
from vidllm.distributed.zero.user_config import read_user_file
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)

_BUCKET = 200_000_000
_SMALL_BUCKET = 50_000_000  # For QLoRA, which has few gradients and little memory.
_SUB_GROUP = 1_000_000_000  # DeepSpeed's default for `sub_group_size`.
_LIVE = 1_000_000_000  # DeepSpeed's default for `stage3_max_live_parameters`.
_OFFLOAD_KEYS = {"offload_optimizer": "offload_optimizer", "offload_params": "offload_param"}


@dataclass(frozen=True)
class ZeroSettings:
    """DeepSpeed's config for a run, and the sizes that follow from it. Only this package reads the config itself."""

    options: ZeroConfig
    deepspeed: dict[str, Any]
    gathers: bool
    """Whether ZeRO-3 copies weights to use them, which one rank without offload need not do."""
    swap_folder: Path | None
    """Where this run's NVMe swap files are, if it has any."""
    fuses_step: bool
    """Whether ZeRO-3's optimizer step is one kernel."""

    @property
    def sharding(self) -> dict[str, Any]:
        """The `zero_optimization` block."""
        return self.deepspeed["zero_optimization"]

    @property
    def stage(self) -> int:
        """The stage that the run has."""
        return self.sharding["stage"]

    @property
    def overlaps_optimizer(self) -> bool:
        """Whether the CPU optimizer runs during backward, which DeepSpeed calls Reflow."""
        return "reflow" in self.sharding

    @property
    def reduce_bucket(self) -> int:
        """How many gradients are held for one reduction."""
        return self.sharding["reduce_bucket_size"] if self.stage else 0

    @property
    def stepped_weights(self) -> int:
        """The most weights that the optimizer steps at a time."""
        return self.sharding.get("sub_group_size", _SUB_GROUP)

    @property
    def offloaded_fraction(self) -> float:
        """How much of the optimizer's state is off the GPU. Only stage 3 can split it."""
        if self.options.offload_optimizer == "none":
            return 0
        return self.sharding["offload_optimizer"].get("ratio", 1) if self.stage == 3 else 1

    def gathered_weights(self, weights: int) -> int:
        """Return how many of a model's weights ZeRO-3 holds unsharded at a time, beside their shards."""
        limit = self.sharding.get("stage3_max_live_parameters", _LIVE) + self.sharding["stage3_prefetch_bucket_size"]
        return min(weights, limit) if self.stage == 3 and self.gathers else 0


def with_user_file(config: Config) -> tuple[Config, dict[str, Any]]:
    """Return the config with the stage and offload of its DeepSpeed file, and the rest of that file's settings."""
    user = read_user_file(config.zero.config, config) if config.zero.config else {}
    return config.model_copy(update={"zero": _with_file(config.zero, user.get("zero_optimization", {}))}), user


def zero_settings(
    config: Config, user: dict[str, Any], trainable: TrainableParts, ranks: int, gpu: bool
) -> ZeroSettings:
    """Return DeepSpeed's settings for this hardware. `config` and `user` are what `with_user_file` returns."""
    zero = config.zero
    stage = min(zero.sharded_stage, 2 if config.model.quantize else 3)
    swap_folder = _swap_folder(config.zero, config.output_dir)
    bucket = _BUCKET if gpu else 5_000_000  # A CPU gains nothing from large ones, and has page faults in each.
    bucket = min(bucket, _SMALL_BUCKET) if config.model.quantize else bucket
    # One rank without offload has every weight already. DeepSpeed would still fetch it, and wait for the GPU each time.
    # Its sequential gather, though, makes a copy of each.
    sequential = user.get("zero_optimization", {}).get("stage3_allgather_sequential", False)
    gathers = ranks > 1 or zero.offload_params != "none" or bool(sequential)
    defaults = {
        "zero_optimization": {
            # Overlapped reduction has given NaN gradients in the field, so it is the user's choice.
            "overlap_comm": False,
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": 100_000 if gathers else 10**12,
            "memory_efficient_linear": gathers,  # It is slower, and releases gathered weights.
        },
        # Else DeepSpeed keeps some layers in fp32 as transformers would, but only without parameter offload.
        "data_types": {"keep_in_fp32_modules": []},
        "timers": {"throughput": {"enabled": False}},  # It waits for the GPU in every step.
    }
    owned: dict[str, Any] = {
        # The loop says where a step ends, so DeepSpeed's batch arithmetic is not used.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.train.clip,
        "bf16": {"enabled": config.train.precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": config.train.precision == "fp16"},
        "zero_optimization": {"stage": stage},
    }
    for ours, theirs in _OFFLOAD_KEYS.items():
        block: dict[str, Any] = {"device": getattr(zero, ours)}
        if not gpu:
            block["pin_memory"] = False
        if block["device"] == "nvme":
            block["nvme_path"] = str(swap_folder)
        owned["zero_optimization"][theirs] = block
    if zero.offload_params == "nvme":  # A weight holds one of the few swap buffers for as long as it is gathered.
        owned["zero_optimization"] |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    settings = _merge(_merge(defaults, copy.deepcopy(user)), owned)
    sharding = settings["zero_optimization"]
    for ours, theirs in _OFFLOAD_KEYS.items():
        if getattr(zero, ours) == "none":
            del sharding[theirs]
    if gpu and _can_overlap(config, trainable, settings):
        # Reflow shares a machine's cores out among its ranks only if they pin their main threads, as is its default.
        alone = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or ranks) == 1
        sharding["reflow"] = {"pin_main_thread": not alone} | sharding.get("reflow", {})
    else:
        sharding.pop("reflow", None)
    is_all_on_gpu = gpu and zero.offload_optimizer == zero.offload_params == "none"
    fuses_step = is_all_on_gpu and stage == 3 and config.train.kernels == "fast"
    return ZeroSettings(zero, settings, gathers, swap_folder, fuses_step)


def on_gpu() -> bool:
    """Say whether DeepSpeed runs on a GPU in this process."""
    return get_accelerator().device_name() != "cpu"


def _swap_folder(zero: ZeroConfig, run: Path) -> Path | None:
    """Return this run's folder for swap files. In a shared one, two jobs would overwrite each other's."""
    if "nvme" not in (zero.offload_optimizer, zero.offload_params):
        return None
    if zero.nvme_path is None:
        return run / "swap"
    return zero.nvme_path / f"vidllm-{hashlib.sha256(bytes(run)).hexdigest()[:12]}"


def _can_overlap(config: Config, trainable: TrainableParts, settings: dict[str, Any]) -> bool:
    """Say whether Reflow pays: the full LLM must train, and a trained tower's norm would come too late."""
    zero = config.zero
    offload = settings["zero_optimization"].get("offload_optimizer", {})
    return (
        zero.overlap_optimizer
        and (zero.sharded_stage, zero.offload_optimizer, config.train.precision) == (3, "cpu", "bf16")
        and zero.offload_params != "nvme"
        and (trainable.llm, trainable.tower) == ("full", "frozen")
        and offload.get("ratio", 1) == 1
        and settings["data_types"].get("grad_accum_dtype", "bf16") == "bf16"
        and not any(settings["bf16"].get(key) for key in ("bf16_master_weights_and_grads", "bf16_optimizer_states"))
        and _cpu_supports_reflow()
    )


@cache
def _cpu_supports_reflow() -> bool:
    return ReflowCPUAdamBuilder().is_compatible()


def _with_file(zero: ZeroConfig, file: dict[str, Any]) -> ZeroConfig:
    """Return the settings with the file's stage and offload, unless the experiment sets those."""
    given = zero.model_dump(exclude_unset=True, exclude_none=True)
    given = {key: value for key, value in given.items() if (key, value) != ("stage", "auto")}
    held = {"stage": given.get("stage", file.get("stage", zero.sharded_stage if zero.config else "auto"))}
    for ours, theirs in _OFFLOAD_KEYS.items():
        block = file.get(theirs, {})
        if ours in given or (device := block.get("device", "none")) == "none":
            continue
        if held["stage"] < _stage_needed(ours, device):  # DeepSpeed ignores it too, so shipped files have it.
            log.warning(f"{zero.config}: {theirs} is dropped: stage {held['stage']} cannot offload that to {device}.")
            continue
        held |= {ours: device, "nvme_path": block.get("nvme_path") if device == "nvme" else held.get("nvme_path")}
    return _checked(ZeroConfig.model_validate(held | given))


def _stage_needed(key: str, device: str) -> int:
    return 0 if device == "none" else 1 if (key, device) == ("offload_optimizer", "cpu") else 3


def _checked(zero: ZeroConfig) -> ZeroConfig:
    for key in _OFFLOAD_KEYS:
        stage = _stage_needed(key, getattr(zero, key))
        if zero.sharded_stage < stage:
            raise VidllmError(
                f"zero.{key}: {getattr(zero, key)} needs zero.stage {stage}, but the stage is {zero.stage}. "
                f"Raise the stage, or set zero.{key}=none."
            )
    return zero


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = {key: _merge(under[key], value) for key, value in over.items() if isinstance(under.get(key), dict)}
    return under | over | both
