"""Write checkpoints that are complete or absent."""

import shutil
import uuid
from pathlib import Path

from safetensors import SafetensorError

from vidllm.artifacts.atomic import commit_folder, sync
from vidllm.artifacts.checkpoints import BEST, checksum, list_checkpoints
from vidllm.artifacts.manifest import Manifest, Task
from vidllm.artifacts.tensors import DTYPES, set_ordinary_permissions, write_tensors
from vidllm.config import Config
from vidllm.data.history import write_trained_media
from vidllm.data.processing.processor import Processor
from vidllm.distributed import collectives
from vidllm.distributed.zero.optimizer_state import missing_shards
from vidllm.distributed.zero.weights import stream_weights
from vidllm.errors import VidllmError
from vidllm.export.bundle import Writers, write_parts
from vidllm.model import lora
from vidllm.objectives.base import Objective
from vidllm.pipeline.loaded_model import LoadedModel
from vidllm.training.build import TrainingModel
from vidllm.training.checkpoint.state import RunData, TrainState

_PARTIAL = ".checkpoint.partial"


def save_checkpoint(
    config: Config, loaded: TrainingModel, state: TrainState, data: RunData, objective: Objective
) -> Path:
    """Collective. Return a new checkpoint. It is a hidden folder until it is safe on disk."""
    family = loaded.family
    final = config.output_dir / f"checkpoint-{state.step}"
    # NFS remembers names for a minute, so another machine could take a name that was used before for the old folder.
    unique = collectives.all_gather_object(uuid.uuid4().hex[:8], "a name")[0]
    folder = config.output_dir / f"{_PARTIAL}-{state.step}-{unique}"
    try:
        collectives.run_on_rank0(lambda: _make_empty(folder), "starting a checkpoint")
        spec = write_parts(
            folder, family, _writers(loaded), DTYPES[config.train.precision], is_writing_rank=collectives.rank() == 0
        )
        loaded.engine.save(folder)
        collectives.run_on_rank0(lambda: _finish_files(folder, state, data, objective), "finishing a checkpoint")
        share = {name: _synced_checksum(folder / name) for name in _own_files(folder, loaded.engine.stage)}
        checksums = {
            name: value
            for of_rank in collectives.all_gather_object(share, "checksums")
            for name, value in of_rank.items()
        }
        manifest = Manifest(
            kind="checkpoint",
            model=spec,
            video=loaded.processor.format.video.kept(),
            max_sample_tokens=loaded.processor.max_tokens,
            precision=config.train.precision,
            checksums=checksums,
            tasks=[_with_all_settings(task, loaded.processor) for task in data.tasks],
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
    family.spec = spec.moved(folder, final)  # The next save copies small files, and the last checkpoint may be pruned.
    if collectives.rank() == 0:
        objective.note_saved()
    return final


def _with_all_settings(task: Task, processor: Processor) -> Task:
    """Return a task with the `video` settings that its own came to, which a served model cannot work out."""
    if not task.video:
        return task
    settings = processor.format_with(tuple(task.video.items())).explicit_settings()
    return task.model_copy(update={"video": settings.model_dump()})


def _writers(loaded: LoadedModel) -> Writers:
    """Return how to write the connector and the parts that train. Frozen parts are recorded by reference."""
    model = loaded.model
    family = loaded.family
    is_first = collectives.rank() == 0

    def write_adapter(folder: Path) -> None:
        of_llm = stream_weights(model.llm, only=set(lora.adapter_names(model.llm)))
        tower = loaded.encoder.tower
        adapters = {family.stored_name("llm", name): tensor for name, tensor in of_llm}
        if is_first and family.spec.lora:
            adapters |= {
                family.stored_name("tower", n): tower.get_parameter(n).detach().cpu() for n in lora.adapter_names(tower)
            }
            write_tensors(folder, ((lora.stored_name(name), t) for name, t in adapters.items()), "adapter_model")
            lora.write_adapter_config(folder, family.spec.lora, adapters, family.spec.llm.name, family.new_token_ids)

    writers: Writers = {"connector": lambda folder: write_tensors(folder, stream_weights(model.connector))}
    if loaded.trainable.tower == "full":
        writers["tower"] = loaded.encoder.tower.save if is_first else lambda _: None
    if loaded.trainable.llm == "lora":
        writers["adapter"] = write_adapter
    elif loaded.trainable.llm == "full":
        writers["llm"] = lambda folder: write_tensors(folder, stream_weights(model.llm))
    return writers


def _make_empty(folder: Path) -> None:
    for earlier in folder.parent.glob(f"{_PARTIAL}*"):
        shutil.rmtree(earlier, ignore_errors=True)
    folder.mkdir()


def _finish_files(folder: Path, state: TrainState, data: RunData, objective: Objective) -> None:
    state.write(folder)
    write_trained_media(folder, data.splits.trained)
    objective.save(folder)
    for script in folder.glob("*.py"):  # DeepSpeed's converters, which `vidllm export` replaces.
        script.unlink()
    set_ordinary_permissions(folder)


def _own_files(folder: Path, stage: int) -> list[str]:
    """Collective. Return this rank's part of the files. Each goes to a rank that sees it, as NFS shows them late."""
    seen = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    sizes: dict[str, int] = {}
    listings = collectives.all_gather_object(seen, "listing a checkpoint")
    for listing in listings:
        sizes |= {name: size for name, size in listing.items() if size >= sizes.get(name, 0)}
    if missing_shards(sizes, stage):
        raise VidllmError(f"{folder} lacks the optimizer's files of some ranks. Earlier checkpoints are unharmed.")
    names = []
    for number, name in enumerate(sorted(sizes, key=lambda name: (-sizes[name], name))):
        seeing = [rank for rank, listing in enumerate(listings) if listing.get(name) == sizes[name]]
        if seeing[number % len(seeing)] == collectives.rank():
            names.append(name)
    return names


def _synced_checksum(file: Path) -> str:
    sync(file)
    return checksum(file)


def _commit(manifest: Manifest, folder: Path, final: Path, keep: int) -> None:
    manifest.write(folder)
    if final.exists():  # A damaged one, which the resume passed over.
        _discard(final)
    commit_folder(folder, final)
    found = list_checkpoints(final.parent)
    # Any with a later step is damaged too, and must not push a good one out.
    best = final.with_name(BEST)
    for old in found[found.index(final) + keep :]:
        if old.resolve() != best.resolve():
            _discard(old)


def _discard(checkpoint: Path) -> None:
    """Rename first, so that a kill never leaves half a checkpoint under its name."""
    doomed = checkpoint.with_name(".checkpoint.discarded")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(checkpoint.rename(doomed))
