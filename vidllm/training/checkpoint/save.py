"""Write checkpoints that are complete or absent, and find the newest intact one."""

import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError

from vidllm.artifacts.checksums import checksum, damaged
from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import DamagedManifest, Manifest, ModelSpec, checkpoints
from vidllm.artifacts.tensors import DTYPES, set_ordinary_permissions, write_tensors
from vidllm.config import Config, SamplingConfig
from vidllm.distributed import collectives
from vidllm.distributed.zero.engine import Engine
from vidllm.distributed.zero.optimizer_state import missing_shards
from vidllm.distributed.zero.weights import stream_weights
from vidllm.errors import VidllmError, format_list
from vidllm.families.composed import Assembly
from vidllm.model import lora
from vidllm.model.video_llm import VideoLLM
from vidllm.training.guards import FailureCounters
from vidllm.vision.tower import Tower

log = logging.getLogger(__name__)

PROGRESS = "training.json"
_PARTIAL = ".checkpoint.partial"


class TrainState(BaseModel):
    """Where a run stands. The position in the data and the learning rates follow from `step`."""

    step: int = 0
    steps: int
    data: str
    """The training data's fingerprint."""
    start: list[str]
    """The digest or commit of each pretrained part that the run began with."""
    chat_template: str | None
    """The text of `model.chat_template`."""
    config: dict[str, Any]
    guards: FailureCounters = FailureCounters()
    index_version: int = 1
    """The version of the reading of records with which the run began."""


def save(config: Config, state: TrainState, assembly: Assembly, tower: Tower, model: VideoLLM, engine: Engine) -> Path:
    """Collective. Everything goes to a hidden folder, which takes the checkpoint's name once it is safe on disk."""
    final = config.output_dir / f"checkpoint-{state.step}"
    # NFS remembers names for a minute, so another machine could take a name that was used before for the old folder.
    folder = (
        config.output_dir
        / f"{_PARTIAL}-{state.step}-{collectives.all_gather_object(uuid.uuid4().hex[:8], 'a name')[0]}"
    )
    try:
        collectives.run_on_rank0(lambda: _make_empty(folder), "starting a checkpoint")
        spec = _save_weights(folder, config, assembly, tower, model)
        engine.save(folder)
        collectives.run_on_rank0(lambda: _finish_files(folder, state), "finishing a checkpoint")
        own = {name: _secure(folder / name) for name in _own_files(folder, engine.stage)}
        checksums = {
            name: value for share in collectives.all_gather_object(own, "checksums") for name, value in share.items()
        }
        video = SamplingConfig(**config.video.model_dump(include=set(SamplingConfig.model_fields)))
        manifest = Manifest(
            kind="checkpoint", model=spec, video=video, precision=config.train.precision, checksums=checksums
        )
        collectives.run_on_rank0(
            lambda: _commit(manifest, folder, final, config.checkpoint.keep), "committing a checkpoint"
        )
    except (OSError, SafetensorError, RuntimeError) as error:
        # torch reports a failed write as a RuntimeError about positions in its archive.
        if isinstance(error, RuntimeError) and "inline_container" not in str(error) and "write" not in str(error):
            raise
        free = shutil.disk_usage(config.output_dir).free / 2**30
        shutil.rmtree(folder, ignore_errors=True)
        raise VidllmError(
            f"Could not write {final}; the disk may be full, with {free:.1f} GiB free ({str(error).splitlines()[0]}). "
            "Earlier checkpoints are unharmed. Make room, and run the same command again."
        ) from None
    return final


def newest_intact(run: Path) -> tuple[Path, Manifest, TrainState] | None:
    """Collective. The ranks share the work of checking every file."""
    found = collectives.run_on_rank0(lambda: checkpoints(run), "listing checkpoints")
    for folder in found:
        try:
            manifest = Manifest.read(folder)
            names = [name for name in manifest.checksums if not (name.startswith("engine/") and _is_slimmed(folder))]
            own = damaged(folder, manifest.checksums, names[collectives.rank() :: collectives.world_size()])
        except DamagedManifest as error:
            own = [str(error)] if collectives.rank() == 0 else []
        if not (
            problems := [
                problem for share in collectives.all_gather_object(own, "checking a checkpoint") for problem in share
            ]
        ):
            return folder, manifest, TrainState.model_validate_json((folder / PROGRESS).read_bytes())
        log.warning(f"{folder} is damaged, and is passed over: {format_list(problems)}.")
    if found:
        raise VidllmError(f"Every checkpoint in {run} is damaged. Restore one, or remove them to start from step 1.")
    return None


