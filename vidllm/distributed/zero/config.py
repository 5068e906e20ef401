"""Turn the experiment's settings into DeepSpeed's."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from deepspeed.accelerator import get_accelerator
from deepspeed.ops.op_builder.cpu.reflow_cpu_adam import ReflowCPUAdamBuilder

from vidllm.config import Config, ZeroConfig
from vidllm.distributed.zero.user_config import read_user_file
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)

BUCKET = 200_000_000
_SUB_GROUP = 1_000_000_000  # DeepSpeed's default for `sub_group_size`.
_LIVE = 1_000_000_000  # DeepSpeed's default for `stage3_max_live_parameters`.
_OFFLOAD_KEYS = {"offload_optimizer": "offload_optimizer", "offload_params": "offload_param"}


def resolve(config: Config) -> tuple[ZeroConfig, dict[str, Any]]:
    """Return the `zero` section as it is in force, and DeepSpeed's config."""
    user = read_user_file(config.zero.config, config) if config.zero.config else {}
    zero = _with_file(config.zero, user.get("zero_optimization", {}))
    if config.train.precision == "fp16" and not on_gpu():
        raise VidllmError("train.precision: fp16 needs a GPU, and there is none here. Use bf16 or fp32.")
    bucket = BUCKET if on_gpu() else 5_000_000  # A CPU gains nothing from large ones, and faults in each anew.
    # One rank without offload has every weight whole. DeepSpeed would still fetch it, and wait for the GPU each time.
    # Its sequential gather, though, makes a copy of each.
    sequential = user.get("zero_optimization", {}).get("stage3_allgather_sequential", False)
    gathers = _gathers(zero, int(os.environ.get("WORLD_SIZE", "1"))) or bool(sequential)
    defaults = {
        "zero_optimization": {
            # Overlapped reduction has given NaN gradients in the field, so it is the user's choice.
            "overlap_comm": False,
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_param_persistence_threshold": 100_000 if gathers else 10**12,
            "memory_efficient_linear": gathers,  # It is slower, and lets go of gathered weights.
        },
        # Else DeepSpeed keeps some layers in fp32 as transformers would, but only without parameter offload.
        "data_types": {"keep_in_fp32_modules": []},
        "timers": {"throughput": {"enabled": False}},  # It waits for the GPU in every step.
    }
    owned: dict[str, Any] = {
        # The loop says where an update ends, so DeepSpeed's batch arithmetic is not used.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": config.train.clip,
        "bf16": {"enabled": config.train.precision == "bf16", "check_grad_overflow": True},
        "fp16": {"enabled": config.train.precision == "fp16"},
        "zero_optimization": {"stage": zero.stage},
    }
    for ours, theirs in _OFFLOAD_KEYS.items():
        block: dict[str, Any] = {"device": getattr(zero, ours)}
        if not on_gpu():
            block["pin_memory"] = False
        if block["device"] == "nvme":
            block["nvme_path"] = str(swap_folder(zero, config.output_dir))
        owned["zero_optimization"][theirs] = block
    if zero.offload_params == "nvme":  # A weight holds one of the few swap buffers for as long as it is gathered.
        owned["zero_optimization"] |= {"stage3_prefetch_bucket_size": 0, "stage3_max_reuse_distance": 0}
    settings = _merge(_merge(defaults, user), owned)
    sharding = settings["zero_optimization"]
    for ours, theirs in _OFFLOAD_KEYS.items():
        if getattr(zero, ours) == "none":
            del sharding[theirs]
    if _can_overlap(config, zero, settings):
        # Reflow shares a machine's cores out among its ranks only if they pin their main threads, as is its default.
        alone = (
            os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("LOCAL_SIZE", os.environ.get("WORLD_SIZE", "1"))) == "1"
        )
        sharding["reflow"] = {"pin_main_thread": not alone} | sharding.get("reflow", {})
    else:
        sharding.pop("reflow", None)
    return zero, settings


