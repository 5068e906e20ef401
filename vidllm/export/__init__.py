"""Turn a checkpoint into a model that stands alone."""

import logging
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from vidllm.artifacts.manifest import Manifest, open_model
from vidllm.artifacts.tensors import set_ordinary_permissions
from vidllm.errors import VidllmError
from vidllm.export import bundle, onevision, verify
from vidllm.export.model_card import write_card
from vidllm.families.composed import Assembly

log = logging.getLogger(__name__)


def export(source: str | Path, out: Path, adapter: bool = False) -> str:
    """Write `out`, whole or not at all, and return its kind. With `adapter`, LoRA stays apart from its base."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise VidllmError(f"{out} exists and is not empty. Remove it, or name another folder.")
    manifest = open_model(source, "RUN_OR_CHECKPOINT")
    if adapter and not manifest.model.adapter:
        raise VidllmError(f"{source} was not trained with model.lora, so it has no adapter. Leave out --adapter.")
    manifest.model.check()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent.absolute()) as work:
            (folder := Path(work, "export")).mkdir()
            written = _write_checked(manifest, folder, adapter)
            folder.replace(out)
    except (OSError, SafetensorError) as error:
        raise VidllmError(f"Cannot write {out}: {error}.") from None
    return written.kind


def _write_checked(manifest: Manifest, folder: Path, adapter: bool) -> Manifest:
    assembly, expected = Assembly(manifest.model), verify.vidllm_logits(manifest)
    try:
        if adapter:
            raise onevision.UnsupportedModel("the adapter is kept apart")
        written = onevision.write(assembly, manifest, folder)
    except onevision.UnsupportedModel as obstacle:
        log.info(f"Writing a vidllm bundle, since no stock transformers class fits: {obstacle}.")
        written = None
    if written:
        found = verify.stock_logits(folder, manifest)
    else:
        written = bundle.write(assembly, manifest, folder, adapter)
        found = verify.vidllm_logits(open_model(folder))
    verify.require_equal(found, expected, manifest.precision)
    write_card(written, folder)
    set_ordinary_permissions(folder)
    return written
