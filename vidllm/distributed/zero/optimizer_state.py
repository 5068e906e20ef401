"""Save and restore the optimizer's state: in DeepSpeed's layout where that still fits, and else by parameter."""

import logging
import math
import pickle
import re
import shutil
import tempfile
import uuid
from argparse import Namespace
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, filterfalse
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
from torch import nn

from vidllm.artifacts.checkpoints import OPTIMIZER_FOLDER
from vidllm.artifacts.tensors import read_tensors, write_tensors
from vidllm.compat.torch import full_shape
from vidllm.distributed import collectives
from vidllm.distributed.replicated_optimizer import MOMENTS, Read
from vidllm.distributed.zero import compat
from vidllm.distributed.zero.config import ZeroSettings
from vidllm.errors import VidllmError

log = logging.getLogger(__name__)

# The settings that decide which rank holds which numbers, in which order.
_DECISIVE = ("stage", "sub_group_size", "round_robin_gradients", "parameter_alignment", "zero_hpz_partition_size")

Parameters = Mapping[str, Any]


class OptimizerStateMetadata(BaseModel):
    """How a saved optimizer state is sharded and named. It is stored as engine/layout.json."""

    ranks: int
    sharding: dict[str, Any]
    steps: int
    """Adam's own count, which skipped steps do not advance."""
    loss_scale: float
    prefixes: dict[str, str] = {"connector": "chunked.connector.", "llm": "llm.", "tower": "tower_proxy."}
    """How the names of each part's parameters began when they were saved. The first release did not record it."""

    @classmethod
    def of(cls, settings: ZeroSettings, steps: int = 0, loss_scale: float = 1) -> "OptimizerStateMetadata":
        """Return the metadata for an optimizer on the present ranks."""
        zero = settings.sharding
        sharding = {key: zero[key] for key in _DECISIVE if key in zero}
        sharding["offload_optimizer"] = zero.get("offload_optimizer", {}).get("device", "none")
        sharding["grad_accum_dtype"] = settings.deepspeed["data_types"].get("grad_accum_dtype")
        return cls(ranks=collectives.world_size(), sharding=sharding, steps=steps, loss_scale=loss_scale)

    @classmethod
    def read(cls, checkpoint: Path) -> "OptimizerStateMetadata":
        """Return a checkpoint's metadata."""
        return cls.model_validate_json((checkpoint / OPTIMIZER_FOLDER / "layout.json").read_bytes())

    def write(self, checkpoint: Path) -> None:
        """Put it into a checkpoint."""
        (checkpoint / OPTIMIZER_FOLDER / "layout.json").write_text(self.model_dump_json())

    def matches(self, other: "OptimizerStateMetadata") -> bool:
        """Say whether every rank holds the same numbers in both."""
        return (self.ranks, self.sharding) == (other.ranks, other.sharding)

    def name_in(self, saved: "OptimizerStateMetadata", name: str) -> str:
        """Return what another checkpoint calls this one's parameter, so that the model's attributes may be renamed."""
        part = next(part for part, prefix in self.prefixes.items() if name.startswith(prefix))
        return saved.prefixes[part] + name.removeprefix(self.prefixes[part])

    @property
    def on_nvme(self) -> bool:
        """Whether the state is in NVMe swap files."""
        return self.sharding["offload_optimizer"] == "nvme"


def check_loadable(checkpoint: Path, settings: ZeroSettings) -> None:
    """Collective. Raise a `VidllmError` if the optimizer cannot be resumed on these ranks with these settings."""
    if not (checkpoint / OPTIMIZER_FOLDER).exists():
        raise VidllmError(
            f"{checkpoint} has no optimizer state to resume from. Start a new run, with model.init_from={checkpoint}."
        )
    files = sorted((checkpoint / OPTIMIZER_FOLDER).rglob("*.pt"))[collectives.rank() :: collectives.world_size()]
    by_rank = collectives.all_gather_object(list(filterfalse(_is_plain_data, files)), "checking the optimizer's files")
    for file in chain.from_iterable(by_rank):
        raise VidllmError(
            f"{file} holds more than an optimizer's state, and reading it could run code. To start a new run from the "
            f"checkpoint's weights, set model.init_from={checkpoint} and another output_dir."
        )
    saved = OptimizerStateMetadata.read(checkpoint)
    if saved.on_nvme and not saved.matches(OptimizerStateMetadata.of(settings)):
        raise VidllmError(
            f"{checkpoint} has its optimizer in NVMe swap files, which DeepSpeed cannot reshard. Continue it on "
            f"{saved.ranks} ranks with zero.offload_optimizer=nvme. Or start a new run from its weights, with "
            f"model.init_from={checkpoint} and another output_dir."
        )


