"""Export a pretrained model as the class that it came from, or as an adapter for the original."""

import copy
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch

from vidllm.artifacts.hub import WeightsRef, copy_small_files
from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.places import without_place
from vidllm.artifacts.tensors import DTYPES, read_tensors, write_tensors
from vidllm.errors import VidllmError
from vidllm.families import source_weights
from vidllm.families.base import Part
from vidllm.families.building import load_merged_llm, load_merged_tower
from vidllm.families.pretrained import PretrainedFamily
from vidllm.model import lora
from vidllm.model.connectors.chunked import SOUND

_DTYPE_KEYS = {"dtype", "torch_dtype"}
# vidllm's answers and metrics are greedy.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "_from_model_config")


def write_model(family: PretrainedFamily, manifest: Manifest, folder: Path) -> Manifest:
    """Write the whole model, with its adapters merged in."""
    dtype = DTYPES[manifest.precision]
    llm = load_merged_llm(family, dtype)
    parts: dict[Part, Any] = {
        "llm": llm.state_dict(),
        "tower": load_merged_tower(family, dtype).state_dict(),
        "connector": family.connector_weights(seed=0),
    }
    weights = {
        family.stored_name(part, name): t.to(dtype) for part, state in parts.items() for name, t in state.items()
    }
    source = source_weights.read(family.spec) or _as_transformers_has_them(weights, family)
    write_tensors(folder, source_weights.as_in_source(weights, source))
    _write_processor(family, manifest, folder)
    _write_config(family, dtype, folder)

    here = WeightsRef(name=str(folder))
    places = dict.fromkeys(["llm", "tower", "connector_weights", "processor"], here)
    merged: dict[str, Any] = {"lora": None, "adapter": None, "merged": [], "merged_into_tower": [], "added_tokens": []}
    merged |= {"quantize": None, "merged_into_quantized": [], "merged_into_connector": []}
    spec = manifest.model.model_copy(update=places | merged | {"llm_config": {}})
    written = manifest.model_copy(update={"kind": "transformers", "model": spec, "checksums": {}})
    written.write(folder)
    return written


def write_adapter(family: PretrainedFamily, manifest: Manifest, folder: Path) -> Manifest:
    """Write a peft adapter. A connector or a tower that differs from the original's goes into it whole."""
    spec = family.spec
    dtype = DTYPES[manifest.precision]
    base = family.spec.llm
    assert spec.adapter and spec.lora
    if spec.merged or spec.llm_config or base.stored_config()["model_type"] != spec.family:
        raise VidllmError(
            "These adapters are not for a pretrained model as it is: an earlier stage or model.llm_config has changed "
            "its LLM. Leave out --adapter."
        )
    if spec.adapter in (*spec.merged_into_tower, *spec.merged_into_connector):
        raise VidllmError(f"{spec.adapter.name} is a peft adapter already. Leave out --adapter.")
    state: dict[Part, Any] = {"tower": family.load_tower(dtype).state_dict(), "connector": family.connector_weights(0)}
    changed = [part for part, weights in state.items() if _differ(weights, family.read_part(part, base), dtype)]
    if "tower" in changed and spec.lora.tower:
        raise VidllmError("peft cannot hold both a trained tower and adapters on it. Leave out --adapter.")
    is_inside_tower = "tower" in changed and bool(family.connector_parent)
    changed = list(state) if is_inside_tower else changed
    saved = {
        family.stored_name(part, name): weight.to(dtype) for part in changed for name, weight in state[part].items()
    }
    tensors = read_tensors(spec.adapter.files()) | {lora.PREFIX + name: weight for name, weight in saved.items()}
    write_tensors(folder, tensors.items(), "adapter_model", in_shards=False)

    config = peft.LoraConfig.from_pretrained(str(spec.adapter.files()))
    modules = [family.stored_name("tower", family.tower_name)] if "tower" in changed else []
    if "connector" in changed:
        names = (_first_module(name) for name in state["connector"] if not is_inside_tower or name.startswith(SOUND))
        modules += [family.stored_name("connector", name) for name in dict.fromkeys(names)]
    config.modules_to_save = modules or None
    config.base_model_name_or_path = without_place(base).name
    config.revision = base.revision
    config.task_type = None
    config.save_pretrained(str(folder))
    _write_processor(family, manifest, folder)
    (folder / "config.json").unlink()

    here = WeightsRef(name=str(folder))
    places = {
        "tower": here if "tower" in changed else base,
        "connector_weights": here if "connector" in changed else base,
    }
    spec = spec.model_copy(update=places | {"adapter": here, "processor": base, "merged_into_tower": []})
    written = manifest.model_copy(update={"kind": "adapter", "model": spec, "checksums": {}})
    written.write(folder)
    return written


