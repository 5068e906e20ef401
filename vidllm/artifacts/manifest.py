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
from vidllm.artifacts.hub import Base
from vidllm.config import ConnectorConfig, LoraConfig, MlpConfig, Precision, SamplingConfig
from vidllm.errors import VidllmError, a_few

log = logging.getLogger(__name__)

MANIFEST = "vidllm.json"
FORMAT = 1
_PRECISIONS: dict[str, Precision] = {"bfloat16": "bf16", "float16": "fp16"}


class DamagedManifest(VidllmError):
    pass


class Blueprint(BaseModel):
    llm: Base
    tower: Base
    tower_layer: int
    connector: ConnectorConfig
    connector_weights: Base | None = None
    """None for a new connector."""
    bert: Base | None = None
    """Where a Q-Former's config and tokenizer are, and for a new connector its weights."""
    merged: list[Base] = []
    """Adapters of earlier stages, folded into the LLM as it loads."""
    lora: LoraConfig | None = None
    adapter: Base | None = None
    """None for new adapters."""
    llm_config: dict[str, Any] = {}
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    origins: dict[str, Base] = {}
    """The pretrained models that the first stage started from. They are named, and never needed again."""

    def map_bases(self, change: Callable[[Base], Base]) -> "Blueprint":
        changed: dict[str, Any] = {name: change(value) for name, value in self if isinstance(value, Base)}
        return self.model_copy(update=changed | {"merged": [change(base) for base in self.merged]})

    def bases(self) -> list[Base]:
        return [*(value for _, value in self if isinstance(value, Base)), *self.merged]

    def check(self) -> None:
        for base in self.bases():
            base.check()


class Manifest(BaseModel):
    format: int = FORMAT
    kind: Literal["checkpoint", "bundle", "onevision"]
    model: Blueprint
    video: SamplingConfig
    precision: Precision
    checksums: dict[str, str] = {}
    """Size and CRC-32 of each file of a checkpoint."""

    def write(self, folder: Path) -> None:
        """Parts inside `folder` are recorded by relative path, so that it can be moved."""

        def relative(base: Base) -> Base:
            inside = Path(base.name).is_relative_to(folder.absolute())
            return Base(name=f"./{Path(base.name).relative_to(folder.absolute())}") if inside else base

        movable = self.model_copy(update={"model": self.model.map_bases(relative)})
        (folder / MANIFEST).write_text(movable.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        def absolute(base: Base) -> Base:
            return Base(name=str(folder.absolute() / base.name)) if base.name.startswith("./") else base

        try:
            stored = json.loads((folder / MANIFEST).read_bytes())
            if stored["format"] > FORMAT:
                raise VidllmError(f"{folder} has format {stored['format']}, newer than {FORMAT}. Upgrade vidllm.")
            manifest = cls.model_validate(stored)
        except (OSError, ValueError, ValidationError, KeyError, TypeError) as error:
            raise DamagedManifest(f"{folder / MANIFEST} cannot be read ({str(error).splitlines()[0]})") from None
        return manifest.model_copy(update={"model": manifest.model.map_bases(absolute)})


def checkpoints(run: Path) -> list[Path]:
    """Return a run's checkpoints, newest first."""
    found = [path for path in run.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: -int(path.name.partition("-")[2]))


def open_model(name: str | Path, key: str = "MODEL") -> Manifest:
    """Describe a run (by its newest checkpoint), a checkpoint, an export or a stock LlavaOnevision model."""
    base = hub.find(str(name), key)
    folder = base.files(weights=False)
    if (folder / MANIFEST).is_file():
        return _read_intact(base.files())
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
    origins = {"llm": base, "tower": base}
    model = Blueprint(
        llm=base, tower=base, tower_layer=layer, connector=MlpConfig(), connector_weights=base, origins=origins
    )
    precision = _PRECISIONS.get(config.get("dtype") or config.get("torch_dtype", ""), "fp32")
    return Manifest(kind="onevision", model=model, video=SamplingConfig(), precision=precision)


def _read_intact(folder: Path) -> Manifest:
    manifest = Manifest.read(folder)
    # Only resuming needs the optimizer's state, so it may be deleted to save room.
    weights = (name for name in manifest.checksums if not name.startswith("engine/"))
    if problems := damaged(folder, manifest.checksums, weights):
        raise VidllmError(f"{folder} is damaged: {a_few(problems)}.")
    return manifest