def missing_shards(names: Collection[str], stage: int) -> bool:
    """Say whether a checkpoint with these files lacks some rank's optimizer state."""
    found = {rank[1] for name in names if (rank := re.search(r"pp_rank_(\d+)_mp_rank_\d+_optim_states", name))}
    return stage > 0 and len(found) < collectives.world_size()


def save(engine: Any, parameters: Parameters, metadata: OptimizerStateMetadata, checkpoint: Path) -> None:
    """Collective. Write the optimizer's state into a checkpoint."""
    if metadata.sharding["stage"]:
        # The checkpoint has the weights already. Below stage 3 DeepSpeed would add them again, with a frozen tied head.
        with compat.without_module_state(engine):
            engine.save_checkpoint(str(checkpoint), OPTIMIZER_FOLDER, save_latest=False, exclude_frozen_parameters=True)
    elif collectives.rank() == 0:
        state = _named_state(engine.basic_optimizer, _masters(engine.basic_optimizer, parameters))
        write_tensors(checkpoint / OPTIMIZER_FOLDER, ((name, tensor.cpu()) for name, tensor in state))
    if collectives.rank() == 0:
        metadata.write(checkpoint)


@compat.loading_no_code()
def load(
    engine: Any, parameters: Parameters, now: OptimizerStateMetadata, checkpoint: Path, create_state: Callable[[], None]
) -> OptimizerStateMetadata:
    """Collective. Restore the optimizer's state, resharding it if need be, and return its saved metadata.

    `create_state` takes a step that changes nothing, since optimizers make their state on first use.
    """
    saved = OptimizerStateMetadata.read(checkpoint)
    as_it_was = saved.matches(now) and saved.sharding["stage"] > 0
    parameters = {now.name_in(saved, name): parameter for name, parameter in parameters.items()}
    if not as_it_was or now.on_nvme:
        create_state()
    if as_it_was:
        if now.on_nvme:
            _check_swap_files(engine, checkpoint / OPTIMIZER_FOLDER)
        with _plainly_named(checkpoint) as link:
            engine.load_checkpoint(str(link), OPTIMIZER_FOLDER, load_module_strict=False)
            if now.on_nvme:
                compat.load_unswapped_groups(engine, link / OPTIMIZER_FOLDER)
    else:
        with by_parameter(checkpoint, saved) as read:
            _set(engine, parameters, read)
    for state in engine.basic_optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"] * 0 + saved.steps  # It is a tensor or an int, by the optimizer.
    return saved


@contextmanager
def by_parameter(checkpoint: Path, saved: OptimizerStateMetadata) -> Iterator[Read]:
    """Collective. Yield what reads a parameter's `fp32` weight or a moment by their saved names, from any layout.

    The tensors may be flat, with padding at their ends.
    """
    if saved.sharding["stage"] == 0:
        tensors = read_tensors(checkpoint / OPTIMIZER_FOLDER)
        yield lambda name, key: tensors[f"{name}/{key}"]
        return
    # DeepSpeed's own loader of this format would give all groups the first one's rate and decay, and knows
    # neither stage 0 nor a change of stage. So only its files are used.
    with compat.loading_no_code():
        work = collectives.run_on_rank0(lambda: _to_universal(checkpoint / OPTIMIZER_FOLDER), "converting a checkpoint")
        yield lambda name, key: _read_universal(work / "state" / "zero" / name / f"{key}.pt")
    collectives.all_gather_object(None, "reading a converted checkpoint")
    if collectives.rank() == 0:
        shutil.rmtree(work, ignore_errors=True)


