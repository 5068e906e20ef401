"""Save and restore the optimizer's state: in DeepSpeed's layout where that still fits, and else by parameter."""

import math
import re
import shutil
import tempfile
import uuid
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from deepspeed.checkpoint import ds_to_universal
from deepspeed.utils import (
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
    safe_set_local_fp32_param,
    safe_set_local_optimizer_state,
)
from pydantic import BaseModel

from vidllm.artifacts.tensors import read_tensors, write_tensors
from vidllm.distributed import collectives
from vidllm.distributed.zero.weights import full_shape
from vidllm.errors import VidllmError

FOLDER = "engine"
MOMENTS = ("exp_avg", "exp_avg_sq")
# The settings that decide which rank holds which numbers, in which order.
_DECISIVE = ("stage", "sub_group_size", "round_robin_gradients", "parameter_alignment", "zero_hpz_partition_size")

Parameters = Mapping[str, Any]
Read = Callable[[str, str], torch.Tensor]


class OptimizerStateMetadata(BaseModel):
    ranks: int
    sharding: dict[str, Any]
    steps: int
    """Adam's own count, which skipped updates do not advance."""
    loss_scale: float
    prefixes: dict[str, str] = {"connector": "chunked.connector.", "llm": "llm.", "tower": "tower_proxy."}
    """How the names of each part's parameters began when they were saved. The first release did not record it."""

    @classmethod
    def of(cls, settings: dict[str, Any], steps: int = 0, loss_scale: float = 1) -> "OptimizerStateMetadata":
        zero = settings["zero_optimization"]
        sharding = {key: zero[key] for key in _DECISIVE if key in zero}
        sharding["offload_optimizer"] = zero.get("offload_optimizer", {}).get("device", "none")
        sharding["grad_accum_dtype"] = settings["data_types"].get("grad_accum_dtype")
        return cls(ranks=collectives.world_size(), sharding=sharding, steps=steps, loss_scale=loss_scale)

    @classmethod
    def read(cls, checkpoint: Path) -> "OptimizerStateMetadata":
        return cls.model_validate_json((checkpoint / FOLDER / "layout.json").read_bytes())

    def matches(self, other: "OptimizerStateMetadata") -> bool:
        return (self.ranks, self.sharding) == (other.ranks, other.sharding)

    def name_in(self, saved: "OptimizerStateMetadata", name: str) -> str:
        """Return what another checkpoint calls this one's parameter, so that the model's attributes may be renamed."""
        part = next(part for part, prefix in self.prefixes.items() if name.startswith(prefix))
        return saved.prefixes[part] + name.removeprefix(self.prefixes[part])

    @property
    def on_nvme(self) -> bool:
        return self.sharding["offload_optimizer"] == "nvme"


def check_loadable(checkpoint: Path, settings: dict[str, Any]) -> None:
    if not (checkpoint / FOLDER).exists():
        raise VidllmError(
            f"{checkpoint} has no optimizer to go on with. Start anew, with model.init_from={checkpoint}."
        )
    saved = OptimizerStateMetadata.read(checkpoint)
    if saved.on_nvme and not saved.matches(OptimizerStateMetadata.of(settings)):
        raise VidllmError(
            f"{checkpoint} has its optimizer in NVMe swap files, which DeepSpeed cannot share out anew. Continue it on "
            f"{saved.ranks} ranks with zero.offload_optimizer=nvme. Or start anew from its weights, with "
            f"model.init_from={checkpoint} and another output_dir."
        )


def missing_shards(names: Collection[str], stage: int) -> bool:
    """Say whether a checkpoint with these files lacks some rank's optimizer state."""
    found = {rank[1] for name in names if (rank := re.search(r"pp_rank_(\d+)_mp_rank_\d+_optim_states", name))}
    return stage > 0 and len(found) < collectives.world_size()


def save(engine: Any, parameters: Parameters, metadata: OptimizerStateMetadata, checkpoint: Path) -> None:
    """Collective."""
    if metadata.sharding["stage"]:
        # The checkpoint has the weights already. Below stage 3 DeepSpeed would add them again, with a frozen tied head.
        engine.module_state_dict = lambda **_: {}
        engine.save_checkpoint(str(checkpoint), FOLDER, save_latest=False, exclude_frozen_parameters=True)
    elif collectives.rank() == 0:
        write_tensors(checkpoint / FOLDER, _unsharded_state(engine.basic_optimizer, parameters))
    if collectives.rank() == 0:
        (checkpoint / FOLDER / "layout.json").write_text(metadata.model_dump_json())


