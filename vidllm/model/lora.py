"""Low-rank adapters on the LLM, through peft, and their files in peft's format."""

from collections.abc import Mapping
from pathlib import Path

import peft
import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vidllm.artifacts.tensors import read_tensors
from vidllm.config import LoraConfig
from vidllm.errors import VidllmError, did_you_mean
from vidllm.model.llm import decoder_layers

_PREFIX = "base_model.model."


def add_adapters(llm: PreTrainedModel, config: LoraConfig) -> None:
    """Add adapters in place, in the type of the LLM's weights. They are drawn on the CPU, from torch's seed."""
    linear = {
        name
        for layer in decoder_layers(llm)
        for name, module in layer.named_modules()
        # An expert that only some tokens reach would get a gradient on only some ranks.
        if isinstance(module, nn.Linear | Conv1D) and not {"experts", "router", "gate"} & set(name.split("."))
    }
    short = sorted({name.rpartition(".")[2] for name in linear})
    for target in config.targets or ():
        if target not in short and target not in linear:
            raise VidllmError(
                f"model.lora.targets: the decoder layers have no {target}.{did_you_mean(target, short)} "
                f"They have {', '.join(short)}."
            )
    settings = peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=config.dropout,
        target_modules=config.targets or short,
        task_type="CAUSAL_LM",
    )
    peft.inject_adapter_in_model(settings, llm)


def is_adapter(name: str) -> bool:
    """Say whether the parameter with this name belongs to a LoRA adapter."""
    return ".lora_" in name


def adapter_names(llm: nn.Module) -> list[str]:
    """Return the names of the adapters' parameters."""
    return [name for name, _ in llm.named_parameters() if is_adapter(name)]


def stored_name(name: str) -> str:
    """Return what peft's files call this parameter."""
    return _PREFIX + name.replace(".default.", ".")


def read_adapters(folder: Path) -> Mapping[str, torch.Tensor]:
    """Return the weights in a peft folder, by the names that they have in the LLM."""
    stored = read_tensors(folder)
    return {name.removeprefix(_PREFIX).removesuffix(".weight") + ".default.weight": t for name, t in stored.items()}


def write_adapter_config(llm: PreTrainedModel, folder: Path, base: str) -> None:
    """Write the adapter_config.json with which peft loads the adapters onto the model `base`."""
    settings = llm.peft_config["default"]
    settings.base_model_name_or_path = base
    settings.save_pretrained(folder)


def merge_adapters(llm: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Return an unsharded LLM with saved adapters merged into it. On a sharded one peft silently changes nothing."""
    merged = peft.PeftModel.from_pretrained(llm, folder, torch_device="cpu").merge_and_unload()
    vars(merged).pop("peft_config", None)
    return merged
