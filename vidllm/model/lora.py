"""Adapters through peft, and their files: low-rank ones on the LLM and the tower, and the rows of new tokens."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import peft
import torch
import torch.nn.functional as F
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from vidllm.artifacts.tensors import read_tensors
from vidllm.compat import patched
from vidllm.config import LoraConfig
from vidllm.errors import VidllmError, did_you_mean, format_list
from vidllm.model import expert_lora
from vidllm.model.llm import decoder_layers

PREFIX = "base_model.model."
"""What peft puts before the name of each weight in its files."""
_OUTER_MODULES = re.compile(r"^((base_model|model|thinker|language_model|text_model)\.)+")
_BASE_LAYER = re.compile(r"\.base_layer(?=\.(?!lora_))")
_EXPERT_ADAPTER = re.compile(rf"lora_({'|'.join(expert_lora.WRAPPERS)})\.(lora_[AB])$")
_STORED_ROWS = "token_adapter.trainable_tokens_delta"

Rename = Callable[[str], str]
"""Maps a name inside a tower or an LLM to its name in the model that peft loads the adapters onto."""
ROWS = "lora_token_rows"
"""The name of the parameter that holds the new tokens' rows beside frozen embeddings. It counts as an adapter."""


def add_adapters(llm: PreTrainedModel, config: LoraConfig, on_experts: bool = True) -> None:
    """Add adapters in place, in the type of the LLM's weights. They are drawn on the CPU, from torch's seed."""
    linear = _adaptable_layers(llm)
    short = default_targets(llm)
    for target in config.targets or ():
        if target not in short and target not in linear.values():
            raise VidllmError(
                f"model.lora.targets: the decoder layers have no {target}.{did_you_mean(target, short)} "
                f"They have {', '.join(short)}."
            )
    targets = config.targets or short
    # peft gets whole names, since it would take a short one such as down_proj for the experts' weight too.
    if names := [name for name in linear if name.endswith(tuple(f".{target}" for target in targets))]:
        settings = peft.LoraConfig(
            r=config.rank,
            lora_alpha=config.alpha,
            lora_dropout=config.dropout,
            target_modules=names,
            task_type="CAUSAL_LM",
        )
        peft.inject_adapter_in_model(settings, llm)
    if on_experts and expert_lora.TARGET in targets:
        for experts in expert_lora.experts_in(decoder_layers(llm)):
            expert_lora.add_expert_adapters(experts, config.rank, config.alpha / config.rank)


def default_targets(llm: PreTrainedModel) -> list[str]:
    """Return the names of all that can get an adapter: the linear layers, and the experts of a mixture."""
    experts = [expert_lora.TARGET] if expert_lora.experts_in(decoder_layers(llm)) else []
    return sorted({name.rpartition(".")[2] for name in _adaptable_layers(llm)}.union(experts))


def _adaptable_layers(llm: PreTrainedModel) -> dict[str, str]:
    """Return the names of the linear layers in the LLM, and for each its name in its decoder layer."""
    layers = decoder_layers(llm)
    return {
        f"{prefix}.{name}": name
        for prefix, layer in llm.named_modules()
        if layer in layers
        for name, module in layer.named_modules()
        # An expert that is a module of its own would get a gradient only on the ranks whose tokens reach it.
        if isinstance(module, nn.Linear | Conv1D) and not {"experts", "router", "gate"} & set(name.split("."))
    }


def add_tower_adapters(tower: nn.Module, blocks: Sequence[nn.Module], config: LoraConfig) -> None:
    """Add adapters to the linear layers of a tower's blocks. They have no dropout, as each frame is encoded twice."""
    inside = {module for block in blocks for module in block.modules() if type(module) is nn.Linear}
    names = [name for name, module in tower.named_modules() if module in inside]
    peft.inject_adapter_in_model(peft.LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=names), tower)
    tower.eval()


@contextmanager
def switched_off(module: nn.Module) -> Iterator[None]:
    """Let the adapters add nothing inside the block. peft's own switch would also change which weights train."""
    with ExitStack() as stack:
        for layer in module.modules():
            if isinstance(layer, LoraLayer):
                stack.enter_context(patched(layer, "scaling", dict.fromkeys(layer.scaling, 0.0)))
            elif isinstance(layer, expert_lora.ExpertAdapter):
                stack.enter_context(patched(layer, "scaling", 0.0))
        yield


