"""vidllm's own format, which checkpoints share: a folder for each part, and a manifest."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import peft
import torch

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest, ModelSpec
from vidllm.artifacts.places import without_place
from vidllm.artifacts.tensors import DTYPES, read_tensors, write_tensors
from vidllm.audio.whisper import WhisperTower
from vidllm.config.connectors import validated_connector
from vidllm.families.base import Family
from vidllm.families.building import load_merged_llm, load_merged_tower, weights_of_connectors
from vidllm.families.pretrained import PretrainedFamily

Writers = dict[str, Callable[[Path], object]]
"""For some of the parts `connector`, `tower`, `audio_tower`, `adapter` and `llm`: what writes it into a folder."""


def write_parts(
    folder: Path, family: Family, writers: Writers, dtype: torch.dtype, is_writing_rank: bool = True
) -> ModelSpec:
    """Write these parts, and return the spec that refers to them. It goes on referring to the other parts' old places.

    Every rank calls the `writers`, which may be collective. Configs and tokenizers are written by one rank.
    """
    spec = family.spec.model_copy()
    for part, write in writers.items():
        write(folder / part)
        setattr(spec, "connector_weights" if part == "connector" else part, WeightsRef(name=str(folder / part)))
    if source := validated_connector(spec.connector).pretrained_source():
        spec.connector_source = WeightsRef(name=str(folder / source[0]))
        if is_writing_rank:
            (folder / source[0]).mkdir()
            with torch.device("meta"):
                family.new_connector().save_source(folder / source[0])
    if spec.processor:
        spec.processor = WeightsRef(name=str(folder / "processor"))
    spec.merged_into_connector = []
    spec.sound_connector = spec.connector_weights if spec.audio_tower else None
    if "tower" in writers:
        spec.merged_into_tower = []
        spec.further_towers = []
    if "llm" in writers:  # Its weights have all adapters merged in.
        spec.lora = None
        spec.adapter = None
        spec.merged = []
        spec.quantize = None
        spec.merged_into_quantized = []
        if is_writing_rank:
            config = copy.deepcopy(family.llm_config)
            config.dtype = dtype
            config.save_pretrained(folder / "llm")
            family.chat.tokenizer.save_pretrained(folder / "llm")
    if isinstance(family, PretrainedFamily) and is_writing_rank:
        family.save_processor(folder / "processor", spec)
    return spec


def write_bundle(family: Family, manifest: Manifest, folder: Path, adapter: bool) -> Manifest:
    """Write a bundle. With `adapter`, the LLM and a frozen tower stay where they are, and the bundle refers to them."""
    dtype = DTYPES[manifest.precision]
    spec = family.spec
    writers: Writers = {"connector": lambda into: write_tensors(into, weights_of_connectors(family, 0).items())}
    if (audio_tower := spec.audio_tower) and not (adapter and audio_tower.is_pinned):
        writers["audio_tower"] = lambda into: WhisperTower(audio_tower, dtype).save(into)
    if not adapter or not all(ref.is_pinned for ref in spec.towers):
        load = family.load_tower if adapter else partial(load_merged_tower, family)
        writers["tower"] = lambda into: load(dtype).save(into)
    if adapter and spec.adapter:
        writers["adapter"] = partial(_copy_adapter, spec.adapter, spec.llm)
    elif family.has_own_processor:  # Its LLM is no class of transformers' by itself.
        writers["llm"] = lambda into: write_tensors(into, _untied(load_merged_llm(family, dtype)))
    else:
        writers["llm"] = lambda into: load_merged_llm(family, dtype).save_pretrained(into, max_shard_size="2GB")
    model = write_parts(folder, family, writers, dtype)
    written = manifest.model_copy(update={"kind": "bundle", "model": model, "checksums": {}})
    written.write(folder)
    return written


def _untied(llm: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield an LLM's tensors, a tied one only under its first name."""
    names = {tensor: name for name, tensor in reversed(llm.state_dict(keep_vars=True).items())}
    return ((name, tensor.detach()) for tensor, name in reversed(names.items()))


def _copy_adapter(adapter: WeightsRef, base: WeightsRef, folder: Path) -> None:
    write_tensors(folder, read_tensors(adapter.files()).items(), "adapter_model", in_shards=False)
    config = peft.LoraConfig.from_pretrained(str(adapter.files()))
    config.base_model_name_or_path = without_place(base).name
    config.save_pretrained(str(folder))
