"""Export a Qwen, InternVL or SmolVLM2 model as the class that it came from, or as an adapter for the original."""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import peft
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import Manifest
from vidllm.artifacts.tensors import DTYPES, read_tensors, write_tensors
from vidllm.data.processing.released import PROBE_FPS
from vidllm.errors import VidllmError, format_list
from vidllm.families.base import CHECKED_POSITIONS, Part
from vidllm.families.building import load_merged_llm, load_merged_tower
from vidllm.model import lora

if TYPE_CHECKING:
    from vidllm.families.released import TransformersFamily


def write_model(family: "TransformersFamily", manifest: Manifest, folder: Path) -> Manifest:
    """Write the whole model, with its adapters merged in."""
    dtype = DTYPES[manifest.precision]
    llm = load_merged_llm(family, dtype)
    parts: dict[Part, Any] = {
        "llm": llm.state_dict(),
        "tower": load_merged_tower(family, dtype).state_dict(),
        "connector": family.connector_weights(seed=0),
    }
    weights = {family.stored_name(part, name): t.to(dtype) for part, own in parts.items() for name, t in own.items()}
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(family.whole_config(family.llm_config), dtype=dtype)
    model.load_state_dict(weights, assign=True)  # The parts go in as they are, so that there is one copy of them.
    model.tie_weights()
    model.generation_config = copy.deepcopy(family.generation_config)
    known = model.generation_config.eos_token_id
    stop_ids = [*family.chat.stop_ids, *(known if isinstance(known, list) else [known])]
    model.generation_config.eos_token_id = [id_ for id_ in dict.fromkeys(stop_ids) if id_ is not None]
    model.save_pretrained(folder, max_shard_size="2GB")
    _write_processor(family, manifest, folder)

    here = WeightsRef(name=str(folder))
    places = dict.fromkeys(["llm", "tower", "connector_weights", "processor"], here)
    merged: dict[str, Any] = {"lora": None, "adapter": None, "merged": [], "merged_into_tower": [], "added_tokens": []}
    merged |= {"quantize": None, "merged_into_quantized": []}
    spec = manifest.model.model_copy(update=places | merged | {"llm_config": {}, "chat_template": None})
    written = Manifest(kind="transformers", model=spec, video=manifest.video, precision=manifest.precision)
    written.write(folder)
    return written


def write_adapter(family: "TransformersFamily", manifest: Manifest, folder: Path) -> Manifest:
    """Write a peft adapter. A connector or a tower that differs from the original's goes into it whole."""
    spec, dtype, base = family.spec, DTYPES[manifest.precision], family.spec.llm
    assert spec.adapter and spec.lora
    if spec.merged or spec.llm_config or base.stored_config()["model_type"] != spec.family:
        raise VidllmError(
            "These adapters are not for a released model as it is: an earlier stage or model.llm_config has changed "
            "its LLM. Leave out --adapter."
        )
    own: dict[Part, Any] = {"tower": family.load_tower(dtype).state_dict(), "connector": family.connector_weights(0)}
    changed = [part for part, weights in own.items() if _differ(weights, family.read_part(part, base), dtype)]
    if "tower" in changed and spec.lora.tower:
        raise VidllmError("peft cannot hold both a trained tower and adapters on it. Leave out --adapter.")
    is_inside_tower = "tower" in changed and bool(family.connector_parent)
    changed = list(own) if is_inside_tower else changed
    saved = {family.stored_name(part, name): weight.to(dtype) for part in changed for name, weight in own[part].items()}
    tensors = read_tensors(spec.adapter.files()) | {lora.PREFIX + name: weight for name, weight in saved.items()}
    write_tensors(folder, tensors.items(), "adapter_model", in_shards=False)

    config = peft.LoraConfig.from_pretrained(str(spec.adapter.files()))
    modules = [family.stored_name("tower", family.tower_name)] if "tower" in changed else []
    if "connector" in changed and not is_inside_tower:
        names = (_first_module(name) for name in own["connector"])
        modules += [family.stored_name("connector", name) for name in dict.fromkeys(names)]
    config.modules_to_save, config.base_model_name_or_path, config.revision = modules or None, base.name, base.revision
    config.task_type = None
    config.save_pretrained(str(folder))
    _write_processor(family, manifest, folder)

    here = WeightsRef(name=str(folder))
    places = {
        "tower": here if "tower" in changed else base,
        "connector_weights": here if "connector" in changed else base,
    }
    spec = spec.model_copy(update=places | {"adapter": here, "processor": base, "merged_into_tower": []})
    written = Manifest(kind="adapter", model=spec, video=manifest.video, precision=manifest.precision)
    written.write(folder)
    return written


@torch.no_grad()
def transformers_logits(folder: Path, dtype: torch.dtype, frames: np.ndarray, question: str) -> torch.Tensor:
    """Return the last logits for a question about some frames, from transformers and peft alone."""
    processor, is_adapter = AutoProcessor.from_pretrained(folder), (folder / "adapter_config.json").is_file()
    weights = Manifest.read(folder).model.llm.files()
    model, report = AutoModelForImageTextToText.from_pretrained(weights, dtype=dtype, output_loading_info=True)
    if not is_adapter and (lost := sorted({*report["missing_keys"], *report["unexpected_keys"]})):
        raise VidllmError(f"transformers does not load {format_list(lost)} from the export, so it was not written.")
    if is_adapter:
        if len(processor.tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        model = peft.PeftModel.from_pretrained(model, folder, torch_device="cpu").eval()
    turn = {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": question}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)
    if hasattr(processor, "vision_start_token"):  # Older versions keep these marks around Qwen3-VL's timestamps.
        text = text.replace(processor.vision_start_token, "").replace(processor.vision_end_token, "")
    metadata = VideoMetadata(len(frames), PROBE_FPS, duration=len(frames) / PROBE_FPS)
    metadata.frames_indices = list(range(len(frames)))
    options = {"video_metadata": [metadata], "do_sample_frames": False, "add_special_tokens": False}
    inputs = processor(text=[text], videos=[[frames]], **options, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    pixels = {key: value.to(dtype) for key, value in inputs.items() if key.startswith("pixel_values")}
    return model(**{**inputs, **pixels}, logits_to_keep=CHECKED_POSITIONS).logits[0]


def _write_processor(family: "TransformersFamily", manifest: Manifest, folder: Path) -> None:
    """Write the processor, with the tokens, the template and the sampling settings of the training."""
    processor = family.processor(manifest.video).stock
    processor.tokenizer = copy.deepcopy(family.chat.tokenizer)
    processor.tokenizer.chat_template = processor.chat_template = family.chat.template.with_defaults()
    processor.save_pretrained(folder)


def _differ(one: Any, other: Any, dtype: torch.dtype) -> bool:
    return any(not torch.equal(one[name].to(dtype), other[name].to(dtype)) for name in other)


def _first_module(name: str) -> str:
    """peft cannot save a list of modules, but each of its entries."""
    first, second, *_ = name.split(".")
    return f"{first}.{second}" if second.isdigit() else first