def is_adapter(name: str) -> bool:
    """Say whether the parameter with this name belongs to a LoRA adapter."""
    return ".lora_" in name


def adapter_names(module: nn.Module) -> list[str]:
    """Return the names of the adapters' parameters. Tied rows of new tokens have one name."""
    return [name for name, _ in module.named_parameters() if is_adapter(name)]


def stored_name(name: str) -> str:
    """Return what peft's files call this parameter of the model that they are for."""
    name = _EXPERT_ADAPTER.sub(lambda found: f"{expert_lora.WRAPPERS[found[1]]}{found[2]}.weight", name)
    return PREFIX + name.replace(".default.", ".").replace(ROWS, _STORED_ROWS)


def inner_name(name: str) -> str:
    """Return a weight's name without the modules around the decoder, which differ between versions of transformers."""
    return _OUTER_MODULES.sub("", name)


def read_adapters(folder: Path, module: nn.Module, rename: Rename) -> dict[str, torch.Tensor]:
    """Return the weights that a peft folder has for a module's adapters, by the module's names."""
    stored = read_adapter_tensors(folder)
    names = {name: inner_name(stored_name(rename(name))) for name in adapter_names(module)}
    if missing := [name for name in names.values() if name not in stored]:
        raise VidllmError(f"The adapter in {folder} lacks {format_list(missing)}.")
    return {name: stored[inner] for name, inner in names.items()}


def read_adapter_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Return the tensors of a peft folder, by their inner names."""
    return {_BASE_LAYER.sub("", inner_name(name)): tensor for name, tensor in read_tensors(folder).items()}


def scale_of(config: peft.LoraConfig, module: str, rank: int) -> float:
    """Return the factor of a module's adapter."""
    alphas = (alpha for pattern, alpha in config.alpha_pattern.items() if _matches(pattern, module))
    return next(alphas, config.lora_alpha) / (math.sqrt(rank) if config.use_rslora else rank)


def _matches(pattern: str, module: str) -> bool:
    """Say whether one of peft's patterns, which is a regular expression or a whole name, names a module."""
    return inner_name(pattern) == inner_name(module) or re.fullmatch(rf"(.*\.)?({pattern})", module) is not None


def write_adapter_config(folder: Path, config: LoraConfig, names: Iterable[str], base: str, new_ids: range) -> None:
    """Write the adapter_config.json with which peft loads parameters of these names onto the model `base`."""
    names = list(names)
    rows = {name.removesuffix(f".{ROWS}"): list(new_ids) for name in names if name.endswith(ROWS)}
    first_factors = [name for name in names if ".lora_A" in name]
    stacked = [_EXPERT_ADAPTER.sub(r"\1", name) for name in first_factors if _EXPERT_ADAPTER.search(name)]
    peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,
        lora_dropout=0 if stacked else config.dropout,  # peft refuses dropout beside adapters on experts.
        target_modules=[name.partition(".lora_A")[0] for name in first_factors if not _EXPERT_ADAPTER.search(name)],
        target_parameters=stacked or None,
        trainable_token_indices=rows or None,
        task_type="CAUSAL_LM",
        base_model_name_or_path=base,
    ).save_pretrained(folder)


