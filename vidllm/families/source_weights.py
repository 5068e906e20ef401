"""Give an export's tensors the names, shapes and layout of the pretrained model that it comes from.

Servers read the released form. transformers changes it as it loads, and leaves out what it has no use for, such as the
layers for multi-token prediction. What never trains is kept as it is too: a sound encoder, and an Omni model's talker.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from vidllm.artifacts.hub import WeightsRef
from vidllm.artifacts.manifest import ModelSpec
from vidllm.artifacts.tensors import read_tensors, write_tensors
from vidllm.model.lora import inner_name

Tensors = Mapping[str, torch.Tensor]

_LAYOUT = "layout.json"
_UNUSED = "unused"
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def whole_model(spec: ModelSpec) -> WeightsRef | None:
    """Return the pretrained model's files, if the spec still takes a part from them."""
    return next((ref for ref in (spec.llm, spec.tower) if ref.stored_config().get("model_type") == spec.family), None)


def read(spec: ModelSpec, part: str = "") -> Tensors:
    """Return the source's tensors. Those of which a checkpoint has kept only the shape are on the meta device.

    With `part`, only those whose names begin with that pattern, without what it matches. There are none for a
    checkpoint of format 2 whose source is gone.
    """
    renames = {part: ""}
    if whole := whole_model(spec):
        return read_tensors(whole.files(part=[part] if part else []), renames)
    assert spec.processor is not None
    folder = spec.processor.files(weights=False)
    if (folder / _LAYOUT).is_file():
        layout = {} if part else json.loads((folder / _LAYOUT).read_bytes())
        shapes = {name: torch.empty(shape, dtype=_dtype(kind), device="meta") for name, (shape, kind) in layout.items()}
        unused = folder / f"{_UNUSED}.safetensors"
        return shapes | (read_tensors(unused, renames) if unused.is_file() else {})
    origin = spec.origins["llm"]
    return read_tensors(origin.files()) if origin.revision or Path(origin.name, "config.json").is_file() else {}


def keep(spec: ModelSpec, model: Tensors, folder: Path) -> None:
    """Write what an export needs of the source, for a checkpoint that takes nothing else from it."""
    source = read(spec)
    if source:
        layout = {name: (list(tensor.shape), str(tensor.dtype)) for name, tensor in source.items()}
        (folder / _LAYOUT).write_text(json.dumps(layout), encoding="utf-8")
        ours = _by_inner_name(model)
        unused = ((name, tensor) for name, tensor in source.items() if _counterpart(name, tensor, ours) is None)
        write_tensors(folder, unused, _UNUSED, in_shards=False)


def is_in_fp32(source: Tensors) -> bool:
    """Say whether most of a source's weights have 32 bits."""
    sizes: Counter[torch.dtype] = Counter()
    for tensor in source.values():
        sizes[tensor.dtype] += tensor.numel()
    return 2 * sizes[torch.float32] > sizes.total()


def as_in_source(trained: Tensors, source: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the source's tensors with the trained values. One that training has not changed is the source's own."""
    ours = _by_inner_name(trained)
    for name, stored in source.items():
        value = _counterpart(name, stored, ours)
        if value is None or (not stored.is_meta and torch.equal(stored.to(value.dtype), value)):
            yield name, stored
        else:  # It is a copy, since a file cannot have a tied head and its embedding in the same memory.
            dtype = torch.float32 if stored.dtype == torch.float32 else value.dtype
            yield name, value.to(dtype, copy=True, memory_format=torch.contiguous_format)


def _by_inner_name(tensors: Tensors) -> Tensors:
    return {inner_name(name): tensor for name, tensor in tensors.items()}


def _counterpart(name: str, stored: torch.Tensor, ours: Tensors) -> torch.Tensor | None:
    """Return the part of our tensors that a stored one was loaded into, in the stored layout."""
    name = inner_name(name)
    if name in ours:
        value = ours[name]
        return value.mT if value.ndim == 3 and value.shape != stored.shape else value  # Fused experts.
    if not (expert := _ONE_EXPERT.fullmatch(name)):
        return None
    experts, number, kind = expert.groups()
    fused = ours.get(f"{experts}.{'down' if kind == 'down' else 'gate_up'}_proj")
    if fused is None:
        return None
    return fused[int(number)] if kind == "down" else fused[int(number)].chunk(2)[kind == "up"]


def _dtype(name: str) -> torch.dtype:
    return next(dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype) and str(dtype) == name)
