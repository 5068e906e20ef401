"""Read the DeepSpeed JSON that a user already has, and keep what the experiment does not own."""

import json
import logging
from functools import partial
from pathlib import Path
from typing import Any

from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig, DeepSpeedZeroOffloadParamConfig
from pydantic import ValidationError

from vidllm.config import Config
from vidllm.errors import VidllmError, did_you_mean, json_cause

log = logging.getLogger(__name__)

MAX_BYTES = 1_000_000
_BLOCKS = {
    "fp16": DeepSpeedFP16Config,
    "bf16": DeepSpeedBF16Config,
    "zero_optimization": DeepSpeedZeroConfig,
    "offload_optimizer": DeepSpeedZeroOffloadOptimizerConfig,
    "offload_param": DeepSpeedZeroOffloadParamConfig,
}
_PASSED = {
    *("fp16", "bf16", "zero_optimization", "aio", "data_types", "communication_data_type", "timers", "log_level"),
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "disable_python_gc"),
}
# These take over the optimizer or the end of a step, or make ranks' weights or norms differ from plain AdamW's.
_UNSUPPORTED = {"zenflow", "super_offload", "compute_grad_norm", "elastic_checkpoint", "auto_cast"}
_RENAMED = {"stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save"}
_OLD_OFFLOAD = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_params": "offload_param",
}
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def read_user_file(path: Path, config: Config) -> dict[str, Any]:
    """Return the settings to pass on. An `"auto"` is left out, for vidllm's own value to fill."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise VidllmError(f"zero.config: {path} is over {MAX_BYTES:,} bytes, so it is not a DeepSpeed config.")
        settings = json.loads(path.read_bytes(), object_pairs_hook=partial(_given_settings, path))
    except json.JSONDecodeError as error:
        raise VidllmError(f"zero.config: cannot read {path}:{error.lineno} as JSON: {json_cause(error)}.") from None
    except (OSError, ValueError, RecursionError) as error:
        raise VidllmError(f"zero.config: cannot read {path} as JSON: {error}") from None
    if not isinstance(settings, dict):
        raise VidllmError(f"zero.config: {path} should hold a JSON object.")
    if "bfloat16" in settings:
        settings["bf16"] = settings.pop("bfloat16")
    for key in ("optimizer", "scheduler", *_BLOCKS):
        if not isinstance(settings.get(key, {}), dict):
            raise VidllmError(f"zero.config: {key} in {path} should be an object, not {settings[key]!r}.")
    for key, theirs, setting, ours in _take_owned(settings, config):
        if theirs is not None and theirs != ours:
            log.warning(f"{path}: {key} is {theirs}, but {setting} is {ours}. Following {setting}.")
    _translate(settings.get("zero_optimization", {}))
    return _clean(settings, None, f"{path}: ")


def _given_settings(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings = dict(pairs)
    for key, value in pairs:
        if value != settings[key]:
            log.warning(f"{path}: the key {key} is repeated. Its last value holds, which is {settings[key]}.")
    return {key: value for key, value in settings.items() if value not in ("auto", None)}


def _take_owned(settings: dict[str, Any], config: Config) -> list[tuple[str, Any, str, Any]]:
    """Remove what the experiment owns. Return the file's key and value beside the experiment's."""
    train = config.train
    optimizer = settings.pop("optimizer", {})
    scheduler = settings.pop("scheduler", {})
    adam = optimizer.get("params", {})
    schedule = scheduler.get("params", {})
    rates = train.lr.model_dump(exclude_none=True)
    pairs = [
        ("train_batch_size", settings.pop("train_batch_size", None), "train.batch_size", train.batch_size),
        ("gradient_clipping", settings.pop("gradient_clipping", None), "train.clip", train.clip),
        ("optimizer.type", optimizer.get("type"), "vidllm's optimizer", "AdamW"),
        ("optimizer.params.betas", adam.get("betas"), "train.betas", list(train.betas)),
        ("optimizer.params.eps", adam.get("eps"), "train.eps", train.eps),
        ("optimizer.params.weight_decay", adam.get("weight_decay"), "train.weight_decay", train.weight_decay),
        ("scheduler.params.warmup_num_steps", schedule.get("warmup_num_steps"), "train.warmup", train.warmup),
    ]
    for key, rate in [
        ("optimizer.params.lr", adam.get("lr")),
        ("scheduler.params.warmup_max_lr", schedule.get("warmup_max_lr")),
    ]:
        pairs += [(key, rate, f"train.lr.{part}", ours) for part, ours in rates.items()]
    if (kind := scheduler.get("type")) and _SCHEDULES.get(kind) != train.schedule:
        pairs.append(("scheduler.type", kind, "train.schedule", train.schedule))
    for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"):
        pairs.append((key, settings.pop(key, None), "train.batch_size", f"{train.batch_size} over all ranks"))
    for precision in ("fp16", "bf16"):
        on = settings.get(precision, {}).pop("enabled", None)
        if on not in (None, train.precision == precision):
            pairs.append((f"{precision}.enabled", json.dumps(on), "train.precision", train.precision))
    return pairs


def _translate(zero: dict[str, Any]) -> None:
    for old, new in _RENAMED.items():
        if old in zero:
            zero.setdefault(new, zero.pop(old))
    pinned = zero.pop("cpu_offload_use_pin_memory", None)
    for old, new in _OLD_OFFLOAD.items():
        if zero.pop(old, False):
            zero.setdefault(new, {"device": "cpu"} | ({} if pinned is None else {"pin_memory": pinned}))


def _clean(block: dict[str, Any], schema: Any, where: str) -> dict[str, Any]:
    """Keep the keys that DeepSpeed knows, each under one spelling, and name the rest."""
    spellings = {key: key for key in _PASSED}
    if schema:
        fields = {name: field for name, field in schema.model_fields.items() if not field.json_schema_extra}
        spellings = {key: field.alias or name for name, field in fields.items() for key in (name, field.alias or name)}
    kept: dict[str, Any] = {}
    for key, value in block.items():
        if key in _UNSUPPORTED:
            log.warning(f"{where}{key} is dropped: vidllm's loop does not support it.")
        elif key not in spellings:
            log.warning(
                f"{where}{key} is dropped: no such DeepSpeed setting applies here.{did_you_mean(key, spellings)}"
            )
        elif spellings[key] != key and spellings[key] in block:
            log.warning(
                f"{where}{key} is dropped: {spellings[key]} is the same setting, and is {block[spellings[key]]}."
            )
        elif key in _BLOCKS and isinstance(value, dict):
            kept[key] = _clean(value, _BLOCKS[key], f"{where}{key}.")
        else:  # Sizes are often written as 1e9, or computed as 0.9 * hidden ** 2.
            kept[spellings[key]] = int(value) if isinstance(value, float) and value > 1 else value
    if schema:
        try:
            schema(**kept)
        except ValidationError as error:
            problem = error.errors()[0]
            raise VidllmError(f"{where}{'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    return kept