@torch.no_grad()
def merge_adapters(module: nn.Module, folder: Path, rename: Rename) -> None:
    """Fold a peft folder's adapters into an unsharded LLM or tower. The folder may hold the other one's too."""
    stored = read_adapter_tensors(folder)
    config = peft.LoraConfig.from_pretrained(str(folder))
    for name, parameter in module.named_parameters():  # Modules that another trainer has saved whole.
        if (whole := stored.get(inner_name(rename(name)))) is not None:
            parameter.data = whole.to(parameter)
    for name, layer in module.named_modules():
        outer = rename(name + ".")
        prefix = inner_name(outer)
        if expert_lora.is_experts(layer):
            for weight, (_, first, second) in expert_adapters(stored, layer, prefix).items():
                stacked = getattr(layer, weight)
                scale = scale_of(config, outer + weight, len(first) // len(stacked))
                factors = expert_lora.factors_of(first.float(), second.float(), len(stacked), scale)
                stacked.data = expert_lora.folded(layer, stacked.float(), *factors).to(stacked)
        elif (down := stored.get(f"{prefix}lora_A.weight")) is not None:
            change = stored[f"{prefix}lora_B.weight"].float() @ down.float() * scale_of(config, outer[:-1], len(down))
            merged = layer.weight.float() + (change.T if isinstance(layer, Conv1D) else change)
            if (lengths := stored.get(f"{prefix}lora_magnitude_vector")) is not None:  # DoRA.
                merged *= lengths.float().view(-1, 1) / merged.norm(dim=1, keepdim=True)
            layer.weight.data = merged.to(layer.weight)
        if (rows := stored.get(prefix + _STORED_ROWS)) is not None:
            layer.weight[config.trainable_token_indices[outer[:-1]]] = rows.to(layer.weight)


def expert_adapters(
    stored: Mapping[str, torch.Tensor], experts: nn.Module, prefix: str
) -> dict[str, tuple[str, torch.Tensor, torch.Tensor]]:
    """Return, for each stacked weight that has an adapter among these tensors, its place and its two matrices."""
    found = {}
    for place in (prefix + wrapper for wrapper in expert_lora.WRAPPERS.values()):
        down = stored.get(f"{place}lora_A.weight")
        up = stored.get(f"{place}lora_B.weight")
        if down is not None and up is not None and (weight := expert_lora.weight_for(experts, down, up)):
            found[weight] = place, down, up
    return found


@torch.no_grad()
def make_room(llm: PreTrainedModel, ids: range) -> None:
    """Give these tokens the mean embedding of the ones before them. As means, they never have the top logit."""
    if ids.stop > llm.get_input_embeddings().num_embeddings:
        llm.resize_token_embeddings(ids.stop, mean_resizing=False)
    per_layer = getattr(llm.get_decoder(), "embed_tokens_per_layer", None)
    for module in filter(None, (llm.get_input_embeddings(), llm.get_output_embeddings(), per_layer)):
        for parameter in module.parameters():
            parameter[ids.start : ids.stop] = parameter[: ids.start].mean(0)


def add_trainable_rows(llm: PreTrainedModel, ids: range) -> None:
    """Let the embedding and the head take these tokens' rows from small parameters, whose values are yet to be loaded.

    peft's own way copies the whole embedding in each call. These are stored as its trainable tokens are.
    """
    embedding = llm.get_input_embeddings()
    head = llm.get_output_embeddings()
    for module, forward in [(embedding, _embed), (head, _score)]:
        rows = nn.Parameter(
            torch.zeros(len(ids), embedding.embedding_dim, dtype=module.weight.dtype, device=module.weight.device)
        )
        is_tied = module is head and head.weight is embedding.weight
        module.register_parameter(ROWS, getattr(embedding, ROWS) if is_tied else rows)
        module.forward = partial(forward, module.forward, module, ids)


def first_rows(llm: PreTrainedModel, ids: range) -> dict[str, torch.Tensor]:
    """Return the values that the trainable rows start with, from an unsharded LLM that has none."""
    ends = llm.get_input_embeddings(), llm.get_output_embeddings()
    rows = slice(ids.start, ids.stop)
    return {
        f"{name}.{ROWS}": module.weight[rows].detach().clone() for name, module in llm.named_modules() if module in ends
    }


def _embed(forward: Callable[..., torch.Tensor], module: nn.Module, ids: range, tokens: torch.Tensor) -> torch.Tensor:
    index = (tokens - ids.start).clamp(0, len(ids) - 1)
    new = F.embedding(index, getattr(module, ROWS)) * getattr(module, "embed_scale", 1)
    return torch.where((index + ids.start == tokens)[..., None], new, forward(tokens))


def _score(forward: Callable[..., torch.Tensor], module: nn.Linear, ids: range, hidden: torch.Tensor) -> torch.Tensor:
    new = hidden @ getattr(module, ROWS).T + (0 if module.bias is None else module.bias[ids.start : ids.stop])
    return forward(hidden).slice_scatter(new, -1, ids.start, ids.stop)