def load(
    engine: Any, parameters: Parameters, now: OptimizerStateMetadata, checkpoint: Path, create_state: Callable[[], None]
) -> OptimizerStateMetadata:
    """Collective. `create_state` takes a step that changes nothing, since optimizers make their state on first use."""
    saved = OptimizerStateMetadata.read(checkpoint)
    as_it_was = saved.matches(now) and saved.sharding["stage"] > 0
    parameters = {now.name_in(saved, name): parameter for name, parameter in parameters.items()}
    if not as_it_was or now.on_nvme:
        create_state()
    if as_it_was:
        if now.on_nvme:
            _check_swap_files(engine, checkpoint / FOLDER)
        with _plainly_named(checkpoint) as link:
            engine.load_checkpoint(str(link), FOLDER, load_module_strict=False)
            if now.on_nvme:
                _load_unswapped(engine, link / FOLDER)
    elif saved.sharding["stage"] == 0:
        tensors = read_tensors(checkpoint / FOLDER)
        _set(engine, parameters, lambda name, key: tensors[f"{name}/{key}"])
    else:
        # DeepSpeed's own loader of this format would give all groups the first one's rate and decay, and knows
        # neither stage 0 nor a change of stage. So only its files are used.
        work = collectives.run_on_rank0(lambda: _to_universal(checkpoint / FOLDER), "converting a checkpoint")
        _set(engine, parameters, lambda name, key: _read_universal(work / "state" / "zero" / name / f"{key}.pt"))
        collectives.all_gather_object(None, "reading a converted checkpoint")
        if collectives.rank() == 0:
            shutil.rmtree(work, ignore_errors=True)
    for state in engine.basic_optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"] * 0 + saved.steps  # It is a tensor or an int, by the optimizer.
    return saved


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yield a link to the folder. DeepSpeed puts paths into globs and regular expressions without escaping them."""
    with tempfile.TemporaryDirectory() as links:
        (link := Path(links, "link")).symlink_to(folder)
        yield link


def _check_swap_files(engine: Any, folder: Path) -> None:
    """DeepSpeed copies them back by name, and would go on with a new optimizer if the names were others."""
    saved = {file.name for file in folder.glob("offloaded_tensors/*/*.swp")}
    needed = [info.get_swap_paths() for info in engine.optimizer.optimizer_swapper.swap_params_info.values()]
    if any(Path(paths[0]).name not in saved for paths in needed):
        raise VidllmError(
            f"The NVMe swap files in {folder} are not those of this model. Start anew from the checkpoint's weights, "
            f"with model.init_from={folder.parent} and another output_dir."
        )


@torch.no_grad()
def _load_unswapped(engine: Any, folder: Path) -> None:
    """Groups too small for NVMe, such as the norms, stay in memory. DeepSpeed saves them, but does not load them."""
    saved = engine._get_all_zero_checkpoints(str(folder.parent), folder.name)[collectives.rank()]
    for number, master in enumerate(engine.optimizer.fp32_partitioned_groups_flat):
        if not engine.optimizer._swappable_optimizer_subgroup(number):
            master.copy_(saved["fp32_flat_groups"][number])
            for key in MOMENTS:
                engine.basic_optimizer.state[master][key].copy_(saved["optimizer_state_dict"]["state"][number][key])


def _unsharded_state(optimizer: torch.optim.Optimizer, parameters: Parameters) -> Iterator[tuple[str, torch.Tensor]]:
    for name, master in _masters(optimizer, parameters).items():
        yield f"{name}/fp32", master.detach().cpu()
        for key in MOMENTS:
            yield f"{name}/{key}", optimizer.state[master].get(key, torch.zeros_like(master)).cpu()


def _masters(optimizer: torch.optim.Optimizer, parameters: Parameters) -> dict[str, torch.Tensor]:
    """At stage 0 the optimizer holds an fp32 tensor for each parameter, in the order that it was given them."""
    return dict(
        zip(parameters, (master for group in optimizer.param_groups for master in group["params"]), strict=True)
    )


@torch.no_grad()
def _set(engine: Any, parameters: Parameters, read: Read) -> None:
    optimizer = engine.basic_optimizer
    masters = {} if engine.zero_optimization() else _masters(optimizer, parameters)
    if engine.zero_optimization_stage() in (1, 2):  # DeepSpeed has linked only the first group to its moments.
        engine.optimizer._relink_hp_params_optimizer_state()
    for name, parameter in parameters.items():
        shape = full_shape(parameter)
        for key in ("fp32", *MOMENTS):
            value = read(name, key).flatten()[: math.prod(shape)].view(shape)
            if masters:
                (masters[name] if key == "fp32" else optimizer.state[masters[name]][key]).copy_(value)
            else:
                _set_sharded(parameter, key, value)


def _set_sharded(parameter: Any, key: str, value: torch.Tensor) -> None:
    set_master, set_moment = safe_set_full_fp32_param, safe_set_full_optimizer_state
    if hasattr(parameter, "ds_id"):  # At stage 3 those fail on a weight that the ranks cannot share evenly.
        set_master, set_moment = safe_set_local_fp32_param, safe_set_local_optimizer_state
        size = parameter.partition_numel()
        own = value.flatten()[collectives.rank() * size :][:size]
        value = F.pad(own, (0, size - len(own)))
    if key == "fp32":
        set_master(parameter, value)
    else:
        set_moment(parameter, value, key)


def _to_universal(source: Path) -> Path:
    """Return the folder that it wrote. Its name is new, since NFS may remember what an earlier one held."""
    for earlier in source.parent.parent.glob(".checkpoint.universal*"):
        shutil.rmtree(earlier, ignore_errors=True)
    work = source.parent.with_name(f".checkpoint.universal-{uuid.uuid4().hex[:8]}")
    options = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False, "strict": True}
    try:
        work.mkdir()
        with _plainly_named(source.parent) as saved, _plainly_named(work) as converted:
            folders = {"input_folder": str(saved / source.name), "output_folder": str(converted / "state")}
            ds_to_universal.main(Namespace(**folders, inject_missing_state=True, **options))
    except (OSError, RuntimeError) as error:
        shutil.rmtree(work, ignore_errors=True)
        raise VidllmError(
            f"Could not convert {source.parent} for these ranks ({str(error).splitlines()[0]}). "
            "That needs free disk space of twice its size."
        ) from None
    return work


def _read_universal(file: Path) -> torch.Tensor:
    stored = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    return stored["param"] if isinstance(stored, dict) else stored