def _as_transformers_has_them(weights: Mapping[str, torch.Tensor], family: PretrainedFamily) -> dict[str, Any]:
    """Return the tensors to write for a model whose source is gone: those that it has in transformers."""
    is_tied = family.llm_config.tie_word_embeddings
    return {name: tensor for name, tensor in weights.items() if not is_tied or name != "lm_head.weight"}


def _write_processor(family: PretrainedFamily, manifest: Manifest, folder: Path) -> None:
    """Copy the source's small files, and put the training's tokens, template and video settings into them."""
    assert family.spec.processor is not None
    copy_small_files(family.spec.processor.files(weights=False), folder)
    if family.spec.added_tokens:
        copy.deepcopy(family.chat.tokenizer).save_pretrained(folder)
    (folder / "chat_template.json").unlink(missing_ok=True)
    (folder / "chat_template.jinja").write_text(family.chat.template.with_defaults(), encoding="utf-8")
    videos = json.loads(family.media_format(manifest.video, None).hf_videos.to_json_string())
    with _editing(folder / "processor_config.json") as settings:
        settings.pop("chat_template", None)
        if "video_processor" in settings:
            settings["video_processor"] = videos
    if "video_processor" not in settings or (folder / "video_preprocessor_config.json").exists():
        _write_json(folder / "video_preprocessor_config.json", videos)
    with _editing(folder / "generation_config.json") as settings:
        for key in _SAMPLING:
            settings.pop(key, None)
        known = settings.get("eos_token_id") or []
        stop_ids = [*family.chat.stop_ids, *(known if isinstance(known, list) else [known])]
        settings |= {"do_sample": False, "eos_token_id": list(dict.fromkeys(stop_ids))}


def _write_config(family: PretrainedFamily, dtype: torch.dtype, folder: Path) -> None:
    """Change the source's config as little as will do, so that it loads in the same versions of other tools."""
    text = family.llm_config
    stored_text = family.config.get_text_config()
    if family.spec.llm_config or text.vocab_size != stored_text.vocab_size:
        config = family.whole_config(text)
        if hasattr(stored_text, "mtp_num_hidden_layers"):
            config.text_config.mtp_num_hidden_layers = stored_text.mtp_num_hidden_layers
        family.save_config(config, folder)
    with _editing(folder / "config.json") as settings:
        settings["tie_word_embeddings"] = text.tie_word_embeddings
        if not settings.keys() & _DTYPE_KEYS:
            settings["dtype"] = None
        for section in [settings, *(value for value in settings.values() if isinstance(value, dict))]:
            section.update(dict.fromkeys(section.keys() & _DTYPE_KEYS, str(dtype).removeprefix("torch.")))
            section.pop("_name_or_path", None)


@contextmanager
def _editing(file: Path) -> Iterator[dict[str, Any]]:
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    yield settings
    if settings:
        _write_json(file, settings)


def _write_json(file: Path, settings: Mapping[str, Any]) -> None:
    file.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _differ(one: Any, other: Any, dtype: torch.dtype) -> bool:
    return any(not torch.equal(one[name].to(dtype), other[name].to(dtype)) for name in other)


def _first_module(name: str) -> str:
    """Return the top module of a weight. peft cannot save a list of modules, but each of its entries."""
    first, second, *_ = name.split(".")
    return f"{first}.{second}" if second.isdigit() or first == SOUND else first