def _is_slimmed(folder: Path) -> bool:
    """Say whether this ends its run and has had its optimizer deleted, which is no damage."""
    if (folder / "engine").exists():
        return False
    try:
        state = TrainState.model_validate_json((folder / PROGRESS).read_bytes())
    except (OSError, ValueError):
        return False
    return state.step == state.steps


def _save_weights(folder: Path, config: Config, assembly: Assembly, tower: Tower, model: VideoLLM) -> ModelSpec:
    """Collective. Write what trains, and the connector. The spec goes on referring to the rest."""
    spec, first = assembly.spec.model_copy(), collectives.rank() == 0
    write_tensors(folder / "connector", stream_weights(model.connector))
    spec.connector_weights = WeightsRef(name=str(folder / "connector"))
    if config.train.lr.tower is not None:
        spec.tower = WeightsRef(name=str(folder / "tower"))
        if first:
            tower.save(folder / "tower")
    if spec.bert:
        spec.bert = WeightsRef(name=str(folder / "bert"))
        if first:
            model.connector.save_source(folder / "bert")
    if spec.lora:
        adapters = stream_weights(model.llm, only=set(lora.adapter_names(model.llm)))
        write_tensors(folder / "adapter", ((lora.stored_name(name), t) for name, t in adapters), "adapter_model")
        spec.adapter = WeightsRef(name=str(folder / "adapter"))
        if first:
            lora.write_adapter_config(model.llm, folder / "adapter", spec.llm.name)
    elif config.train.lr.llm is not None:
        write_tensors(folder / "llm", stream_weights(model.llm))
        spec.llm, spec.merged = WeightsRef(name=str(folder / "llm")), []
        if first:
            assembly.save_llm_files(folder / "llm", DTYPES[config.train.precision])
    return spec


def _make_empty(folder: Path) -> None:
    for earlier in folder.parent.glob(f"{_PARTIAL}*"):
        shutil.rmtree(earlier, ignore_errors=True)
    folder.mkdir()


def _finish_files(folder: Path, state: TrainState) -> None:
    (folder / PROGRESS).write_text(state.model_dump_json(indent=2), encoding="utf-8")
    for script in folder.glob("*.py"):  # DeepSpeed's converters, which `vidllm export` replaces.
        script.unlink()
    set_ordinary_permissions(folder)


def _own_files(folder: Path, stage: int) -> list[str]:
    """Collective. Share out the checkpoint's files, each to a rank that sees it: another machine's may show late."""
    seen = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    sizes: dict[str, int] = {}
    for listing in (listings := collectives.all_gather_object(seen, "listing a checkpoint")):
        sizes |= {name: size for name, size in listing.items() if size >= sizes.get(name, 0)}
    if missing_shards(sizes, stage):
        raise VidllmError(f"{folder} lacks the optimizer's files of some ranks. Earlier checkpoints are unharmed.")
    own = []
    for number, name in enumerate(sorted(sizes, key=lambda name: (-sizes[name], name))):
        seeing = [rank for rank, listing in enumerate(listings) if listing.get(name) == sizes[name]]
        own += [name] * (seeing[number % len(seeing)] == collectives.rank())
    return own


def _secure(file: Path) -> str:
    _sync(file)
    return checksum(file)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _commit(manifest: Manifest, folder: Path, final: Path, keep: int) -> None:
    manifest.write(folder)
    for path in [*folder.glob("*.json"), *(path for path in folder.rglob("*") if path.is_dir()), folder]:
        _sync(path)
    if final.exists():  # A damaged one, which the resume passed over.
        _discard(final)
    folder.rename(final)
    _sync(final.parent)
    found = checkpoints(final.parent)
    # Any with a later step is damaged too, and must not push a good one out.
    for old in found[found.index(final) + keep :]:
        _discard(old)


def _discard(checkpoint: Path) -> None:
    """Rename first, so that a kill never leaves half a checkpoint under its name."""
    doomed = checkpoint.with_name(".checkpoint.discarded")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(doomed))