def prefixes_of(model: nn.Module, parts: Mapping[str, nn.Module]) -> dict[str, str]:
    """Return how the names of each part's parameters begin in the model."""
    paths = {module: path for path, module in model.named_modules()}
    return {part: f"{paths[module]}." for part, module in parts.items()}


@compat.loading_no_code()
def _is_plain_data(file: Path) -> bool:
    try:
        torch.load(file, map_location="cpu", mmap=True, weights_only=True)
    except (pickle.UnpicklingError, RuntimeError):
        return False
    return True


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """Yield a link to the folder. DeepSpeed puts paths into globs and regular expressions without escaping them."""
    with tempfile.TemporaryDirectory() as links:
        link = Path(links, "link")
        link.symlink_to(folder)
        yield link


def _check_swap_files(engine: Any, folder: Path) -> None:
    """Refuse swap files of other names, with which DeepSpeed would go on with a new optimizer."""
    saved = {file.name for file in folder.glob("offloaded_tensors/*/*.swp")}
    if not saved.issuperset(compat.swap_file_names(engine)):
        raise VidllmError(
            f"The NVMe swap files in {folder} are not those of this model. Start a new run from the checkpoint's "
            f"weights, with model.init_from={folder.parent} and another output_dir."
        )


def _masters(optimizer: torch.optim.Optimizer, parameters: Parameters) -> dict[str, torch.Tensor]:
    """Return each parameter's fp32 copy at stage 0, which the optimizer holds in their order. The proxy comes last."""
    held = (master for group in optimizer.param_groups for master in group["params"])
    return dict(zip(parameters, held, strict=False))


def _named_state(
    optimizer: torch.optim.Optimizer, masters: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each fp32 master weight as `NAME/fp32`, and its moments likewise. Before the first step they are zeros."""
    for name, master in masters.items():
        state = optimizer.state.get(master, {})
        yield f"{name}/fp32", master.detach()
        for key in MOMENTS:
            yield f"{name}/{key}", state[key] if key in state else torch.zeros_like(master)


@torch.no_grad()
def _set(engine: Any, parameters: Parameters, read: Read) -> None:
    optimizer = engine.basic_optimizer
    masters = {} if engine.zero_optimization() else _masters(optimizer, parameters)
    if engine.zero_optimization_stage() in (1, 2):
        compat.link_moments(engine)
    for name, parameter in parameters.items():
        shape = full_shape(parameter)
        for key in ("fp32", *MOMENTS):
            value = read(name, key).flatten()[: math.prod(shape)].view(shape)
            if masters:
                (masters[name] if key == "fp32" else optimizer.state[masters[name]][key]).copy_(value)
            else:
                _set_sharded(parameter, key, value)


def _set_sharded(parameter: Any, key: str, value: torch.Tensor) -> None:
    set_master = safe_set_full_fp32_param
    set_moment = safe_set_full_optimizer_state
    if hasattr(parameter, "ds_id"):  # At stage 3 those fail on a weight that the ranks cannot share evenly.
        set_master = safe_set_local_fp32_param
        set_moment = safe_set_local_optimizer_state
        size = parameter.partition_numel()
        share = value.flatten()[collectives.rank() * size :][:size]
        value = F.pad(share, (0, size - len(share)))
    if key == "fp32":
        set_master(parameter, value)
    else:
        set_moment(parameter, value, key)


def _to_universal(source: Path) -> Path:
    """Return the folder that it wrote. Its name is new, since NFS may remember what an earlier one held."""
    log.info("Converting the optimizer's state, since the ranks or their sharding have changed")
    for earlier in source.parent.parent.glob(".checkpoint.universal*"):
        shutil.rmtree(earlier, ignore_errors=True)
    work = source.parent.with_name(f".checkpoint.universal-{uuid.uuid4().hex[:8]}")
    options = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False, "strict": True}
    try:
        work.mkdir()
        with _plainly_named(source.parent) as saved, _plainly_named(work) as converted, compat.without_nvme_code():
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
