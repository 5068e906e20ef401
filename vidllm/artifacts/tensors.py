"""Read and write weight files, in unsharded memory. A missing or misshapen weight is an error."""

import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from vidllm.errors import VidllmError, format_list

SHARD_BYTES = 4 << 30
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def read_config(folder: Path) -> PreTrainedConfig:
    """Return the transformers config in a folder, without running any code from it."""
    if not (folder / "config.json").is_file():
        raise VidllmError(f"{folder} has no config.json, so it is not a transformers model.")
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise VidllmError(f"{folder}/config.json: {str(error).splitlines()[0]}") from None


def read_tensors(path: Path, renames: Mapping[str, str] | None = None) -> dict[str, torch.Tensor]:
    """Read a weight file or a model's folder.

    With `renames`, keep only the names that start with one of its patterns, and replace that start.
    """

    def renamed(name: str) -> str | None:
        for pattern, start in ({"": ""} if renames is None else renames).items():
            if found := re.match(pattern, name):
                return start + name[found.end() :]
        return None

    tensors: dict[str, torch.Tensor] = {}
    for file in _weight_files(path, renamed):
        with _reading(file):
            if file.suffix == ".safetensors":
                with safe_open(file, "pt") as stored:
                    tensors |= {new: stored.get_tensor(old) for old in stored.offset_keys() if (new := renamed(old))}
            else:
                loaded = torch.load(file, map_location="cpu", weights_only=True)
                tensors |= {new: tensor for old, tensor in loaded.items() if (new := renamed(old))}
    return tensors


def write_tensors(
    folder: Path, tensors: Iterable[tuple[str, torch.Tensor]], stem: str = "model", in_shards: bool = True
) -> None:
    """Write safetensors in transformers' layout, holding one shard at a time. With no tensors, write nothing."""
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}

    def flush(file: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        save_file(shard, folder / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, tensor in tensors:
        if in_shards and shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            flush(f"{stem}-{len(set(files.values())) + 1:05}.safetensors")
        shard[name] = tensor.contiguous()
    if files:
        flush(f"{stem}-{len(set(files.values())) + 1:05}.safetensors")
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    elif shard:
        flush(f"{stem}.safetensors")


def set_ordinary_permissions(folder: Path) -> None:
    """Give the files the permissions that the umask gave their new folder. safetensors writes for the owner alone."""
    mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*"):
        with suppress(OSError):  # Some file systems have no permissions to set.
            if file.is_file():
                file.chmod(mode)


def load_model(
    model_class: Any, folder: Path, config: PreTrainedConfig, dtype: torch.dtype, part: Mapping[str, str] | None = None
) -> PreTrainedModel:
    """Load a transformers model, with its key conversions. `part` picks it out of a larger one, as `renames` does."""
    with _reading(folder), _without_load_report():
        model, report = model_class.from_pretrained(
            None if part else folder,
            state_dict=read_tensors(folder, part) if part else None,
            config=config,
            dtype=dtype,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise VidllmError(
            f"{folder} lacks weights: {format_list(sorted(report['missing_keys']))}. Get a complete copy."
        )
    if report["mismatched_keys"]:
        wrong = (f"{name} is {list(has)}, not {list(wants)}" for name, has, wants in sorted(report["mismatched_keys"]))
        raise VidllmError(f"{folder} has weights of other shapes than its config says: {format_list(wrong)}.")
    return model


def assign_weights(
    module: torch.nn.Module, weights: Mapping[str, torch.Tensor], dtype: torch.dtype, source: str
) -> None:
    """Make these tensors the module's weights. `source` is what an error calls them."""
    try:
        module.load_state_dict({name: tensor.to(dtype) for name, tensor in weights.items()}, assign=True)
    except RuntimeError as error:
        raise VidllmError(
            f"The weights in {source} do not fit the model: {' '.join(str(error).split())[:600]}"
        ) from None


def _weight_files(path: Path, is_wanted: Callable[[str], object]) -> list[Path]:
    if path.is_file():
        return [path]
    for name in ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin"):
        if (path / name).is_file():
            return [path / name]
        index = path / f"{name}.index.json"
        if index.is_file():
            files = json.loads(index.read_bytes())["weight_map"]
            return sorted({path / file for weight, file in files.items() if is_wanted(weight)})
    raise VidllmError(f"{path} holds no weights: there is no model.safetensors or pytorch_model.bin.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError:
        raise VidllmError(f"{path} holds more than tensors, and reading it would run its code.") from None
    except (OSError, EOFError, SafetensorError) as error:
        raise VidllmError(f"Cannot read the weights in {path}: {error}") from None


@contextmanager
def _without_load_report() -> Iterator[None]:
    """transformers would list every unused weight, such as a CLIP's text half. Missing ones are an error here."""
    before = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(before)