def zero_in_force(config: Config) -> tuple[ZeroConfig, dict[str, Any]]:
    """Return the `zero` section in force, and the user's `zero_optimization`, whatever this machine can run."""
    user = read_user_file(config.zero.config, config) if config.zero.config else {}
    sharding = user.get("zero_optimization", {})
    return _with_file(config.zero, sharding), sharding


def gathered_weights(zero: ZeroConfig, ranks: int, weights: int, sharding: dict[str, Any]) -> int:
    """Return how many of a model's weights ZeRO-3 holds whole, beside their shards. It fetches ahead up to a limit."""
    limit = sharding.get("stage3_max_live_parameters", _LIVE) + sharding.get("stage3_prefetch_bucket_size", BUCKET)
    return min(weights, limit) if zero.stage == 3 and _gathers(zero, ranks) else 0


def stepped_weights(sharding: dict[str, Any]) -> int:
    """Return the most weights that DeepSpeed steps at a time."""
    return sharding.get("sub_group_size", _SUB_GROUP)


def swap_folder(zero: ZeroConfig, run: Path) -> Path:
    """Each run has its own. DeepSpeed's file names would let two jobs on one disk overwrite each other's weights."""
    if zero.nvme_path is None:
        return run / "swap"
    return zero.nvme_path / f"vidllm-{hashlib.sha256(bytes(run)).hexdigest()[:12]}"


def on_gpu() -> bool:
    return get_accelerator().device_name() != "cpu"


def _gathers(zero: ZeroConfig, ranks: int) -> bool:
    return ranks > 1 or zero.offload_params != "none"


def _can_overlap(config: Config, zero: ZeroConfig, settings: dict[str, Any]) -> bool:
    """Reflow repays its threads only for an LLM, and a trained tower's norm would come too late for it."""
    rates, offload = config.train.lr, settings["zero_optimization"].get("offload_optimizer", {})
    return (
        zero.overlap_optimizer
        and on_gpu()
        and (zero.stage, zero.offload_optimizer, config.train.precision) == (3, "cpu", "bf16")
        and zero.offload_params != "nvme"
        and (rates.llm is not None and rates.tower is None)
        and offload.get("ratio", 1) == 1
        and settings["data_types"].get("grad_accum_dtype", "bf16") == "bf16"
        and not any(settings["bf16"].get(key) for key in ("bf16_master_weights_and_grads", "bf16_optimizer_states"))
        and ReflowCPUAdamBuilder().is_compatible()
    )


def _with_file(zero: ZeroConfig, file: dict[str, Any]) -> ZeroConfig:
    """The file's stage and offload hold unless the experiment sets them."""
    own = zero.model_dump(exclude_unset=True, exclude_none=True)
    held = {"stage": own.get("stage", file.get("stage", zero.stage))}
    for ours, theirs in _OFFLOAD_KEYS.items():
        block = file.get(theirs, {})
        if ours in own or (device := block.get("device", "none")) == "none":
            continue
        if held["stage"] < _stage_needed(ours, device):  # DeepSpeed ignores it too, so shipped files have it.
            log.warning(f"{zero.config}: {theirs} is dropped: stage {held['stage']} cannot offload that to {device}.")
            continue
        held |= {ours: device, "nvme_path": block.get("nvme_path") if device == "nvme" else held.get("nvme_path")}
    return _checked(ZeroConfig.model_validate(held | own))


def _stage_needed(key: str, device: str) -> int:
    return 0 if device == "none" else 1 if (key, device) == ("offload_optimizer", "cpu") else 3


def _checked(zero: ZeroConfig) -> ZeroConfig:
    for key in _OFFLOAD_KEYS:
        if zero.stage < (stage := _stage_needed(key, getattr(zero, key))):
            raise VidllmError(
                f"zero.{key}: {getattr(zero, key)} needs zero.stage {stage}, but the stage is {zero.stage}. "
                f"Raise the stage, or set zero.{key}=none."
            )
    return zero


def _merge(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    both = {key: _merge(under[key], value) for key, value in over.items() if isinstance(under.get(key), dict)}
    return under | over | both
