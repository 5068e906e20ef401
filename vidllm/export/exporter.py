"""Write a checkpoint in the format that suits it, and check the result."""

import gc
import logging
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from vidllm.artifacts.atomic import atomic_folder, remove_abandoned_folders
from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import set_ordinary_permissions
from vidllm.compat.transformers import saving_on_any_rank
from vidllm.data.history import trained_media, write_trained_media
from vidllm.distributed.collectives import run_once
from vidllm.errors import VidllmError
from vidllm.export import verify
from vidllm.export.bundle import write_bundle
from vidllm.export.model_card import write_card
from vidllm.export.onevision import UnsupportedModel, write_onevision
from vidllm.export.pretrained import write_adapter, write_model
from vidllm.families import source_weights
from vidllm.families.base import Family
from vidllm.families.building import seeded
from vidllm.families.loading import family_class, family_of, open_model
from vidllm.families.pretrained import PretrainedFamily
from vidllm.progress import working_on

log = logging.getLogger(__name__)


def export_model(source: str | Path, out: str | Path, adapter: bool = False) -> str:
    """Write a checkpoint, or a run's newest one, to the folder `out`, and return its kind.

    That is "transformers" or "adapter" for a pretrained model with no `audio_tower`, and else "onevision" or "bundle".
    The folder is complete or absent, and its logits are checked first. With `adapter`, LoRA is kept as a peft adapter
    and not merged. In a process group, any or all ranks may call this: the first does the work, and the others wait.
    """
    out = Path(out).expanduser()
    return run_once(partial(_export, source, out, adapter), f"exporting to {out.absolute()}")


@working_on("writing the export")
def _export(source: str | Path, out: Path, adapter: bool) -> str:
    remove_abandoned_folders(out)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise VidllmError(f"{out} exists and is not empty. Remove it, or name another folder.")
    manifest = open_model(source, "The model to export")
    if adapter and not manifest.model.adapter:
        raise VidllmError(f"{source} was not trained with model.lora, so it has no adapter. Leave out --adapter.")
    manifest.model.check()
    try:
        with atomic_folder(out) as folder:
            family = family_of(manifest.model)
            logits_of = verify.VidllmLogits(family)
            manifest, expected = _in_export_precision(manifest, adapter, logits_of)
            with saving_on_any_rank(), seeded(0):
                written, found = _write(family, manifest, folder, adapter)
            note = ""
            if manifest.model.quantize:
                original = logits_of(
                    manifest.model_copy(update={"model": manifest.model.model_copy(update={"quantize": None})})
                )
                note = verify.describe_quantization(original, expected, is_merged=not adapter)
                log.info(note)
                expected = original if written.kind == "adapter" else expected  # peft was given the original weights.
            verify.require_equal(found, expected, manifest.precision)
            write_card(written, family, folder, note)
            trained = trained_media(manifest.folder)
            if len(trained):
                write_trained_media(folder, trained)
            set_ordinary_permissions(folder)
    except (OSError, SafetensorError) as error:
        raise VidllmError(f"Cannot write {out}: {error}.") from None
    return written.kind


def _in_export_precision(
    manifest: Manifest, adapter: bool, logits_of: verify.VidllmLogits
) -> tuple[Manifest, torch.Tensor]:
    """Return the manifest with the type that the export's weights need, and the trained model's logits in that."""
    spec = manifest.model
    in_fp32 = manifest.model_copy(update={"precision": "fp32"})
    if family_class(spec).has_own_processor and not adapter and source_weights.is_in_fp32(source_weights.read(spec)):
        return in_fp32, logits_of(in_fp32)
    logits = logits_of(manifest)
    if (
        adapter
        or not spec.adapter
        or manifest.precision == "fp32"
        or logits_of.merging_keeps_adapters(manifest, logits)
    ):
        return manifest, logits
    log.info(
        f"Writing fp32 weights, since {manifest.precision} would round away much of what the adapters have learnt. "
        "With --adapter they are kept apart, and the model stays in 16 bits."
    )
    return in_fp32, logits_of(in_fp32)


def _write(family: Family, manifest: Manifest, folder: Path, adapter: bool) -> tuple[Manifest, torch.Tensor]:
    """Write a transformers model if a class fits, and else a bundle. Return the logits that its files give."""
    try:
        if family.spec.audio_tower:
            raise UnsupportedModel("it hears by model.audio_tower")
        if isinstance(family, PretrainedFamily):
            written = (write_adapter if adapter else write_model)(family, manifest, folder)
        elif adapter:
            raise UnsupportedModel("the adapter is kept apart")
        else:
            written = write_onevision(family, manifest, folder)
    except UnsupportedModel as reason:
        log.info(f"Writing a vidllm bundle, since no transformers class fits: {reason}.")
        written = write_bundle(family, manifest, folder, adapter)
        bundle = open_model(folder)
        return written, verify.VidllmLogits(family_of(bundle.model))(bundle)
    gc.collect()  # Models hold cycles, and two of them may not fit.
    return written, verify.transformers_logits(family, written, folder)
