"""What a model is made of and where each part's weights are, as checkpoints and exports record it in vidllm.json."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from vidllm.artifacts import hub
from vidllm.artifacts.checksums import damaged
from vidllm.artifacts.hub import WeightsRef
from vidllm.config import ConnectorConfig, LoraConfig, MlpConfig, Precision, SamplingConfig
from vidllm.errors import VidllmError, format_list

log = logging.getLogger(__name__)

MANIFEST = "vidllm.json"
FORMAT = 1
_PRECISIONS: dict[str, Precision] = {"bfloat16": "bf16", "float16": "fp16"}


class DamagedManifest(VidllmError):
    pass


class ModelSpec(BaseModel):
    llm: WeightsRef
    tower: WeightsRef
    tower_layer: int
    connector: ConnectorConfig
    connector_weights: WeightsRef | None = None
    """None for a new connector."""
    bert: WeightsRef | None = None
    """Where a Q-Former's config and tokenizer are, and for a new connector its weights."""
    merged: list[WeightsRef] = []
    """Adapters of earlier stages, folded into the LLM as it loads."""
    lora: LoraConfig | None = None
    adapter: WeightsRef | None = None
    """None for new adapters."""
    llm_config: dict[str, Any] = {}
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    origins: dict[str, WeightsRef] = {}
    """The pretrained models that the first stage started from. They are named, and never needed again."""

    def map_weights(self, change: Callable[[WeightsRef], WeightsRef]) -> "ModelSpec":
        changed: dict[str, Any] = {name: change(value) for name, value in self if isinstance(value, WeightsRef)}
        return self.model_copy(update=changed | {"merged": [change(ref) for ref in self.merged]})

    def weight_refs(self) -> list[WeightsRef]:
        return [*(value for _, value in self if isinstance(value, WeightsRef)), *self.merged]

    def check(self) -> None:
        for ref in self.weight_refs():
            ref.check()


class Manifest(BaseModel):
    format: int = FORMAT
    kind: Literal["checkpoint", "bundle", "onevision"]
    model: ModelSpec
    video: SamplingConfig
    precision: Precision
    checksums: dict[str, str] = {}
    """Size and CRC-32 of each file of a checkpoint."""

    def write(self, folder: Path) -> None:
        """Parts inside `folder` are recorded by relative path, so that it can be moved."""

        def relative(ref: WeightsRef) -> WeightsRef:
            inside = Path(ref.name).is_relative_to(folder.absolute())
            return WeightsRef(name=f"./{Path(ref.name).relative_to(folder.absolute())}") if inside else ref

        movable = self.model_copy(update={"model": self.model.map_weights(relative)})
        (folder / MANIFEST).write_text(movable.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        def absolute(ref: WeightsRef) -> WeightsRef:
            return WeightsRef(name=str(folder.absolute() / ref.name)) if ref.name.startswith("./") else ref

        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if stored["format"] > FORMAT:
                raise VidllmError(f"{folder} has format {stored['format']}, newer than {FORMAT}. Upgrade vidllm.")
            manifest = cls.model_validate(stored)
        except (OSError, ValueError, ValidationError, KeyError, TypeError) as error:
            raise DamagedManifest(f"{folder / MANIFEST} cannot be read ({str(error).splitlines()[0]})") from None
        return manifest.model_copy(update={"model": manifest.model.map_weights(absolute)})


def checkpoints(run: Path) -> list[Path]:
    """Return a run's checkpoints, newest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def open_model(name: str | Path, key: str = "MODEL") -> Manifest:
    """Describe a run (by its newest checkpoint), a checkpoint, an export or a stock LlavaOnevision model."""
    ref = hub.find(str(name), key)
    folder = ref.files(weights=False)
    if (folder / MANIFEST).is_file():
        return _read_intact(ref.files())
    for checkpoint in checkpoints(folder):
        try:
            return _read_intact(checkpoint)
        except VidllmError as error:
            log.warning(f"{error} Trying the checkpoint before it.")
    config = json.loads((folder / "config.json").read_bytes()) if (folder / "config.json").is_file() else {}
    if "mm_vision_tower" in config or config.get("model_type") in ("llava", "llava_qwen", "llava_llama"):
        raise VidllmError(
            f"{key}: {name} is a LLaVA model of the type {config.get('model_type')}, as lmms-lab publishes them. "
            "vidllm reads only transformers' LlavaOnevision format: use llava-hf's conversion of the model, such as "
            "llava-hf/llava-onevision-qwen2-7b-ov-hf, or transformers' script convert_llava_onevision_weights_to_hf.py."
        )
    if config.get("model_type") != "llava_onevision":
        raise VidllmError(f"{key}: {name} is no run with a checkpoint, checkpoint, export or LlavaOnevision model.")
    layer = config.get("vision_feature_layer", -1)
    if not isinstance(layer, int) or config.get("projector_hidden_act", "gelu") != "gelu":
        raise VidllmError(f"{key}: {name} has a projector with several input layers or no GELU; vidllm has none such.")
    origins = {"llm": ref, "tower": ref}
    model = ModelSpec(
        llm=ref, tower=ref, tower_layer=layer, connector=MlpConfig(), connector_weights=ref, origins=origins
    )
    precision = _PRECISIONS.get(config.get("dtype") or config.get("torch_dtype", ""), "fp32")
    return Manifest(kind="onevision", model=model, video=SamplingConfig(), precision=precision)


def _read_intact(folder: Path) -> Manifest:
    manifest = Manifest.read(folder)
    # Only resuming needs the optimizer's state, so it may be deleted to save room.
    weights = (name for name in manifest.checksums if not name.startswith("engine/"))
    if problems := damaged(folder, manifest.checksums, weights):
        raise VidllmError(f"{folder} is damaged: {format_list(problems)}.")
    return manifest
