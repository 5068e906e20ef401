"""What a model is made of and where each part's weights are, as checkpoints and exports record it in vidllm.json."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from vidllm.artifacts.hub import WeightsRef
from vidllm.config import AnyConnectorConfig, LoraConfig, Precision, SamplingConfig
from vidllm.errors import VidllmError

MANIFEST = "vidllm.json"
FORMAT = 2
"""Format 2 added keys, whose defaults describe a model of format 1."""


class DamagedManifest(VidllmError):
    """A vidllm.json is missing or cannot be parsed."""


class AnyRes(BaseModel):
    """How LLaVA-OneVision cuts images into tiles."""

    grids: list[tuple[int, int]] = [(rows, columns) for rows in range(1, 7) for columns in range(1, 7)]
    """The rows and columns of tiles that it chooses among."""
    most_kept: int = 9
    """An image's features are scaled down to about this many tiles' worth."""


class ModelSpec(BaseModel):
    """What a model is made of, and where each part's weights are. The fields are the JSON keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    llm: WeightsRef
    tower: WeightsRef
    tower_layer: int
    connector: AnyConnectorConfig
    connector_weights: WeightsRef | None = None
    """None for a new connector."""
    connector_source: WeightsRef | None = Field(default=None, validation_alias="bert", serialization_alias="bert")
    """The pretrained model that a connector is built from: its config and tokenizer, and for a new one its weights."""
    merged: list[WeightsRef] = []
    """Adapters of earlier stages, folded into the LLM as it loads."""
    merged_into_tower: list[WeightsRef] = []
    lora: LoraConfig | None = None
    adapter: WeightsRef | None = None
    """None for new adapters."""
    llm_config: dict[str, Any] = {}
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    origins: dict[str, WeightsRef] = {}
    """The pretrained models that the first stage started from. They are named, and never needed again."""
    family: str | None = None
    """The `model_type` of a released model that is not a composed one."""
    processor: WeightsRef | None = None
    """For such a model: a folder with its config and its processor."""
    added_tokens: list[str] = []
    anyres: AnyRes | None = None
    quantize: Literal["nf4"] | None = None
    """How the LLM's linear layers are quantised as they load, once `merged` is folded in."""
    merged_into_quantized: list[int] = []
    """The indices of those in `merged` that were trained on quantised weights, and so are folded into such."""

    def map_weights(self, change: Callable[[WeightsRef], WeightsRef]) -> "ModelSpec":
        """Return a copy in which `change` is applied to every reference to weights."""
        changed: dict[str, Any] = {name: change(value) for name, value in self if isinstance(value, WeightsRef)}
        lists = {name: [change(ref) for ref in getattr(self, name)] for name in ("merged", "merged_into_tower")}
        return self.model_copy(update=changed | lists)

    def weight_refs(self) -> list[WeightsRef]:
        """Return every reference to weights that the model needs."""
        return [*(value for _, value in self if isinstance(value, WeightsRef)), *self.merged, *self.merged_into_tower]

    def check(self) -> None:
        """Raise a `VidllmError` if weights that are stored elsewhere have changed."""
        for ref in dict.fromkeys(self.weight_refs()):
            ref.check()


class Manifest(BaseModel):
    """The content of vidllm.json, which every checkpoint and export has."""

    format: int = FORMAT
    kind: Literal["checkpoint", "bundle", "onevision", "transformers", "adapter"]
    model: ModelSpec
    video: SamplingConfig
    precision: Precision
    checksums: dict[str, str] = {}
    """Size and CRC-32 of each file of a checkpoint."""

    def write(self, folder: Path) -> None:
        """Write the manifest. Parts inside `folder` are recorded by relative path, so that it can be moved."""

        def relative(ref: WeightsRef) -> WeightsRef:
            inside = Path(ref.name).is_relative_to(folder.absolute())
            return WeightsRef(name=f"./{Path(ref.name).relative_to(folder.absolute())}") if inside else ref

        movable = self.model_copy(update={"model": self.model.map_weights(relative)})
        (folder / MANIFEST).write_text(movable.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Return a folder's manifest, with absolute paths."""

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
