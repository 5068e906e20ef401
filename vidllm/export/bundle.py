"""vidllm's own format: a folder for each part, and a manifest."""

import shutil
from pathlib import Path
from typing import Any

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES, write_tensors
from vidllm.families.composed import Assembly
from vidllm.model.lora import merge_adapters


def write(assembly: Assembly, manifest: Manifest, folder: Path, adapter: bool) -> Manifest:
    """With `adapter`, the LLM and a frozen tower stay where they are and the bundle refers to them."""
    dtype, model = DTYPES[manifest.precision], manifest.model.model_copy()
    write_tensors(folder / "connector", assembly.connector_weights(seed=0).items())
    model.connector_weights = WeightsRef(name=str(folder / "connector"))
    if model.bert:
        assembly.new_connector().save_source(folder / "bert")
        model.bert = WeightsRef(name=str(folder / "bert"))
    if not adapter or not model.tower.is_pinned:
        assembly.tower(dtype).save(folder / "tower")
        model.tower = WeightsRef(name=str(folder / "tower"))
    if adapter and model.adapter:
        model.adapter = WeightsRef(name=str(shutil.copytree(model.adapter.files(), folder / "adapter")))
    else:
        merged_llm(assembly, manifest).save_pretrained(folder / "llm", max_shard_size="2GB")
        assembly.save_llm_files(folder / "llm", dtype)
        model.llm = WeightsRef(name=str(folder / "llm"))
        model.lora, model.adapter, model.merged = None, None, []
    written = Manifest(kind="bundle", model=model, video=manifest.video, precision=manifest.precision)
    written.write(folder)
    return written


def merged_llm(assembly: Assembly, manifest: Manifest) -> Any:
    llm = assembly.llm(DTYPES[manifest.precision])
    return merge_adapters(llm, manifest.model.adapter.files()) if manifest.model.adapter else llm
