"""Describe a LoRA adapter that another trainer has saved with peft, as a model that stands on its base."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import ModelSpec
from vidllm.config import LoraConfig
from vidllm.errors import VidllmError, format_list
from vidllm.families.base import Family, Part
from vidllm.families.building import build_on_meta
from vidllm.families.pretrained import PretrainedFamily
from vidllm.model import expert_lora, lora

CONFIG = "adapter_config.json"
_MERGE = "Merge it with peft's merge_and_unload, and save that model with its processor."
_ADAPTER_PARTS = re.compile(r"\.(lora_A\.weight|lora_B\.weight|lora_magnitude_vector)$")
# With these the adapter belongs to a changed base, or is no plain sum.
_UNSUPPORTED = ("layer_replication", "alora_invocation_tokens", "use_qalora", "arrow_config", "use_bdlora")


def base_of(folder: Path) -> str:
    """Return the name of an adapter's base. A path that is not here is also looked for beside the adapter."""
    name = str(_settings(folder).get("base_model_name_or_path") or "")
    beside = folder.absolute().parent / Path(name).name
    if name and not Path(name).exists() and (beside / "config.json").is_file():
        return str(beside)
    if not name or (Path(name).is_absolute() and not Path(name).exists()):
        raise VidllmError(
            f"{folder} is a peft adapter for {name or 'a model that it does not name'}, which is not here. Name its "
            f"base as model.llm, or as base_model_name_or_path in its {CONFIG}."
        )
    return name


def with_adapter(base: Family, adapter: WeightsRef) -> ModelSpec:
    """Return the base's spec with the adapter. Plain LoRA on the LLM can train on, and all else is merged."""
    folder = adapter.files()
    settings = _settings(folder)
    if settings.get("peft_type") != "LORA" or any(settings.get(key) for key in _UNSUPPORTED):
        raise VidllmError(f"{folder} is a peft adapter, but not plain LoRA or DoRA. {_MERGE}")
    connector, llm = build_on_meta(base)
    modules: dict[Part, nn.Module] = {"llm": llm}
    if isinstance(base, PretrainedFamily):
        modules |= {"connector": connector, "tower": base.tower_on_meta()}
    stored = lora.read_adapter_tensors(folder)
    by_part = {part: _tensors_for(stored, base, part, module) for part, module in modules.items()}
    if unknown := sorted(stored.keys() - {name for tensors in by_part.values() for name in tensors}):
        raise VidllmError(
            f"{folder} has weights that vidllm cannot put into {base.spec.llm.name}: {format_list(unknown)}. {_MERGE}"
        )
    _check_tied_head(llm, by_part["llm"], folder)
    spec = base.spec.model_copy()
    if by_part.get("tower"):
        spec.merged_into_tower = [*spec.merged_into_tower, adapter]
    if by_part.get("connector"):
        spec.merged_into_connector = [*spec.merged_into_connector, adapter]
    if plain := _as_plain_lora(by_part["llm"], llm, base, peft.LoraConfig.from_pretrained(str(folder))):
        spec.lora = plain
        spec.lora_on_experts = True
        spec.adapter = adapter
    elif by_part["llm"]:
        spec.merged = [*spec.merged, adapter]
    return spec


def _settings(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / CONFIG).read_bytes()))
    except (ValueError, TypeError) as error:
        raise VidllmError(f"{folder / CONFIG} is not a JSON object: {error}") from None


def _tensors_for(
    stored: Mapping[str, torch.Tensor], base: Family, part: Part, module: nn.Module
) -> dict[str, torch.Tensor]:
    """Return those of an adapter's tensors that fit a weight of this part, whole or as a linear layer's adapter."""
    weights = module.named_parameters(remove_duplicate=False)
    shapes = {lora.inner_name(base.stored_name(part, name)): weight.shape for name, weight in weights}

    def fits(name: str, tensor: torch.Tensor) -> bool:
        if not _ADAPTER_PARTS.search(name):
            return shapes.get(name) == tensor.shape
        shape = shapes.get(_ADAPTER_PARTS.sub(".weight", name), ())
        return len(shape) == 2 and (tensor.shape[1:] == shape[1:] if "lora_A" in name else len(tensor) == shape[0])

    of_experts = {
        f"{place}lora_{factor}.weight"
        for name, experts in module.named_modules()
        if expert_lora.is_experts(experts)
        for place, *_ in lora.expert_adapters(
            stored, experts, lora.inner_name(base.stored_name(part, f"{name}."))
        ).values()
        for factor in "AB"
    }
    return {name: tensor for name, tensor in stored.items() if name in of_experts or fits(name, tensor)}


def _check_tied_head(llm: Any, tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    ends = [tensor for name, tensor in tensors.items() if name.startswith(("lm_head.", "embed_tokens."))]
    are_equal = len(ends) == 2 and torch.equal(*ends)
    if ends and not are_equal and llm.get_input_embeddings().weight is llm.get_output_embeddings().weight:
        raise VidllmError(f"{folder} changes the embedding or the head alone, but its base has them tied. {_MERGE}")


def _as_plain_lora(
    tensors: Mapping[str, torch.Tensor], llm: Any, base: Family, config: peft.LoraConfig
) -> LoraConfig | None:
    """Return the settings with which vidllm would add these very adapters to an LLM on the meta device, if any do."""
    targets = sorted({_ADAPTER_PARTS.sub("", name).removesuffix(".base_layer").rpartition(".")[2] for name in tensors})
    if not tensors or config.alpha_pattern or not {*targets} <= {*lora.default_targets(llm)}:
        return None
    of_linear = (tensor for name, tensor in tensors.items() if "lora_A" in name and ".experts." not in name)
    rank = min(map(len, of_linear), default=config.r)
    settings = LoraConfig(
        rank=rank,
        alpha=lora.scale_of(config, "", rank) * rank if config.use_rslora else config.lora_alpha,
        dropout=config.lora_dropout,
        targets=None if targets == lora.default_targets(llm) else targets,
    )
    with torch.device("meta"):
        lora.add_adapters(llm, settings)
    added = {
        lora.inner_name(lora.stored_name(base.stored_name("llm", name))): llm.get_parameter(name).shape
        for name in lora.adapter_names(llm)
    }
    return settings if added == {name: tensor.shape for name, tensor in tensors.items()} else None
